"""Send streamed OpenAI-style completions, and time their chunks."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp

from ..replicas.nginx import REPLICA_HEADER
from .prompts import Prompt
from .samples import UNNAMED_REPLICA, Load, Round, Sample
from .tasks import run_all, run_beside

_MAX_LINE = 16 << 20
_MAX_ERROR_BODY = 2048


class Stalled(Exception):
    """`replica` is None when no answer has begun, so that nothing names it."""

    def __init__(self, replica: str | None, message: str) -> None:
        super().__init__(message)
        self.replica = replica


class _BadAnswer(Exception):
    pass


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    """Stalls are judged per stream, so only connecting has a time limit."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        headers={"Accept-Encoding": "identity", **({"Authorization": f"Bearer {api_key}"} if api_key else {})},
    )


async def get(session: aiohttp.ClientSession, url: str, seconds: float = 10) -> tuple[int | None, str]:
    """The status and the body, or None and the reason."""
    try:
        async with session.get(url, timeout=aiohttp.ClientTimeout(seconds), allow_redirects=False) as response:
            return response.status, (await response.read()).decode(errors="replace")
    except (aiohttp.ClientError, asyncio.TimeoutError) as error:
        return None, str(error) or f"no answer in {seconds:g} s"


async def first_model(session: aiohttp.ClientSession, url: str) -> str | None:
    _, body = await get(session, f"{url}/v1/models")
    try:
        return str(json.loads(body)["data"][0]["id"])
    except (ValueError, LookupError, TypeError):
        return None


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    url: str
    load: Load
    model: str | None

    async def send_round(self, prompts: Sequence[Prompt], samples: Round, on_done: Callable[[], None]) -> None:
        """Fills `samples` as it goes, so that others can watch."""
        queue = iter(prompts)
        users = [self._user(queue, samples, on_done) for _ in range(min(self.load.concurrency, len(prompts)))]
        await run_beside(run_all(users), _watch_for_stalls(samples, self.load.stall_timeout))

    async def _user(self, queue: Iterator[Prompt], samples: Round, on_done: Callable[[], None]) -> None:
        for prompt in queue:
            sample = Sample(time.monotonic())
            samples.append(sample)
            try:
                await self._complete(prompt, sample)
            except _BadAnswer as error:
                sample.error = str(error)
            except aiohttp.ClientPayloadError:
                sample.error = "the stream was cut off"
            except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
                sample.error = f"the connection failed: {error or type(error).__name__}"
            sample.ended = time.monotonic()
            on_done()

    async def _complete(self, prompt: Prompt, sample: Sample) -> None:
        url = f"{self.url}/v1/completions"
        async with self.session.post(url, json=self._body(prompt), allow_redirects=False) as response:
            sample.replica = response.headers.get(REPLICA_HEADER, UNNAMED_REPLICA)
            if response.status != 200:
                body = (await response.content.read(_MAX_ERROR_BODY)).decode(errors="replace")
                raise _BadAnswer(
                    f"HTTP {response.status}: {response.reason if response.content_type == 'text/html' else body}"
                )
            await _read_stream(response.content, sample)

    def _body(self, prompt: Prompt) -> dict[str, object]:
        body = {
            "model": self.model,
            "prompt": prompt.text,
            "max_tokens": prompt.output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.load.extra_body,
        }
        return {name: value for name, value in body.items() if value is not None}


async def _read_stream(content: aiohttp.StreamReader, sample: Sample) -> None:
    usage: dict[str, Any] = {}
    finished = False
    async for data in _events(content):
        if data == b"[DONE]":
            finished = True
            continue
        try:
            event = json.loads(data)
            if problem := event.get("error") or (event.get("object") == "error" and event):
                raise _BadAnswer(f"the stream ended in an error: {json.dumps(problem)}")
            choices = event.get("choices") or []
            if any(choice.get("text") for choice in choices):
                sample.chunk_times.append(time.monotonic())
            reasons = {choice.get("finish_reason") for choice in choices} - {None, ""}
            usage = dict(event.get("usage") or usage)
        except (ValueError, AttributeError, TypeError):
            raise _BadAnswer(f"a chunk is no completion in JSON: {data.decode(errors='replace')}") from None
        if failed := reasons & {"abort", "error"}:
            raise _BadAnswer(f"the server gave up: finish_reason is {failed.pop()}")
        finished = finished or bool(reasons)
    if not finished:
        raise _BadAnswer("the stream was cut off" if sample.chunk_times else "the answer is no stream of completions")
    tokens, prompt_tokens = usage.get("completion_tokens"), usage.get("prompt_tokens")
    if not isinstance(tokens, int) or tokens < 0:
        raise _BadAnswer("the stream has no usage figures; the server must honour stream_options.include_usage")
    sample.tokens, sample.prompt_tokens = tokens, prompt_tokens if isinstance(prompt_tokens, int) else 0


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """The data of each server-sent event, however the bytes were cut."""
    rest = b""
    while True:
        block = await content.readany()
        *lines, rest = (rest + (block or b"\n")).split(b"\n")
        if len(rest) > _MAX_LINE:
            raise _BadAnswer("a chunk has no end")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield data
        if not block:
            return


async def _watch_for_stalls(samples: Round, limit: float) -> None:
    """A request may queue for as long as others make progress. One that has begun must go on."""
    while True:
        await asyncio.sleep(min(1, limit / 4))
        now = time.monotonic()
        latest = max((max([s.started, s.ended, *s.chunk_times[-1:]]) for s in samples), default=now)
        for sample in samples:
            if not sample.ended and now - (sample.chunk_times or [latest])[-1] > limit:
                when = f"after chunk {len(sample.chunk_times)}" if sample.chunk_times else "before its first token"
                raise Stalled(sample.replica, f"a stream stalled {when}: nothing came for {limit:g} s")
