"""Where a reduction may start."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Guess(Generic[T]):
    """A Program, or the user's source, that may show the failure. A stopped run stores one under these names."""

    description: str
    program: T
    op: str | None = None  # the family that failed, where that is known
    stateful: bool = False  # relies on what an earlier call left behind, so no warm worker may run it
    has_guessed_values: bool = False
