"""Puts together what can be learnt about a verified Program."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from minrepro.engine.oracle import Observation, Oracle
from minrepro.engine.programs import Programs
from minrepro.explain import earned, notes
from minrepro.explain.cause import cause_of, misuse_in, own_kernel, runs_of_the_script
from minrepro.explain.changed import changes_that_matter
from minrepro.explain.earned import Earned, statements
from minrepro.explain.needs import find_needs, first_stage
from minrepro.explain.own_call import own_call
from minrepro.explain.pasted import pasted_workarounds
from minrepro.explain.variables import variables_at_fault
from minrepro.explain.workarounds import Tried, avoidances, changed_errors, try_twin
from minrepro.frameworks.base import ProgramGuess
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Avoidance, Cause, Note, Report
from minrepro.symptoms.opinions import Opinions
from minrepro.trials.outcome import Outcome


@dataclass(frozen=True)
class Explanation:
    """What follows the script. All that it says about the failure has passed the gate in `earned`."""

    cause: Earned[Cause] | None = None  # None where the recording alone has told it
    needs: tuple[Earned[Note], ...] = ()
    workarounds: tuple[Earned[Avoidance], ...] = ()
    findings: tuple[Earned[Note], ...] = ()
    changed: tuple[Earned[str], ...] | None = None  # None where no run could tell which of the changes matter
    about_the_script: tuple[Note, ...] = ()  # what its own text shows, such as its imports
    is_about_op: bool = True  # False where any op would fail
    own_call: Program | None = None  # the user's op alone, at its size, if it fails so

    def added_to(self, report: Report) -> Report:
        if not self.is_about_op and report.failure is not None:
            report = replace(report, failure=replace(report.failure, op=None, phase=None))
        if self.changed is not None and report.incident is not None:
            report = replace(report, incident=replace(report.incident, changed=statements(self.changed)))
        report = report.with_findings(*statements(self.findings), *self.about_the_script)
        if self.cause is not None and report.cause != self.cause.statement:
            report = report.with_cause(self.cause.statement)
        return replace(report, needs=statements(self.needs), workarounds=statements(self.workarounds))


class Explainer:
    """Tests statements about the `reduced` Program. `first` holds the failing op at its original size."""

    def __init__(self, reduced: Program, first: ProgramGuess, recording: Recording, oracle: Oracle[Program]) -> None:
        assert isinstance(oracle.subject, Programs)
        self._reduced = reduced
        self._first = first
        self._recording = recording
        self._oracle = oracle
        self._subject = oracle.subject
        self._framework = oracle.subject.framework
        self._threads = oracle.trials.threads
        self._is_steady = oracle.evidence.runs == 1  # one pass of a flaky script would prove nothing
        self._has_own_code = any(map(self._framework.holds_users_code, reduced.calls))

    def explain(self, known_cause: Cause | None) -> Iterator[Explanation]:
        """Yield the explanation each time it has grown, the most useful part first. There is at least one."""
        symptom = self._oracle.symptom
        if known_cause is not None:  # the recording has told all, and no variant of the script would add to it
            yield Explanation()
        elif own := self._symptoms_own():
            yield own
        elif self._reduced.world_size:
            yield Explanation(earned.cause(symptom.cause(Opinions()), runs_of_the_script(symptom)))
        else:
            yield from self._by_experiments()

    def _symptoms_own(self) -> Explanation | None:
        """Return the explanation of a symptom that makes its own runs, each of the call beside a change of it."""
        symptom, trials = self._oracle.symptom, self._oracle.trials
        outcomes: list[Outcome] = []

        def run(program: Program) -> Outcome:
            outcomes.append(trials.recall(self._subject.render(program), self._oracle.evidence.isolation))
            return outcomes[-1]

        own = symptom.own_explanation(self._first.program, self._framework, run)
        if own is None:
            return None
        cause, ways = own
        # A script that holds a reference ends on its assertion only once that reference has passed.
        sound = (each for each in outcomes if each.passed or (symptom.holds_a_reference and symptom.shown_by(each)))
        passing = [Observation(False, True, outcome.summary) for outcome in sound]
        workarounds = (earned.workaround(way, passing) for way in ways)
        return Explanation(earned.cause(cause, passing), workarounds=tuple(filter(None, workarounds)))

    def _needs(self) -> tuple[Earned[Note], ...]:
        if not self._is_steady:
            return ()
        return find_needs(self._reduced, self._framework, self._oracle.observation, self._threads)

    def _twins(self) -> list[Tried]:
        if not self._is_steady:
            return []
        original = self._first.program
        variants = [each for each in self._subject.variants(self._reduced) if each.applied(original) != original]
        return self._threads.map(
            lambda variant: try_twin(variant, self._reduced, original, self._oracle.observation, self._threads),
            variants,
        )

    def _cause(self, tried: list[Tried], of_variables: Earned[Cause] | None) -> Earned[Cause]:
        if self._has_own_code:
            return own_kernel(self._oracle.symptom)
        formula = self._recording.formula
        return of_variables or cause_of(self._reduced, self._first, tried, self._subject, self._oracle, formula)

    def _findings(self, tried: list[Tried]) -> tuple[Earned[Note], ...]:
        stages = self._framework.stages(self._reduced) if self._is_steady else []
        findings = (first_stage(stages, self._oracle.observation), *changed_errors(tried, self._recording.mask))
        return tuple(filter(None, findings))

    def _changes(self, own: Program | None) -> tuple[Earned[str], ...]:
        first = self._first.program
        is_one_call = sum(not call.sink for call in first.calls) == 1
        call = first if is_one_call else own
        if call is None or not self._is_steady:
            return ()
        return tuple(changes_that_matter(call, self._recording, self._framework, self._oracle.observation))

    def _by_experiments(self) -> Iterator[Explanation]:
        """Yield the cause, and then add the ways around the failure."""
        reduced, framework, oracle = self._reduced, self._framework, self._oracle
        needs = self._threads.start(self._needs)
        variables = self._threads.start(variables_at_fault, reduced, self._recording, framework, oracle)
        tried = self._twins()
        cause = self._cause(tried, variables.result())
        about_the_script = (
            *notes.about_own_code(self._has_own_code),
            *notes.about_libraries(framework.libraries(reduced)),
        )
        known = Explanation(cause, about_the_script=about_the_script, is_about_op=variables.result() is None)
        yield known

        # A lenient kernel accepts a call that breaks its op's rules, and returns nonsense.
        helpful = [] if misuse_in(self._first, self._subject) else tried
        known = replace(known, findings=self._findings(tried), needs=needs.result())
        call = None
        if known.is_about_op:
            call = None if self._has_own_code else own_call(self._first.program, reduced, oracle)
            known = replace(known, changed=self._changes(call))
        # The lines are timed, so all else must have ended. A mistake in the call is to be put right, not avoided.
        pasted = {} if call is None or cause.statement.is_users else pasted_workarounds(call, framework, oracle)
        yield replace(known, workarounds=avoidances(pasted, helpful), own_call=call)
