"""The servers of a real search: each layout is an arm of local replicas behind nginx."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean

import aiohttp

from ...model.errors import LaunchError
from ...model.options import Given
from ...model.phrases import plural
from ..arms.local import ArmBuilder, launcher_prefixes
from ..arms.ports import choose_ports
from ..arms.resources import FreeMemory, held_by
from ..arms.run import ArmRun, stop_arms
from ..load.client import open_session
from ..results.stats import summarize
from ..results.terminal import Progress
from .layouts import Candidate
from .trials import LayoutFailed, OutOfTime, Score


@dataclass
class LocalServers:
    builder: ArmBuilder
    memory: FreeMemory
    progress: Progress
    session: aiohttp.ClientSession = field(init=False)
    starts: int = 0
    began: float = field(default_factory=time.monotonic)
    loaded: dict[Candidate, ArmRun] = field(default_factory=dict)
    # The most memory that a worker has been seen to hold.
    worker_bytes: int = 0

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def fit_together(self, first: Candidate, second: Candidate) -> bool:
        """Whether both can be loaded at once. Both fill the first node, and a worker bound to a full node is killed."""
        if first.job.workload.accelerated:
            return False
        nodes = self.memory.nodes
        size = (self.memory.size - first.need.mapped) / nodes

        def on_first_node(each: Candidate) -> float:
            known = (each.need.private + each.need.nodes * size) / each.workers
            return max(known, self.worker_bytes) * math.ceil(each.workers / nodes)

        return on_first_node(first) + on_first_node(second) < size

    async def load(self, candidates: Sequence[Candidate], seconds: float) -> None:
        self._keep_only(candidates)
        try:
            await asyncio.wait_for(self._start(candidates), None if seconds == math.inf else seconds)
        except asyncio.TimeoutError:
            raise OutOfTime from None

    async def measure(self, candidate: Candidate, batch: str, label: str) -> Score:
        run = self.loaded[candidate]
        try:
            await run.measure_round(batch, label, self.loaded.values())
            samples = run.rounds.pop()
            figures = summarize([samples])
            if figures["failures"]:
                raise LaunchError(f"{plural(figures['failures'], 'request')} failed: {next(iter(figures['errors']))}")
        except LaunchError as error:
            self._keep_only([each for each in self.loaded if each is not candidate])
            raise LayoutFailed(candidate, str(error)) from None
        first, between = figures["time_to_first_token"], figures["time_between_tokens"]
        whole = fmean(sample.ended - sample.started for sample in samples)
        return Score(
            tokens_per_second=figures["tokens_per_second"],
            first_token=first["p99"] if first else whole,
            between_tokens=between["p99"] if between else 0,
            request_seconds=whole,
            seconds=figures["rounds"][0]["seconds"],
        )

    @contextlib.asynccontextmanager
    async def opened(self, api_key: str | None) -> AsyncIterator[None]:
        """Open the HTTP session, and stop every layout at the end."""
        async with open_session(api_key) as self.session:
            try:
                yield
            finally:
                self._keep_only([])

    def _keep_only(self, candidates: Sequence[Candidate]) -> None:
        stop_arms([self.loaded.pop(each) for each in list(self.loaded) if each not in candidates])

    async def _start(self, candidates: Sequence[Candidate]) -> None:
        for candidate in candidates:
            if candidate in self.loaded:
                continue
            count = len(candidate.plans)
            # --strict has judged the plans. A launch would also warn of the layout that is loaded beside this one.
            prefixes = launcher_prefixes({**candidate.flags, "strict": Given("false", "--strict")}, count)
            arm = self.builder.build(candidate.name, prefixes, candidate.command, choose_ports(1 + count, None))
            run = ArmRun(arm, self.builder.request.load, self.session, self.progress, asks_check=False)
            self.starts += 1
            try:
                await run.prepare()
            except BaseException as error:
                stop_arms([run])
                if isinstance(error, LaunchError):
                    raise LayoutFailed(candidate, str(error)) from None
                raise
            self.loaded[candidate] = run
            self.worker_bytes = max(self.worker_bytes, held_by(run.pids.values()) // candidate.workers)
