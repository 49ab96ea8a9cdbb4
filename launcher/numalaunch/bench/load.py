"""What the load is, the prompts that it makes, and what a request leaves behind. It needs no bench extra."""

from __future__ import annotations

import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

MOST_TOKENS = 1 << 20


@dataclass(frozen=True)
class Load:
    """The requests of a run. With a `rate` they leave on a schedule, and `concurrency` is only the warm-up's."""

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

    def stored(self) -> dict[str, object]:
        """The load for a result, without the fields that may hold a secret."""
        return {name: value for name, value in vars(self).items() if name not in ("model", "extra_body")}

    def body_for(self, prompt: Prompt, model: str | None) -> dict[str, object]:
        """The JSON of one request. A field that --extra-body sets to null is left out."""
        body = {
            "model": model,
            "prompt": prompt.text,
            "max_tokens": prompt.output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self.extra_body,
        }
        return {name: value for name, value in body.items() if value is not None}


@dataclass
class Sample:
    """One request. Times are monotonic seconds, and `tokens` stays 0 unless it succeeds."""

    started: float
    ended: float = 0
    replica: str | None = None
    chunk_times: list[float] = field(default_factory=list)
    tokens: int = 0
    prompt_tokens: int = 0
    error: str | None = None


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


class Prompt(NamedTuple):
    text: str
    output_tokens: int


def make_prompts(load: Load, batch: str, count: int) -> list[Prompt]:
    """Seeded prompts: the same for every arm, and new in each batch, so that a prefix cache cannot help.

    Lengths cover their range evenly, in the same order in every round. With one length for all, a replica's batch ends
    in a single step. least_conn then gives that replica every waiting request, and the others idle.
    """
    least, most = load.output_tokens
    lengths = [round(least + (most - least) * (index + 0.5) / count) for index in range(count)]
    random.Random(load.seed).shuffle(lengths)
    words = random.Random(f"{load.seed}/{batch}")
    return [Prompt(" ".join(words.choices(_WORDS, k=load.prompt_words)), length) for length in lengths]


def tokens_asked(body: Mapping[str, object]) -> int:
    """The most tokens that a body allows. --extra-body may change or remove the length, or ask for several answers."""
    lengths = [body.get(name) for name in ("max_tokens", "max_completion_tokens", "n_predict")]
    length = max((each for each in lengths if isinstance(each, int) and each > 0), default=MOST_TOKENS)
    copies = body.get("n")
    return min(MOST_TOKENS, length * (copies if isinstance(copies, int) and copies > 0 else 1))
