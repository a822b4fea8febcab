"""What made each operand of a call that JAX has refused."""

from __future__ import annotations

from types import FrameType
from typing import Any, Sequence

import jax
from jax._src import core

from .. import lineage
from ..protocol import MadeDescription
from .graphs import call_behind, describe_array, location_in
from .public import operands_in

_WRAPPED = ("primal", "val")  # what the tracers of `grad` and `vmap` stand for


def _innermost(value: Any) -> Any:
    while isinstance(value, core.Tracer) and not hasattr(value, "parent"):
        inner = next((getattr(value, name) for name in _WRAPPED if hasattr(value, name)), None)
        if inner is None:
            break
        value = inner
    return value


def _op_name(equation: Any) -> str:
    call = call_behind(equation.source_info.traceback)
    return str(call["call"].rpartition(".")[2] if call else equation.params.get("name") or equation.primitive.name)


def _maker(value: Any) -> lineage.Maker | None:
    form = describe_array(value)
    if form is None:
        return None
    shape, dtype, inner = form["shape"], form["dtype"], _innermost(value)
    equation = getattr(inner, "parent", None)
    if equation is not None:
        location = location_in(equation.source_info.traceback)
        return lineage.Maker(shape, dtype, _op_name(equation), location, equation.in_tracers)
    # An array that holds values remembers only the stack that made it.
    is_concrete = isinstance(inner, jax.Array) and not isinstance(inner, core.Tracer)
    return lineage.Maker(
        shape, dtype, None, location_in(getattr(inner, "traceback", None)) if is_concrete else None, ()
    )


def of_refused_call(frames: Sequence[FrameType]) -> list[MadeDescription]:
    """`frames` are JAX's own, from the call that the user or a library has made."""
    for frame in frames:
        operands = [value for value in operands_in(frame) if describe_array(value) is not None]
        if operands:
            return lineage.describe(operands, _maker)
    return []
