"""Hand store cores to UCM's connector config. That may hold secrets, so no note quotes it."""

import json
import os
import re
from typing import Any

from ..command.installation import Unreadable
from ..model.notes import Note, warning
from ..model.plan import Placement, Translation
from .flags import Flags
from .vllm_flags import SPELLINGS, VllmCommand

_FLAG = "kv-transfer-config"
_FILE_KEY = "UCM_CONFIG_FILE"


class _Undeliverable(Exception):
    """The config cannot take the cores, and the message says why."""


def refusals_on_cpu(vllm: VllmCommand) -> list[Note]:
    message = "UCM's connector cannot run on a CPU build of vLLM; use a build for a GPU or an NPU, or another connector"
    is_named = re.search(r"\bUCM\w*Connector", " ".join((vllm.flags.text(_FLAG), *vllm.flags.args)))
    return [warning("connector-needs-accelerator", message)] if is_named else []


def with_store_cores(vllm: VllmCommand, translation: Translation, placement: Placement) -> Translation:
    """Put the store cores of all ranks into UCM's one list, or warn that nothing holds its threads."""
    translation = translation._replace(takes_store=True)
    cores = sorted(cpu for rank in placement.ranks for cpu in rank.store)
    try:
        if not vllm.can_edit_command():
            raise _Undeliverable("a command inside a script cannot be edited; put numalaunch directly before vllm")
        return _to_ucm(translation, vllm, cores)
    except _Undeliverable as reason:
        message = f"nothing holds the store threads to their cores: {reason}"
        return translation.noted(warning("store-cores-not-bound", message))


def _to_ucm(translation: Translation, vllm: VllmCommand, cores: list[int]) -> Translation:
    """Add the cores to UCM's config, which stands in the flag itself or in a file that the flag names."""
    flags = vllm.flags
    try:
        config = json.loads(flags.text(_FLAG))
    except (ValueError, RecursionError):
        config = None
    extra = config.get("kv_connector_extra_config") if isinstance(config, dict) else None
    if not isinstance(extra, dict) or _FLAG in flags.dotted:
        raise _Undeliverable(f"pass UCM's kv_connector_extra_config in one JSON value of --{_FLAG}")
    files = {}
    if _FILE_KEY in extra:
        path, text = _copy_with_cores(vllm, extra[_FILE_KEY], cores)
        extra[_FILE_KEY] = path
        files[path] = text
    else:
        config["kv_connector_extra_config"] = _with_cores(extra, cores)
    value = json.dumps(config, separators=(",", ":"))
    return translation._replace(
        env={**translation.env, "VLLM_CPU_AFFINITY": "0"},  # at 1, UCM overwrites the list
        args=Flags(translation.args or flags.args, SPELLINGS).replaced(_FLAG, value),
        files=files,
    )


def _copy_with_cores(vllm: VllmCommand, original: object, cores: list[int]) -> tuple[str, str]:
    """Return the path and the text of a copy of UCM's config file that has the cores."""
    import hashlib  # slow to load, and only this needs it

    from ..config.yamlfile import dump  # PyYAML is optional

    if not isinstance(original, str):
        raise _Undeliverable(f"{_FILE_KEY} holds no path; name a file there")
    try:
        document = vllm.installation.config(original, _FILE_KEY)
    except Unreadable as path:
        raise _Undeliverable(f"{path} is not a regular file; name one in {_FILE_KEY}") from None
    text = dump(_with_cores(document, cores))
    digest = hashlib.sha256(os.fsencode(vllm.program.user or "") + text.encode()).hexdigest()
    name = f"numalaunch-ucm-{os.getuid()}-{digest[:16]}.yaml"
    return os.path.join(vllm.installation.scratch_folder(), name), text


def _with_cores(document: dict[Any, Any], cores: list[int]) -> dict[Any, Any]:
    """Return a copy of the config in which every connector has the cores."""
    connectors = document.get("ucm_connectors")
    if not isinstance(connectors, list) or not connectors or not all(isinstance(item, dict) for item in connectors):
        raise _Undeliverable("the KV connector's config has no ucm_connectors list; only UCM takes store cores")
    changed = []
    for connector in connectors:
        settings = connector.get("ucm_connector_config") or {}
        if not isinstance(settings, dict):
            raise _Undeliverable("ucm_connector_config holds no keys; write it as a mapping")
        changed.append({**connector, "ucm_connector_config": {**settings, "cpu_affinity_cores": list(cores)}})
    return {**document, "ucm_connectors": changed}
