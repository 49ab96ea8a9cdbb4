"""The host as replicas with a cpuset each will find it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..model.machine import Device, Machine
from ..model.options import Options
from ..model.plan import Note
from ..replicas.count import automatic_count
from ..resolve.planning import Job, job_for
from ..resolve.resolution import Subject
from ..system.accelerators import find_devices
from ..system.probe import probe
from ..system.reader import Reader


@dataclass(frozen=True)
class Host:
    """The machine whose cores are given out, and the devices that can be granted."""

    machine: Machine
    devices: Sequence[Device]

    @classmethod
    def read(cls, reader: Reader, options: Options) -> Host:
        # The limits on this process are not the replicas'.
        machine = replace(
            probe(reader, only=options.cpus),
            quota=None,
            core_count=None,
            memory_limit=None,
            visible_memory_limit=None,
            in_shared_pool=False,
        )
        # They get no accelerator unless one is asked for. Docker numbers devices in PCI order.
        asked = options.device not in ("auto", "cpu")
        return cls(machine, find_devices(reader, options, {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) if asked else [])

    def job(self, subject: Subject, options: Options) -> Job:
        """A cpuset is a replica's own, so it is pinned whatever the engine's variables say."""
        job = job_for(
            subject.engine, options if options.device != "auto" else replace(options, device="cpu"), self.devices
        )
        return replace(job, options=replace(job.options, pin="always", num_cpus=options.num_cpus))

    def automatic_count(self, subject: Subject) -> tuple[int, Note]:
        return automatic_count(self.machine, self.job(subject, subject.options), len(self.devices))
