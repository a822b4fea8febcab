"""A call as a point: the values of all that an experiment may change about it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

from minrepro.explain.condition.formula import Quantities

Point = tuple[tuple[str, int | str | bool], ...]  # a value for each of the things that can be changed freely
Outcomes = dict[Point, bool | None]


class Space(Protocol):
    """The calls that are like the one which failed."""

    start: Point
    floors: dict[str, int]  # of each size
    choices: dict[str, Sequence[str | bool]]  # for all else
    derived: list[str]

    def can_vary(self, name: str) -> bool:
        """Return whether any call has another value of a quantity than the user's."""

    def quantities(self, point: Point) -> Quantities | None:
        """Return what a formula may speak of, or None for a call that is not valid or is too large."""


def changed(point: Point, **values: int | str | bool) -> Point:
    return tuple((name, values.get(name, value)) for name, value in point)
