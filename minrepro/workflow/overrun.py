"""Crashes that come from writing past the end of a buffer on the CPU.

What such a write hits depends on the heap, so the process may end with any of several signals, or not at all. Forks
share one heap layout and would all agree with each other, so these trials shuffle the heap first. A candidate is
kept only if it crashes on every layout, which is what makes it crash on the maintainer's machine too.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from minrepro.diagnose.variants import Verdict
from minrepro.model.program import Program
from minrepro.model.report import Verified
from minrepro.model.script import SHUFFLE_HEAP
from minrepro.model.tensor import Tensor, Values
from minrepro.reduce.axes import all_dials
from minrepro.reduce.interfaces import Rules
from minrepro.reduce.order import count_elements
from minrepro.trials.outcome import Isolation, Outcome
from minrepro.workflow.oracle import Lab, TrialOracle, verified_by

_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGABRT")
_FIRST_LOOK_RUNS = 12
_CONFIRMING_ROUNDS = (2, 4, 10)
_DIAGNOSING_RUNS = 6
_GROWING_ROUNDS = 6


def crashes(outcome: Outcome) -> bool:
    """A check that aborts says so, and is another failure."""
    return any(failure.type in _SIGNALS and not failure.message for failure in outcome.failures)


def may_be_overrun(lab: Lab, program: Program) -> bool:
    """Where each trial compiles, the many forks would cost too much."""
    is_bare_crash = lab.failure.type in _SIGNALS and not lab.failure.message
    return is_bare_crash and not program.on_gpu and not lab.framework.compiles_each_trial


def on_other_heaps(lab: Lab, program: Program, runs: int = _FIRST_LOOK_RUNS) -> list[Outcome]:
    script = lab.framework.render(program)
    return lab.repeat(replace(script, source=f"{SHUFFLE_HEAP}()\n{script.source}"), Isolation.FORK, runs)


def _is_zero(tensor: Tensor) -> bool:
    return tensor.is_float and tensor.values == Values()


def as_overrun(lab: Lab, program: Program) -> Program | None:
    """The program to start from, if it crashes in more than one way. Stray zeros often do no harm, so it has none."""
    if not may_be_overrun(lab, program):
        return None
    program = program.map_inputs(lambda tensor: replace(tensor, values=Values("ones")) if _is_zero(tensor) else tensor)
    signals = {outcome.summary for outcome in on_other_heaps(lab, program) if crashes(outcome)}
    return program if signals - {lab.failure.title} else None


def sizes_in(program: Program) -> frozenset[int]:
    return frozenset(size for tensor in program.inputs.values() for size in tensor.shape)


def grown(program: Program, rules: Rules, limit: int) -> Iterator[Program]:
    """The program, and then ever larger ones: a longer overrun reaches memory that matters more often."""
    yield program
    dials = next(all_dials(program, rules))
    sizes, elements = dict(dials.sizes), count_elements(program, rules)
    names = sorted((name for name, size in sizes.items() if size > 1), key=lambda name: -sizes[name])
    for name in names * _GROWING_ROUNDS:
        larger = dials.build({**sizes, name: 2 * sizes[name]})
        if larger is not None and elements < count_elements(larger, rules) <= limit:
            sizes[name], elements = 2 * sizes[name], count_elements(larger, rules)
            yield larger


def _counted(outcomes: Sequence[Outcome]) -> Verified:
    crashed = [outcome for outcome in outcomes if crashes(outcome)]
    counts = Counter(outcome.summary for outcome in crashed)
    crashed.sort(key=lambda outcome: -counts[outcome.summary])
    return verified_by(len(outcomes), crashed, crashed[0].summary if crashed else None)


def steadiest(lab: Lab, programs: Iterable[Program], batches: Sequence[int]) -> tuple[Program, Verified]:
    """The first that always ends with the user's signal, else with one other signal, else that crashes most often.

    The user's run may have ended with a signal that is rare for this overrun, which no script shows every time.
    """
    wanted = lab.failure.title
    other: tuple[Program, Verified] | None = None
    rates: list[tuple[float, Program]] = []
    for program in programs:
        outcomes: list[Outcome] = []
        for runs in batches:
            outcomes += lab.repeat(lab.framework.render(program), Isolation.COLD, runs)
            signals = {outcome.summary for outcome in outcomes}
            if not all(map(crashes, outcomes)) or len(signals) > 1 or (other and signals != {wanted}):
                break
        else:
            if signals == {wanted}:
                return program, _counted(outcomes)
            other = program, _counted(outcomes)
        rates.append((_counted(outcomes).rate, program))
    if other:
        return other
    likeliest = max(rates, key=lambda pair: pair[0])[1]
    return likeliest, _counted(lab.repeat(lab.framework.render(likeliest), Isolation.COLD, sum(batches)))


@dataclass(frozen=True)
class OverrunOracle(TrialOracle):
    original_sizes: frozenset[int] = frozenset()

    def fails(self, program: Program) -> bool:
        # There is no exact boundary to find, so new sizes are powers of two.
        is_round = all(size.bit_count() == 1 for size in sizes_in(program) - self.original_sizes)
        if not is_round or not self.is_candidate(program) or any(map(_is_zero, program.inputs.values())):
            return False
        return crashes(on_other_heaps(self.lab, program, 1)[0])

    def confirms(self, program: Program) -> bool:
        rounds = (on_other_heaps(self.lab, program, runs) for runs in _CONFIRMING_ROUNDS)
        return super().confirms(program) and all(crashes(outcome) for outcomes in rounds for outcome in outcomes)

    def verdict(self, program: Program) -> Verdict:
        outcomes = on_other_heaps(self.lab, program, _DIAGNOSING_RUNS)
        worst = next((outcome for outcome in outcomes if not outcome.passed), outcomes[0])
        return Verdict(any(map(crashes, outcomes)), worst.passed, worst.summary, not worst.cut_off)
