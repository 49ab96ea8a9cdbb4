"""Ask `numalaunch check` about replicas that are under load."""

from __future__ import annotations

import json
from collections.abc import Mapping

from ..model.codec import plan_document
from ..system import launch_record
from .interpreter import module_command
from .result import Inspection, StoredFinding
from .tasks import run_program

_SAMPLE_SECONDS = "2"
_PATIENCE = 120


def not_inspected(reason: str) -> Inspection:
    return {"findings": None, "not_checked": reason, "plans": {}}


async def inspect(pids: Mapping[str, int]) -> Inspection:
    command = [*module_command("numalaunch"), "check", "--json", "--interval", _SAMPLE_SECONDS]
    _, output, errors = await run_program([*command, *map(str, pids.values())], _PATIENCE)
    records = {name: (pid, launch_record.find(pid)) for name, pid in pids.items()}
    # A record of an ancestor would be that of the bench itself.
    plans = {
        name: plan_document(record.plan) for name, (pid, record) in records.items() if record and record.pid == pid
    }
    try:
        report = json.loads(output)
        findings = [_finding(entry, pids) for entry in report["findings"]]
    except (ValueError, LookupError, TypeError):
        return {**not_inspected(f"check could not look: {errors.strip()[-300:]}"), "plans": plans}
    if report.get("status") == "idle" and not findings:
        return {**not_inspected("check found the replicas idle, so it proves nothing"), "plans": plans}
    return {"findings": findings, "not_checked": None, "plans": plans}


def _finding(entry: Mapping[str, object], pids: Mapping[str, int]) -> StoredFinding:
    about = entry.get("pids")
    return {
        "code": str(entry["code"]),
        "level": str(entry["level"]),
        "message": str(entry["message"]),
        "remedy": str(entry["remedy"]),
        "replicas": [name for name, pid in pids.items() if isinstance(about, list) and pid in about],
    }
