"""celery's worker, whose prefork pool starts many processes that all inherit one thread count.

The count is divided among them. Their number is left alone, since tasks may wait more than they compute.
"""

import math
from collections.abc import Iterator
from functools import cached_property

from ..command.program import Program
from ..model.machine import Machine
from ..model.notes import Note, info, warning
from ..model.options import Given, Options
from ..model.phrases import plural
from ..model.plan import Placement, Translation
from ..model.workload import Workload
from .celery_flags import AIRFLOW, CELERY, MOST_PLANNED, Unnumbered, WorkerPool, pools_of, starts_a_worker
from .generic import Generic

# A few processes for each CPU are usual where tasks also wait.
_FAR_TOO_MANY_FOR_A_CPU = 2


class Celery(Generic):
    name = "celery"
    programs = (CELERY, AIRFLOW)

    @classmethod
    def recognises(cls, program: Program) -> bool:
        return starts_a_worker(program)

    @cached_property
    def pools(self) -> list[WorkerPool]:
        return pools_of(self.program)

    def _processes_on(self, machine: Machine) -> int:
        return sum(pool.processes_on(machine) for pool in self.pools)

    def _has_pool_of(self, size: Unnumbered) -> bool:
        return any(pool.size is size for pool in self.pools)

    def wants_hooks(self, options: Options) -> bool:
        """Keep the counts as defaults, which yield to any that its app chooses."""
        return options.hook != "never"

    def workload(self, options: Options, accelerated: bool) -> Workload:
        """Ask for a rank for each process. A pool that nobody has sized is no reason to act without a limit."""
        workload = super().workload(options, accelerated)
        if options.ranks or not workload.ranks:
            return workload._replace(independent=workload.ranks > 1)
        if self._has_pool_of(Unnumbered.COMPUTED_BY_THE_APP):
            message = "celery's app computes the size of its pool; set --ranks to that number to divide the counts"
            return workload._replace(notes=(info("workers-unknown", message, logged=True),))
        workload = workload._replace(independent=True, notes=())
        is_one_process = [pool.size for pool in self.pools] == [1]
        is_sized = any(pool.size != pool.default_size for pool in self.pools)
        if is_one_process or not is_sized:
            return workload
        # Nothing holds a process to a share, so shares that end at a node's border would only lower the counts.
        needs_a_mask = options.replica[1] > 1 or options.cores is not None
        implied = {} if needs_a_mask else {"pin": Given("never", "celery's pool")}
        return workload._replace(kind="counted", implied=implied)

    def on_machine(self, workload: Workload, machine: Machine) -> Workload:
        """Count the processes, unless --ranks has. They share one mask, so that is never narrowed to one's cores."""
        processes = self._processes_on(machine)
        stands_for_the_pool = workload.independent and workload.ranks == 1
        if processes <= 1 or not stands_for_the_pool:
            return workload
        binding = workload.binding._replace(narrows_mask=False)
        return workload._replace(ranks=min(processes, MOST_PLANNED), binding=binding)

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        translation = super().translate(placement, machine, workload, options)
        return translation.noted(*self._crowding(placement, machine, options))

    def _crowding(self, placement: Placement, machine: Machine, options: Options) -> Iterator[Note]:
        processes = self._processes_on(machine)
        cpus = math.ceil(min(options.num_cpus or machine.quota or len(placement.affinity), len(placement.affinity)))
        if processes <= _FAR_TOO_MANY_FOR_A_CPU * cpus:
            return
        workers = len(self.pools)
        why = ""
        if workers > 1:
            why = f" in {workers} workers"
        elif self._has_pool_of(Unnumbered.EACH_CPU_OF_THE_HOST):
            why = ", one for each CPU of the host,"
        flag = "--autoscale" if any(pool.flag("autoscale") for pool in self.pools) else "--concurrency"
        yield warning(
            "too-many-processes",
            f"celery starts up to {processes} processes{why} on {plural(cpus, 'CPU')}; "
            f"if its tasks compute more than they wait, pass it {flag}={max(1, cpus // workers)}",
        )
