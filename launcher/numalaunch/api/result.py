"""What `place` and `plan` return. A later release may add fields, and keeps the meaning of these."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from ..model import plan as internal
from ..model.machine import Machine
from ..render.explain import as_document, explain


@dataclass(frozen=True)
class Rank:
    """One worker. Its sets of CPUs are empty unless the plan is pinned."""

    threads: int
    cpus: frozenset[int]
    reserved: frozenset[int]
    store: frozenset[int]
    nodes: frozenset[int]
    # The accelerator that it is near, or "".
    device: str


@dataclass(frozen=True)
class Memory:
    """A memory policy: "none", "bind", "preferred" or "interleave", and its nodes."""

    policy: str
    nodes: frozenset[int]


@dataclass(frozen=True)
class Note:
    """A message about a plan. Its code is stable, and its wording is not."""

    code: str
    level: Literal["warning", "info"]
    message: str


@dataclass(frozen=True)
class Plan:
    """Where a program runs, and what puts it there. `print` shows it as `numalaunch plan` does."""

    engine: str
    pinned: bool
    enforced_by: Literal["engine", "mask", "none"]
    # This replica's index, and the number of replicas.
    replica: tuple[int, int]
    # The CPUs that the plan could choose from, and the mask of the process.
    allowed: frozenset[int]
    affinity: frozenset[int]
    ranks: tuple[Rank, ...]
    memory: Memory
    # The variables that change. None removes one.
    env: Mapping[str, str | None]
    notes: tuple[Note, ...]
    # The words to run, which may hold secrets and so are never printed. It is empty after `place`.
    command: tuple[str, ...] = field(repr=False)
    _document: dict[str, Any] = field(repr=False, compare=False)
    _text: str = field(repr=False, compare=False)

    @property
    def warnings(self) -> tuple[Note, ...]:
        """Return the notes that `strict=True` refuses."""
        return tuple(note for note in self.notes if note.level == "warning")

    def as_dict(self) -> dict[str, Any]:
        """Return what `numalaunch plan --json` prints."""
        return copy.deepcopy(self._document)

    def __str__(self) -> str:
        return self._text


def public_plan(plan: internal.Plan, machine: Machine) -> Plan:
    """Return the launcher's own plan in the types that users may rely on."""
    return Plan(
        engine=plan.engine,
        pinned=plan.pinned,
        enforced_by=plan.enforced_by,
        replica=plan.replica,
        allowed=frozenset(plan.allowed),
        affinity=frozenset(plan.affinity),
        ranks=tuple(map(_public_rank, plan.ranks)),
        memory=Memory(plan.memory.policy, frozenset(plan.memory.nodes)),
        env=dict(plan.env),
        notes=tuple(Note(note.code, note.level, note.message) for note in plan.notes),
        command=plan.command,
        _document=as_document(plan),
        _text=explain(plan, machine),
    )


def _public_rank(rank: internal.Rank) -> Rank:
    return Rank(
        threads=rank.threads,
        cpus=frozenset(rank.cpus),
        reserved=frozenset(rank.reserved),
        store=frozenset(rank.store),
        nodes=frozenset(rank.nodes),
        device=rank.device,
    )
