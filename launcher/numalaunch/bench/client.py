"""Send streamed OpenAI-style completions, time their chunks, and believe no more than a request allows."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from ..replicas.nginx import REPLICA_HEADER
from .load import Load, Prompt, Round, Sample, tokens_asked
from .tasks import run_all, run_beside

_UNNAMED_REPLICA = "endpoint"
_LONGEST_PAGE = 4 << 20
_LONGEST_MODEL_NAME = 4096
_LONGEST_QUOTE = 2048
_LONGEST_LINE = 16 << 20
_MOST_PROMPT_TOKENS = 1 << 28
# A server may split a token's text, or add a few chunks of its own.
_CHUNKS_PER_TOKEN, _SPARE_CHUNKS = 2, 16


class BadAnswer(Exception):
    """An answer that counts as a failed request."""


class Stalled(Exception):
    """A stream went silent. `replica` is None when no answer has begun, so that nothing names it."""

    def __init__(self, replica: str | None, message: str) -> None:
        super().__init__(message)
        self.replica = replica


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    """An HTTP session in which only connecting has a time limit, since stalls are judged for each stream."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        auto_decompress=False,
        headers={"Accept-Encoding": "identity", **({"Authorization": f"Bearer {api_key}"} if api_key else {})},
    )


async def get(session: aiohttp.ClientSession, url: str, seconds: float = 10) -> tuple[int | None, str]:
    """The status and the body, or None and the reason."""
    try:
        async with session.get(url, timeout=aiohttp.ClientTimeout(seconds), allow_redirects=False) as response:
            return response.status, await _read_start(response.content, _LONGEST_PAGE)
    except (aiohttp.ClientError, HttpProcessingError, asyncio.TimeoutError) as error:
        return None, str(error) or f"no answer in {seconds:g} s"


async def first_model(session: aiohttp.ClientSession, url: str) -> str | None:
    _, body = await get(session, f"{url}/v1/models")
    try:
        name = json.loads(body)["data"][0]["id"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return name if isinstance(name, str) and len(name) <= _LONGEST_MODEL_NAME else None


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    url: str
    load: Load
    model: str | None
    on_done: Callable[[], None] = lambda: None

    async def send_round(self, prompts: Sequence[Prompt], samples: Round) -> None:
        """Send the prompts, and fill `samples` on the way, so that others can watch."""
        if rate := self.load.rate:
            began = time.monotonic()
            jobs = [self._send_at(began + index / rate, prompt, samples) for index, prompt in enumerate(prompts)]
        else:
            queue = iter(prompts)
            jobs = [self._send_each(queue, samples) for _ in range(min(self.load.concurrency, len(prompts)))]
        await run_beside(run_all(jobs), _watch_for_stalls(samples, self.load.stall_timeout))

    async def _send_each(self, queue: Iterator[Prompt], samples: Round) -> None:
        for prompt in queue:
            await self._request(prompt, time.monotonic(), samples)

    async def _send_at(self, due: float, prompt: Prompt, samples: Round) -> None:
        """Send one request, timed from when it was due, so that a late start counts as waiting."""
        await asyncio.sleep(due - time.monotonic())
        await self._request(prompt, min(due, time.monotonic()), samples)

    async def _request(self, prompt: Prompt, started: float, samples: Round) -> None:
        sample = Sample(started)
        samples.append(sample)
        try:
            await self._complete(prompt, sample)
        except BadAnswer as error:
            sample.error = str(error)
        except aiohttp.ClientPayloadError:
            sample.error = "the stream was cut off"
        except (aiohttp.ClientError, HttpProcessingError, OSError, asyncio.TimeoutError) as error:
            sample.error = f"the connection failed: {str(error) or type(error).__name__}"
        sample.ended = time.monotonic()
        self.on_done()

    async def _complete(self, prompt: Prompt, sample: Sample) -> None:
        body = self.load.body_for(prompt, self.model)
        async with self.session.post(f"{self.url}/v1/completions", json=body, allow_redirects=False) as response:
            sample.replica = response.headers.get(REPLICA_HEADER, _UNNAMED_REPLICA)
            if response.status != 200:
                is_page = response.content_type == "text/html"
                said = response.reason if is_page else await _read_start(response.content, _LONGEST_QUOTE)
                raise BadAnswer(f"HTTP {response.status}: {said}")
            await _read_stream(response.content, sample, tokens_asked(body))


async def _watch_for_stalls(samples: Round, limit: float) -> None:
    """Raise Stalled for a silent stream. A request may queue while others make progress, but once begun must go on."""
    while True:
        await asyncio.sleep(min(1, limit / 4))
        now = time.monotonic()
        moments = (moment for each in samples for moment in (each.started, each.ended, *each.chunk_times[-1:]))
        latest = max(moments, default=now)
        for sample in samples:
            silent_since = sample.chunk_times[-1] if sample.chunk_times else latest
            if not sample.ended and now - silent_since > limit:
                when = f"after chunk {len(sample.chunk_times)}" if sample.chunk_times else "before its first token"
                raise Stalled(sample.replica, f"a stream stalled {when}: nothing came for {limit:g} s")


async def _read_stream(content: aiohttp.StreamReader, sample: Sample, asked: int) -> None:
    """Fill in the sample from a stream of completions. `asked` is the most tokens that the request allows."""
    usage: dict[str, Any] = {}
    finished = False
    async for data in _events(content):
        if data == b"[DONE]":
            finished = True
            await _await_end(content)
            break
        has_text, has_ended, found = _parse(data)
        if has_text:
            sample.chunk_times.append(time.monotonic())
        if len(sample.chunk_times) > _CHUNKS_PER_TOKEN * asked + _SPARE_CHUNKS:
            raise BadAnswer("the stream goes on far beyond the tokens that were asked for; it must honour max_tokens")
        finished, usage = finished or has_ended, found or usage
    if not finished:
        raise BadAnswer("the stream was cut off" if sample.chunk_times else "the answer is no stream of completions")
    tokens, prompt_tokens = usage.get("completion_tokens"), usage.get("prompt_tokens")
    if type(tokens) is not int or tokens < 0:
        raise BadAnswer("the stream has no usage figures; the server must honour stream_options.include_usage")
    if tokens > asked:
        raise BadAnswer("the usage figures count more tokens than were asked for; the server must honour max_tokens")
    sample.tokens = tokens
    if type(prompt_tokens) is int and 0 <= prompt_tokens <= _MOST_PROMPT_TOKENS:
        sample.prompt_tokens = prompt_tokens


async def _read_start(content: aiohttp.StreamReader, most: int) -> str:
    """The start of a body that may have no end."""
    try:
        data = await content.readexactly(most)
    except asyncio.IncompleteReadError as shorter:
        data = shorter.partial
    return data.decode(errors="replace")


def _parse(data: bytes) -> tuple[bool, bool, dict[str, Any]]:
    """Whether an event has text, whether it ends the completion, and its usage figures."""
    try:
        event = json.loads(data)
        if event.get("error") or event.get("object") == "error":
            problem = event.get("error") or event
            raise BadAnswer(f"the stream ended in an error: {json.dumps(problem)[:_LONGEST_QUOTE]}")
        choices = event.get("choices") or []
        reasons = {choice.get("finish_reason") for choice in choices} - {None, ""}
        if failed := reasons & {"abort", "error"}:
            raise BadAnswer(f"the server gave up: finish_reason is {failed.pop()}")
        return any(choice.get("text") for choice in choices), bool(reasons), dict(event.get("usage") or {})
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise BadAnswer(f"a chunk is no completion in JSON: {data[:_LONGEST_QUOTE].decode(errors='replace')}") from None


async def _await_end(content: aiohttp.StreamReader) -> None:
    """Wait briefly for the body to end, since only then can the connection be used again."""
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(content.wait_eof(), 0.1)


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """The data of each server-sent event, however the bytes were cut."""
    rest = b""
    while True:
        block = await content.readany()
        *lines, rest = (rest + (block or b"\n")).split(b"\n")
        if len(rest) > _LONGEST_LINE:
            raise BadAnswer("a chunk has no end")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield data
        if not block:
            return
