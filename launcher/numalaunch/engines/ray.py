"""Ray: it gives each task a thread count while OMP_NUM_THREADS is unset, so it is told only how many CPUs it has."""

import json
import re

from ..command.program import Program
from ..model.cpuset import MAX_ID
from ..model.machine import Machine
from ..model.options import Options
from ..model.patterns import lazy_pattern
from ..model.plan import Placement, Plan, Rank, Translation
from ..model.workload import Binding, Threads, Workload
from .base import Engine
from .serving import Serving
from .thread_notes import cpus_of_a_rank

_RESOURCES = "RAY_OVERRIDE_RESOURCES"
# `from ray.serve import x`, or `import os, ray`, at the start of a statement.
_IMPORT = lazy_pattern(
    r"(^|;)[ \t]*(from[ \t]+ray\b[\w.]*[ \t]+import|import[ \t]([\w. \t,]*,)?[ \t]*ray)\b", re.MULTILINE
)


class Ray(Engine):
    name = "ray"
    programs = ("ray", "ray.scripts.scripts")
    # These are Ray Serve's. The --port of `ray start` is the cluster's own.
    serving = Serving(
        listens_on_loopback=True,
        port_flags=(),
        host_flags=(),
        host_variable="RAY_SERVE_DEFAULT_HTTP_HOST",
        health_path="/-/healthz",
    )

    @classmethod
    def recognises(cls, program: Program) -> bool:
        return program.name in cls.programs and not {"start", "symmetric-run"}.isdisjoint(program.words[1:6])

    @classmethod
    def is_imported_by(cls, script: str) -> bool:
        """Return whether a program imports Ray, as `serve` does.

        It then starts a node of its own unless it finds one.
        """
        return bool(_IMPORT.search(script))

    def workload(self, options: Options, accelerated: bool) -> Workload:
        """Ask for every CPU, which its tasks may want beside a GPU too."""
        return self.plain_workload(options.ranks or 1)._replace(
            binding=Binding(uses_all_devices=True, narrows_mask=True, may_compute_anywhere=accelerated),
            threads=Threads(wanted=0 if accelerated else MAX_ID),
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        """Tell it its CPUs, SMT siblings included. By itself it sees no mask, and no cpuset of cgroup v2."""
        # The variable would beat a count in the command or the program.
        text = self.scripts.text
        if "num-cpus" in text or "num_cpus" in text or self.is_set("RAY_USE_MULTIPROCESSING_CPU_COUNT"):
            return Translation()
        cpus = cpus_of_a_rank(placement, machine, options)
        try:
            own = json.loads(self.env[_RESOURCES]) if self.is_set(_RESOURCES) else {}
            return Translation({_RESOURCES: json.dumps({"CPU": cpus, **own})})
        except (ValueError, TypeError, RecursionError):  # Ray itself reports it
            return Translation()

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        return ""
