"""What every candidate must keep of the first Program that failed."""

from __future__ import annotations

from collections import Counter
from concurrent.futures import Future

from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.frameworks.domains import Departure
from minrepro.frameworks.families import binding_of, family_of
from minrepro.model.program import Arg, Program
from minrepro.symptoms.base import Symptom
from minrepro.trials.outcome import Isolation


def has_op(program: Program, family: str | None) -> bool:
    return family is None or any(family_of(call) == family for call in program.calls)


def _has_same_collectives(first: Program, case: Program) -> bool:
    """Others would disagree in another way. Two forms of one collective each keep to their own ranks."""
    counts = Counter(call.target for call in case.calls)
    stay_apart = all(call.regions for call in case.calls if counts[call.target] > 1)
    return stay_apart and counts.keys() == {call.target for call in first.calls}


def _has_lost_an_argument(first: Program, case: Program) -> bool:
    """Return whether a call lacks an argument that may be required. Python would refuse that in the same words."""
    required = {call.target: sum(not arg.optional for arg in call.args) for call in first.calls}
    return any(len(call.args) < required.get(call.target, 0) for call in case.calls if len(first.calls) == 1)


def _departures_of_each_call(program: Program, framework: Framework) -> frozenset[Departure]:
    """Return the program's departures, with those that show only once a call's operands have become inputs."""
    found = set(framework.departures(program))
    for call in filter(binding_of, program.calls):
        alone = framework.departures(program.with_calls([call]))
        found.update(departure for departure in alone if not departure.is_about_values)
    return frozenset(found)


class FirstProgram:
    """The guess that a reduction starts from, and what has been learnt about it."""

    def __init__(
        self,
        guess: ProgramGuess,
        framework: Framework,
        symptom: Symptom,
        has_valid_shapes: Future[bool],
        fails_before_kernels: bool,
        isolation: Isolation,
    ) -> None:
        self.program = guess.program
        self.op = guess.op
        self.has_valid_shapes = has_valid_shapes  # a shape-only run accepts it
        self.fails_before_kernels = fails_before_kernels
        self.isolation = isolation  # in which its trials show the failure
        self.checks_gradient = symptom.checks_values and guess.program.ends_in_gradient
        self._framework = framework
        self._symptom = symptom
        self._departures = _departures_of_each_call(guess.program, framework)
        self._promises = self._promises_in(guess.program)

    @property
    def breaks_a_rule(self) -> bool:
        """Whether its op's definition refuses it, whatever its values."""
        return any(departure.is_misuse and not departure.is_about_values for departure in self._departures)

    def _promises_in(self, program: Program) -> frozenset[Arg]:
        return frozenset(arg for call in program.calls for arg in call.args if self._symptom.is_promised_by(arg))

    def admits(self, case: Program) -> bool:
        """Return, without a trial, whether a candidate could be the same bug."""
        if self.checks_gradient and not case.ends_in_gradient:  # a wrong result is another bug than a wrong gradient
            return False
        if not self._symptom.admits(self.program, case):
            return False
        if self._symptom.failure.type == "TypeError" and _has_lost_an_argument(self.program, case):
            return False
        if case.world_size and not _has_same_collectives(self.program, case):
            return False
        if not has_op(case, self.op) or not self._promises <= self._promises_in(case):
            return False
        return self._departures.issuperset(self._framework.departures(case))
