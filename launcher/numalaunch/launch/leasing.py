"""Take the lease of a launch. Only a launch that asks for cores imports this."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..model.cpuset import CpuSet
from ..resolve.leasing import Demand, take_lease
from ..resolve.resolution import Resolution, resolve
from ..resolve.subject import Subject
from ..system.lease_holders import mark_this_process, sees_every_process
from ..system.leases import LeaseStore
from ..system.reader import LiveReader

# vLLM, SGLang, llama.cpp and their like, none of which can make itself a daemon.
_FOREGROUND_KINDS = ("self-binding", "masked")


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

        resolution = resolve(subject, reader, take)
        if resolution.machine.leased and _stays_in_foreground(subject):
            _keep_from_daemons(store)
        yield resolution
        on_failure.pop_all()


def _stays_in_foreground(subject: Subject) -> bool:
    """Return whether this very process becomes such an engine. A script, or a wrapper such as setsid, may fork."""
    engine = subject.engine
    has_wrappers = len(engine.program.typed) > len(engine.program.words)
    return engine.kind in _FOREGROUND_KINDS and engine.recognises(engine.program) and not has_wrappers


def _keep_from_daemons(store: LeaseStore) -> None:
    """Let the lease end with this engine. A helper such as ssh-agent would else hold it after every restart."""
    lease = store.lease_of(os.getpid()) if sees_every_process() else None
    if lease and lease.kind == "launch" and lease.owner == os.geteuid():
        with suppress(OSError):
            store.rewrite(lease._replace(session=None))
