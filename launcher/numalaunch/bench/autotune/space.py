"""The layouts that are worth trying, as lines: each varies one choice of a layout, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

from ...model.machine import nodes_of
from .layouts import Candidate, Layout, LayoutPlanner

Line = Callable[[Layout], Iterable[Layout]]
_RANKS = (1, 2, 4, 8)
_PARTS_OF_A_SHARE = (0.25, 0.5)


class Space:
    """The lines of a search, in the order of how much they usually matter. What the user has set is not varied."""

    def __init__(self, planner: LayoutPlanner, fixed_replicas: bool) -> None:
        self.planner, self.plain, self._fixed_replicas = planner, planner.plain, fixed_replicas
        job, cores = self.plain.job, self.plain.plans[0].cores
        given = job.options.filled_from(job.workload.implied).given
        self._nodes = len(nodes_of(cores)) if self.plain.plans[0].pinned else 1
        limit = job.options.num_cpus or planner.machine.quota or len(cores)
        self._cores = max(1, min(len(cores), int(limit)))
        self._siblings = max((len(core.cpus) for core in cores), default=1)
        self._ranks = [self.plain.layout.ranks]
        if planner.varies_ranks and "ranks" not in planner.flags:
            self._ranks = sorted({*_RANKS, self._nodes})
        self.lines: dict[str, Line] = {}
        # Replicas of a server on accelerators would all use the same devices.
        if not fixed_replicas and not job.workload.accelerated:
            self.lines["replicas"] = self._sizes
        if len(self._ranks) > 1:
            self.lines["ranks"] = self._splits
        if self._siblings > 1 and "threads-per-core" not in given:
            self.lines["threads a core"] = self._widths
        if "reserve" not in given:
            self.lines["reserve"] = self._reserves
        if job.engine:
            for name, values in job.engine.switches.items():
                if not job.engine.is_set(name):
                    self.lines[name] = partial(_switched, name, values)
        if self._nodes > 1 and "span" not in given:
            self.lines["span"] = lambda layout: (replace(layout, span=span) for span in (None, "all"))

    def along(self, line: Line, origin: Candidate) -> list[Candidate]:
        """The distinct candidates of a line through `origin`, which is among them."""
        found = list(dict.fromkeys(filter(None, map(self.planner.candidate, line(origin.layout)))))
        return found if origin in found else [origin, *found]

    def every(self) -> Iterator[Candidate]:
        """All that the lines lead to, nearest to the plain plan first. A large host has thousands."""
        layouts, found = [self.plain.layout], {self.plain}
        yield self.plain
        for origin in layouts:
            for layout in (layout for line in self.lines.values() for layout in line(origin)):
                if layout not in layouts and (candidate := self.planner.candidate(layout)):
                    layouts.append(layout)
                    if candidate not in found:
                        found.add(candidate)
                        yield candidate

    def _sizes(self, layout: Layout) -> Iterator[Layout]:
        """Ever more workers on ever fewer cores each. Where replicas do not fit, fewer of more ranks may."""
        workers_of_a_rank = max(1, self.plain.workers // (self.plain.layout.replicas * self.plain.layout.ranks))
        for count in sorted({*self._worker_counts(), layout.replicas * layout.ranks * workers_of_a_rank}):
            total = count // workers_of_a_rank
            splits = (
                replace(layout, replicas=total // ranks, ranks=ranks)
                for ranks in self._ranks
                if layout.ranks <= ranks <= total
            )
            if fitting := next(filter(self.planner.candidate, splits), None):
                yield fitting

    def _worker_counts(self) -> list[int]:
        """Counts that divide the nodes evenly, or leave at most an eighth of each idle. Each is far from the last."""
        each = max(1, self._cores // self._nodes)
        even = [count for count in range(1, self._nodes) if self._nodes % count == 0]
        even += [self._nodes * count for count in range(1, each + 1) if 8 * (each % count) <= each]
        counts = [1]
        for count in even:
            if count >= 2 * counts[-1] or count in (self._nodes, even[-1]):
                counts.append(count)
        return counts

    def _splits(self, layout: Layout) -> Iterator[Layout]:
        """The same workers, in fewer replicas of more ranks."""
        for ranks in self._ranks:
            replicas = layout.replicas if self._fixed_replicas else max(1, layout.replicas * layout.ranks // ranks)
            yield replace(layout, replicas=replicas, ranks=ranks)

    def _widths(self, layout: Layout) -> Iterator[Layout]:
        widths = [width for width in (1, 2, 4, 8) if width <= self._siblings]
        usual = 4 if self._siblings >= 4 else 1
        return (replace(layout, threads_per_core=None if width == usual else width) for width in widths)

    def _reserves(self, layout: Layout) -> list[Layout]:
        """Ever fewer cores that compute: a rank that waits for memory can be faster on half its share."""
        layouts = [replace(layout, reserve=reserve) for reserve in (None, 0, *_PARTS_OF_A_SHARE)]
        threads = {each: found.threads for each in layouts if (found := self.planner.candidate(each))}
        return sorted(threads, key=lambda each: -threads[each])


def _switched(name: str, values: Iterable[str], layout: Layout) -> Iterator[Layout]:
    others = tuple(pair for pair in layout.switches if pair[0] != name)
    yield replace(layout, switches=others)
    for value in values:
        yield replace(layout, switches=tuple(sorted((*others, (name, value)))))
