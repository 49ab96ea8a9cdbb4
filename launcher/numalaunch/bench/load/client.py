"""Send streamed OpenAI-style completions, and time their chunks."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from ...replicas.nginx import REPLICA_HEADER
from ..tasks import run_all, run_beside
from .answers import LONGEST_QUOTE, BadAnswer, read_start, read_stream
from .generate import Load, Prompt, Round, Sample

UNNAMED_REPLICA = "endpoint"
_LONGEST_PAGE = 4 << 20
_LONGEST_MODEL_NAME = 4096
_MOST_TOKENS = 1 << 20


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
            return response.status, await read_start(response.content, _LONGEST_PAGE)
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
        body = self._body(prompt)
        async with self.session.post(f"{self.url}/v1/completions", json=body, allow_redirects=False) as response:
            sample.replica = response.headers.get(REPLICA_HEADER, UNNAMED_REPLICA)
            if response.status != 200:
                is_page = response.content_type == "text/html"
                said = response.reason if is_page else await read_start(response.content, LONGEST_QUOTE)
                raise BadAnswer(f"HTTP {response.status}: {said}")
            await read_stream(response.content, sample, _tokens_asked(body))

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


def _tokens_asked(body: Mapping[str, object]) -> int:
    """The most tokens that a body allows. --extra-body may change or remove the length, or ask for several answers."""
    lengths = [body.get(name) for name in ("max_tokens", "max_completion_tokens", "n_predict")]
    length = max((each for each in lengths if isinstance(each, int) and each > 0), default=_MOST_TOKENS)
    copies = body.get("n")
    return min(_MOST_TOKENS, length * (copies if isinstance(copies, int) and copies > 0 else 1))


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
