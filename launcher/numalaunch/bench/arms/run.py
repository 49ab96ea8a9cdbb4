"""Take one arm through its start, its warm-up and its rounds."""

from __future__ import annotations

import asyncio
import itertools
import json
from collections import Counter
from collections.abc import Awaitable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeVar

import aiohttp

from ...model.codec import plan_document
from ...model.cpuset import NO_CPUS, CpuSet
from ...model.errors import LaunchError
from ...model.phrases import plural
from ...model.redact import redact_command
from ...replicas.secrets import scrub
from ...system import launch_record
from ..load.client import Client, Stalled, first_model
from ..load.generate import Load, Prompt, Round, make_prompts
from ..results.stats import summarize
from ..results.stored import ArmResult, Inspection, ReplicaCpus, StoredFinding
from ..results.terminal import Progress, Step
from ..results.wording import printable
from ..tasks import run_all, run_beside, run_program
from .base import Arm
from .resources import move_to_cpus, replica_cpus, running_on, spare_cpus, until_idle
from .supervisor import module_command

T = TypeVar("T")
_CHECK_INTERVAL, _CHECK_TIMEOUT = "2", 120


@dataclass
class ArmRun:
    arm: Arm
    load: Load
    session: aiohttp.ClientSession
    progress: Progress
    asks_check: bool = True
    model: str | None = None
    rounds: list[Round] = field(default_factory=list)
    inspection: Inspection = field(default_factory=lambda: _not_inspected("the warm-up did not finish"))
    pids: dict[str, int] = field(default_factory=dict)
    cpus: dict[str, ReplicaCpus] = field(default_factory=dict)
    load_cpus: CpuSet = NO_CPUS

    async def prepare(self) -> None:
        await self._watched(self.arm.start(self.session, self.progress))
        self.model = self.load.model or await first_model(self.session, self.arm.url)
        with self.progress.step(f"{self.arm.name}: warming up") as step:
            await self._watched(self._warm_up(step))
        self.cpus = replica_cpus(self.pids, self.arm.cores)
        self.load_cpus = spare_cpus(self.cpus.values(), self.arm.cores)
        if self.load_cpus:
            move_to_cpus(await self.arm.proxy_pids(), self.load_cpus)

    async def measure_round(self, batch: str, label: str, loaded: Iterable[ArmRun]) -> None:
        """Send one round, once the other loaded arms are idle. Arms that get the same `batch` get the same prompts."""
        await until_idle(pid for other in loaded if other is not self for pid in other.pids.values())
        samples: Round = []
        with self.progress.step(f"{self.arm.name}: {label}", self.load.requests) as step:
            prompts = make_prompts(self.load, batch, self.load.requests)
            with running_on(self.load_cpus):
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
        """Load the arm while `check` looks at it, so that the CPU time of `check` is in no measured round."""
        samples: Round = []
        first_wave_done, checked = asyncio.Event(), asyncio.Event()

        async def keep_loaded() -> None:
            shortest = self.load.output_tokens[0]
            short = replace(self.load, output_tokens=(shortest, shortest), rate=None)
            for wave in itertools.count():
                prompts = make_prompts(short, f"warm-up {wave}", min(short.requests, short.concurrency))
                await self._send(short, prompts, samples, step)
                first_wave_done.set()
                if checked.is_set():
                    return
                samples.clear()

        def replicas_answering() -> set[str | None]:
            return {sample.replica for sample in samples if sample.chunk_times}

        async def check() -> None:
            pids = await self.arm.pids()
            self.pids = {} if isinstance(pids, str) else pids
            if isinstance(pids, str):
                self.inspection = _not_inspected(pids)
            elif self.asks_check:
                while not (first_wave_done.is_set() or replicas_answering().issuperset(pids)):
                    await asyncio.sleep(0.05)
                self.inspection = await _inspect(pids)
            checked.set()

        await run_all([check(), keep_loaded()])

    async def _send(self, load: Load, prompts: list[Prompt], samples: Round, step: Step) -> None:
        try:
            await Client(self.session, self.arm.url, load, self.model, step.advance).send_round(prompts, samples)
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
        remedy = "check --model, --extra-body, and that the lengths fit the model"
        if error.startswith(("HTTP 401", "HTTP 403")):
            remedy = "give its key with --api-key"
        logs = self.arm.log_endings(replica)
        return LaunchError(f"no request to the {self.arm.name} arm gave a token: {error}; {remedy}.{logs}")

    def _shown(self, text: str | None) -> str | None:
        """A server's words: short, on one line, and without secrets."""
        return text and " ".join(printable(scrub(text, self.arm.supervisor.secrets)).split())[:240]

    async def _watched(self, job: Awaitable[T]) -> T:
        return await run_beside(job, self.arm.supervisor.watch())


def stop_arms(runs: Iterable[ArmRun]) -> None:
    running = [run for run in runs if run.arm.supervisor.processes]
    for run in running:
        run.arm.supervisor.begin_stopping()
    for run in running:
        with run.progress.step(f"stopping the {run.arm.name} arm"):
            run.arm.supervisor.stop()


def _not_inspected(reason: str) -> Inspection:
    return {"findings": None, "not_checked": reason, "plans": {}}


async def _inspect(pids: Mapping[str, int]) -> Inspection:
    """Ask `numalaunch check` about replicas that are under load."""
    command = [*module_command("numalaunch"), "check", "--json", "--interval", _CHECK_INTERVAL]
    _, output, errors = await run_program([*command, *map(str, pids.values())], _CHECK_TIMEOUT)
    plans = {}
    for name, pid in pids.items():
        record = launch_record.find(pid)
        # A record of an ancestor would be that of the bench itself.
        if record and record.pid == pid:
            plans[name] = plan_document(record.plan)
    try:
        report = json.loads(output)
        findings = [_finding(entry, pids) for entry in report["findings"]]
    except (ValueError, LookupError, TypeError):
        return {**_not_inspected(f"check could not look: {errors.strip()[-300:]}"), "plans": plans}
    if report.get("status") == "idle" and not findings:
        return {**_not_inspected("check found the replicas idle, so it proves nothing"), "plans": plans}
    return {"findings": findings, "not_checked": None, "plans": plans}


def _finding(entry: Mapping[str, object], pids: Mapping[str, int]) -> StoredFinding:
    about = entry.get("pids")
    return {
        "code": str(entry["code"]),
        "level": str(entry["level"]),
        "message": str(entry["message"]),
        "remedy": str(entry["remedy"]),
        "replicas": [name for name, pid in pids.items() if isinstance(about, list) and pid in about],
    }
