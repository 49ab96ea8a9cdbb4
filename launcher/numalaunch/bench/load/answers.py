"""Read a server's streamed answer, and believe no more of it than the request allows."""

from __future__ import annotations

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator
from typing import Any

import aiohttp

from .generate import Sample

LONGEST_QUOTE = 2048
_LONGEST_LINE = 16 << 20
_MOST_PROMPT_TOKENS = 1 << 28
# A server may split a token's text, or add a few chunks of its own.
_CHUNKS_PER_TOKEN, _SPARE_CHUNKS = 2, 16


class BadAnswer(Exception):
    pass


async def read_stream(content: aiohttp.StreamReader, sample: Sample, asked: int) -> None:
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


async def read_start(content: aiohttp.StreamReader, most: int) -> str:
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
            raise BadAnswer(f"the stream ended in an error: {json.dumps(problem)[:LONGEST_QUOTE]}")
        choices = event.get("choices") or []
        reasons = {choice.get("finish_reason") for choice in choices} - {None, ""}
        if failed := reasons & {"abort", "error"}:
            raise BadAnswer(f"the server gave up: finish_reason is {failed.pop()}")
        return any(choice.get("text") for choice in choices), bool(reasons), dict(event.get("usage") or {})
    except (ValueError, AttributeError, TypeError, RecursionError):
        raise BadAnswer(f"a chunk is no completion in JSON: {data[:LONGEST_QUOTE].decode(errors='replace')}") from None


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
