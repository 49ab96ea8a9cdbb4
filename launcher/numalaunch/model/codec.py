"""A plan and its workload as JSON values, and back. The readers raise ValueError for a damaged document."""

from __future__ import annotations

from .cpuset import CpuSet
from .machine import Limit
from .options import Given
from .plan import Memory, OwnList, Plan, Rank, Workload

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, TypeVar

    T = TypeVar("T")

SCHEMA = 1
_RANK_LISTS = ("cpus", "reserved", "store", "nodes")
_PLAIN = (bool, int, float, str)


def plan_document(plan: Plan) -> dict[str, object]:
    """The fields that cannot hold a secret: all but the command and the notes."""
    return {
        "schema": SCHEMA,
        "engine": plan.engine,
        "pinned": plan.pinned,
        "enforced_by": plan.enforced_by,
        "replica": {"index": plan.replica[0], "count": plan.replica[1]},
        "allowed": str(plan.allowed),
        "affinity": str(plan.affinity),
        "ranks": [
            {**{name: str(getattr(rank, name)) for name in _RANK_LISTS}, "threads": rank.threads, "device": rank.device}
            for rank in plan.ranks
        ],
        "memory": {"policy": plan.memory.policy, "nodes": str(plan.memory.nodes)},
        "env": dict(plan.env),
        "limits": [limit.fields() for limit in plan.limits],
    }


def plan_from(document: object) -> Plan:
    replica, memory = field(document, "replica", dict), field(document, "memory", dict)
    plan = Plan(
        pinned=field(document, "pinned", bool),
        allowed=ids_field(document, "allowed"),
        affinity=ids_field(document, "affinity"),
        ranks=tuple(map(_rank_from, field(document, "ranks", list))),
        memory=Memory(field(memory, "policy", str), ids_field(memory, "nodes")),
        engine=field(document, "engine", str),
        enforced_by=field(document, "enforced_by", str),
        replica=(field(replica, "index", int), field(replica, "count", int)),
        env=variables_field(document, "env"),
        limits=tuple(
            Limit(*(field(limit, name, str) for name in ("name", "value", "source")))
            for limit in field(document, "limits", list)
        ),
    )
    if (
        not plan.affinity
        or not plan.replica[0] < plan.replica[1]
        or (plan.pinned and not all(r.cpus for r in plan.ranks))
    ):
        raise ValueError("the plan leaves a rank without CPUs")
    return plan


def workload_document(workload: Workload) -> dict[str, object]:
    """All that the planner reads. Its notes and the options that it implies belong to one launch."""
    own = workload.own_list
    return {
        **{name: value for name, value in workload.fields().items() if isinstance(value, _PLAIN)},
        "own_list": own and {"groups": list(map(str, own.groups)), "source": own.given.source},
        "only_nodes": str(workload.only_nodes) if workload.only_nodes else None,
    }


def workload_from(document: dict[str, Any]) -> Workload:
    """A field that an earlier release did not write keeps its default, and a later release's is passed over."""
    kinds = {name: type(default) for name, default in Workload().fields().items() if isinstance(default, _PLAIN)}
    workload = Workload().replace(
        **{name: field(document, name, kind) for name, kind in kinds.items() if name in document}
    )
    if document.get("only_nodes"):
        workload = workload.replace(only_nodes=ids_field(document, "only_nodes"))
    if own := document.get("own_list"):
        groups = tuple(CpuSet.parse(str(group)) for group in field(own, "groups", list))
        given = Given("|".join(map(str, groups)), field(own, "source", str))
        workload = workload.replace(own_list=OwnList(groups, given))
    return workload


def field(document: object, name: str, kind: type[T]) -> T:
    """A value of this type. No number in a plan is negative or beyond 64 bits."""
    value = document.get(name) if isinstance(document, dict) else None
    if not isinstance(value, kind) or (isinstance(value, (int, float)) and not 0 <= value < 1 << 64):
        raise ValueError(f"{name} is missing or invalid")
    return value


def ids_field(document: object, name: str) -> CpuSet:
    return CpuSet.parse(field(document, name, str))


def variables_field(document: object, name: str) -> dict[str, str | None]:
    """Changes to an environment, all of which exec would accept."""
    variables = field(document, name, dict)
    for key, value in variables.items():
        if not key or "=" in key or not isinstance(value, (str, type(None))) or "\0" in key + (value or ""):
            raise ValueError(f"{name} holds an invalid variable")
        (key + (value or "")).encode(errors="surrogateescape")
    return variables


def _rank_from(document: object) -> Rank:
    cpus, reserved, store, nodes = (ids_field(document, name) for name in _RANK_LISTS)
    return Rank(field(document, "threads", int), cpus, reserved, store, nodes, field(document, "device", str))
