"""From a recorded failure to a finished output folder. `run`, `reduce` and `from-log` all come here."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from minrepro.commands import forecast
from minrepro.commands.conclusion import Conclusion, conclusion_of, minimize_in_folder, stopped_before_a_script
from minrepro.commands.result import Result
from minrepro.commands.session import Session
from minrepro.engine.deliver import Wrapping
from minrepro.engine.find import Found, NotFound, find_failing, without_needless_variables
from minrepro.engine.minimize import Minimized
from minrepro.engine.oracle import Oracle
from minrepro.engine.programs import Programs
from minrepro.engine.trials import Trials
from minrepro.explain import no_op, notes, speed
from minrepro.explain.account import with_account
from minrepro.explain.explanation import explain
from minrepro.explain.incident import incident_of
from minrepro.frameworks import framework_named
from minrepro.frameworks.base import ProgramGuess
from minrepro.frameworks.replay import was_short_of_memory
from minrepro.machine import faults
from minrepro.machine.findings import about_device, hardware_faults
from minrepro.machine.gpus import Gpu, all_gpus, with_uuid
from minrepro.machine.smoke_test import smoke_test
from minrepro.machine.system import system_facts
from minrepro.machine.xids import logged_faults
from minrepro.model.errors import Stopped
from minrepro.model.guess import Guess
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Avoidance, Cause, Note, Report, Size
from minrepro.report.folder import RESUME_BEST
from minrepro.report.header import stack_line
from minrepro.symptoms import symptom_of

_TRIVIAL = "a trivial op under the run's variables"


class Investigation:
    """One recording, and the trials, oracle and wrapping for it. `comment` goes above the code of the result."""

    def __init__(
        self,
        session: Session,
        recording: Recording,
        python: str,
        guesses: Sequence[ProgramGuess] | None = None,
        comment: str = "",
    ) -> None:
        self._session = session
        self._recording = recording
        self._python = python
        self._given = guesses
        self._is_local = session.options.ray is None
        self._framework = framework_named(recording.framework)
        self._symptom = symptom_of(recording.failure)
        self._wants_gpu = faults.wants_gpu(recording)
        gpus = all_gpus() if self._is_local and (self._wants_gpu or session.options.devices) else []
        self._gpu = faults.failing_gpu(recording, gpus) if self._wants_gpu else None
        if self._gpu is not None:
            self._gpu = replace(self._gpu, faults=self._gpu.faults + logged_faults(self._gpu, session.new_xid_lines()))
        recorded = recording.environment.get("recorded")
        model = (recorded if isinstance(recorded, dict) else recording.environment).get("gpu")
        gpu = with_uuid(self._gpu.uuid, gpus) if self._gpu else None
        runner = session.runner_for(python, gpus, gpu, model and str(model), self._job_bytes(guesses))
        self._trials = Trials(runner, session.threads, session.budget, session.progress)
        if recording.seconds and not recorded:
            self._trials.learn_from_script(recording.seconds)
        self._subject = Programs(self._framework, self._symptom, self._trials)
        self._oracle = Oracle(self._trials, self._subject, self._symptom)
        # The job may have failed before it could ask for the name of its GPU.
        self._environment = {**({"gpu": self._gpu.name} if self._gpu else {}), **recording.environment}
        self._wrapping = Wrapping(session.folder.redactor, stack_line(self._environment), comment)

    def _job_bytes(self, given: Sequence[ProgramGuess] | None) -> int:
        """Return the device memory that the job had, or would have had if the call that failed had returned."""
        recording = self._recording
        if not self._wants_gpu or self._symptom.depends_on_free_memory:
            return recording.peak_bytes
        first = next(
            iter(self._framework.guesses(recording, self._symptom.is_raised) if given is None else given), None
        )
        return max(recording.peak_bytes, first.program.device_bytes if first else 0)

    def run(self, known: Report | None = None, has_rerun: bool = False) -> Result:
        """Find a script that shows the failure, minimize it, deliver it and explain it."""
        session, recording, guesses = self._session, self._recording, self._given
        session.budget.start()
        facts = session.threads.start(self._facts)
        original = session.threads.start(self._original_size, guesses)
        known = known or Report("not-reproduced")
        known = replace(known, verdict="not-reproduced", failure=recording.failure, framework=recording.framework)
        known = known.with_findings(*notes.about_recording(recording), *about_device(recording.environment, self._gpu))

        known = with_account(known, recording, self._framework)

        first = self._first_failing(guesses, known, has_rerun)
        if isinstance(first, Conclusion):
            report = replace(first.report, environment=facts.result(), original=original.result())
            if report.failure is not None:
                report = replace(report, incident=incident_of(recording, report.failure, self._framework))
            return session.finish(replace(report, trials=self._trials.count), first.script, recording)

        first = without_needless_variables(first, self._oracle)
        self._trials.expect(forecast.after_finding(self._framework, self._symptom, first.guess.program))
        store = functools.partial(session.folder.save_for_resuming, RESUME_BEST)
        minimized = minimize_in_folder(first, self._oracle, self._wrapping, session, store)
        # A value from the middle of a step may be larger than all of the step's inputs.
        step, start = original.result(), self._subject.measure(first.guess.program)
        largest = replace(step, ops=step.ops or start.ops, elements=max(step.elements, start.elements))
        known = replace(known, original=largest, environment=facts.result())
        known = replace(known, trials=self._trials.count)
        conclusion = conclusion_of(minimized, known, self._wrapping, session)
        report = conclusion.report.with_findings(*notes.about_program(minimized.case, first.guess.has_guessed_values))
        failure, cases = report.failure or recording.failure, (first.guess.program, minimized.case)
        report = replace(report, incident=incident_of(recording, failure, self._framework, *cases))

        if report.verdict == "reproduced" and not report.stopped:
            session.progress.script(session.publish(report, conclusion.script, recording).source or "")
            report = self._explained(report, minimized, first.guess)
        return session.finish(replace(report, trials=self._trials.count), conclusion.script, recording)

    def _facts(self) -> dict[str, object]:
        facts = (
            system_facts(self._python, self._framework, self._gpu, self._recording.scene.packages)
            if self._is_local
            else {}
        )
        return {**self._environment, **facts}

    def _original_size(self, guesses: Sequence[ProgramGuess] | None) -> Size:
        is_from_log = guesses and not self._recording.events
        step = guesses[0].program if guesses and is_from_log else self._framework.whole_step(self._recording)
        return self._subject.measure(step)

    def _guesses(self, given: Iterable[ProgramGuess] | None) -> Iterator[ProgramGuess]:
        recording = self._recording
        guesses = self._framework.guesses(recording, self._symptom.is_raised) if given is None else given
        for guess in guesses:
            program = self._framework.with_plain_values(self._symptom.with_sound_inputs(guess.program))
            if program.calls and recording.could_have_held(program) and not self._is_undefined(program):
                yield from self._symptom.forms(replace(guess, program=program), self._framework)
        if (env := {**recording.env, **recording.device_env}) and self._symptom.ends_run:
            yield Guess(_TRIVIAL, self._framework.trivial_program(self._wants_gpu, env))

    def _is_undefined(self, program: Program) -> bool:
        """Say whether values that a guess made up would spoil the result by themselves."""
        if not self._symptom.checks_values or any(tensor.values.data for tensor in program.inputs.values()):
            return False
        return any(departure.is_about_values for departure in self._framework.departures(program))

    def _first_failing(
        self, guesses: Iterable[ProgramGuess] | None, known: Report, has_rerun: bool
    ) -> Found[Program] | Conclusion:
        """Return where to start, or the conclusion if there is nothing to reduce."""
        try:
            if self._gpu is not None and self._gpu.faults and not self._passes_smoke_test():
                return self._faulty_card(self._gpu, known)
            found = self._search(guesses)
        except Stopped:
            return stopped_before_a_script(known, self._session)
        if isinstance(found, faults.MachineFault):
            delivered = found.delivered
            report = replace(known, verdict="environment", reduced=Size(1), verified=delivered.verified)
            cause = Cause("environment", found.findings[0].text)
            report = replace(
                report, findings=found.findings, workarounds=tuple(map(Avoidance.of, found.fixes)), cause=cause
            )
            return Conclusion(report, delivered.script)
        if isinstance(found, NotFound):
            return Conclusion(self._without_script(found, known, has_rerun))
        return found

    def _lacks_op(self, found: NotFound) -> bool:
        """Guesses that were given may have been emptied for another reason, such as a call that is not allowed."""
        has_no_guess = not found.tried.keys() - {_TRIVIAL} and self._given is None and self._symptom.is_raised
        return has_no_guess or (no_op.has_no_op(self._recording) and not any(r.waits_in for r in self._recording.ranks))

    def _without_script(self, found: NotFound, known: Report, has_rerun: bool) -> Report:
        recording = self._recording
        next_step = notes.next_step(recording, has_rerun, self._session.command_with)
        if self._symptom.is_timed:
            return replace(known, verdict="no-failure", failure=None).with_findings(*speed.none_faster(found.tried))
        if self._symptom.never_ends and not found.tried:
            return known.with_findings(notes.ONLY_RANKS_HANG, next_step)
        if self._lacks_op(found):
            report = known.with_findings(no_op.what_happened(recording), next_step)
        else:
            tried = notes.nothing_reproduced(recording, found.tried, found.spared_neighbours)
            report = known.with_findings(*tried, next_step)
            if recording.failure.type != "TypeError":  # any other may come from a kernel, whatever its words
                return report
        cause = None if report.cause else no_op.cause_of(recording)
        return report.with_cause(cause) if cause else report

    def _passes_smoke_test(self) -> bool:
        """A lost card has no name by which a process could ask for it."""
        is_lost = self._gpu is not None and not self._gpu.uuid
        return not is_lost and faults.passes_in_a_fork(self._recording, self._trials)

    def _search(self, guesses: Iterable[ProgramGuess] | None) -> Found[Program] | NotFound | faults.MachineFault:
        """Try the guesses beside a smoke test. The slow check of the machine is made only if there is a doubt."""
        recording, trials = self._recording, self._trials
        self._session.budget.check()
        has_room = self._gpu is not None and not was_short_of_memory(recording)
        trials.expect(forecast.after_failure(self._framework, self._symptom, recording.env, self._wants_gpu, has_room))
        trials.progress.phase("looking for a program that fails")
        if not self._is_local:
            return find_failing(self._guesses(guesses), self._oracle)
        is_sound = trials.threads.start(faults.passes_in_a_fork, recording, trials)
        wrapping = replace(self._wrapping, comment="")

        @functools.cache
        def check_machine() -> faults.MachineFault | None:
            env = faults.smoke_environment(self._gpu, self._session.shares_a_gpu)
            return faults.find_machine_fault(recording, self._symptom, self._python, env, wrapping, trials)

        def is_machines_fault() -> bool:
            return not is_sound.result() and check_machine() is not None

        found = find_failing(self._guesses(guesses), self._oracle, is_machines_fault)
        is_unexplained = isinstance(found, NotFound) and not self._lacks_op(found) and self._symptom.ends_run
        is_in_doubt = is_unexplained or not is_sound.result()
        return (check_machine() if is_in_doubt else None) or found

    def _faulty_card(self, gpu: Gpu, known: Report) -> Conclusion:
        self._session.folder.write("administrator.md", faults.administrator_note(gpu))
        advice = Note(
            "A trivial convolution fails on it too, so nothing else was run. Send administrator.md to whoever runs it."
        )
        title = self._symptom.masked(self._recording.mask).title
        script = self._wrapping.wrapped(smoke_test([self._framework.name], on_gpu=True), title)
        found = list(hardware_faults(gpu))
        report = replace(known, verdict="environment", cause=Cause("environment", found[0].text))
        return Conclusion(report.with_findings(advice), script)

    def _explained(self, report: Report, minimized: Minimized[Program], first: ProgramGuess) -> Report:
        session = self._session
        session.progress.phase("explaining")
        try:
            explanation = explain(minimized.case, first, self._recording, self._subject, minimized.oracle, report.cause)
        except Stopped:
            reason = session.budget.stopped or "interrupted"
            note = notes.stopped_early(reason, session.folder.resumable_path, has_script=True, is_verified=True)
            return replace(report, stopped=reason).with_findings(note)
        for name, text in explanation.files:
            session.folder.write(name, text)
        return explanation.added_to(report)
