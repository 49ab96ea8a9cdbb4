"""Take the lease of a launch. Only a launch that asks for cores imports this."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from ..model.cpuset import CpuSet
from ..resolve.leasing import Demand, take_lease
from ..resolve.resolution import Resolution, resolve
from ..resolve.subject import Subject
from ..system.lease_holders import mark_this_process
from ..system.leases import LeaseStore
from ..system.reader import LiveReader


@contextmanager
def resolve_with_lease(subject: Subject) -> Iterator[Resolution]:
    """Plan inside a lease that this process then holds, unless planning or the block raises an exception."""
    store = LeaseStore()
    reader = LiveReader()
    with ExitStack() as on_failure:

        def take(demand: Demand) -> CpuSet:
            lease = take_lease(demand, store, reader, os.getpid())
            on_failure.callback(store.release, lease)
            mark_this_process(lease)
            return lease.cpus

        yield resolve(subject, reader, take)
        on_failure.pop_all()
