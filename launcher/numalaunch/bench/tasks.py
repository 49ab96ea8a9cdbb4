"""Run coroutines together so that none is left behind: asyncio.TaskGroup needs Python 3.11."""

import asyncio
import signal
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
            is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not is_under_nohup:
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


async def run_beside(job: Awaitable[object], watcher: Awaitable[object]) -> None:
    """Run a job beside an endless watcher, which can end it by raising."""
    tasks = [asyncio.ensure_future(watcher), asyncio.ensure_future(job)]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        await _cancel(tasks)


async def _cancel(tasks: Sequence[asyncio.Future[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
