"""Take one arm through its start, its warm-up and its rounds."""

from __future__ import annotations

import asyncio
import itertools
from collections import Counter
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, field, replace
from typing import TypeVar

import aiohttp

from ..model.cpuset import NO_CPUS, CpuSet
from ..model.errors import LaunchError
from ..model.phrases import plural
from ..model.redact import redact_command
from ..replicas.secrets import scrub
from . import seating
from .arm import Arm
from .idling import until_idle
from .inspection import inspect, not_inspected
from .load import Client, Stalled, first_model
from .progress import Progress, Step
from .prompts import Prompt, make_prompts
from .result import ArmResult, Inspection, ReplicaCpus
from .samples import Load, Round
from .stats import summarize
from .supervisor import printable
from .tasks import run_all, run_beside

T = TypeVar("T")


@dataclass
class Trial:
    arm: Arm
    load: Load
    session: aiohttp.ClientSession
    progress: Progress
    asks_check: bool = True
    model: str | None = None
    rounds: list[Round] = field(default_factory=list)
    inspection: Inspection = field(default_factory=lambda: not_inspected("the warm-up did not finish"))
    pids: dict[str, int] = field(default_factory=dict)
    cpus: dict[str, ReplicaCpus] = field(default_factory=dict)
    load_cpus: CpuSet = NO_CPUS

    async def prepare(self) -> None:
        await self._watched(self.arm.start(self.session, self.progress))
        self.model = self.load.model or await first_model(self.session, self.arm.url)
        with self.progress.step(f"{self.arm.name}: warming up") as step:
            await self._watched(self._warm_up(step))
        self.cpus = seating.observe(self.pids, self.arm.cores)
        self.load_cpus = seating.spare_cpus(self.cpus.values(), self.arm.cores)
        if self.load_cpus:
            seating.move(await self.arm.proxy_pids(), self.load_cpus)

    async def measure_round(self, batch: str, label: str, loaded: Iterable[Trial]) -> None:
        """Arms that are given the same `batch` get the same prompts."""
        await until_idle(pid for other in loaded if other is not self for pid in other.pids.values())
        samples: Round = []
        with self.progress.step(f"{self.arm.name}: {label}", self.load.requests) as step:
            prompts = make_prompts(self.load, batch, self.load.requests)
            with seating.running_on(self.load_cpus):
                await self._watched(self._send(self.load, prompts, samples, step))
            self.rounds.append(samples)
            figures = summarize([samples])
            failed = f", {plural(figures['failures'], 'request')} failed," if figures["failures"] else ""
            step.outcome = f"{figures['tokens_per_second']:.1f} tokens/s{failed}"

    def result(self) -> ArmResult:
        secrets = self.arm.supervisor.secrets
        return {
            "name": self.arm.name,
            "model": self.model and printable(scrub(self.model, secrets)),
            "commands": {name: redact_command(words) for name, words in self.arm.commands.items()},
            **summarize(self.rounds, list(self.arm.commands)),
            **self.inspection,
            "cpus": self.cpus,
            "load_cpus": str(self.load_cpus),
        }

    async def _warm_up(self, step: Step) -> None:
        """`check` looks now, under the same concurrency, so that its own CPU time is in no measured round."""
        samples: Round = []
        first_wave_done, checked = asyncio.Event(), asyncio.Event()

        async def keep_loaded() -> None:
            short = replace(self.load, output_tokens=(self.load.output_tokens[0],) * 2, rate=None)
            for wave in itertools.count():
                prompts = make_prompts(short, f"warm-up {wave}", min(short.requests, short.concurrency))
                await self._send(short, prompts, samples, step)
                first_wave_done.set()
                if checked.is_set():
                    return
                samples.clear()

        async def check() -> None:
            pids = await self.arm.pids()
            self.pids = {} if isinstance(pids, str) else pids
            if isinstance(pids, str):
                self.inspection = not_inspected(pids)
            elif self.asks_check:
                while not (first_wave_done.is_set() or {s.replica for s in samples if s.chunk_times} >= set(pids)):
                    await asyncio.sleep(0.05)
                self.inspection = await inspect(pids)
            checked.set()

        await run_all([check(), keep_loaded()])

    async def _send(self, load: Load, prompts: list[Prompt], samples: Round, step: Step) -> None:
        try:
            await Client(self.session, self.arm.url, load, self.model).send_round(prompts, samples, step.advance)
        except Stalled as stall:
            who = f"{self._shown(stall.replica)} of " if stall.replica in self.arm.commands else ""
            raise LaunchError(
                f"on {who}the {self.arm.name} arm {stall}; if the server is only slow, raise --stall-timeout."
                + self.arm.log_endings(stall.replica)
            ) from None
        for sample in samples:
            sample.error, sample.replica = self._shown(sample.error), self._shown(sample.replica)
        if self.arm.supervisor.processes and any(sample.error for sample in samples):
            # A replica's streams break a moment before its death shows, and the death is the better message.
            await asyncio.sleep(0.5)
            self.arm.supervisor.raise_if_any_ended()
        if not any(sample.tokens for sample in samples):
            raise self._nothing_served(samples)

    def _nothing_served(self, samples: Round) -> LaunchError:
        (error, replica), _ = Counter((sample.error, sample.replica) for sample in samples).most_common(1)[0]
        error = error or "the usage figures say 0 tokens"
        remedy = "give its key with --api-key" if error.startswith(("HTTP 401", "HTTP 403")) else None
        return LaunchError(
            f"no request to the {self.arm.name} arm gave a token: {error}; "
            f"{remedy or 'check --model, --extra-body, and that the lengths fit the model'}."
            + self.arm.log_endings(replica)
        )

    def _shown(self, text: str | None) -> str | None:
        """A server's words: short, on one line, and without secrets."""
        return text and " ".join(printable(scrub(text, self.arm.supervisor.secrets)).split())[:240]

    async def _watched(self, job: Awaitable[T]) -> T:
        return await run_beside(job, self.arm.supervisor.watch())


def stop(trials: Iterable[Trial]) -> None:
    running = [trial for trial in trials if trial.arm.supervisor.processes]
    for trial in running:
        trial.arm.supervisor.let_go()
    for trial in running:
        with trial.progress.step(f"stopping the {trial.arm.name} arm"):
            trial.arm.supervisor.stop()
