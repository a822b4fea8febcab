"""--slow: finds the computation that takes most of the time, and then times its equations one by one.

Each is compiled alone, inside a loop if it stood in one, since XLA treats the body of a loop differently.
"""

from __future__ import annotations

import atexit
import contextlib
import math
import time
import timeit
from collections import Counter, defaultdict
from typing import Any, Callable, Iterator

import jax

from ..journal import Journal
from ..profile import report
from ..protocol import TimedCall
from .equations import Culprit, bind
from .graphs import Graph, describe_array, open_jaxpr

_ENOUGH_RUNS, _ENOUGH_S = 5, 1.0
_MOST_TIMED = 16
_HEAVY = ("conv_general", "dot_general", "reduce_window", "select_and", "cum", "sort", "scatter", "gather", "fft")


def _equations(jaxpr: Any, turns: int = 1, in_loop: bool = False) -> Iterator[tuple[Any, int, bool]]:
    """Yield each equation with the number of times that it runs. A `while` is taken to have one turn."""
    for equation in open_jaxpr(jaxpr).eqns:
        name, params = equation.primitive.name, equation.params
        values = (*params.get("branches", ()), *(params.get(key) for key in ("jaxpr", "call_jaxpr", "body_jaxpr")))
        bodies = [] if name.startswith("reduce") else [value for value in values if open_jaxpr(value) is not None]
        length = params.get("length", 1) if name == "scan" else 1
        is_loop = name == "while" or (name == "scan" and (params.get("unroll") or length) < length)
        for body in bodies:
            yield from _equations(body, turns * length, in_loop or is_loop)
        if (
            not bodies
            and not equation.effects
            and all(describe_array(v.aval) for v in (*equation.invars, *equation.outvars))
        ):
            yield equation, turns, in_loop


def _cost(equation: Any, turns: int) -> tuple[bool, int]:
    elements = sum(math.prod(variable.aval.shape) for variable in (*equation.invars, *equation.outvars))
    return equation.primitive.name.startswith(_HEAVY), elements * turns


def _seconds(equation: Any, in_loop: bool) -> float:
    turns = (2,) if in_loop else ()
    operands = [jax.numpy.ones((*turns, *variable.aval.shape), variable.aval.dtype) for variable in equation.invars]

    def run(values: Any) -> Any:
        return jax.lax.map(lambda each: bind(equation, each), values) if in_loop else bind(equation, values)

    compiled = jax.jit(run)
    times = timeit.repeat(lambda: jax.block_until_ready(compiled(operands)), number=1, repeat=3)
    return min(times) / math.prod(turns)


class Timer:
    """Keeps the time of each run of each computation."""

    def __init__(self, journal: Journal, record_run: Callable[[dict[str, Any]], int]) -> None:
        """`record_run` writes a run of a described graph to the journal, and returns its serial."""
        self._journal = journal
        self._record_run = record_run
        self._runs: dict[Graph, list[tuple[float, float]]] = defaultdict(list)  # its seconds, and when it ended
        self._is_over = False
        atexit.register(self._report, stops=False)

    def _warm_seconds(self, graph: Graph) -> float:
        runs = self._runs[graph]
        return min(seconds for seconds, _ in runs) * (len(runs) - 1)

    def ran(self, graph: Graph, seconds: float) -> None:
        if not self._is_over:
            self._runs[graph].append((seconds, time.perf_counter()))
            if len(self._runs[graph]) >= _ENOUGH_RUNS and self._warm_seconds(graph) >= _ENOUGH_S:
                self._report(stops=True)

    def _timed_calls(self, graph: Graph) -> Iterator[TimedCall]:
        found: dict[Any, Any] = {}
        counts: Counter[Any] = Counter()
        for equation, turns, in_loop in _equations(graph.jaxpr):
            key = (equation.primitive.name, str(equation.params), *(str(v.aval) for v in equation.invars), in_loop)
            found.setdefault(key, equation)
            counts[key] += turns
        for key in sorted(found, key=lambda key: _cost(found[key], counts[key]), reverse=True)[:_MOST_TIMED]:
            with contextlib.suppress(Exception):  # a collective, or another primitive that cannot stand alone
                seconds = _seconds(found[key], key[-1]) * counts[key]
                content = {**Culprit(found[key], [], "", {}).graph(), "in_loop": key[-1]}
                serial = self._record_run(content)
                yield TimedCall(op=key[0], serial=serial, forward=seconds, backward=0.0)

    def _report(self, stops: bool) -> None:
        graph = max(self._runs, key=self._warm_seconds, default=None)
        if self._is_over or graph is None or len(runs := self._runs[graph]) < 2:
            return
        self._is_over = True
        step = min(after - before for (_, before), (_, after) in zip(runs, runs[1:]))
        with self._journal.guarded():
            report(self._journal, list(self._timed_calls(graph)), step, is_step=True, stops=stops)
