"""Values as people type them. Each parser raises a ValueError that says what to write instead."""

import re
from collections.abc import Callable, Mapping
from typing import Literal, get_args

from .cpuset import MAX_ID, CpuSet
from .phrases import nearest

DeviceKind = Literal["auto", "cpu", "cuda", "rocm", "ascend"]
PinMode = Literal["auto", "always", "never", "node"]
# So many cores, the fraction A/B of them, or one for each CPU of the quota.
CoreRequest = int | tuple[int, int] | Literal["auto"]
DEVICE_KINDS = get_args(DeviceKind)
PIN_MODES = get_args(PinMode)
_MOST_DIGITS = 20  # enough for any 64-bit number
_TRUTH = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}
_QUOTES = ('""', "''", "\u201c\u201d", "\u2018\u2019")
_DASHES = dict.fromkeys(map(ord, "\u2010\u2011\u2012\u2013\u2014\u2212"), "-")


def clean(text: str) -> str:
    """Drop the spaces, byte-order mark, carriage return and quotes that editors and env files leave."""
    text = text.strip("\ufeff\u200b").strip()
    while len(text) >= 2 and text[0] + text[-1] in _QUOTES:
        text = text[1:-1].strip()
    return text


def name_of(text: str) -> str:
    """Return one spelling for `Mem_Policy`, `mem policy` and `mem-policy`."""
    return "-".join(clean(text).lower().replace("_", " ").split())


def natural(text: str) -> int | None:
    """Read a plain decimal number of a sane length, or return None."""
    is_number = text.isascii() and text.isdigit() and len(text) <= _MOST_DIGITS
    return int(text) if is_number else None


def decimal(text: str) -> float:
    """Read a plain number with at most one point, or return 0 for anything else."""
    return float(text) if natural(text.replace(".", "", 1)) is not None else 0.0


def whole(least: int, most: int = MAX_ID, what: str = "a whole number") -> Callable[[str], int]:
    """Return a parser for a whole number within these bounds."""

    def parse(text: str) -> int:
        number = natural(text.removeprefix("+").removesuffix(".0"))
        if number is None or not least <= number <= most:
            raise ValueError(f"write {what} from {least} to {most}")
        return number

    return parse


def amount(least: float, most: float, what: str, units: Mapping[str, int]) -> Callable[[str], float]:
    """Return a parser for a number above 0. It may end in one of the `units`, each with how many of it make 1."""

    def parse(text: str) -> float:
        unit = next(filter(text.endswith, units), "")
        number = decimal(text.removesuffix(unit).strip()) / units.get(unit, 1)
        if not least <= number <= most:
            raise ValueError(f"write {what} from {least:g} to {most:g}")
        return number

    return parse


cpu_budget = amount(0.001, MAX_ID, "a CPU count, such as 4, 3.5 or 3500m,", {"m": 1000, "M": 1000})


def choice(*names: str, **aliases: str) -> Callable[[str], str]:
    """Return a parser for one of these names, in which only letters and digits count."""
    spellings = {_letters(name): name for name in names} | aliases

    def parse(text: str) -> str:
        word = _letters(text)
        if word not in spellings:
            raise ValueError(f"the nearest valid value is {nearest(word, names)}; choose from {', '.join(names)}")
        return spellings[word]

    return parse


def _letters(text: str) -> str:
    return "".join(letter for letter in text.lower() if letter.isalnum())


def switch(text: str) -> bool:
    if text.lower() not in _TRUTH:
        raise ValueError("write true or false")
    return _TRUTH[text.lower()]


def is_true(text: str) -> bool:
    return _TRUTH.get(clean(text).lower(), False)


def pin(text: str) -> str:
    if text.lower() in _TRUTH:
        return "always" if switch(text) else "never"
    return choice(*PIN_MODES)(text)


def id_list(text: str) -> CpuSet:
    ids = CpuSet.parse(text.translate(_DASHES).removeprefix("[").removesuffix("]"))
    if not ids:
        raise ValueError("name at least one id, such as 0 or 0-3")
    return ids


def replica(text: str) -> tuple[int, int] | str:
    if text.lower() == "auto":
        return "auto"
    first, _, second = text.partition("/")
    index = natural(first.strip())
    count = natural(second.strip())
    if index is None or count is None or not 0 < count <= MAX_ID:
        raise ValueError("write I/N, such as 0/2 for the first of two, or auto")
    if index >= count:
        raise ValueError(f"replicas count from 0, so the last is {count - 1}/{count}")
    return index, count


def cores(text: str) -> CoreRequest:
    """Parse a request for cores of a server's own."""
    if text.lower() == "auto":
        return "auto"
    first, slash, second = text.partition("/")
    try:
        count = whole(1)(first.strip())
        parts = whole(1)(second.strip()) if slash else None
    except ValueError:
        raise ValueError("write a number of whole cores such as 8, a fraction such as 1/2, or auto") from None
    if parts is None:
        return count
    if count > parts:
        raise ValueError(f"a fraction cannot be more than all the cores, which is {parts}/{parts}")
    return count, parts


def assignments(text: str) -> dict[str, str]:
    pairs = [word.partition("=") for word in text.replace(",", " ").split()]
    if not all(name and value for name, _, value in pairs):
        raise ValueError("write NAME=VALUE, with commas between several")
    return {name: value for name, _, value in pairs}


def store_cores(text: str) -> int | str:
    if text.lower() == "half":
        return "half"
    try:
        return whole(0)(text)
    except ValueError as error:
        raise ValueError(f"{error}, or half") from None


def device(text: str) -> str | tuple[str, ...]:
    if ":" not in text:
        try:
            return choice(*DEVICE_KINDS, nvidia="cuda", hip="rocm", npu="ascend")(text)
        except ValueError as error:
            raise ValueError(f"{error}, or PCI addresses such as 0000:81:00.0") from None
    return tuple(pci_address(word) for word in text.replace(",", " ").split())


def pci_address(text: str) -> str:
    """Return the sysfs form of `81:00.0`, or of nvidia-smi's `00000000:81:00.0`."""
    match = re.fullmatch(r"(?:([0-9a-f]+):)?([0-9a-f]+):([0-9a-f]+)\.([0-9a-f]+)", text.lower())
    if not match:
        raise ValueError("write PCI addresses such as 0000:81:00.0, separated by commas")
    return "{:04x}:{:02x}:{:02x}.{:x}".format(*(int(field, 16) for field in match.groups("0")))
