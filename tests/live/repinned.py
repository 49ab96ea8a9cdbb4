"""A repin of a made-up server."""

from dataclasses import replace

from live.samples import server
from numalaunch.live.moves import Caller, Status, plan_moves
from numalaunch.live.observation import Pages
from numalaunch.live.replan import record_after, replan
from numalaunch.model.cpuset import union


class Repinned:
    """One repin of a made-up server. Making it also proves that a second would change nothing."""

    def __init__(self, shape, *processes, launch=None, unattended=False, settles=True, **fields):
        caller = Caller.WATCHER if unattended else Caller.USER
        sample = server(shape, *processes, launch=launch, **fields)
        self.plan = replan(sample)
        self.moves = plan_moves(sample, self.plan, caller)
        self.processes = [self._moved(each) for each in processes]
        self.record = launch
        if launch and self.moves.status is not Status.TOO_FEW_CPUS:
            self.record = record_after(launch, self.plan, sample.machine)
        again = server(shape, *self.processes, launch=self.record, **fields)
        second = plan_moves(again, replan(again), caller)
        assert (second.masks, second.pages) == ({}, ()) or not settles

    def _moved(self, each):
        moved = []
        for index, thread in enumerate(each.threads):
            if mask := self.moves.masks.get(thread.tid):
                thread = replace(thread, mask=mask, cpu=list(mask)[index % len(mask)])
            moved.append(thread)
        migrated = any(move.process.pid == each.pid for move in self.moves.pages)
        return replace(each, threads=tuple(moved), pages=Pages() if migrated else each.pages)

    def cpus(self, index=0):
        return str(union(thread.mask for thread in self.processes[index].active))

    def one_each(self, index=0):
        active = self.processes[index].active
        return all(len(thread.mask) == 1 for thread in active) and len({t.mask for t in active}) == len(active)

    @property
    def limits(self):
        return " ".join(self.moves.limits)
