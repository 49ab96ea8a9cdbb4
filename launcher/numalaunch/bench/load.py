"""Send streamed OpenAI-style completions, and time their chunks."""

from __future__ import annotations

import asyncio
import json
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from ..replicas.nginx import REPLICA_HEADER
from .answers import LONGEST_QUOTE, BadAnswer, read_start, read_stream
from .prompts import Prompt
from .samples import UNNAMED_REPLICA, Load, Round, Sample
from .tasks import run_all, run_beside

_LONGEST_PAGE = 4 << 20
_LONGEST_MODEL_NAME = 4096
_MOST_TOKENS = 1 << 20


class Stalled(Exception):
    """`replica` is None when no answer has begun, so that nothing names it."""

    def __init__(self, replica: str | None, message: str) -> None:
        super().__init__(message)
        self.replica = replica


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    """Stalls are judged per stream, so only connecting has a time limit."""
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

    async def send_round(self, prompts: Sequence[Prompt], samples: Round, on_done: Callable[[], None]) -> None:
        """Fills `samples` as it goes, so that others can watch."""
        if rate := self.load.rate:
            began = time.monotonic()
            jobs = [self._arrive(prompt, began + at / rate, samples, on_done) for at, prompt in enumerate(prompts)]
        else:
            queue = iter(prompts)
            jobs = [self._user(queue, samples, on_done) for _ in range(min(self.load.concurrency, len(prompts)))]
        await run_beside(run_all(jobs), _watch_for_stalls(samples, self.load.stall_timeout))

    async def _user(self, queue: Iterator[Prompt], samples: Round, on_done: Callable[[], None]) -> None:
        for prompt in queue:
            await self._request(prompt, time.monotonic(), samples)
            on_done()

    async def _arrive(self, prompt: Prompt, due: float, samples: Round, on_done: Callable[[], None]) -> None:
        """Timed from when it was due, so that a late start counts as waiting."""
        await asyncio.sleep(due - time.monotonic())
        await self._request(prompt, min(due, time.monotonic()), samples)
        on_done()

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
    """--extra-body may change the length, take it away, or ask for several completions."""
    lengths = [body.get(name) for name in ("max_tokens", "max_completion_tokens", "n_predict")]
    length = max((each for each in lengths if isinstance(each, int) and each > 0), default=_MOST_TOKENS)
    copies = body.get("n")
    return min(_MOST_TOKENS, length * (copies if isinstance(copies, int) and copies > 0 else 1))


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
