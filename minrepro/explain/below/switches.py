"""Searches a compiler's own switches for one under which both the script and the user's graph pass."""

from __future__ import annotations

import functools
import time
from collections.abc import Iterator, Sequence

from minrepro.engine.oracle import Observation
from minrepro.engine.trials import FULL_RUN_S
from minrepro.explain import earned
from minrepro.explain.below.subject import Addition, Verified
from minrepro.explain.earned import Earned
from minrepro.frameworks import xla_flags
from minrepro.frameworks.compilers import Compiler
from minrepro.model.program import Program
from minrepro.model.report import Avoidance
from minrepro.model.variant import Variant
from minrepro.trials.outcome import Isolation

_SECONDS = 90.0
_FEWEST_PARTS = 2


class _Search:
    """Tries the switches of one compiler, for as long as its time lasts."""

    def __init__(self, case: Verified, compiler: Compiler) -> None:
        self._case = case
        self._compiler = compiler
        self._trials = case.oracle.trials
        self._deadline = time.monotonic() + min(_SECONDS, self._trials.budget.remaining / 2)

    def observe(self, program: Program, switches: Sequence[Variant]) -> Observation:
        changed = functools.reduce(lambda each, switch: switch.applied(each), switches, program)
        script, isolation = self._case.programs.awaited(changed), self._case.oracle.evidence.isolation
        # A warm worker is bound to its variables, and one for each of many values would fill the memory.
        if changed.env.get("XLA_FLAGS") != program.env.get("XLA_FLAGS"):
            script, isolation = xla_flags.for_a_fork(script), Isolation.FORK
        elif changed.env != program.env:
            isolation = Isolation.COLD
        outcome = self._trials.run(script, isolation, FULL_RUN_S)
        return self._case.oracle.judge(changed, outcome)

    def _in_parts(self, switches: Sequence[Variant]) -> list[Sequence[Variant]]:
        if not self._compiler.switches_combine:
            return [[switch] for switch in switches]
        size = -(-len(switches) // max(self._trials.runner.jobs, _FEWEST_PARTS))
        return [switches[start : start + size] for start in range(0, len(switches), size)]

    def curing(self, switches: Sequence[Variant]) -> Iterator[tuple[Variant, Observation]]:
        """Yield each switch under which the script passes, in their order. A group that still fails is ruled out."""
        parts, width = self._in_parts(switches), self._trials.runner.jobs
        for start in range(0, len(parts), width):
            if time.monotonic() > self._deadline:
                return
            batch = parts[start : start + width]
            runs = self._trials.threads.map(lambda part: self.observe(self._case.reduced, part), batch)
            for part, seen in zip(batch, runs):
                if len(part) == 1 and seen.passed:
                    yield part[0], seen
                elif len(part) > 1 and not seen.same:
                    yield from self.curing(part)


def _way_around(switch: Variant, runs: list[Observation], search: _Search, case: Verified) -> Earned[Avoidance] | None:
    """Name the variable too, if the switch has one and that does the same."""
    code = switch.switch
    if switch.as_variable is not None and search.observe(case.reduced, [switch.as_variable]).passed:
        code = f"{code}\n# or: {switch.as_variable.advice}"
    result = "" if case.oracle.symptom.holds_a_reference else " (result not compared)"
    return earned.workaround(Avoidance(f"{switch.advice}{result}", "workaround", code), runs)


def find_switch(case: Verified) -> Addition:
    compiler, symptom = case.framework.compiler_of(case.reduced), case.oracle.symptom
    cause = case.report.cause
    is_compilers = symptom.failure.phase != "trace" and (cause is None or cause.kind in ("library", "unknown"))
    if compiler is None or not is_compilers or symptom.is_about_time or not case.is_steady:
        return Addition()
    trials, search = case.oracle.trials, _Search(case, compiler)
    script = case.programs.render(case.reduced)
    switches = compiler.switches(script, lambda each, isolation: trials.run(each, isolation, FULL_RUN_S))
    for switch, small in search.curing(switches) if switches else ():
        large = search.observe(case.first, [switch])
        if large.passed and (way := _way_around(switch, [small, large], search, case)):
            return Addition(workarounds=(way,))
    return Addition()
