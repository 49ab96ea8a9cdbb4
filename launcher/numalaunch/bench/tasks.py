"""Run coroutines together so that none is left behind: asyncio.TaskGroup needs Python 3.11."""

from __future__ import annotations

import asyncio
import contextlib
from asyncio.subprocess import DEVNULL, PIPE
from collections.abc import Awaitable, Iterable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


async def run_all(jobs: Iterable[Awaitable[T]]) -> list[T]:
    """The first failure cancels the rest."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await _cancel(tasks)


async def run_beside(job: Awaitable[T], *companions: Awaitable[None]) -> T:
    """Run a job beside endless companions, any of which can end it by raising."""
    main = asyncio.ensure_future(job)
    others = [asyncio.ensure_future(companion) for companion in companions]
    tasks: list[asyncio.Future[Any]] = [*others, main]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for other in others:
            if other.done():
                other.result()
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


async def _cancel(tasks: list[asyncio.Future[Any]] | list[asyncio.Task[Any]]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
