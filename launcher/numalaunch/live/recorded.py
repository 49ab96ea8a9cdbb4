"""Between the stored record of a launch and the plan that check and repin work with."""

from __future__ import annotations

from ..model.cpuset import CpuSet
from ..model.errors import LaunchError
from ..model.plan import Memory, Rank
from ..system.launch_record import LaunchRecord
from .observation import Launch

_LISTS = ("cpus", "reserved", "store", "nodes")


def launch_of(record: LaunchRecord) -> Launch:
    plan = record.plan
    try:
        ranks = tuple(
            Rank(int(rank["threads"]), device=str(rank["device"])).replace(
                **{name: CpuSet.parse(rank[name]) for name in _LISTS}
            )
            for rank in plan["ranks"]
        )
        return Launch(
            record.pid,
            str(plan["engine"]),
            bool(plan["pinned"]),
            str(plan["enforced_by"]),
            record.affinity,
            ranks,
            Memory(str(plan["memory"]["policy"]), CpuSet.parse(plan["memory"]["nodes"])),
            record.cpuset,
            "mem-nodes" in record.options,
            (int(plan["replica"]["index"]), int(plan["replica"]["count"])),
        )
    except (LookupError, ValueError, TypeError, AttributeError):
        raise LaunchError(f"the launch record of process {record.pid} is damaged; restart the server") from None


def outline_of(launch: Launch) -> dict[str, object]:
    """The fields of `plan --json` that say where the server belongs."""
    return {
        "engine": launch.engine,
        "pinned": launch.pinned,
        "enforced_by": launch.enforced_by,
        "replica": {"index": launch.replica[0], "count": launch.replica[1]},
        "affinity": str(launch.affinity),
        "ranks": [
            {**{name: str(getattr(rank, name)) for name in _LISTS}, "threads": rank.threads, "device": rank.device}
            for rank in launch.ranks
        ],
        "memory": {"policy": launch.memory.policy, "nodes": str(launch.memory.nodes)},
    }


def with_launch(record: LaunchRecord, launch: Launch) -> LaunchRecord:
    before = record.affinity_before if was_narrowed(record) else launch.cpuset or record.affinity_before
    return record.replace(plan={**record.plan, **outline_of(launch)}, cpuset=launch.cpuset, affinity_before=before)


def was_narrowed(record: LaunchRecord) -> bool:
    """Whether the launcher was started on less than its cpuset, as under taskset."""
    return record.affinity_before != record.cpuset
