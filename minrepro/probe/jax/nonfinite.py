"""--nan: finds the equation that made a non-finite value which a computation returned."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from ..arrays import level, non_finite_finding
from .equations import Culprit, walk, walk_turns


def find_non_finite(closed: Any, arguments: Sequence[Any], results: Sequence[Any]) -> Culprit | None:
    """An infinity in an array is usually a mask. A NaN, or an infinite scalar such as the loss, is not."""
    spoilt = [index for index, value in enumerate(results) if level(value) > bool(np.ndim(value))]
    if not spoilt:
        return None

    def visit(equation: Any, operands: Sequence[Any], marks: Sequence[Any], outputs: Sequence[Any]) -> Any:
        made = max(map(level, outputs), default=0)
        inherited = next((mark for mark in marks if mark is not None), None)
        given = max(map(level, operands), default=0)
        if inherited is not None or made <= given:
            return inherited if made else None
        whole = Culprit(equation, list(operands), *non_finite_finding(equation.primitive.name, made, given))
        inside = (mark for turn in walk_turns(equation, operands, visit) for _, mark in turn if mark is not None)
        return next(inside, whole)

    outputs = walk(closed, [(value, None) for value in arguments], visit)
    return next((outputs[index][1] for index in spoilt if outputs[index][1] is not None), None)
