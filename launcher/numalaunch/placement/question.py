"""What the planner is asked, and the facts that follow from that alone."""

from collections.abc import Sequence

from ..model.cpuset import MAX_ID
from ..model.errors import LaunchError
from ..model.machine import Device, Machine
from ..model.options import Options
from ..model.phrases import plural
from ..model.workload import Workload
from .evidence import keeps_every_cpu, keeps_whole_mask
from .shares import cores_within


class Question:
    """A workload and its options on one machine. It raises LaunchError if they leave nothing to divide."""

    def __init__(self, machine: Machine, workload: Workload, options: Options, devices: Sequence[Device]) -> None:
        self.keeps_every_cpu = keeps_every_cpu(machine, workload, options)
        self.keeps_whole_mask = keeps_whole_mask(machine, workload, options)
        if self.keeps_every_cpu:
            workload = workload._replace(memory=workload.memory._replace(follows_threads=True))
        self.machine = machine
        self.workload = workload
        self.options = options
        self.devices = devices

        self.allowed = machine.allowed & options.cpus if options.cpus else machine.allowed
        if not self.allowed:
            raise LaunchError(
                f"{options.given['cpus']} has none of the allowed CPUs, {machine.allowed.brief()}; "
                "name some of those, or leave it out"
            )
        self.allowed_cores = cores_within(machine.cores, self.allowed)

        self.replicas = options.replica[1]
        self.share_count = self.replicas * workload.ranks
        if self.share_count > MAX_ID:
            raise LaunchError(f"{options.given['replica']} makes over {MAX_ID} ranks in all; lower it")

    @property
    def why_shared(self) -> str:
        """Say why others probably run on these CPUs too and would pin to the same ones, or return ""."""
        quota = self.machine.quota
        if self.options.num_cpus:
            return f"the CPU budget is {self.options.given['num-cpus']}"
        if quota and quota < len(self.allowed):
            return f"the quota of {quota:g} is below the {len(self.allowed)} allowed CPUs"
        if quota and self.machine.in_shared_pool and "cpus" not in self.options.given:
            return "this pod is not Guaranteed, and other pods run on its CPUs"
        if self.machine.core_count:
            return f"the system reports {plural(self.machine.core_count, 'core')} but no layout"
        return ""
