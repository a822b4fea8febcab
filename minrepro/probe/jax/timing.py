"""--slow: finds the computation that takes most of the time, and then times its equations one by one.

Each is compiled alone, inside a loop if it stood in one, since XLA treats the body of a loop differently.
"""

from __future__ import annotations

import atexit
import contextlib
import itertools
import math
import time
import timeit
from collections import Counter, defaultdict
from typing import Any, Callable, Collection, Iterator, NamedTuple, Sequence

import jax
import numpy as np

from ..arrays import is_float
from ..journal import Journal
from ..profile import MANY_INDICES, report, spread_of
from ..protocol import TimedCall
from .equations import Culprit, bind, walk, walk_turns
from .graphs import Graph, describe_array, location_in, open_jaxpr

_ENOUGH_RUNS, _ENOUGH_S = 5, 1.0
_MOST_TIMED = 16
_HEAVY = ("conv_general", "dot_general", "reduce_window", "select_and", "cum", "sort", "scatter", "gather", "fft")


class _Placed(NamedTuple):
    """An equation, with what stands around it."""

    equation: Any
    turns: int  # how often it runs. A `while` is taken to have one turn.
    in_loop: bool
    location: str | None  # of the nearest call around it that has a line of the user's


def _equations(jaxpr: Any, turns: int = 1, in_loop: bool = False, caller: str | None = None) -> Iterator[_Placed]:
    for equation in open_jaxpr(jaxpr).eqns:
        name, params = equation.primitive.name, equation.params
        values = (*params.get("branches", ()), *(params.get(key) for key in ("jaxpr", "call_jaxpr", "body_jaxpr")))
        bodies = [] if name.startswith("reduce") else [value for value in values if open_jaxpr(value) is not None]
        length = params.get("length", 1) if name == "scan" else 1
        is_loop = name == "while" or (name == "scan" and (params.get("unroll") or length) < length)
        location = location_in(equation.source_info.traceback) or caller
        for body in bodies:
            yield from _equations(body, turns * length, in_loop or is_loop, location)
        is_on_arrays = all(describe_array(v.aval) for v in (*equation.invars, *equation.outvars))
        if not bodies and not equation.effects and is_on_arrays:
            yield _Placed(equation, turns, in_loop, location)


def _operands_in_a_run(jaxpr: Any, arguments: Sequence[Any], wanted: Collection[int]) -> dict[int, Sequence[Any]]:
    """Return the real operands of some equations, by their ids. A time may depend on them, as when indices collide."""
    found: dict[int, Sequence[Any]] = {}

    def visit(equation: Any, operands: Sequence[Any], *_: object) -> None:
        next(walk_turns(equation, operands, visit), None)
        if id(equation) in wanted:
            found.setdefault(id(equation), operands)

    with contextlib.suppress(Exception):  # the rest are timed on ones
        walk(jaxpr, [(value, None) for value in arguments], visit)
    return found


def _spreads(operands: Sequence[Any]) -> dict[str, int]:
    arrays = (
        (at, np.asarray(each))
        for at, each in enumerate(operands)
        if np.size(each) >= MANY_INDICES and not is_float(each)
    )
    indices = ((at, each) for at, each in arrays if each.dtype.kind == "i" and each.itemsize >= 4)
    return {str(at): spread_of(np.unique(each, return_counts=True)[1].tolist()) for at, each in indices}


def _cost(equation: Any, turns: int) -> tuple[bool, int]:
    elements = sum(math.prod(variable.aval.shape) for variable in (*equation.invars, *equation.outvars))
    return equation.primitive.name.startswith(_HEAVY), elements * turns


def _seconds(equation: Any, values: Sequence[Any], in_loop: bool) -> float:
    turns = (2,) if in_loop else ()
    pairs = zip(values or itertools.repeat(1), (variable.aval for variable in equation.invars))
    operands = [jax.numpy.broadcast_to(jax.numpy.asarray(v, form.dtype), (*turns, *form.shape)) for v, form in pairs]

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
        self._arguments: dict[Graph, Sequence[Any]] = {}
        self._is_over = False
        atexit.register(self._report, stops=False)

    def _warm_seconds(self, graph: Graph) -> float:
        runs = self._runs[graph]
        return min(seconds for seconds, _ in runs) * (len(runs) - 1)

    def wants_arguments(self, graph: Graph) -> bool:
        """Return whether this is the run whose arguments are kept. The first may be on a blank batch."""
        return not self._is_over and len(self._runs.get(graph, ())) == 1 and graph.is_a_step

    def ran(self, graph: Graph, seconds: float, arguments: Sequence[Any] | None) -> None:
        if not self._is_over:
            if arguments is not None:
                self._arguments[graph] = arguments
            self._runs[graph].append((seconds, time.perf_counter()))
            if len(self._runs[graph]) >= _ENOUGH_RUNS and self._warm_seconds(graph) >= _ENOUGH_S:
                self._report(stops=True)

    def _timed_calls(self, graph: Graph) -> Iterator[TimedCall]:
        found: dict[Any, _Placed] = {}
        counts: Counter[Any] = Counter()
        for placed in _equations(graph.jaxpr):
            equation = placed.equation
            forms = (str(variable.aval) for variable in equation.invars)
            key = (equation.primitive.name, str(equation.params), *forms, placed.in_loop)
            found.setdefault(key, placed)
            counts[key] += placed.turns
        costliest = sorted(found, key=lambda key: _cost(found[key].equation, counts[key]), reverse=True)[:_MOST_TIMED]
        wanted = {id(found[key].equation) for key in costliest}
        real = _operands_in_a_run(graph.jaxpr, self._arguments[graph], wanted) if graph in self._arguments else {}
        for key in costliest:
            equation, _, in_loop, location = found[key]
            values = real.get(id(equation), ())
            with contextlib.suppress(Exception):  # a collective, or another primitive that cannot stand alone
                seconds = _seconds(equation, values, in_loop) * counts[key]
                serial = self._record_run({**Culprit(equation, [], "", {}, location).graph(), "in_loop": in_loop})
                yield TimedCall(op=key[0], serial=serial, forward=seconds, backward=0.0, spreads=_spreads(values))

    def _report(self, stops: bool) -> None:
        graph = max(self._runs, key=self._warm_seconds, default=None)
        if self._is_over or graph is None or len(runs := self._runs[graph]) < 2:
            return
        self._is_over = True
        step = min(after - before for (_, before), (_, after) in zip(runs, runs[1:]))
        with self._journal.guarded():
            report(self._journal, list(self._timed_calls(graph)), step, is_step=True, stops=stops)
