"""Run coroutines together so that none is left behind: asyncio.TaskGroup needs Python 3.11."""

import asyncio
import contextlib
import signal
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any, TypeVar

from ..model.errors import LaunchError

T = TypeVar("T")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class Interrupted(LaunchError):
    """A signal ended the run."""


def run_to_end(job: Callable[[], Awaitable[None]]) -> LaunchError | None:
    """Run the job, and return what cut it short. A signal cancels it, so that it can stop what it has started."""
    received: list[signal.Signals] = []

    async def run() -> None:
        for number in _STOP_SIGNALS:
            # Under nohup a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, interrupt, asyncio.current_task(), number)
        await job()

    def interrupt(task: asyncio.Task[object] | None, number: signal.Signals) -> None:
        if task and not received:
            received.append(number)
            task.cancel()

    try:
        asyncio.run(run())
    except LaunchError as error:
        return error
    except asyncio.CancelledError:
        number = received[0] if received else signal.SIGINT
        return Interrupted(f"interrupted by {number.name}; all that it started is stopped", 128 + number)
    return None


def in_turn(items: Sequence[T], number: int) -> list[T]:
    """Rotate the items so that each goes first in turn, and a drift in the machine's speed favours none."""
    first = number % len(items)
    return [*items[first:], *items[:first]]


async def run_all(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """Run the jobs at once. The first failure cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def run_beside(job: Awaitable[T], watcher: Awaitable[None]) -> T:
    """Run a job beside an endless watcher, which can end it by raising."""
    main, watching = asyncio.ensure_future(job), asyncio.ensure_future(watcher)
    tasks: list[asyncio.Future[Any]] = [watching, main]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        if watching.done():
            watching.result()
        return main.result()
    finally:
        await _cancel(tasks)


async def run_program(command: Sequence[str], seconds: float) -> tuple[int | None, str, str]:
    """The status, stdout and stderr of a short-lived program. The status is None if it ran out of time."""
    process = await asyncio.create_subprocess_exec(
        *command, stdin=DEVNULL, stdout=PIPE, stderr=PIPE, start_new_session=True
    )
    try:
        output, errors = await asyncio.wait_for(process.communicate(), seconds)
    except asyncio.TimeoutError:
        return None, "", f"no answer in {seconds:g} s"
    finally:
        if process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
    return process.returncode, output.decode(errors="replace"), errors.decode(errors="replace")


async def _cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
