"""What an argument may hold: plain literals, references to tensors and named constants. Never code."""

from __future__ import annotations

import keyword
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import msgspec


def require_dotted_name(text: str) -> None:
    """Names are the only text that is written into a script without quotes."""
    if not all(part.isascii() and part.isidentifier() and not keyword.iskeyword(part) for part in text.split(".")):
        raise ValueError(f"not a name: {text[:80]!r}")


class Ref(msgspec.Struct, frozen=True):
    """An input of the Program, or a result of an earlier call."""

    name: str = msgspec.field(name="ref")


class Symbol(msgspec.Struct, frozen=True):
    """A constant of the framework, such as `torch.float16`."""

    name: str = msgspec.field(name="symbol")

    def __post_init__(self) -> None:
        require_dotted_name(self.name)


class Slice(msgspec.Struct, frozen=True):
    """A start, a stop and a step."""

    parts: tuple[Value, ...] = msgspec.field(name="slice")


if TYPE_CHECKING:
    Value: TypeAlias = "bool | int | float | complex | str | Ref | Symbol | Slice | tuple[Value, ...] | None"
else:

    class _AcceptsAll(type):
        def __instancecheck__(cls, _: object) -> bool:
            return True

    class Value(metaclass=_AcceptsAll):
        """msgspec cannot decode that union. It hands an unknown class to `from_json`, which checks for itself."""


ELLIPSIS = Symbol("Ellipsis")


def leaves(value: Value) -> Iterator[Value]:
    if isinstance(value, tuple):
        for item in value:
            yield from leaves(item)
    elif isinstance(value, Slice):
        yield from leaves(value.parts)
    else:
        yield value


def map_leaves(value: Value, change: Callable[[Value], Value]) -> Value:
    """Change each leaf, in the order of `leaves`."""
    if isinstance(value, tuple):
        return tuple(map_leaves(item, change) for item in value)
    if isinstance(value, Slice):
        return Slice(tuple(map_leaves(part, change) for part in value.parts))
    return change(value)


def to_json(value: object) -> Any:
    """Encode the one literal that msgspec does not know."""
    if not isinstance(value, complex):
        raise TypeError(f"not a literal: {type(value).__name__}")
    return {"complex": [value.real, value.imag]}


def from_json(data: Any) -> Value:
    match data:
        case None | bool() | int() | float() | str():
            return data
        case list() | tuple():
            return tuple(from_json(item) for item in data)
        case {"ref": str(name)}:
            return Ref(name)
        case {"symbol": str(name)}:
            return Symbol(name)
        case {"slice": [start, stop, step]}:
            return Slice(tuple(map(from_json, (start, stop, step))))
        case {"complex": [int(real) | float(real), int(imag) | float(imag)]}:
            return complex(real, imag)
    raise ValueError(f"not a literal: {str(data)[:80]!r}")
