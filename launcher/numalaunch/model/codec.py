"""A plan and its workload as JSON values, and back. The readers raise ValueError for a damaged document."""

from collections import defaultdict
from operator import attrgetter
from typing import Any, TypeVar, cast, get_args

from .cpuset import CpuSet
from .machine import Limit
from .options import Given
from .plan import EnforcedBy, Memory, Plan, Policy, Rank
from .workload import Binding, Cache, Kind, MemoryUse, OwnList, Threads, Workload

T = TypeVar("T")

SCHEMA = 1
# Roughly what one id takes in a CpuSet.
_BYTES_PER_ID = 64
_RANK_LISTS = ("cpus", "reserved", "store", "nodes")
# The keys of a stored workload, which never change, and the field that each holds.
_WORKLOAD_KEYS = {
    "ranks": "ranks",
    "reserve": "reserve",
    "span": "span",
    "kind": "kind",
    "reserve_is_inherited": "reserve_is_inherited",
    "lockstep": "lockstep",
    "independent": "independent",
    "heads": "heads",
    "accelerated": "accelerated",
    "preset_threads": "threads.preset",
    "wanted_threads": "threads.wanted",
    "counts_from_list": "threads.from_list",
    "two_threads_above": "threads.two_above",
    "fills_two_cores": "threads.fills_two_cores",
    "pins_threads": "binding.pins_threads",
    "must_pin": "binding.must_pin",
    "keeps_mask": "binding.keeps_mask",
    "narrows_mask": "binding.narrows_mask",
    "may_compute_anywhere": "binding.may_compute_anywhere",
    "uses_all_devices": "binding.uses_all_devices",
    "binds_workers": "binding.binds_workers",
    "places_memory": "memory.follows_threads",
    "interleaves": "memory.interleaves",
    "rebinds_memory": "memory.rebinds",
    "crowds_first_node": "memory.crowds_first_node",
    "budgets_memory": "memory.has_budget",
    "weight_bytes": "memory.weight_bytes",
    "most_bytes": "memory.most_bytes",
    "cache_variable": "cache.variable",
    "cache_bytes": "cache.size",
    "node_fraction": "cache.node_fraction",
    "sees_memory_limit": "cache.sees_limit",
    "cache_is_open": "cache.is_open",
}


class MemoryBudget:
    """This limits the bytes that decoded values take, since seven characters can list 65,536 CPUs."""

    def __init__(self, limit: int = 8 << 20) -> None:
        self.limit = limit
        self.spent = 0

    def spend(self, size: int) -> None:
        if self.spent + size > self.limit:
            raise ValueError("it would take too much memory")
        self.spent += size

    def parse_ids(self, text: str) -> CpuSet:
        ids = CpuSet.parse(text)
        self.spend(_BYTES_PER_ID * len(ids))
        return ids


def plan_document(plan: Plan) -> dict[str, object]:
    """Return the fields of a plan that cannot hold a secret, which leaves out the command and the notes."""
    return {
        "schema": SCHEMA,
        "engine": plan.engine,
        "pinned": plan.pinned,
        "enforced_by": plan.enforced_by,
        "replica": {"index": plan.replica[0], "count": plan.replica[1]},
        "allowed": str(plan.allowed),
        "affinity": str(plan.affinity),
        "ranks": [_rank_document(rank) for rank in plan.ranks],
        "memory": {"policy": plan.memory.policy, "nodes": str(plan.memory.nodes)},
        "env": dict(plan.env),
        "limits": [limit._asdict() for limit in plan.limits],
    }


def plan_from(document: object, budget: MemoryBudget) -> Plan:
    """Read a stored plan."""
    replica = field(document, "replica", dict)
    memory = field(document, "memory", dict)
    plan = Plan(
        pinned=field(document, "pinned", bool),
        allowed=ids_field(document, "allowed", budget),
        affinity=ids_field(document, "affinity", budget),
        ranks=tuple(_rank_from(rank, budget) for rank in field(document, "ranks", list)),
        memory=Memory(choice_field(memory, "policy", get_args(Policy)), ids_field(memory, "nodes", budget)),
        engine=field(document, "engine", str),
        enforced_by=choice_field(document, "enforced_by", get_args(EnforcedBy)),
        replica=(field(replica, "index", int), field(replica, "count", int)),
        env=variables_field(document, "env"),
        limits=tuple(map(_limit_from, field(document, "limits", list))),
    )
    index, count = plan.replica
    pins_a_rank_nowhere = plan.pinned and not all(rank.cpus for rank in plan.ranks)
    if not plan.affinity or index >= count or pins_a_rank_nowhere:
        raise ValueError("the plan leaves a rank without CPUs")
    return plan


def workload_document(workload: Workload) -> dict[str, object]:
    """Return all of a workload that the planner reads. Its notes and implied options belong to one launch."""
    own = workload.binding.own_list
    nodes = workload.binding.only_nodes
    document = {key: attrgetter(path)(workload) for key, path in _WORKLOAD_KEYS.items()}
    document["own_list"] = {"groups": list(map(str, own.groups)), "source": own.given.source} if own else None
    document["only_nodes"] = str(nodes) if nodes else None
    return document


def workload_from(document: dict[str, Any], budget: MemoryBudget) -> Workload:
    """Read a stored workload. A field that it lacks keeps its default, and an unknown one is skipped."""
    # The fields of each part of the workload, such as "threads". Its own fields stand under "".
    groups: dict[str, dict[str, Any]] = defaultdict(dict)
    for key in _WORKLOAD_KEYS.keys() & document.keys():
        default = attrgetter(_WORKLOAD_KEYS[key])(Workload())
        group, _, name = _WORKLOAD_KEYS[key].rpartition(".")
        groups[group][name] = field(document, key, type(default))
    if "kind" in document:
        groups[""]["kind"] = choice_field(document, "kind", get_args(Kind))
    if document.get("only_nodes"):
        groups["binding"]["only_nodes"] = ids_field(document, "only_nodes", budget)
    if own := document.get("own_list"):
        lists = tuple(budget.parse_ids(str(group)) for group in field(own, "groups", list))
        groups["binding"]["own_list"] = OwnList(lists, Given("|".join(map(str, lists)), field(own, "source", str)))
    return Workload(
        **groups[""],
        threads=Threads(**groups["threads"]),
        binding=Binding(**groups["binding"]),
        memory=MemoryUse(**groups["memory"]),
        cache=Cache(**groups["cache"]),
    )


def choice_field(document: object, name: str, choices: tuple[T, ...]) -> T:
    """Read a field that must hold one of these texts."""
    if (text := field(document, name, str)) not in choices:
        raise ValueError(f"{name} is missing or invalid")
    return cast(T, text)


def field(document: object, name: str, kind: type[T]) -> T:
    """Read a field that must have this type. No number in a plan is negative or beyond 64 bits."""
    value = document.get(name) if isinstance(document, dict) else None
    is_out_of_range = isinstance(value, (int, float)) and not 0 <= value < 1 << 64
    if not isinstance(value, kind) or is_out_of_range:
        raise ValueError(f"{name} is missing or invalid")
    return value


def ids_field(document: object, name: str, budget: MemoryBudget) -> CpuSet:
    return budget.parse_ids(field(document, name, str))


def variables_field(document: object, name: str) -> dict[str, str | None]:
    """Read changes to an environment, and refuse any that exec would not accept."""
    variables = field(document, name, dict)
    for key, value in variables.items():
        is_valid_name = bool(key) and "=" not in key and "\0" not in key
        is_valid_value = value is None or (isinstance(value, str) and "\0" not in value)
        if not (is_valid_name and is_valid_value):
            raise ValueError(f"{name} holds an invalid variable")
        # This raises a ValueError for a character that has no bytes.
        (key + (value or "")).encode(errors="surrogateescape")
    return variables


def _limit_from(document: object) -> Limit:
    return Limit(field(document, "name", str), field(document, "value", str), field(document, "source", str))


def _rank_document(rank: Rank) -> dict[str, object]:
    lists = {name: str(getattr(rank, name)) for name in _RANK_LISTS}
    return {**lists, "threads": rank.threads, "device": rank.device}


def _rank_from(document: object, budget: MemoryBudget) -> Rank:
    cpus, reserved, store, nodes = (ids_field(document, name, budget) for name in _RANK_LISTS)
    return Rank(field(document, "threads", int), cpus, reserved, store, nodes, field(document, "device", str))
