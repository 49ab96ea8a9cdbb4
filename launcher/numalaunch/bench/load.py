"""What the load is, the requests that it makes, and what a request leaves behind. It needs no bench extra."""

import asyncio
import json
import random
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, Protocol

MOST_TOKENS = 1 << 20
Api = Literal["completions", "chat", "embeddings"]
# Chat stands first, since its route ends in that of completions.
ROUTES: dict[Api, str] = {"chat": "/chat/completions", "completions": "/completions", "embeddings": "/embeddings"}
Piece = bytes | memoryview
_BYTES_OF_A_WRITE = 256 << 10


@dataclass(frozen=True)
class LongBody:
    """A body in small pieces, so that no connection buffers a copy of it. Bodies compare by the pieces' `digest`."""

    digest: bytes
    pieces: Sequence[Piece] = field(compare=False, repr=False)
    # Yields the JSON as a short body would have it, which is what the fingerprints of stored searches hold.
    spell_out: Callable[[], Iterator[Piece]] = field(compare=False, repr=False)

    @property
    def size(self) -> int:
        return sum(map(len, self.pieces))

    async def __aiter__(self) -> AsyncIterator[bytearray]:
        """Yield the body in blocks, and let the event loop read between them.

        A server may refuse a request and close before its body ends. One more write would fail, and lose that answer.
        """
        block = bytearray()
        for piece in self.pieces:
            if len(block) >= _BYTES_OF_A_WRITE:
                yield block
                block = bytearray()
                # After one turn of the loop, this task would still run ahead of the socket's reader.
                await asyncio.sleep(0)
                await asyncio.sleep(0)
            block += piece
        yield block


@dataclass(frozen=True)
class Call:
    """One request to send. The fingerprints of stored searches hold its repr, so a new field must stay out of that."""

    path: str
    body: bytes | LongBody | None
    # Whether the answer is a stream of completions.
    streams: bool
    method: str = "POST"
    most_tokens: int = MOST_TOKENS
    # Where the user's file has it, such as "line 3". A generated request has no place.
    place: str | None = field(default=None, compare=False, repr=False)
    headers: tuple[tuple[str, str], ...] = field(default=(), repr=False)

    @property
    def is_own(self) -> bool:
        """Tell whether it comes from the user's file, which makes its path, headers and body private."""
        return self.place is not None


class Calls(Protocol):
    """Numbered requests, which need not all be in memory."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Call: ...


@dataclass(frozen=True)
class Load:
    """The requests of a run. With a `rate` they leave on a schedule, and `concurrency` is only the warm-up's.

    The user's `own` requests take the place of generated ones.
    """

    requests: int = 48
    concurrency: int = 32
    prompt_words: int = 32
    output_tokens: tuple[int, int] = (32, 96)
    rounds: int = 3
    seed: int = 0
    stall_timeout: float = 120
    rate: float | None = None
    model: str | None = None
    extra_body: Mapping[str, object] = field(default_factory=dict)
    api: Api = "completions"
    own: Calls = ()
    max_latency: float | None = None

    def stored(self) -> dict[str, object]:
        """Return the load for a result, without the fields that may hold a secret."""
        shown = {name: value for name, value in vars(self).items() if name not in ("model", "extra_body", "own")}
        return shown | {"api": None if self.own else self.api, "own_requests": len(self.own)}


@dataclass
class Sample:
    """One request. Times are monotonic seconds, and `tokens` stays 0 unless its answer `counts_tokens`."""

    started: float
    ended: float = 0
    replica: str | None = None
    chunk_times: list[float] = field(default_factory=list)
    tokens: int = 0
    prompt_tokens: int = 0
    error: str | None = None
    counts_tokens: bool = False
    is_short: bool = False


Round = list[Sample]


# Common enough to be one token each in the usual vocabularies.
_WORDS = """
time year people way day man thing woman life child world school state family student group country problem hand
part place case week company system program question work government number night point home water memory mother
area money story fact month lot right study book eye job word business issue side kind head house service friend
father power hour game line end member law car city community name president team minute idea body information
back parent face level office door health person art war history party result change morning reason research girl
moment air teacher force education foot boy age policy process music market sense nation plan college interest
death experience effect use class control care field development role effort rate heart show leader light voice
""".split()  # noqa: SIM905


def warm_up_calls(load: Load, model: str | None, wave: int) -> list[Call]:
    """Return one wave of a warm-up: the shortest requests, or the user's last ones, which the rounds reach last."""
    count = min(load.requests, load.concurrency)
    shortest = load.output_tokens[0]
    short = replace(load, output_tokens=(shortest, shortest), requests=count)
    return round_calls(short, model, f"warm-up {wave}", -1)


def round_calls(load: Load, model: str | None, batch: str, number: int) -> list[Call]:
    """Return a round's requests, which are the same for every arm.

    They are the `number`th run of the user's own, or have generated prompts that are new in each batch.
    """
    if load.own:
        return _run_of(load.own, number * load.requests, load.requests)
    words = random.Random(f"{load.seed}/{batch}")
    calls = []
    for length in _output_lengths(load):
        prompt = " ".join(words.choices(_WORDS, k=load.prompt_words))
        calls.append(_generated(load, model, prompt, length))
    return calls


def _run_of(own: Calls, first: int, count: int) -> list[Call]:
    """Return `count` requests from `first` on, starting over at the end. One that repeats is made only once."""
    indexes = [index % len(own) for index in range(first, first + count)]
    made = {index: own[index] for index in set(indexes)}
    return [made[index] for index in indexes]


def _output_lengths(load: Load) -> list[int]:
    """Return lengths that cover their range evenly, in the same order in every round.

    With one length for all, a replica's batch ends in a single step. least_conn then gives that replica every waiting
    request, and the others idle.
    """
    least, most = load.output_tokens
    lengths = [round(least + (most - least) * (index + 0.5) / load.requests) for index in range(load.requests)]
    random.Random(load.seed).shuffle(lengths)
    return lengths


def _generated(load: Load, model: str | None, text: str, length: int) -> Call:
    """Return the request for one prompt. A field that --extra-body sets to null is left out."""
    streamed = {"stream": True, "stream_options": {"include_usage": True}}
    generating = {"max_tokens": length, "ignore_eos": True, "temperature": 0, **streamed}
    by_api: dict[Api, dict[str, object]] = {
        "completions": {"prompt": text, **generating},
        "chat": {"messages": [{"role": "user", "content": text}], **generating},
        "embeddings": {"input": text},
    }
    fields = {"model": model, **by_api[load.api], **load.extra_body}
    body = {name: value for name, value in fields.items() if value is not None}
    return Call(ROUTES[load.api], json.dumps(body).encode(), bool(body.get("stream")), most_tokens=_tokens_asked(body))


def _tokens_asked(body: Mapping[str, object]) -> int:
    """Return the most tokens that a body allows. --extra-body may change the length, or ask for several answers."""
    lengths = [body.get(name) for name in ("max_tokens", "max_completion_tokens", "n_predict")]
    length = max((each for each in lengths if isinstance(each, int) and each > 0), default=MOST_TOKENS)
    copies = body.get("n")
    if isinstance(copies, int) and copies > 0:
        length *= copies
    return min(MOST_TOKENS, length)
