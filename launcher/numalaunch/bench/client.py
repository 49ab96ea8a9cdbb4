"""Send requests, time their answers, and believe no more than a request allows."""

import asyncio
import contextlib
import json
import re
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import aiohttp
from aiohttp.http_exceptions import HttpProcessingError

from ..replicas.nginx import REPLICA_HEADER
from .load import MOST_TOKENS, ROUTES, Call, Load, LongBody, Round, Sample
from .tasks import run_all, run_beside

_UNNAMED_REPLICA = "endpoint"
_LONGEST_PAGE = 4 << 20
_LONGEST_MODEL_NAME = 4096
_LONGEST_QUOTE = 2048
_LONGEST_LINE = 16 << 20
_LONGEST_ANSWER = 256 << 20
_MOST_PROMPT_TOKENS = 1 << 28
_TEXT_FIELDS = ("content", "reasoning_content", "reasoning", "tool_calls")
NO_USAGE = "the stream has no usage figures; the server must honour stream_options.include_usage"
# A server may split a token's text, or add a few chunks of its own.
_CHUNKS_PER_TOKEN = 2
_SPARE_CHUNKS = 16
_API_BASE = re.compile(r"/v\d\w*(/openai)?$")


class BadAnswer(Exception):
    """An answer that counts as a failed request. `quote` holds the server's words, which may repeat the request's."""

    def __init__(self, message: str, quote: str = "") -> None:
        super().__init__(message)
        self.quote = quote[:_LONGEST_QUOTE]


class Stalled(Exception):
    """A stream went silent. `replica` is None when no answer has begun, so that nothing names it."""

    def __init__(self, replica: str | None, message: str) -> None:
        super().__init__(message)
        self.replica = replica


def open_session(api_key: str | None) -> aiohttp.ClientSession:
    """Open an HTTP session in which only connecting has a time limit, since stalls are judged for each stream.

    No connection is used twice: llama-server closes one after a stream, unannounced, which fails the next request.
    """
    headers = {"Accept-Encoding": "identity"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        auto_decompress=False,
        headers=headers,
    )


def address(url: str, path: str, is_own: bool = False) -> str:
    """Return where a request goes. `url` may be a server's root, a prefix, an API's base such as /v1, or a route.

    An API's route goes below the base. A path of the user's goes below `url`, without repeating what that ends in.
    """
    root = urlsplit(url)._replace(path="").geturl()
    given = url.removeprefix(root)
    base = next((given.removesuffix(route) for route in ROUTES.values() if given.endswith(route)), given)
    if is_own:
        return root + _without_overlap(base, path) + path
    named_a_route = base != given
    if named_a_route or _API_BASE.search(base):
        return root + base + path
    return root + base + "/v1" + path


def _without_overlap(base: str, path: str) -> str:
    """Return `base` without the last segments that `path` begins with."""
    for at in range(len(base)):
        if re.match(re.escape(base[at:]) + r"(/|\?|$)", path):
            return base[:at]
    return base


async def get(session: aiohttp.ClientSession, url: str, seconds: float = 10) -> tuple[int | None, str]:
    """Fetch a page, and return its status and body, or None and the reason why there is no answer."""
    try:
        async with session.get(url, timeout=aiohttp.ClientTimeout(seconds), allow_redirects=False) as response:
            return response.status, (await _read_start(response.content, _LONGEST_PAGE)).decode(errors="replace")
    except (aiohttp.ClientError, HttpProcessingError, asyncio.TimeoutError) as error:
        return None, str(error) or f"no answer in {seconds:g} s"


async def first_model(session: aiohttp.ClientSession, url: str) -> str | None:
    _, body = await get(session, address(url, "/models"))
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
    on_done: Callable[[], None] = lambda: None

    async def send_round(self, calls: Sequence[Call], samples: Round) -> None:
        """Send the requests, and fill `samples` on the way, so that others can watch."""
        if rate := self.load.rate:
            began = time.monotonic()
            jobs = [self._send_at(began + index / rate, call, samples) for index, call in enumerate(calls)]
        else:
            queue = iter(calls)
            jobs = [self._send_each(queue, samples) for _ in range(min(self.load.concurrency, len(calls)))]
        await run_beside(run_all(jobs), _watch_for_stalls(samples, self.load.stall_timeout))

    async def _send_each(self, queue: Iterator[Call], samples: Round) -> None:
        for call in queue:
            await self._request(call, time.monotonic(), samples)

    async def _send_at(self, due: float, call: Call, samples: Round) -> None:
        """Send one request, timed from when it was due, so that a late start counts as waiting."""
        await asyncio.sleep(due - time.monotonic())
        await self._request(call, min(due, time.monotonic()), samples)

    async def _request(self, call: Call, started: float, samples: Round) -> None:
        sample = Sample(started)
        samples.append(sample)
        try:
            await self._exchange(call, sample)
        except BadAnswer as error:
            sample.error = _failure_text(error, call)
        sample.ended = time.monotonic()
        self.on_done()

    async def _exchange(self, call: Call, sample: Sample) -> None:
        url = address(self.url, call.path, call.is_own)
        headers = dict(call.headers)
        if "content-type" not in map(str.lower, headers):
            headers["Content-Type"] = "application/json"
        if isinstance(call.body, LongBody):
            headers["Content-Length"] = str(call.body.size)  # not every server takes a chunked request
        try:
            sent = self.session.request(call.method, url, data=call.body, headers=headers, allow_redirects=False)
            async with sent as response:
                sample.replica = response.headers.get(REPLICA_HEADER, _UNNAMED_REPLICA)
                if not 200 <= response.status < 300:
                    raise await _refusal(response, call)
                if call.streams:
                    await _read_stream(response.content, sample, call)
                else:
                    await _read_whole(response.content, sample, call)
        except aiohttp.ClientPayloadError:
            raise BadAnswer("the answer was cut off") from None
        except (aiohttp.ClientError, HttpProcessingError, OSError, asyncio.TimeoutError) as error:
            raise BadAnswer("the connection failed", str(error) or type(error).__name__) from None


async def _refusal(response: aiohttp.ClientResponse, call: Call) -> BadAnswer:
    """Describe an answer whose status is not 2xx. Only a generated request's path is named."""
    message = f"HTTP {response.status}"
    if response.status in (404, 405) and not call.is_own:
        message += f" at {response.url.path}"
    said = await _read_start(response.content, _LONGEST_QUOTE)
    if response.content_type == "text/html":
        return BadAnswer(message, response.reason or "")
    return BadAnswer(message, _quote(said))


def _failure_text(error: BadAnswer, call: Call) -> str:
    """Word a failure for the result. The server's words may repeat the request, so the user's own gets its place."""
    if call.is_own:
        return f"{error} for {call.place}"
    if error.quote:
        return f"{error}: {error.quote}"
    return str(error)


def _quote(data: bytes) -> str:
    return data[:_LONGEST_QUOTE].decode(errors="replace")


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


async def _read_stream(content: aiohttp.StreamReader, sample: Sample, call: Call) -> None:
    """Fill in the sample from a stream of completions."""
    usage: dict[str, Any] = {}
    endings: set[str] = set()
    async for data in _events(content):
        if data == b"[DONE]":
            endings.add("done")
            await _await_end(content)
            break
        chunk = _parse(data)
        if chunk.has_text:
            sample.chunk_times.append(time.monotonic())
        if len(sample.chunk_times) > _CHUNKS_PER_TOKEN * call.most_tokens + _SPARE_CHUNKS:
            raise BadAnswer("the stream goes on far beyond the tokens that were asked for; it must honour max_tokens")
        endings |= chunk.finish_reasons
        usage = chunk.usage or usage
    has_content = usage or sample.chunk_times or endings - {"done"}
    if not endings or not has_content:
        raise BadAnswer("the stream was cut off" if sample.chunk_times else "the answer is no stream of completions")
    sample.is_short = "stop" in endings and call.most_tokens < MOST_TOKENS
    if usage:
        _count(sample, call, usage.get("completion_tokens"), usage.get("prompt_tokens"))


async def _read_whole(content: aiohttp.StreamReader, sample: Sample, call: Call) -> None:
    """Fill in the sample from an answer in one piece. The answer to the user's own request need not be JSON."""
    data = await _read_start(content, _LONGEST_ANSWER)
    if len(data) == _LONGEST_ANSWER:
        raise BadAnswer(f"the answer is over {_LONGEST_ANSWER >> 20} MiB")
    try:
        answer = {**json.loads(data)}
    except (ValueError, TypeError, RecursionError):
        answer = {}
    has_result = call.is_own or answer.get("data") or answer.get("choices")
    if answer.get("error") or not has_result:
        raise BadAnswer("the answer holds no result", _quote(data))
    usage = answer["usage"] if isinstance(answer.get("usage"), dict) else {}
    # vLLM counts 0 output tokens for an embedding, which has none to count.
    tokens = usage.get("completion_tokens") or usage.get("output_tokens")
    if tokens:
        _count(sample, call, tokens, usage.get("prompt_tokens") or usage.get("input_tokens"))


def _count(sample: Sample, call: Call, tokens: object, prompt_tokens: object) -> None:
    """Take an answer's usage figures into its sample, if they can be true."""
    if type(tokens) is not int or tokens < 0:
        raise BadAnswer(NO_USAGE)
    if tokens > call.most_tokens:
        raise BadAnswer("the usage figures count more tokens than were asked for; the server must honour max_tokens")
    sample.tokens = tokens
    sample.counts_tokens = True
    sample.is_short = tokens < call.most_tokens < MOST_TOKENS
    if type(prompt_tokens) is int and 0 <= prompt_tokens <= _MOST_PROMPT_TOKENS:
        sample.prompt_tokens = prompt_tokens


async def _read_start(content: aiohttp.StreamReader, most: int) -> bytes:
    """Read the start of a body that may have no end."""
    try:
        return await content.readexactly(most)
    except asyncio.IncompleteReadError as shorter:
        return shorter.partial


class _Chunk(NamedTuple):
    """What one event of a stream holds."""

    has_text: bool
    finish_reasons: set[str]
    usage: dict[str, Any]


def _parse(data: bytes) -> _Chunk:
    """Read an event of a stream, and raise BadAnswer if it is an error or no completion."""
    try:
        event = json.loads(data)
        if event.get("error") or event.get("object") == "error":
            raise BadAnswer("the stream ended in an error", json.dumps(event.get("error") or event))
        choices = event.get("choices") or []
        reasons = {choice.get("finish_reason") for choice in choices} - {None, ""}
        if failed := reasons & {"abort", "error"}:
            raise BadAnswer(f"the server gave up: finish_reason is {failed.pop()}")
        return _Chunk(any(map(_has_text, choices)), reasons, dict(event.get("usage") or {}))
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise BadAnswer("a chunk is no completion in JSON", _quote(data)) from None


def _has_text(choice: dict[str, Any]) -> bool:
    if choice.get("text"):
        return True
    delta = choice.get("delta") or {}
    return any(delta.get(name) for name in _TEXT_FIELDS)


async def _await_end(content: aiohttp.StreamReader) -> None:
    """Wait briefly for the body to end, or nginx would drop its connection to the replica."""
    with contextlib.suppress(asyncio.TimeoutError):
        await asyncio.wait_for(content.wait_eof(), 0.1)


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[bytes]:
    """Yield the data of each server-sent event, however the bytes were cut."""
    rest = b""
    while True:
        block = await content.readany()
        rest += block or b"\n"  # the end of the body also ends its last line
        *lines, rest = rest.split(b"\n")
        if len(rest) > _LONGEST_LINE:
            raise BadAnswer("a chunk has no end")
        for line in lines:
            if line.startswith(b"data:") and (data := line[5:].strip()):
                yield data
        if not block:
            return
