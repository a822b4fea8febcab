"""Equal error text does not make two failures one bug: many kernels raise before they check their arguments.

A twin is a small change under which the user's call passes. A candidate that fails under that change too has become
another bug, or nonsense.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Twin(Generic[T]):
    """One change that may take a failure away."""

    where: str  # completes "The call passes ..."
    apply: Callable[[T], T]
    # True where other code computes the same thing. Only that shows the call itself to be valid.
    is_same_call: bool = field(default=True, kw_only=True)
