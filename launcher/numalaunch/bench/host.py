"""The machine that a result was measured on."""

from __future__ import annotations

import platform

from ..model.cpuset import CpuSet
from ..model.machine import Machine, nodes_of
from ..system.reader import LiveReader
from .result import HostFacts


def host_facts(machine: Machine, confined: CpuSet) -> HostFacts:
    """The counts are of the CPUs that confine the servers, if any do. The topology also has the spare cores."""
    cpus = confined or machine.allowed
    return {
        "cpu": LiveReader().fields("/proc/cpuinfo").get("model name") or platform.machine(),
        "cpus": str(cpus),
        "cores": sum(not cpus.isdisjoint(core.cpus) for core in machine.cores),
        "nodes": len(machine.nodes),
        "quota": machine.quota,
        "kernel": platform.release(),
        "topology": [
            {"node": node, "cores": [str(CpuSet(core.cpus)) for core in machine.cores if core.node == node]}
            for node in nodes_of(machine.cores)
        ],
    }
