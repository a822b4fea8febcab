"""Where the operands of a call came from, for a call that fails while a function is traced.

No graph exists then, and no call has been recorded. But each symbolic tensor still knows the op that made it.
"""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple, Sequence

from .protocol import MadeDescription

_MOST_TENSORS = 300


class Maker(NamedTuple):
    """A tensor's form, and the op that made it."""

    shape: Sequence[int | None]
    dtype: str
    op: str | None  # None for an input of the function
    location: str | None
    operands: Sequence[Any]


def describe(operands: Iterable[Any], maker_of: Callable[[Any], Maker | None]) -> list[MadeDescription]:
    """Return the operands, and then their ancestors, the nearest first. `maker_of` gives None for what is no tensor."""
    found: list[tuple[Any, Maker]] = []
    numbers: dict[int, int] = {}

    def number_of(tensor: Any) -> int | None:
        if id(tensor) not in numbers and len(found) < _MOST_TENSORS and (maker := maker_of(tensor)):
            numbers[id(tensor)] = len(found)
            found.append((tensor, maker))
        return numbers.get(id(tensor))

    roots = set(map(number_of, operands))
    described = []
    for number, (_, maker) in enumerate(found):  # the list grows meanwhile
        parents = [parent for parent in map(number_of, maker.operands) if parent is not None]
        shape = [-1 if size is None else size for size in maker.shape]
        described.append(
            MadeDescription(
                shape=shape,
                dtype=maker.dtype,
                parents=parents,
                is_operand=number in roots,
                op=maker.op,
                location=maker.location,
            )
        )
    return described
