"""One thread on each core, under libgomp, LLVM's libomp or Intel's libiomp."""

from __future__ import annotations

from dataclasses import replace

from ..model.machine import Machine
from ..model.options import Options
from ..model.plan import Binding, Harm, Placement, Translation, Workload, warning
from .base import OPENMP_BINDING
from .generic import Generic

_LONGEST_VALUE = 4000  # Intel's runtime cuts a longer one


class OpenMp(Generic):
    name = "openmp"

    def workload(self, options: Options, accelerated: bool) -> Workload:
        workload = super().workload(options, accelerated)
        return replace(workload, binding=Binding(pins_threads=workload.ranks == 1))

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        counts = super().translate(placement, machine, workload, options)
        if not placement.pinned:
            return Translation({**counts.env, **self.removed(OPENMP_BINDING)})
        places = ",".join(
            f"{{{run.start}}}" + (f":{len(run)}:{run.step}" if len(run) > 1 else "")
            for run in placement.ranks[0].cpus.strides()
        )
        if len(placement.ranks) > 1:
            problem = "every rank would inherit the same OMP_PLACES; start each through numalaunch --replica I/N"
        elif len(places) > _LONGEST_VALUE:
            problem = "these CPUs are too scattered to write as OMP_PLACES; choose regular ranges with --cpus"
        else:
            env = {**counts.env, **self.removed(OPENMP_BINDING), "OMP_PLACES": places, "OMP_PROC_BIND": "close"}
            return Translation(env, "engine")
        return replace(
            counts, notes=(warning("binding-bypassed", f"threads are not pinned: {problem}", Harm.RANKS_NOT_APART),)
        )


ENGINE = OpenMp
