"""Ray: it gives each task a thread count while OMP_NUM_THREADS is unset, so it is told only how many CPUs it has."""

from __future__ import annotations

import json
from dataclasses import replace

from ..command.program import Program
from ..model.cpuset import MAX_ID
from ..model.machine import Machine
from ..model.options import Options
from ..model.plan import Binding, Placement, Plan, Rank, Threads, Translation, Workload
from .base import Engine
from .thread_notes import cpus_of_a_rank

_RESOURCES = "RAY_OVERRIDE_RESOURCES"


class Ray(Engine):
    name = "ray"
    programs = ("ray", "ray.scripts.scripts")
    # These are Ray Serve's. The --port of `ray start` is the cluster's own.
    listens_on_loopback = True
    port_flags = host_flags = ()
    host_variable = "RAY_SERVE_DEFAULT_HTTP_HOST"
    health_path = "/-/healthz"

    @classmethod
    def recognises(cls, program: Program) -> bool:
        return program.name in cls.programs and not {"start", "symmetric-run"}.isdisjoint(program.words[1:6])

    @classmethod
    def is_imported_by(cls, script: str) -> bool:
        """Such a program starts a node of its own unless it finds one. Ray Serve's `serve` command is one of them."""
        statements = (line.replace(",", " ").split() for line in script.replace(";", "\n").split("\n") if "ray" in line)
        modules = (
            module
            for keyword, *words in filter(None, statements)
            for module in {"import": words, "from": words[:1] if "import" in words else []}.get(keyword, [])
        )
        return any(module.partition(".")[0] == "ray" for module in modules)

    def workload(self, options: Options, accelerated: bool) -> Workload:
        """Beside a GPU too, its tasks may want every CPU and any node's memory."""
        return replace(
            self.plain_workload(options.ranks or 1),
            binding=Binding(uses_all_devices=True),
            threads=Threads(wanted=MAX_ID),
        )

    def translate(self, placement: Placement, machine: Machine, workload: Workload, options: Options) -> Translation:
        """It counts the host's CPUs, SMT siblings included, and sees no mask and no cpuset of cgroup v2."""
        # The variable would beat a count in the command or the program.
        text = self.script_and_arguments()
        if "num-cpus" in text or "num_cpus" in text or self.is_set("RAY_USE_MULTIPROCESSING_CPU_COUNT"):
            return Translation()
        cpus = cpus_of_a_rank(placement, machine, options)
        if not self.is_set(_RESOURCES):
            return Translation({_RESOURCES: f'{{"CPU": {cpus}}}'})
        try:
            return Translation({_RESOURCES: json.dumps({"CPU": cpus, **json.loads(self.env[_RESOURCES])})})
        except (ValueError, TypeError, RecursionError):  # Ray itself reports it
            return Translation()

    def describe_threads(self, plan: Plan, rank: Rank, workload: Workload) -> str:
        return ""


ENGINE = Ray
