"""The host that a real search runs on: each layout is an arm of local replicas behind nginx."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

import aiohttp

from ...model.errors import LaunchError
from ...model.options import Given
from ...model.phrases import plural
from ...replicas.ports import choose_ports
from ..local_arm import launcher_prefixes
from ..memory import Room, held_by
from ..progress import Progress
from ..stage import Stage
from ..stats import summarize
from ..trial import Trial, stop
from .duels import Failed, OutOfTime
from .judging import Score
from .layouts import Candidate


@dataclass
class LocalHost:
    stage: Stage
    room: Room
    progress: Progress
    session: aiohttp.ClientSession = field(init=False)
    starts: int = 0
    began: float = field(default_factory=time.monotonic)
    loaded: dict[Candidate, Trial] = field(default_factory=dict)
    # The most memory that a worker has been seen to hold.
    worker_bytes: int = 0

    def seconds(self) -> float:
        return time.monotonic() - self.began

    def fit_together(self, first: Candidate, second: Candidate) -> bool:
        """Both fill the nodes from the first, and a worker that is bound to a full node is killed."""
        if first.job.workload.accelerated:
            return False
        nodes = self.room.nodes
        size = (self.room.size - first.need.mapped) / nodes

        def on_first_node(each: Candidate) -> float:
            known = (each.need.private + each.need.nodes * size) / each.workers
            return max(known, self.worker_bytes) * math.ceil(each.workers / nodes)

        return on_first_node(first) + on_first_node(second) < size

    async def load(self, candidates: Sequence[Candidate], seconds: float) -> None:
        self.keep_only(candidates)
        try:
            await asyncio.wait_for(self._start(candidates), None if seconds == math.inf else seconds)
        except asyncio.TimeoutError:
            raise OutOfTime from None

    async def measure(self, candidate: Candidate, batch: str, label: str) -> Score:
        trial = self.loaded[candidate]
        try:
            await trial.measure_round(batch, label, self.loaded.values())
            samples = trial.rounds.pop()
            figures = summarize([samples])
            if figures["failures"]:
                raise LaunchError(f"{plural(figures['failures'], 'request')} failed: {next(iter(figures['errors']))}")
        except LaunchError as error:
            self.keep_only([each for each in self.loaded if each is not candidate])
            raise Failed(candidate, str(error)) from None
        first, between = figures["time_to_first_token"], figures["time_between_tokens"]
        whole = fmean(sample.ended - sample.started for sample in samples)
        latencies = first["p99"] if first else whole, between["p99"] if between else 0
        return Score(figures["tokens_per_second"], *latencies, whole, figures["rounds"][0]["seconds"])

    def keep_only(self, candidates: Sequence[Candidate]) -> None:
        stop([self.loaded.pop(each) for each in list(self.loaded) if each not in candidates])

    async def _start(self, candidates: Sequence[Candidate]) -> None:
        for candidate in candidates:
            if candidate in self.loaded:
                continue
            count = len(candidate.plans)
            # --strict has judged the plans. A launch would also warn of the layout that is loaded beside this one.
            prefixes = launcher_prefixes({**candidate.flags, "strict": Given("false", "--strict")}, count)
            arm = self.stage.arm(candidate.name, prefixes, candidate.command, choose_ports(1 + count, None))
            trial = Trial(arm, self.stage.request.load, self.session, self.progress, asks_check=False)
            self.starts += 1
            try:
                await trial.prepare()
            except BaseException as error:
                stop([trial])
                if isinstance(error, LaunchError):
                    raise Failed(candidate, str(error)) from None
                raise
            self.loaded[candidate] = trial
            self.worker_bytes = max(self.worker_bytes, held_by(trial.pids.values()) // candidate.workers)
