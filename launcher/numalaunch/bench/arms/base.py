"""An arm is one way to run the replicas. Here it is started, warmed up, measured and stopped."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean

import aiohttp

from ...live.check import check
from ...model.codec import plan_document
from ...model.cpuset import NO_CPUS, CpuSet
from ...model.errors import LaunchError
from ...model.machine import Machine
from ...model.phrases import plural
from ...model.redact import redact_command, redact_text
from ...replicas.secrets import scrub, secrets_in
from ...system import launch_record
from ..client import NO_USAGE, Client, Stalled, address, first_model, get, open_session
from ..load import Call, Load, Round, round_calls, warm_up_calls
from ..request import Request
from ..results.stats import summarize
from ..results.stored import ArmResult, Inspection, Output, ReplicaCpus, StoredFinding, host_facts
from ..results.terminal import Progress, Step
from ..results.wording import UNITS, printable, rate
from ..tasks import run_all, run_beside, run_to_end
from .resources import OtherWork, move_to_cpus, replica_cpus, running_on, spare_cpus, until_idle
from .supervisor import Supervisor

NGINX = "nginx"
_CHECK_SECONDS = 2
_IDLE_LOOK_SECONDS = 0.5
_NO_SUCH_PAGE = (301, 302, 307, 308, 401, 403, 404, 405, 501)
_NOT_READY = ("HTTP 502", "HTTP 503", "HTTP 504", "the connection failed")


class Testbed:
    """What the arms of one `bench` or `autotune` share. They all run on the CPUs `confined`, unless that is empty."""

    session: aiohttp.ClientSession

    def __init__(
        self, request: Request, output: Output, key: str | None, machine: Machine | None, confined: CpuSet = NO_CPUS
    ) -> None:
        self.request = request
        self.output = output
        self._key = key
        self.machine = machine
        self.confined = confined
        self.host = host_facts(machine, confined) if machine else None
        self.progress = Progress(quiet="quiet" in request.flags)
        self.loaded: list[Arm] = []
        # Each batch's number, so that every arm gets the same of the user's requests for it.
        self.batches: dict[str, int] = {}

    def run(self, job: Callable[[], Awaitable[None]]) -> LaunchError | None:
        """Run a job that uses arms, stop them all however it ends, and return what cut it short."""

        async def in_session() -> None:
            async with open_session(self._key) as self.session:
                try:
                    await job()
                finally:
                    self.stop(self.loaded)

        with self.progress.shown():
            return run_to_end(in_session)

    def stop(self, arms: Sequence[Arm]) -> None:
        """Stop these arms, all at the same time."""
        running = [arm for arm in arms if arm.supervisor.processes]
        self.loaded = [arm for arm in self.loaded if arm not in arms]
        for arm in running:
            arm.supervisor.begin_stopping()
        for arm in running:
            with self.progress.step(f"stopping the {arm.name} arm"):
                arm.supervisor.wait_until_stopped()


class Arm:
    """An endpoint that already runs. Subclasses start their own: `commands` has each replica's, by name."""

    why_no_pids = "bench did not start this endpoint; run numalaunch check where it runs"
    # The first of these that exists tells whether a replica is ready.
    health_paths: Sequence[str] = ()

    def __init__(
        self, bed: Testbed, name: str, url: str, commands: dict[str, list[str]], env: Mapping[str, str]
    ) -> None:
        self.bed = bed
        self.name = name
        self.url = url
        self.commands = commands
        self.load = bed.request.load
        key = ["--api-key", bed.request.api_key] if bed.request.api_key else []
        secrets = secrets_in([*commands.values(), key], env)
        self.supervisor = Supervisor(name, bed.output.logs, env, secrets, bed.confined)
        self.model = self.load.model
        self.rounds: list[Round] = []
        self.inspection = _not_inspected("the warm-up did not finish")
        # Each replica's PID and nginx's, which `start` fills in if this machine shows them all.
        self.pids: dict[str, int] = {}
        self.proxies: list[int] = []
        self.cpus: dict[str, ReplicaCpus] = {}
        self.load_cpus = NO_CPUS
        # The hashes of the user's own requests that the arm has got.
        self.seen: set[int] = set()
        # For each round: the requests that the arm had got before, and the share of its CPUs that other work took.
        self.repeated: list[int] = []
        self.other_work: list[float] = []

    async def start(self) -> None:
        status, text = await get(self.bed.session, address(self.url, "/models"), seconds=30)
        if status is None:
            why = printable(text)[:240]
            raise LaunchError(f"{redact_text(self.url)} from --url does not answer: {why}; start the server first")

    async def prepare(self, asks_check: bool) -> None:
        """Start the arm, warm it up, and keep nginx and the load off its cores."""
        self.bed.loaded.append(self)
        await run_beside(self.start(), self.supervisor.watch())
        if not (self.model or self.load.own):
            self.model = await first_model(self.bed.session, self.url)
        if not self.pids:
            # The servers' work cannot be told from that of others here, so look while they have none.
            other_work = self._watch_other_work()
            await asyncio.sleep(_IDLE_LOOK_SECONDS)
            self.other_work.append(other_work.share())
        with self.bed.progress.step(f"{self.name}: warming up") as step:
            await run_beside(self._warm_up(step, asks_check), self.supervisor.watch())
        cores = self.bed.machine.cores if self.bed.machine else ()
        self.cpus = replica_cpus(self.pids, cores)
        self.load_cpus = spare_cpus(self.cpus.values(), cores)
        if self.load_cpus:
            move_to_cpus(self.proxies, self.load_cpus)

    async def measure_round(self, batch: str, label: str) -> None:
        """Send one round, once the other loaded arms are idle. Arms that get the same `batch` get the same load."""
        await until_idle(pid for other in self.bed.loaded if other is not self for pid in other.pids.values())
        samples: Round = []
        with self.bed.progress.step(f"{self.name}: {label}", self.load.requests) as step:
            number = self.bed.batches.setdefault(batch, len(self.bed.batches))
            calls = round_calls(self.load, self.model, batch, number)
            self.repeated.append(self._count_repeats(calls))
            other_work = self._watch_other_work()
            with running_on(self.load_cpus):
                await run_beside(self._send(self.load, calls, samples, step), self.supervisor.watch())
            if self.pids:
                self.other_work.append(other_work.share())
            self.rounds.append(samples)
            step.outcome = _round_outcome(samples)

    def _count_repeats(self, calls: Sequence[Call]) -> int:
        """Count the user's own requests among these that the arm will not see for the first time."""
        if not self.load.own:
            return 0
        new = set(map(hash, calls)) - self.seen
        return len(calls) - len(new)

    def _watch_other_work(self) -> OtherWork:
        """Watch the servers' cores. nginx and this process count as ours only where they share those."""
        own = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        cpus = self.bed.machine.allowed if self.bed.machine else own
        servers = [pid for arm in self.bed.loaded for pid in arm.pids.values()]
        helpers = [] if self.load_cpus else [os.getpid(), *self.proxies]
        return OtherWork((cpu for cpu in cpus if cpu not in self.load_cpus), [*servers, *helpers])

    def result(self) -> ArmResult:
        return {
            "name": self.name,
            "model": printable(scrub(self.model, self.supervisor.secrets)) if self.model else self.model,
            "commands": {name: redact_command(words) for name, words in self.commands.items()},
            **summarize(self.rounds, list(self.commands)),
            "repeated_requests": sum(self.repeated),
            "other_work": fmean(self.other_work),
            **self.inspection,
            "cpus": self.cpus,
            "load_cpus": str(self.load_cpus),
        }

    async def healthy(self, url: str) -> bool:
        """Ask the first health page that exists. A service that has none is ready once it takes up a request."""
        for path in self.health_paths:
            status, _ = await get(self.bed.session, url + path)
            if status not in _NO_SUCH_PAGE or self.bed.request.health_path:
                return status == 200
        samples: Round = []
        calls = warm_up_calls(self.load, self.model, -1)[:1]
        self._close_logs()
        with contextlib.suppress(Stalled):  # the warm-up will report it
            await Client(self.bed.session, url, self.load).send_round(calls, samples)
        return not (samples[0].error or "").startswith(_NOT_READY)

    def _close_logs(self) -> None:
        """End the logs before the user's own requests are sent. A server may print a body, and nginx a path."""
        if not self.load.own:
            return
        for name, process in self.supervisor.processes.items():
            if name in self.commands or name == NGINX:
                process.close_log()

    async def wait_until(self, name: str, ready: Callable[[], Awaitable[bool]]) -> None:
        """Wait until the process of that name is ready, and show the last line of its log meanwhile."""
        process = self.supervisor.processes[name]
        timeout = self.bed.request.start_timeout
        deadline = time.monotonic() + timeout
        pause = 0.02
        with self.bed.progress.step(f"starting {process.label}") as step:
            while not await ready():
                if time.monotonic() > deadline:
                    raise LaunchError(
                        f"{process.label} was not healthy after {timeout:g} s; raise --start-timeout, or "
                        f"check its port and health path. {process.log_ending()}"
                    )
                step.detail("".join(process.tail(1)))
                pause = min(1, pause * 1.2)
                await asyncio.sleep(pause)

    async def _warm_up(self, step: Step, asks_check: bool) -> None:
        """Load the arm while `check` looks at it, so that the CPU time of `check` is in no measured round."""
        samples: Round = []
        first_wave_done = asyncio.Event()
        checked = asyncio.Event()
        unpaced = replace(self.load, rate=None)

        async def keep_loaded() -> None:
            self._close_logs()
            for wave in itertools.count():
                await self._send(unpaced, warm_up_calls(self.load, self.model, wave), samples, step)
                first_wave_done.set()
                if checked.is_set():
                    return
                samples.clear()

        def is_under_load() -> bool:
            answering = {sample.replica for sample in samples if sample.chunk_times or sample.ended}
            return first_wave_done.is_set() or answering.issuperset(self.pids)

        async def inspect() -> None:
            if not self.pids:
                self.inspection = _not_inspected(self.why_no_pids)
            elif asks_check:
                while not is_under_load():
                    await asyncio.sleep(0.05)
                self.inspection = await asyncio.to_thread(_inspect, self.pids)
            checked.set()

        await run_all([inspect(), keep_loaded()])

    async def _send(self, load: Load, calls: list[Call], samples: Round, step: Step) -> None:
        """Send the requests into `samples`, and raise if the arm stalls, dies or serves none of them."""
        if load.own:
            self.seen.update(map(hash, calls))
        try:
            await Client(self.bed.session, self.url, load, step.advance).send_round(calls, samples)
        except Stalled as stall:
            who = f"{self._shown(stall.replica)} of " if stall.replica in self.commands else ""
            raise LaunchError(
                f"on {who}the {self.name} arm {stall}; if the server is only slow, raise --stall-timeout."
                + self._log_endings(stall.replica)
            ) from None
        must_count = not load.own and any(sample.counts_tokens for sample in samples)
        for sample in samples:
            if must_count and not (sample.counts_tokens or sample.error):
                sample.error = NO_USAGE
            sample.error = self._shown(sample.error)
            sample.replica = self._shown(sample.replica)
        if self.supervisor.processes and any(sample.error for sample in samples):
            # A replica's streams break a moment before its death shows, and the death is the better message.
            await asyncio.sleep(0.5)
            self.supervisor.raise_if_any_ended()
        if must_count:
            served_some = any(sample.tokens for sample in samples)
        else:
            served_some = any(not sample.error for sample in samples)
        if not served_some:
            raise self._nothing_served(samples)

    def _nothing_served(self, samples: Round) -> LaunchError:
        """Return the error for a round in which every request failed, worded for its most common failure."""
        failures = Counter((sample.error, sample.replica) for sample in samples)
        (error, replica), _ = failures.most_common(1)[0]
        error = error or "the usage figures say 0 tokens"
        remedy = "check --api, --model, --extra-body, and that the lengths fit the model"
        if self.load.own:
            remedy = "send that request by hand to see the answer, which is left out since it may repeat the body"
        if error.startswith(("HTTP 401", "HTTP 403")):
            remedy = "give its key with --api-key"
        logs = self._log_endings(replica)
        return LaunchError(f"no request to the {self.name} arm was served: {error}; {remedy}.{logs}")

    def _shown(self, text: str | None) -> str | None:
        """Return a server's words cut short, on one line, and without secrets."""
        if text is None:
            return None
        return " ".join(printable(scrub(text, self.supervisor.secrets)).split())[:240]

    def _log_endings(self, replica: str | None) -> str:
        """Return the end of the log of the replica at fault, or of all that could be."""
        processes = self.supervisor.processes
        names = [replica] if replica in processes else [*self.commands, NGINX]
        return "".join(f"\n{processes[name].log_ending()}" for name in names if name in processes)


def loopback(port: int) -> str:
    return f"http://127.0.0.1:{port}"


def _round_outcome(samples: Round) -> str:
    figures = summarize([samples])
    measure = figures["measure"]
    outcome = f"{rate(figures[measure])} {UNITS[measure]}"
    if figures["failures"]:
        outcome += f", {plural(figures['failures'], 'request')} failed,"
    return outcome


def _not_inspected(reason: str, plans: Mapping[str, object] = {}) -> Inspection:
    return {"findings": None, "not_checked": reason, "plans": dict(plans)}


def _inspect(pids: Mapping[str, int]) -> Inspection:
    """Run `check` on replicas that are under load."""
    plans = {}
    try:
        for name, pid in pids.items():
            if record := launch_record.record_of(pid):
                plans[name] = plan_document(record.plan)
        report = check(list(pids.values()), _CHECK_SECONDS)
    except LaunchError as error:
        return _not_inspected(f"check could not look: {error}", plans)
    if report.status == "idle":
        return _not_inspected("check found the replicas idle, so it proves nothing", plans)
    findings: list[StoredFinding] = [
        {
            "code": finding.code,
            "level": "warning",
            "message": finding.message,
            "remedy": finding.remedy,
            "replicas": [name for name, pid in pids.items() if pid in finding.pids],
        }
        for finding in report.findings
    ]
    return {"findings": findings, "not_checked": None, "plans": plans}
