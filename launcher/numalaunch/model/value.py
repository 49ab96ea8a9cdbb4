"""Frozen records for the exec path, where importing dataclasses would cost as much as starting Python."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Value:
    """Annotated names are the fields, and class attributes their defaults. mypy checks the constructor calls."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self.__dict__.update(zip(type(self).__annotations__, args, strict=False), **kwargs)

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self._fields() == other._fields()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._fields().items())})"

    def replace(self, **changes: object) -> Self:
        return type(self)(**{**self.__dict__, **changes})

    def _fields(self) -> dict[str, object]:
        return {name: getattr(self, name) for name in type(self).__annotations__}
