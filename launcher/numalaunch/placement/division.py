"""The planner's own result: the machine divided among the ranks of all replicas."""

from collections.abc import Sequence
from typing import NamedTuple

from ..model.cpuset import CpuSet
from ..model.notes import Note
from ..model.plan import Rank
from .shares import Cores


class Division(NamedTuple):
    pinned: bool
    # The cores that were divided: the allowed ones, less isolated ones and, under --pin node, those of other nodes.
    cores: Cores
    # A rank for each share, replica by replica.
    shares: tuple[Rank, ...]
    # When pinned, the whole cores of each share.
    share_cores: Sequence[Cores] = ()
    # Under --pin node, the nodes of each replica.
    replica_nodes: Sequence[CpuSet] = ()
    # The mask for the user's own bind list. The shares are then those of one replica, whichever it is.
    own_mask: CpuSet | None = None
    notes: tuple[Note, ...] = ()
