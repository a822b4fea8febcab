"""What the documentation allows, for the ops whose kernels do not check it.

A candidate may leave its op's domain only in the way that the user's call did.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minrepro.frameworks.call_view import CallView
from minrepro.model.literals import leaves
from minrepro.model.program import Program
from minrepro.model.tensor import Tensor, Values

_MAX_SPELLED_OUT = 1 << 24  # elements of a recipe that are worth making, to look at them
MASKED = -1e4  # what models add in place of minus infinity, where the dtype is short


@dataclass(frozen=True)
class Departure:
    """One way in which a call leaves the usual form of its op."""

    text: str  # a clause about the call, the same at every size
    is_misuse: bool = True  # False for a form that is allowed, such as a call without a batch axis
    is_about_values: bool = False


FULLY_MASKED = Departure("a row of the scores is fully masked, which has no defined result", is_about_values=True)


def values_of(tensor: Tensor) -> NDArray[Any] | None:
    """Return the values of an input, unless they are random or too many."""
    values = tensor.values
    if values.data is not None:
        return values.data.array
    if values.is_random or tensor.elements > _MAX_SPELLED_OUT:
        return None
    return np.broadcast_to(0 if values.kind == "zeros" else tensor.constant, tensor.shape)


def non_finite_inputs(program: Program) -> Iterator[Departure]:
    """A NaN and an infinity trip the same checks, and are not the same failure."""
    for tensor in program.inputs.values():
        values = tensor.values.data.array if tensor.values.data else np.asarray(tensor.values.number, float)
        for word, is_such in (("a NaN", np.isnan), ("an infinity", np.isinf)):
            if tensor.is_float and is_such(values).any():
                yield Departure(f"an input holds {word}", is_misuse=False)


def ranks(view: CallView, least: int, *names: str, is_misuse: bool = True) -> Iterator[Departure]:
    for name in names:
        if (tensor := view.tensor(name)) is not None and tensor.rank < least:
            yield Departure(f"its {name} has fewer than {least} axes", is_misuse)


def positive(view: CallView, *names: str) -> Iterator[Departure]:
    for name in names:
        if any(type(leaf) is int and leaf < 1 for leaf in leaves(view.call.get(name))):
            yield Departure(f"its {name} is below 1")


def fully_masked_rows(view: CallView, name: str) -> Iterator[Departure]:
    """Check the values of a mask or a bias of attention."""
    mask = view.tensor(name)
    values = None if mask is None else values_of(mask)
    if mask is not None and values is not None and values.size:
        is_open = np.atleast_1d(values > MASKED if mask.is_float else values != 0)
        if not is_open.any(-1).all():
            yield FULLY_MASKED


def probabilities(view: CallView, name: str) -> Iterator[Departure]:
    if (tensor := view.tensor(name)) is None:
        return
    values = values_of(tensor)
    if tensor.values.kind == "normal" or (values is not None and not ((values >= 0) & (values <= 1)).all()):
        yield Departure(f"its {name} holds values that are not probabilities", is_about_values=True)


def with_open_mask(view: CallView, name: str) -> Program:
    """Return the program with ones for a boolean mask whose zeros only stand in for unknown values."""
    mask = view.tensor(name)
    if mask is None or mask.dtype != "bool" or mask.values != Values():
        return view.program
    return view.with_tensors(**{name: replace(mask, values=Values("ones"))})
