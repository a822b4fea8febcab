"""--compare cpu: finds a heavy equation whose result differs from the CPU's.

cuDNN's attention has no rule for the CPU, so its reference is the same call in XLA's own implementation.
"""

from __future__ import annotations

import re
from typing import Any, Callable, Sequence

import jax
import numpy as np

from ..arrays import is_float, mismatch_finding
from ..journal import Journal
from .equations import Culprit, bind, walk, walk_turns
from .graphs import Graph, describe_array

_COMPARED = re.compile(r"conv_general|dot_general|reduce_window|reduce_sum|cum|fft|triangular_solve|cholesky")
_ON_INTEGERS = re.compile(r"conv_general|dot_general|reduce_|cum|sort|gather|scatter[-_](add|min|max)|div$|rem$|shift")
_ATTENTION = re.compile(r"dot_product_attention_(fwd|bwd)(_wrapper)?")
_COMPARED_RUNS = 1
Reference = Callable[[Sequence[Any]], Any]  # gives an equation's first result for these operands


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


def _on_device(equation: Any, operands: Sequence[Any]) -> list[Any]:
    """Run an equation where the script has, and bring its results back."""
    device = jax.local_devices()[0]
    with jax.default_device(device):
        results = jax.jit(lambda values: bind(equation, values))(jax.device_put(list(operands), device))
    return [np.asarray(result) if describe_array(result) else result for result in results]


def _attention_by_xla(equation: Any) -> Reference | None:
    """Return the public call that makes this primitive, or its gradient for the query. Dropout has no reference."""
    params = equation.params
    if params.get("dropout_rate") or params.get("layout"):
        return None
    mask_type, window = str(params["mask_type"]), params.get("sliding_window_length")

    def attend(query: Any, operands: Sequence[Any]) -> Any:
        key, value, bias, query_lengths, key_lengths = operands[1:6]
        lengths = {"query_seq_lengths": query_lengths, "key_value_seq_lengths": key_lengths}
        return jax.nn.dot_product_attention(
            query,
            key,
            value,
            bias=bias if np.size(bias) else None,
            scale=params["scale"],
            is_causal="CAUSAL" in mask_type,
            local_window_size=None if window is None else (window - 1, 0),
            implementation="xla",
            **(lengths if "PADDING" in mask_type else {}),
        )

    def reference(operands: Sequence[Any]) -> Any:
        if "fwd" in equation.primitive.name:
            return attend(operands[0], operands)
        _, gradient_of = jax.vjp(lambda query: attend(query, operands), operands[0])
        return gradient_of(operands[-1])[0]

    return reference


class CpuComparison:
    """Evaluates the first run of each computation on the CPU, and its heavy equations on both devices."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._seen: set[Any] = set()
        self._runs: dict[str, int] = {}
        self._found: list[Culprit] = []

    def __call__(self, graph: Graph, arguments: Sequence[Any]) -> Culprit | None:
        self._runs[graph.key] = self._runs.get(graph.key, 0) + 1
        has_two_ways = jax.default_backend() != "cpu" or b"dot_product_attention_" in graph.text
        if self._runs[graph.key] > _COMPARED_RUNS or not has_two_ways:
            return None
        with jax.default_device(jax.devices("cpu")[0]):
            walk(graph.jaxpr, [(value, None) for value in arguments], self._visit, self._bind)
        return self._found[0] if self._found else None

    def _bind(self, equation: Any, operands: Sequence[Any]) -> list[Any]:
        """Run an equation on the CPU if it can be. Otherwise the step goes on with the device's own result."""
        name = equation.primitive.name
        try:
            return _on_device(equation, operands) if _ATTENTION.fullmatch(name) else bind(equation, operands)
        except (NotImplementedError, ValueError):
            if name not in ("scan", "while", "cond"):  # their bodies are walked by themselves
                self._journal.note_unexamined(f"{name} has no rule for the CPU")
            return _on_device(equation, operands)

    def _visit(self, equation: Any, operands: Any, _: Any, results: Any) -> None:
        name = equation.primitive.name
        # Every turn of a loop has the same equations, so the first is enough.
        next(walk_turns(equation, operands, self._visit, self._bind), None)
        key = (name, str(equation.params), *(str(variable.aval) for variable in equation.invars))
        if self._found or key in self._seen or not results:
            return
        self._seen.add(key)
        finding = None
        if _ATTENTION.fullmatch(name):
            if reference := _attention_by_xla(equation):
                finding = mismatch_finding(name, operands, results[0], reference(operands), reference, "XLA's")
            else:
                self._journal.note_unexamined(
                    "cuDNN's attention with dropout, or with its heads first, has no reference"
                )
        elif describe_array(results[0]) and _is_compared(name, results[0]):
            got = _on_device(equation, operands)[0]
            finding = mismatch_finding(name, operands, got, results[0], lambda values: _on_cpu(equation, values))
        if finding is not None:
            self._found.append(Culprit(equation, list(operands), *finding))
