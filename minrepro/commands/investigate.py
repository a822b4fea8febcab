"""From a recorded failure to a finished output folder. `run`, `reduce` and `from-log` all come here."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import replace

from minrepro.commands import forecast
from minrepro.commands.bench import Bench
from minrepro.commands.conclusion import (
    Conclusion,
    conclusion_of,
    minimize_in_folder,
    stopped_before_a_script,
    with_control,
)
from minrepro.commands.result import Result
from minrepro.commands.session import Session
from minrepro.engine.control import ControlScript, controls_of_program, first_that_passes
from minrepro.engine.deliver import Wrapping
from minrepro.engine.find import Found, NotFound, find_failing, without_needless_variables
from minrepro.engine.minimize import Minimized
from minrepro.engine.oracle import Oracle
from minrepro.engine.programs import Programs
from minrepro.explain import no_op, notes, ranks
from minrepro.explain.below.subject import Verified
from minrepro.explain.explanation import Explainer
from minrepro.explain.incident import incident_of
from minrepro.explain.inquiries import additions
from minrepro.frameworks import framework_named
from minrepro.frameworks.base import ProgramGuess
from minrepro.frameworks.replay import was_short_of_memory
from minrepro.machine import faults
from minrepro.machine.findings import about_device, hardware_faults
from minrepro.machine.gpus import Gpu
from minrepro.machine.smoke_test import smoke_test
from minrepro.machine.system import system_facts
from minrepro.model.errors import Stopped
from minrepro.model.guess import Guess
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Avoidance, Cause, Note, Report, Size
from minrepro.model.script import Script
from minrepro.report.folder import RESUME_BEST
from minrepro.report.header import stack_line
from minrepro.symptoms import symptom_of
from minrepro.symptoms.base import Symptom
from minrepro.trials.outcome import Isolation


class Investigation:
    """One recording, and the trials, oracle and wrapping for it.

    `guesses` and `symptom` take the place of those that the recording would give. `comment` goes above the code of the
    result.
    """

    def __init__(
        self,
        session: Session,
        recording: Recording,
        python: str,
        guesses: Sequence[ProgramGuess] | None = None,
        comment: str = "",
        symptom: Symptom | None = None,
    ) -> None:
        self._session = session
        self._recording = recording
        self._python = python
        self._given = guesses
        self._framework = framework_named(recording.framework)
        self._symptom = symptom or symptom_of(recording.failure)
        bench = Bench(session, recording)
        self._is_local, self._wants_gpu, self._gpu = bench.is_local, bench.wants_gpu, bench.gpu
        self._trials = bench.new_trials(python, lambda: self._symptom.device_bytes(recording, self._first_program))
        self._subject = Programs(self._framework, self._symptom, self._trials)
        self._oracle = Oracle(self._trials, self._subject, self._symptom)
        self._environment = dict(recording.environment)
        if self._gpu is not None:  # the job may have failed before it could ask for the name of its GPU
            self._environment = {"gpu": self._gpu.name, **self._environment}
        self._wrapping = Wrapping(session.folder.redactor, stack_line(self._environment), comment)

    def run(self, known: Report | None = None, has_rerun: bool = False) -> Result:
        """Find a script that shows the failure, minimize it, deliver it and explain it."""
        session, recording = self._session, self._recording
        session.budget.start()
        facts = session.threads.start(self._facts)
        original = session.threads.start(self._original_size)
        known = self._with_account(known or Report("not-reproduced"))
        first = self._first_failing(known, has_rerun)
        if isinstance(first, Conclusion):
            report = replace(first.report, environment=facts.result(), original=original.result())
            if report.failure is not None:
                incident = incident_of(recording, report.failure, self._framework)
                if incident is not None and report.incident is not None:  # the symptom has told where it began
                    incident = replace(incident, origins=report.incident.origins)
                report = replace(report, incident=incident)
            return session.finish(replace(report, trials=self._trials.count), first.script, recording)
        return self._from_first(first, known, original, facts)

    def run_if_found(self, trials_before: int) -> Result | None:
        """Do as `run` does if a guess shows the failure. Otherwise write nothing."""
        self._trials.count = trials_before
        first = find_failing(self._guesses_of_ops(), self._oracle, repeats=False)
        if isinstance(first, NotFound):
            return None
        start = self._session.threads.start
        known = self._with_account(Report("not-reproduced"))
        return self._from_first(first, known, start(self._original_size), start(self._facts))

    def _from_first(
        self, first: Found[Program], known: Report, original: Future[Size], facts: Future[dict[str, object]]
    ) -> Result:
        session, recording = self._session, self._recording
        first = without_needless_variables(first, self._oracle)
        minimized = self._minimize(first)
        size = self._larger_of(original.result(), first.guess.program)
        known = replace(known, original=size, environment=facts.result(), trials=self._trials.count, route="program")
        conclusion = conclusion_of(minimized, known, self._wrapping, session)
        report = self._with_incident(conclusion.report, first.guess, minimized.case)
        if report.verdict == "reproduced" and not report.stopped:
            report = self._explained(report, conclusion.script, minimized, first.guess)
        return session.finish(replace(report, trials=self._trials.count), conclusion.script, recording)

    # What is known without a trial

    def _with_account(self, report: Report) -> Report:
        """Add what the recording alone tells. It is reported whether or not a script is found."""
        recording = self._recording
        report = replace(report, verdict="not-reproduced", failure=recording.failure, framework=recording.framework)
        report = report.with_findings(
            *notes.about_recording(recording),
            *notes.about_a_nan(recording.failure),
            *about_device(recording.environment, self._gpu),
        )
        report = self._symptom.with_account(report, recording, self._framework)
        return ranks.with_account(report, recording)

    def _facts(self) -> dict[str, object]:
        if not self._is_local:
            return dict(self._environment)
        facts = system_facts(self._python, self._framework, self._gpu, self._recording.scene.packages)
        return {**self._environment, **facts}

    def _original_size(self) -> Size:
        if self._given and not self._recording.events:  # all that there is, is a log
            return self._subject.measure(self._given[0].program)
        return self._subject.measure(self._framework.whole_step(self._recording))

    def _larger_of(self, step: Size, first: Program) -> Size:
        """A value from the middle of a step may be larger than all of the step's inputs."""
        start = self._subject.measure(first)
        return replace(step, ops=step.ops or start.ops, elements=max(step.elements, start.elements))

    # Finding a program that fails

    def _plain_guesses(self) -> Iterable[ProgramGuess]:
        return self._symptom.guesses(self._recording, self._framework) if self._given is None else self._given

    def _first_program(self) -> Program | None:
        return next((guess.program for guess in self._plain_guesses()), None)

    def _guesses_of_ops(self) -> Iterator[ProgramGuess]:
        for guess in self._plain_guesses():
            program = self._framework.with_plain_values(self._symptom.with_sound_inputs(guess.program))
            if program.calls and self._recording.could_have_held(program) and not self._is_undefined(program):
                yield from self._symptom.forms(replace(guess, program=program), self._framework)

    def _guesses(self) -> Iterator[ProgramGuess]:
        yield from self._guesses_of_ops()
        variables = {**self._recording.env, **self._recording.device_env}
        if variables and self._symptom.ends_run:
            program = self._framework.trivial_program(self._wants_gpu, variables)
            yield Guess("a trivial op under the run's variables", program)

    def _is_undefined(self, program: Program) -> bool:
        """Return whether values that a guess made up would spoil the result by themselves."""
        has_recorded_values = any(tensor.values.data for tensor in program.inputs.values())
        if not self._symptom.checks_values or has_recorded_values:
            return False
        return any(departure.is_about_values for departure in self._framework.departures(program))

    def _first_failing(self, known: Report, has_rerun: bool) -> Found[Program] | Conclusion:
        """Return where to start, or the conclusion if there is nothing to reduce."""
        if self._symptom.is_settled_by(self._recording):
            return Conclusion(known)
        try:
            if self._gpu is not None and self._gpu.faults and not self._passes_smoke_test(self._gpu):
                return self._faulty_card(self._gpu, known)
            found = self._search()
        except Stopped:
            return stopped_before_a_script(known, self._session)
        if isinstance(found, faults.MachineFault):
            return _faulty_machine(found, known)
        if isinstance(found, NotFound):
            return Conclusion(self._without_script(found, known, has_rerun))
        return found

    def _search(self) -> Found[Program] | NotFound | faults.MachineFault:
        """Try the guesses beside a smoke test. The slow check of the machine is made only if there is a doubt."""
        recording, trials = self._recording, self._trials
        self._session.budget.check()
        has_room = self._gpu is not None and not was_short_of_memory(recording)
        trials.expect(forecast.after_failure(self._framework, self._symptom, recording.env, self._wants_gpu, has_room))
        trials.progress.phase("looking for a program that fails")
        if not self._is_local:
            return find_failing(self._guesses(), self._oracle)
        is_sound = trials.threads.start(faults.passes_in_a_fork, recording, trials)
        check_machine = functools.cache(self._check_machine)

        def is_machines_fault() -> bool:
            return not is_sound.result() and check_machine() is not None

        found = find_failing(self._guesses(), self._oracle, is_machines_fault)
        is_unexplained = isinstance(found, NotFound) and self._symptom.ends_run and not self._lacks_op()
        if is_unexplained or not is_sound.result():
            return check_machine() or found
        return found

    def _check_machine(self) -> faults.MachineFault | None:
        env = faults.smoke_environment(self._gpu, self._session.shares_a_gpu)
        wrapping = replace(self._wrapping, comment="")
        return faults.find_machine_fault(self._recording, self._symptom, self._python, env, wrapping, self._trials)

    def _passes_smoke_test(self, gpu: Gpu) -> bool:
        is_lost = not gpu.uuid  # then it has no name by which a process could ask for it
        return not is_lost and faults.passes_in_a_fork(self._recording, self._trials)

    def _faulty_card(self, gpu: Gpu, known: Report) -> Conclusion:
        self._session.folder.write("administrator.md", faults.administrator_note(gpu))
        advice = Note(
            "A trivial convolution fails on it too, so nothing else was run. Send administrator.md to whoever runs it."
        )
        title = self._symptom.masked(self._recording.mask).title
        script = self._wrapping.wrapped(smoke_test([self._framework.name], on_gpu=True), title)
        cause = Cause("environment", next(iter(hardware_faults(gpu))).text)
        return Conclusion(replace(known, verdict="environment", cause=cause).with_findings(advice), script)

    # When there is none

    def _lacks_op(self) -> bool:
        """Return whether no op that a script could replay is behind the failure."""
        if self._recording.has_no_op and not self._recording.has_waiting_ranks:
            return True
        if self._given is not None:  # those may have been emptied for another reason, such as a forbidden call
            return False
        return self._symptom.needs_a_guess() and next(self._guesses_of_ops(), None) is None

    def _without_script(self, found: NotFound, known: Report, has_rerun: bool) -> Report:
        recording = self._recording
        next_step = notes.next_step(self._symptom.next_step(recording, has_rerun), self._session.command_with)
        if own := self._symptom.without_script(known, found.tried, next_step):
            return own
        if self._lacks_op():
            report = known.with_findings(no_op.what_happened(recording), next_step)
        else:
            tried = notes.nothing_reproduced(recording, found.tried, found.spared_neighbours)
            report = known.with_findings(*tried, next_step)
        cause = None if report.cause else no_op.cause_of(recording)
        return report.with_cause(cause) if cause else report

    # When there is one

    def _minimize(self, first: Found[Program]) -> Minimized[Program]:
        self._trials.expect(forecast.after_finding(self._framework, self._symptom, first.guess.program))
        store = functools.partial(self._session.folder.save_for_resuming, RESUME_BEST)
        return minimize_in_folder(first, self._oracle, self._wrapping, self._session, store)

    def _with_incident(self, report: Report, first: ProgramGuess, reduced: Program) -> Report:
        failure = report.failure or self._recording.failure
        incident = incident_of(self._recording, failure, self._framework, first.program, reduced)
        report = replace(report, incident=incident, is_compiled=bool(self._framework.stages(reduced)))
        return report.with_findings(*notes.about_program(reduced, first.has_guessed_values))

    def _control(self, minimized: Minimized[Program]) -> ControlScript | None:
        oracle = minimized.oracle
        if oracle.evidence.runs > 1:  # one pass of a flaky script would prove nothing
            return None
        candidates = controls_of_program(minimized.case, oracle)
        return first_that_passes(candidates, self._symptom, self._wrapping, self._trials, Isolation.FORK)

    def _explanations(self, bare: Report, minimized: Minimized[Program], first: ProgramGuess) -> Iterator[Report]:
        """Yield the report each time it has grown: by the explanation, and then by each further inquiry."""
        explanations = Explainer(minimized.case, first, self._recording, minimized.oracle).explain(bare.cause)
        explanation = next(explanations)
        yield explanation.added_to(bare)
        bare = with_control(bare, self._control(minimized), self._session)
        report = explanation.added_to(bare)
        yield report
        for explanation in explanations:
            report = explanation.added_to(bare)
            yield report
        if not explanation.is_about_op:
            return
        case = Verified(minimized.case, first.program, minimized.oracle, report, explanation.own_call)
        for addition in additions(case, self._wrapping):
            for name, text in addition.files.items():
                self._session.folder.write(name, text)
            report = addition.added_to(report)
            yield report

    def _explained(
        self, report: Report, script: Script | None, minimized: Minimized[Program], first: ProgramGuess
    ) -> Report:
        """Show the script, and then each finding as soon as it is established. A stop keeps what is known by then."""
        session = self._session
        session.show(report, script, self._recording)
        session.progress.phase("explaining")
        try:
            for fuller in self._explanations(report, minimized, first):
                if fuller != report:
                    report = fuller
                    session.show(replace(report, trials=self._trials.count), script, self._recording)
        except Stopped:
            return notes.stopped_with_script(report, session.budget.stopped, session.folder.resumable_path)
        return report


def _faulty_machine(fault: faults.MachineFault, known: Report) -> Conclusion:
    report = replace(
        known,
        verdict="environment",
        reduced=Size(1),
        verified=fault.delivered.verified,
        findings=fault.findings,
        workarounds=tuple(map(Avoidance.of, fault.fixes)),
        cause=Cause("environment", fault.findings[0].text),
    )
    return Conclusion(report, fault.delivered.script)
