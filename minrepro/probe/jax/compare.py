"""--compare cpu: finds a heavy equation whose result differs from the CPU's."""

from __future__ import annotations

import re
from typing import Any, Sequence

import jax

from ..arrays import is_float, mismatch_finding
from .equations import Culprit, bind, walk

_COMPARED = re.compile(r"conv_general|dot_general|reduce_window|reduce_sum|cum|fft|triangular_solve|cholesky")
_COMPARED_RUNS = 1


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
        key = (name, str(equation.params), *(str(variable.aval) for variable in equation.invars))
        if found or not _COMPARED.match(name) or not is_float(results[0]) or key in self._seen:
            return
        self._seen.add(key)
        got = bind(equation, jax.device_put(list(operands), jax.local_devices()[0]))[0]
        finding = mismatch_finding(name, operands, got, results[0], lambda values: bind(equation, values)[0])
        found += [Culprit(equation, list(operands), *finding)] if finding else []
