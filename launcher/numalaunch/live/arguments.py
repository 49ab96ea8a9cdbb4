"""What check and repin are asked, checked before anything is sampled."""

from ..model import parsers
from ..model.phrases import nearest
from .findings import CODES, Code

_LARGEST_PORT = 65535

pid = parsers.whole(1, 1 << 22, "a process id")
interval = parsers.amount(0.1, 3600, "a number of seconds", {"s": 1})


def address(text: str) -> tuple[str, int]:
    host, _, digits = text.removeprefix("http://").removesuffix("/metrics").rpartition(":")
    host, port = host.removeprefix("[").removesuffix("]"), parsers.natural(digits)
    labels_fit = ":" in host or all(0 < len(label) < 64 for label in (host or "none").removesuffix(".").split("."))
    if (
        port is None
        or port > _LARGEST_PORT
        or not (host.isascii() and labels_fit)
        or (host.endswith(":") and "[" not in text)
    ):
        raise ValueError("write a port such as 9477 for loopback, or 0.0.0.0:9477 or [::]:9477 for every address")
    return host or "127.0.0.1", port


def codes(text: str) -> tuple[Code, ...]:
    names = [parsers.name_of(word) for word in text.split(",") if word.strip()]
    unknown = [name for name in names if name not in CODES]
    if unknown or not names:
        raise ValueError(f"the nearest finding is {nearest([*unknown, ''][0], CODES)}; choose from {', '.join(CODES)}")
    return tuple(code for code in CODES if code in names)
