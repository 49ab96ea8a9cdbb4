"""The plan of a running server, kept for `check`, `repin` and inner launchers.

It is a file because setproctitle overwrites /proc/PID/environ. Its name holds the PID namespace, the PID and the
start time, so neither a reused PID nor another container that shares /dev/shm can be mistaken for the server.
Anyone can write to its folders, so a record is looked up by that name, and counts only if its owner is right.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..model import codec
from ..model.codec import MemoryBudget, field, ids_field
from ..model.cpuset import MAX_ID, CpuSet
from ..model.errors import LaunchError
from ..model.machine import UNKNOWN_NODE, Device
from ..model.options import OPTIONS, SPANS, Given
from ..model.parsers import clean, natural
from ..model.plan import Plan
from ..model.workload import Binding, OwnList, Workload
from .accelerators import pci_device
from .files import owner_among, read_owned, remove, write_whole
from .reader import LiveReader
from .tasks import lineage, printable, process_ids, read_stat, users_of

VERSION = 1
FOLDERS = ("/dev/shm", "/tmp")
_PREFIX = "numalaunch-plan-"
_ROOT = 0
_MAX_BYTES = 1 << 19
# The memory that a byte of JSON can take once decoded.
_GROWTH = 14
# No ordinary record takes more memory than this.
_ORDINARY_BYTES = (64 << 10) + 512 * (os.cpu_count() or 1)
# A launch looks at this many names in a folder for stale records.
_MAX_NAMES = 10_000
_MAX_ENGINE_NAME = 64
_MAX_TEXT = 1024
_READER = LiveReader()


class DamagedRecord(LaunchError):
    """A file of the right owner that no launch could have written."""


class LaunchRecord(NamedTuple):
    """What a launch decided. It holds no secret: no command, and only the variables that the launcher changed."""

    pid: int
    plan: Plan
    # What the plan was made from, so that `repin` decides by the same rules.
    workload: Workload
    options: Mapping[str, str]
    devices: tuple[Device, ...]
    cpuset: CpuSet | None
    affinity_before: CpuSet
    # The options that an inner launcher cannot find in its environment, and what the plan's variables were before.
    flags: tuple[str, ...] = ()
    env_before: Mapping[str, str | None] = {}
    quota: float | None = None
    # The record as the launch wrote it, once `repin` has changed the plan.
    at_launch: LaunchRecord | None = None
    path: str = ""

    @property
    def original(self) -> LaunchRecord:
        """Return the record of the launch, unless a pool has since been planned afresh for more or fewer workers."""
        if self.at_launch and len(self.at_launch.plan.ranks) == len(self.plan.ranks):
            return self.at_launch
        return self

    @property
    def was_narrowed(self) -> bool:
        """Tell whether the launcher was started on less than its cpuset, as under taskset."""
        return self.affinity_before != self.cpuset


def write(record: LaunchRecord, started: int | None = None) -> str | None:
    """Write the record and return its path, or None where nothing can be written, which never stops a launch.

    For another process than the caller, `started` is the start time by which that process has named itself.
    """
    namespace = pid_namespace(record.pid)
    if started is None:
        started = _start_time(record.pid)
    if not namespace or not is_running(record.pid, started):
        return None
    for folder in FOLDERS:
        _remove_stale(folder, namespace, record.pid)
        path = f"{folder}/{_PREFIX}{namespace}-{record.pid}-{started}"
        with suppress(OSError):
            write_whole(path, encoded(record), 0o644)
            return path
    return None


def is_running(pid: int, started: int | None) -> bool:
    """Say whether the process with this PID and start time is still alive."""
    stat = read_stat(_READER, pid)
    return stat is not None and stat.started == started and stat.state != "Z"


def update(record: LaunchRecord) -> None:
    """Rewrite a record that `find` gave, and keep its owner. It raises OSError."""
    folder, name = os.path.split(record.path)
    # The folder may be a container's, whose user could swap it for a link between the look and the write.
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        path = f"/proc/self/fd/{descriptor}/{name}"
        write_whole(path, encoded(record), 0o644, owner=os.lstat(path).st_uid)
    finally:
        os.close(descriptor)


def find(pid: int, *, own: bool = False, shared: MemoryBudget | None = None) -> LaunchRecord | None:
    """Return the record of a process or of its nearest launched ancestor. The arguments are those of `record_of`.

    An ancestor's record counts only if it is root's or this process's user's, so that none crosses a sudo.
    """
    users = users_of(_READER, pid)
    records = (record_of(each, own=own, shared=shared, users=users) for each in lineage(_READER, pid))
    return next(filter(None, records), None)


def record_of(
    pid: int, *, own: bool = False, shared: MemoryBudget | None = None, users: Collection[int] | None = None
) -> LaunchRecord | None:
    """Return the record of just this process, if root or its own user wrote it. It raises DamagedRecord.

    `own` looks in the caller's folders instead of the process's. A record that is larger than usual also draws on the
    `shared` budget. `users` narrows the owners, apart from root, that count.
    """
    for path in filter(os.path.lexists, _paths(pid, own)):
        owners = users_of(_READER, pid)
        if users is not None:
            owners.intersection_update(users)
        data = read_owned(path, {_ROOT, *owners}, _MAX_BYTES + 1)
        try:
            if data and (record := _decoded(data, pid, path, shared)):
                return record
        except ValueError as error:
            reason = printable(str(error))
            message = f"the launch record of process {pid} is damaged ({reason}); restart the server, or delete {path}"
            raise DamagedRecord(message) from None
    return None


def record_owners() -> dict[int, int]:
    """Return who owns the record of each live process of this PID namespace that has one.

    It goes through the processes and not the folders, which anyone can fill with names.
    """
    namespace = pid_namespace(os.getpid())
    owners: dict[int, int] = {}
    for pid in process_ids(_READER):
        name = f"{_PREFIX}{namespace}-{pid}-{_start_time(pid)}"
        for path in filter(os.path.lexists, (f"{folder}/{name}" for folder in FOLDERS)):
            owner = owner_among(path, {_ROOT, *users_of(_READER, pid)})
            if owner is not None:
                owners.setdefault(pid, owner)
    return owners


def launched_pids() -> list[int]:
    """Return the live processes whose record is root's or the caller's. No other user's file may affect a launch."""
    return [pid for pid, owner in record_owners().items() if owner in (_ROOT, os.geteuid())]


def _paths(pid: int, own: bool) -> list[str]:
    """Return where the record of a process would be, named by its PID in its own namespace."""
    namespace = pid_namespace(pid)
    started = _start_time(pid)
    if not namespace or started is None:
        return []
    inner_pid = str(pid)
    if namespace != pid_namespace(os.getpid()):
        inner_pid = _READER.fields(f"/proc/{pid}/status").get("NSpid", inner_pid).split()[-1]
    through_its_root = not own and os.access(f"/proc/{pid}/root/", os.X_OK)
    root = f"/proc/{pid}/root" if through_its_root else ""
    return [f"{root}{folder}/{_PREFIX}{namespace}-{inner_pid}-{started}" for folder in FOLDERS]


def _remove_stale(folder: str, namespace: int, own_pid: int) -> None:
    """Remove this user's records of ended processes. It gives up on a crowded folder, which must not delay a launch."""
    prefix = f"{_PREFIX}{namespace}-"
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in itertools.islice(entries, _MAX_NAMES):
            is_own_record = entry.name.startswith(prefix) and owner_among(entry.path, [os.geteuid()]) is not None
            if is_own_record and _is_stale(entry.name.removeprefix(prefix), own_pid):
                remove(entry.path)


def _is_stale(name: str, own_pid: int) -> bool:
    """Tell whether the `PID-START` of a record's name is a process that has ended, or the one that now writes anew."""
    pid_text, _, start_text = name.partition("-")
    pid = natural(pid_text)
    started = natural(start_text)
    if not pid or started is None:
        return False
    return pid == own_pid or _start_time(pid) != started


def _decoded(data: bytes, pid: int, path: str, shared: MemoryBudget | None) -> LaunchRecord | None:
    """Return the record in a file, or None if that is no JSON of this version. It raises ValueError."""
    if len(data) > _MAX_BYTES:
        raise ValueError(f"it is larger than {_MAX_BYTES >> 10} KiB")
    try:
        document = json.loads(data)
    except (ValueError, RecursionError):
        return None
    if not isinstance(document, dict) or document.get("version") != VERSION:
        return None
    budget = MemoryBudget()
    budget.spend(_GROWTH * len(data))
    first = document.get("at_launch")
    at_launch = None if first is None else LaunchRecord(pid, **fields_of(first, budget), path=path)
    record = LaunchRecord(pid, **fields_of(document, budget), at_launch=at_launch, path=path)
    if shared and budget.spent > _ORDINARY_BYTES:
        shared.spend(budget.spent)
    return record


def pid_namespace(pid: int) -> int | None:
    try:
        return os.stat(f"/proc/{pid}/ns/pid").st_ino
    except PermissionError:  # another user's process is most likely in our own namespace
        return pid_namespace(os.getpid()) if pid != os.getpid() else None
    except OSError:
        return None


def _start_time(pid: int) -> int | None:
    stat = read_stat(_READER, pid)
    return stat.started if stat else None


def encoded(record: LaunchRecord) -> bytes:
    return json.dumps(_document(record), separators=(",", ":")).encode()


def _document(record: LaunchRecord) -> dict[str, object]:
    workload = record.workload
    return {
        "version": VERSION,
        "plan": codec.plan_document(record.plan),
        "workload": codec.workload_document(workload),
        "options": dict(record.options),
        "devices": [{"name": device.name, "node": device.node} for device in record.devices],
        "cpuset": None if record.cpuset is None else str(record.cpuset),
        "affinity_before": str(record.affinity_before),
        "flags": record.flags,
        "env_before": dict(record.env_before),
        "quota": record.quota,
        "at_launch": record.at_launch and _document(record.at_launch),
    }


def fields_of(document: Any, budget: MemoryBudget | None = None) -> dict[str, Any]:
    """Return the stored fields of a LaunchRecord. It raises ValueError."""
    budget = budget or MemoryBudget()
    plan = codec.plan_from(field(document, "plan", dict), budget)
    options = field(document, "options", dict)
    if "workload" in document:
        workload = codec.workload_from(field(document, "workload", dict), budget)
        devices = tuple(map(_device_from, field(document, "devices", list)))
    else:
        devices = tuple(_inferred_devices(plan))
        workload = _inferred_workload(document, plan, devices)
    texts = {name: field(options, name, str) for name in options}
    flags = {name for name in field(document, "flags", list) if isinstance(name, str)} if options else set()
    _require_sense(plan, workload, texts)
    _require_plain_names(plan, workload, devices)
    return {
        "plan": plan,
        "workload": workload,
        "options": texts,
        "devices": devices,
        "cpuset": None if document.get("cpuset") is None else ids_field(document, "cpuset", budget),
        "affinity_before": ids_field(document, "affinity_before", budget),
        "flags": tuple(name for name in options if name in flags),
        "env_before": codec.variables_field(document, "env_before"),
        "quota": _quota(document, plan),
    }


def _require_sense(plan: Plan, workload: Workload, options: dict[str, str]) -> None:
    """Refuse values of the right types that no launch could have written, since the planner does not expect them."""
    if workload.span not in SPANS or workload.ranks != len(plan.ranks):
        raise ValueError("its workload does not fit its plan")
    if workload.binding.own_list and (
        len(workload.binding.own_list.groups) != workload.ranks or not all(workload.binding.own_list.groups)
    ):
        raise ValueError("its bind list does not fit its ranks")
    if max(plan.replica[1] * max(1, workload.ranks), workload.reserve) > MAX_ID:
        raise ValueError("it counts more ranks or cores than there can be")
    for name in options.keys() & OPTIONS.keys():
        try:
            value = OPTIONS[name].parser(clean(options[name]))
            if (name, value) == ("replica", "auto") or b"\0" in options[name].encode(errors="surrogateescape"):
                raise ValueError
        except ValueError:
            raise ValueError(f"its option {name} is invalid") from None


def _require_plain_names(plan: Plan, workload: Workload, devices: tuple[Device, ...]) -> None:
    """Refuse a long or unprintable text in any field that a report or a message may show."""
    texts = [plan.engine, workload.binding.must_pin, workload.cache.variable]
    texts += [rank.device for rank in plan.ranks] + [device.name for device in devices]
    if workload.binding.own_list:
        texts.append(workload.binding.own_list.given.source)
    if len(plan.engine) > _MAX_ENGINE_NAME or any(text != printable(text, _MAX_TEXT) for text in texts):
        raise ValueError("a name in its plan is not plain text")


def _quota(document: dict[str, Any], plan: Plan) -> float | None:
    """Return the CPU quota at the launch. A record without that optional field has it in words, among the limits."""
    if "quota" not in document:
        worded = (float(limit.value.partition(" ")[0]) for limit in plan.limits if limit.name == "quota")
        document = {"quota": next(worded, None)}
    if document["quota"] is None:
        return None
    return field(document, "quota", int if isinstance(document["quota"], int) else float)


def _device_from(document: Any) -> Device:
    name = field(document, "name", str)
    return Device(name) if document.get("node") == UNKNOWN_NODE else Device(name, field(document, "node", int))


def _inferred_workload(document: dict[str, Any], plan: Plan, devices: tuple[Device, ...]) -> Workload:
    """Work out the workload from the plan, for a record without that optional field."""
    groups = tuple(rank.cpus | rank.store | rank.reserved for rank in plan.ranks)
    return Workload(
        len(plan.ranks),
        field(document, "reserve", int),
        codec.choice_field(document, "span", SPANS),
        accelerated=bool(devices),
        binding=Binding(
            own_list=OwnList(groups, Given("", "the launch")) if field(document, "own_list", bool) else None,
            uses_all_devices=len(devices) > len(plan.ranks),
        ),
    )


def _inferred_devices(plan: Plan) -> Iterator[Device]:
    """Yield the ranks' devices. One that has no PCI address for a name is taken to be where its rank was put."""
    for rank in plan.ranks:
        if rank.device and len(rank.nodes) > 1 and len(plan.ranks) == 1:
            yield from (Device(rank.device, node) for node in rank.nodes)
        elif rank.device:
            known = pci_device(_READER, os.path.basename(rank.device))
            yield known if known.node != UNKNOWN_NODE else Device(rank.device, min(rank.nodes, default=UNKNOWN_NODE))
