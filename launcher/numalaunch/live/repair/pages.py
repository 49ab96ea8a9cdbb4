"""Which pages must follow a process's threads. Pure."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ...model.cpuset import CpuSet
from ..observation import Server
from ..phrases import nodes_named
from ..processes import Process
from ..rules.drift import home_nodes

# Under a policy that cannot be changed, a few new pages always land on the old node.
_WORTH_MOVING_BYTES = 4 << 20
_WORTH_MOVING_SHARE = 0.01


@dataclass(frozen=True)
class PageMove:
    process: Process
    source: CpuSet
    target: CpuSet
    size: int


def page_move(server: Server, process: Process, masks: Mapping[int, CpuSet], limits: list[str]) -> Iterator[PageMove]:
    threads = tuple(replace(thread, mask=masks.get(thread.tid, thread.mask)) for thread in process.threads)
    home = home_nodes(server, replace(process, threads=threads))
    if not process.pages or not home:
        return
    pages, usable = process.pages, home & server.machine.usable_nodes
    target = usable & server.named_nodes or usable
    far = {node: size for node, size in pages.movable.items() if node not in home}
    if sum(far.values()) >= max(_WORTH_MOVING_BYTES, _WORTH_MOVING_SHARE * sum(pages.movable.values())):
        if target:
            yield PageMove(process, CpuSet(far), target, sum(far.values()))
        else:
            limits.append(f"cannot move the pages of process {process.pid}: its cpuset.mems lacks {nodes_named(home)}")
    if target and pages.policy_nodes and pages.policy_nodes.isdisjoint(home):
        limits.append(
            f"cannot change the memory policy of process {process.pid}: its new pages will still come from"
            f" {nodes_named(pages.policy_nodes)} until it is restarted"
        )
