"""Read from a GGUF file's header how large the model's KV cache can grow."""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

# The model's sizes come before the tokenizer's long lists, within the first few kilobytes.
_HEADER_BYTES = 1 << 16
# The format's numbers for its types of value, with each scalar's layout as `struct` writes it.
_STRING = 8
_ARRAY = 9
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
# The widest type that llama.cpp can keep its cache in.
_BYTES_PER_NUMBER = 4


class CacheShape(NamedTuple):
    """The most that one token takes of the KV cache, and the context that the model gets by default."""

    bytes_per_token: int
    trained_tokens: int


def read_cache_shape(path: str) -> CacheShape | None:
    """Return the shape of a plain transformer's cache, or None for any other model or file."""
    try:
        with open(path, "rb") as file:
            sizes = dict(_Header(file.read(_HEADER_BYTES)).sizes())
        heads = sizes["attention.head_count"]
        head_length = sizes["embedding_length"] // heads
        key_length = sizes.get("attention.key_length", head_length)
        value_length = sizes.get("attention.value_length", head_length)
        cached_heads = sizes["block_count"] * sizes.get("attention.head_count_kv", heads)
        shape = CacheShape(cached_heads * (key_length + value_length) * _BYTES_PER_NUMBER, sizes["context_length"])
    except (OSError, KeyError, ZeroDivisionError, OverflowError, struct.error):
        return None
    keeps_other_state = any(name.startswith(("ssm.", "wkv.")) for name in sizes)
    return None if keeps_other_state or min(shape) <= 0 else shape


class _Header:
    """The keys and values at the start of a GGUF file. Reading beyond its end raises struct.error."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._offset = 0

    def sizes(self) -> Iterator[tuple[str, int]]:
        """Yield each whole number before the tokenizer's keys, by its name without the architecture."""
        magic, _version, _tensors, keys = self._read("4sIQQ")
        if magic != b"GGUF":
            return
        for _ in range(keys):
            group, _, name = self._string().partition(".")
            if group == "tokenizer":
                return
            (kind,) = self._read("I")
            value = self._value(kind)
            if isinstance(value, int):
                yield name, value

    def _value(self, kind: int) -> object:
        if kind != _ARRAY:
            return self._plain_value(kind)
        item_kind, length = self._read("IQ")
        return [self._plain_value(item_kind) for _ in range(length)]

    def _plain_value(self, kind: int) -> object:
        return self._string() if kind == _STRING else self._read(_SCALARS[kind])[0]

    def _string(self) -> str:
        (length,) = self._read("Q")
        (text,) = self._read(f"{length}s")
        return str(text, errors="replace")

    def _read(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from(f"<{layout}", self._data, self._offset)
        self._offset += struct.calcsize(f"<{layout}")
        return values
