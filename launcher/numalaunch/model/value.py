"""Frozen records for the exec path, where importing dataclasses would cost as much as starting Python."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, ClassVar

    from typing_extensions import Self, dataclass_transform
else:

    def dataclass_transform(**_):
        return lambda cls: cls


@dataclass_transform(frozen_default=True)
class Value:
    """Annotated names are the fields, and class attributes their defaults. A subclass adds to its parent's."""

    _known: ClassVar[dict[str, None]] = {}
    _required: ClassVar[set[str]] = set()

    def __init_subclass__(cls) -> None:
        cls._known = dict.fromkeys([*cls._known, *cls.__annotations__])
        cls._required = cls._required | cls.__annotations__.keys() - vars(cls)

    def __init__(self, *args: object, **kwargs: object) -> None:
        given = self.__dict__
        given.update(zip(self._known, args, strict=False), **kwargs)
        if len(given) < len(args) + len(kwargs):
            raise TypeError(f"{type(self).__name__} got too many values, or two for one field")
        if not self._required <= given.keys() <= self._known.keys():
            unknown, missing = sorted(given.keys() - self._known), sorted(self._required - given.keys())
            raise TypeError(f"{type(self).__name__} has no field {unknown}" if unknown else f"{missing} must be given")

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"{type(self).__name__} is frozen")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, type(self)) and self.fields() == other.fields()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.fields().items())})"

    def replace(self, **changes: object) -> Self:
        return type(self)(**{**self.__dict__, **changes})

    def fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._known}
