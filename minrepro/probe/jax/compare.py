"""--compare cpu: finds a heavy equation whose result differs from the CPU's."""

from __future__ import annotations

import re
from typing import Any, Sequence

import jax

from ..arrays import is_float, mismatch_finding
from .equations import Culprit, bind, walk, walk_turns

_COMPARED = re.compile(r"conv_general|dot_general|reduce_window|reduce_sum|cum|fft|triangular_solve|cholesky")
_ON_INTEGERS = re.compile(r"conv_general|dot_general")
_COMPARED_RUNS = 1


def _is_compared(name: str, result: Any) -> bool:
    if is_float(result):
        return _COMPARED.match(name) is not None
    return _ON_INTEGERS.match(name) is not None and jax.numpy.issubdtype(result.dtype, jax.numpy.integer)


def _on_cpu(equation: Any, operands: Sequence[Any]) -> Any:
    """An integer op may be asked for its exact result, on floats."""
    wanted = equation.params.get("preferred_element_type")
    if wanted is not None and jax.numpy.issubdtype(wanted, jax.numpy.integer) and is_float(operands[0]):
        equation = equation.replace(params={**equation.params, "preferred_element_type": None})
    return bind(equation, operands)[0]


class CpuComparison:
    """Evaluates the first run of each computation on the CPU, and its heavy equations on both devices."""

    def __init__(self) -> None:
        self._seen: set[Any] = set()
        self._runs: dict[int, int] = {}

    def __call__(self, closed: Any, arguments: Sequence[Any], results: Sequence[Any]) -> Culprit | None:
        self._runs[id(closed)] = self._runs.get(id(closed), 0) + 1
        if self._runs[id(closed)] > _COMPARED_RUNS or jax.default_backend() == "cpu":
            return None
        found: list[Culprit] = []
        with jax.default_device(jax.devices("cpu")[0]):
            walk(closed, [(value, None) for value in arguments], lambda *step: self._visit(found, *step))
        return found[0] if found else None

    def _visit(self, found: list[Culprit], equation: Any, operands: Any, _: Any, results: Any) -> None:
        name = equation.primitive.name
        # Every turn of a loop has the same equations, so the first is enough.
        next(walk_turns(equation, operands, lambda *step: self._visit(found, *step)), None)
        key = (name, str(equation.params), *(str(variable.aval) for variable in equation.invars))
        if found or not _is_compared(name, results[0]) or key in self._seen:
            return
        self._seen.add(key)
        got = bind(equation, jax.device_put(list(operands), jax.local_devices()[0]))[0]
        finding = mismatch_finding(name, operands, got, results[0], lambda values: _on_cpu(equation, values))
        found += [Culprit(equation, list(operands), *finding)] if finding else []
