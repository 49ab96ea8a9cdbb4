"""What the load is, and what one request and one round of it leave behind."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

UNNAMED_REPLICA = "endpoint"


@dataclass(frozen=True)
class Load:
    """With a `rate`, requests leave on a schedule, and `concurrency` is only the warm-up's."""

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
        """Without the fields that may hold a secret."""
        return {name: value for name, value in vars(self).items() if name not in ("model", "extra_body")}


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
