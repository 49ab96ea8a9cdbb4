"""Hand store cores to UCM's connector config, and worker cores to vLLM's per-GPU binding flags."""

from __future__ import annotations

import copy
import hashlib
import json
import os
from dataclasses import replace
from typing import Any

from ..command.installation import Installation, Unreadable
from ..model.plan import Placement, Translation, Workload, warning
from .flags import Flags
from .vllm_flags import SPELLINGS, Layout, VllmCommand
from .vllm_gpu import binding_obstacle, has_own_binding

_FLAG = "kv-transfer-config"
_FILE_KEY = "UCM_CONFIG_FILE"


class _Undeliverable(Exception):
    pass


def with_store_cores(
    vllm: VllmCommand, translation: Translation, placement: Placement, workload: Workload, layout: Layout
) -> Translation:
    translation = replace(translation, takes_store=True)
    if not vllm.can_edit_command():
        reason = "a command inside a script cannot be edited; put numalaunch directly before vllm"
        return _not_bound(translation, "store", reason)
    cores = sorted(cpu for rank in placement.ranks for cpu in rank.store)
    try:
        translation = _to_ucm(translation, vllm.flags, vllm.installation, cores)
    except _Undeliverable as reason:
        translation = _not_bound(translation, "store", str(reason))
    return _with_worker_cores(vllm, translation, placement, layout) if workload.accelerated else translation


def _with_worker_cores(
    vllm: VllmCommand, translation: Translation, placement: Placement, layout: Layout
) -> Translation:
    obstacle = binding_obstacle(vllm)
    if has_own_binding(vllm):
        obstacle = "the command has --numa-bind flags of its own; remove them"
    elif not obstacle and vllm.version < (0, 23) and layout.world > 1:
        # There EngineCore is bound to the first list, and numactl then refuses the other workers' CPUs.
        obstacle = "before 0.23, --numa-bind-cpus fails with several workers in an engine; upgrade vLLM"
    if obstacle:
        return _not_bound(translation, "worker", obstacle)
    added = (
        "--numa-bind",
        "--numa-bind-nodes",
        *(str(min(rank.nodes)) for rank in placement.ranks),
        "--numa-bind-cpus",
        *(str(rank.cpus) for rank in placement.ranks),
    )
    return replace(translation, args=(*(translation.args or vllm.flags.args), *added), enforced_by="engine")


def _not_bound(translation: Translation, kind: str, reason: str) -> Translation:
    """With a warning about the "store" or "worker" threads."""
    note = warning(f"{kind}-cores-not-bound", f"nothing holds the {kind} threads to their cores: {reason}")
    return replace(translation, notes=(*translation.notes, note))


def _to_ucm(translation: Translation, flags: Flags, installation: Installation, cores: list[int]) -> Translation:
    try:
        config = json.loads(flags.text(_FLAG))
    except (ValueError, RecursionError):
        config = None
    extra = config.get("kv_connector_extra_config") if isinstance(config, dict) else None
    if not isinstance(extra, dict) or _FLAG in flags.dotted:
        raise _Undeliverable(f"pass UCM's kv_connector_extra_config in one JSON value of --{_FLAG}")
    files = {}
    if _FILE_KEY in extra:
        from ..config.yamlfile import dump

        try:
            document = installation.config(str(extra[_FILE_KEY]), _FILE_KEY)
        except Unreadable as path:
            raise _Undeliverable(f"{path} is not a regular file; name one in {_FILE_KEY}") from None
        text = dump(_with_cores(document, cores))
        name = f"numalaunch-ucm-{os.getuid()}-{hashlib.sha256(text.encode()).hexdigest()[:16]}.yaml"
        extra[_FILE_KEY] = os.path.join(installation.scratch_folder(), name)
        files[extra[_FILE_KEY]] = text
    else:
        config["kv_connector_extra_config"] = _with_cores(extra, cores)
    return replace(
        translation,
        env={**translation.env, "VLLM_CPU_AFFINITY": "0"},  # at 1, UCM overwrites the list
        args=Flags(translation.args or flags.args, SPELLINGS).replaced(
            _FLAG, json.dumps(config, separators=(",", ":"))
        ),
        files=files,
    )


def _with_cores(document: dict[Any, Any], cores: list[int]) -> dict[Any, Any]:
    document = copy.deepcopy(document)
    connectors = document.get("ucm_connectors")
    if not isinstance(connectors, list) or not connectors or not all(isinstance(item, dict) for item in connectors):
        raise _Undeliverable("the KV connector's config has no ucm_connectors list; only UCM takes store cores")
    for connector in connectors:
        settings = connector.get("ucm_connector_config") or {}
        if not isinstance(settings, dict):
            raise _Undeliverable("ucm_connector_config holds no keys; write it as a mapping")
        connector["ucm_connector_config"] = {**settings, "cpu_affinity_cores": list(cores)}
    return document
