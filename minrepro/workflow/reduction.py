"""From a failure and guesses at its Program to a finished output folder."""

from __future__ import annotations

import contextlib
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from minrepro.diagnose.gpus import all_gpus, visible
from minrepro.diagnose.machine import hardware_faults
from minrepro.diagnose.system import system_facts
from minrepro.diagnose.trivial import trivial_script
from minrepro.frameworks import framework_named
from minrepro.frameworks.base import Attempt, family_of, likeliest_culprit
from minrepro.frameworks.replay import was_short_of_memory
from minrepro.model.errors import Stopped
from minrepro.model.messages import headline
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Report, Size, Verified
from minrepro.model.script import Script
from minrepro.reduce.order import count_elements
from minrepro.report import explain
from minrepro.report.folder import RESUME_BEST
from minrepro.trials.outcome import Isolation
from minrepro.workflow import environment
from minrepro.workflow.diagnosis import Diagnosis, diagnose, start_slow_trials
from minrepro.workflow.oracle import Lab, TrialOracle
from minrepro.workflow.overrun import OverrunOracle
from minrepro.workflow.search import climb
from minrepro.workflow.session import Result, Session
from minrepro.workflow.settle import Settler
from minrepro.workflow.warm_up import stock_for

_SAVE_INTERVAL_S = 1.0


class _MachineAtFault(Exception):
    """The report says so already, and there is nothing to reduce."""


class Reduction:
    def __init__(self, session: Session, recording: Recording, python: str) -> None:
        self._session = session
        self._recording = recording
        self._python = python
        self._framework = framework_named(recording.framework)
        gpus = all_gpus() if environment.wants_gpu(recording) or session.options.devices else []
        self._gpu = environment.failing_gpu(recording, gpus) if environment.wants_gpu(recording) else None
        recorded = recording.environment.get("recorded")
        model = (recorded if isinstance(recorded, dict) else recording.environment).get("gpu")
        self._lab = Lab(
            self._framework,
            session.runner_for(python, visible(gpus), self._gpu, model and str(model)),
            recording.failure,
            session.progress,
        )
        self._lab.timeout = max(self._lab.timeout, min(3 * recording.seconds, 600))
        self._lab.calibrate_imports(0 if recorded else recording.seconds)
        self._background = ThreadPoolExecutor(4)
        self._found: Attempt | None = None
        self._stock = 0
        self._trivial: Future[bool] | None = None
        self._saved_at = 0.0
        self._best: Program | None = None
        self._script: Script | None = None
        self._report = Report(
            "not-reproduced", recording.failure, recording.framework, environment=recording.environment
        )

    def _size(self, program: Program) -> Size:
        return Size(len(program.calls), count_elements(program, self._framework))

    def _checkpoint(self, program: Program) -> None:
        if self._best is not None:
            self._rule_out_machine()
        self._best, self._script = program, self._framework.render(program)
        size = self._size(program)
        self._report = replace(self._report, reduced=size)
        self._session.progress.size(size.ops, size.elements)
        self._session.folder.write_script(self._script)
        if self._found is not None and not self._script.files and time.monotonic() > self._saved_at + _SAVE_INTERVAL_S:
            self._saved_at = time.monotonic()
            self._session.folder.save_for_resuming(RESUME_BEST, replace(self._found, program=program))

    def _note(self, *findings: Note) -> None:
        self._report = replace(self._report, findings=(*self._report.findings, *findings))

    def _blame(self, attempt: Attempt, program: Program) -> None:
        """Name the op that the reduction arrived at. The call that reported the error may have been another."""
        named = [call for call in program.calls if family_of(call) == attempt.op]
        call = named[-1] if named else likeliest_culprit(program)
        failure = self._recording.failure
        phase = "backward" if program.calls[-1].sink else failure.phase or "forward"
        # An error about a loop or a branch is not the fault of the op that happens to be left in it.
        flow = (r.kind for r in call.regions if re.search(rf"\b{r.kind}(_loop)?\b", headline(failure.message)))
        op = next((kind for kind in flow if kind in ("while", "scan", "cond")), family_of(call))
        failure = replace(failure, op=op, phase=phase, location=call.location or failure.location)
        self._report = replace(self._report, failure=failure)

    def _trivial_passes(self) -> bool:
        recording = self._recording
        script = trivial_script([recording.framework], environment.wants_gpu(recording), recording.env)
        return self._lab.run(script, Isolation.FORK).passed

    def _rule_out_machine(self) -> None:
        """Waits for the trivial program, once. The first trials run beside it."""
        trivial, self._trivial = self._trivial, None
        if trivial is not None and not trivial.result() and self._blame_machine():
            raise _MachineAtFault

    def _blame_machine(self) -> bool:
        if self._session.options.ray is not None:  # the trials did not run on this machine
            return False
        self._session.progress.phase("checking the machine")
        fault = environment.find_fault(self._recording, self._python, all_gpus(), self._session.budget)
        if fault is not None:
            self._script, self._found = fault.script, None
            self._report = replace(
                self._report,
                verdict="environment",
                failure=self._recording.failure,
                reduced=Size(1),
                verified=fault.verified,
                findings=fault.findings,
                workarounds=fault.fixes,
            )
        return fault is not None

    def _card_is_faulty(self) -> bool:
        gpu = self._gpu
        self._note(*environment.crowding_notes(gpu))
        if gpu is None or not gpu.faults:
            return False
        self._session.folder.write("administrator.md", environment.administrator_note(gpu))
        self._script = trivial_script([self._recording.framework], on_gpu=True)
        self._report = replace(self._report, verdict="environment")
        self._note(*hardware_faults(gpu), Note("No trials were run on it. Send administrator.md to whoever runs it."))
        return True

    def _settle(self, found: Attempt, is_flaky: bool) -> None:
        session, lab = self._session, self._lab
        started: dict[str, Future[Diagnosis]] = {}

        def diagnosis(program: Program, oracle: TrialOracle) -> Future[Diagnosis]:
            """Started as soon as there is a result, so that it runs beside the cold verification."""
            self._rule_out_machine()
            if (digest := self._framework.render(program).digest) not in started:
                # Workers that open from now on hold up the cold runs, so none does unless a trial waits for it.
                lab.runner.prepare(self._recording.framework, found.program.env, min(self._stock, 1))
                arguments = (oracle, program, found.program)
                started[digest] = self._background.submit(diagnose, *arguments)
            return started[digest]

        self._found = found
        settled = Settler(lab, session.budget, self._checkpoint, diagnosis).settle(found, is_flaky)
        self._checkpoint(settled.program)
        self._conclude(settled.program, settled.verified)
        if settled.verified.failed:
            session.progress.phase("diagnosing")
            result = diagnosis(settled.program, settled.oracle).result()
            self._note(*result.findings)
            if isinstance(settled.oracle, OverrunOracle) and settled.verified.error != lab.failure.title:
                self._note(
                    Note(f"The original run ended with {lab.failure.title}, this script with {settled.verified.error}.")
                )
            for name, text in result.files.items():
                session.folder.write(name, text)
            # One pass of a flaky script would prove nothing. Each verdict on an overrun rests on several.
            if settled.verified.rate == 1 or isinstance(settled.oracle, OverrunOracle):
                self._report = replace(self._report, needs=result.needs, workarounds=result.workarounds)

    def _conclude(self, program: Program, verified: Verified) -> None:
        assert self._found is not None
        self._blame(self._found, program)
        self._report = replace(self._report, verified=verified)
        self._report = replace(self._report, verdict="reproduced") if verified.failed else self._report
        self._note(*explain.about_result(self._found.description, program, verified))

    def _stop_early(self) -> None:
        budget = self._session.budget
        self._report = replace(self._report, stopped=budget.stopped)
        if self._best is not None and self._found is not None:
            self._session.folder.save_for_resuming(RESUME_BEST, replace(self._found, program=self._best))
        if budget.stopped == "budget" and self._best is not None and not self._report.verified.runs:
            budget.allow_last_check()
            with contextlib.suppress(Stopped):
                self._conclude(self._best, self._lab.count_failures(self._best, Isolation.COLD, 2))
        is_verified = bool(self._report.verified.failed)
        self._note(
            explain.stopped_early(self._report.stopped, self._best is not None, is_verified, self._session.folder.path)
        )

    def _prepare_workers(self, env: Mapping[str, str], shares_gpu: bool) -> None:
        self._stock = stock_for(self._framework, self._recording.failure) if shares_gpu else 0
        self._lab.runner.prepare(self._recording.framework, env, self._stock)

    def _reduce(self, attempts: Iterable[Attempt]) -> None:
        recording = self._recording
        if self._card_is_faulty():
            return
        self._prepare_workers(recording.env, self._gpu is not None and not was_short_of_memory(recording))
        self._session.progress.phase("looking for a program that fails")
        self._trivial = trivial = self._background.submit(self._trivial_passes)
        climbed = climb(self._lab, attempts, self._rule_out_machine)
        if (found := climbed.found) is None:
            self._rule_out_machine()
            if not (trivial.result() and self._blame_machine()):
                self._note(*explain.nothing_reproduced(recording, climbed.tried))
            return
        self._prepare_workers(found.program.env, found.program.on_gpu and found.program.free_bytes is None)
        if self._stock and recording.failure.kind != "signal":  # a crash may depend on what was loaded before
            self._session.open_device_for_cold_runs()
        start_slow_trials(self._lab, found.program)
        self._blame(found, found.program)
        self._settle(found, climbed.is_flaky)

    def run(self, attempts: Sequence[Attempt] | None = None, start: Report | None = None) -> Result:
        """`attempts` replace the framework's ladder. `start` holds what is known already, such as findings."""
        session, recording = self._session, self._recording
        session.budget.start()
        self._report = replace(start or self._report, verdict="not-reproduced")
        original = attempts[0].program if attempts and not recording.events else None
        step = self._background.submit(lambda: original or self._framework.whole_step(recording))
        facts = self._background.submit(lambda: system_facts(self._python, recording.framework, self._gpu))
        try:
            with contextlib.suppress(_MachineAtFault):
                self._reduce(self._framework.attempts(recording) if attempts is None else attempts)
        except Stopped:
            self._stop_early()
        self._background.shutdown(wait=False)
        gpu = {"gpu": self._gpu.name} if self._gpu else {}  # the job may have failed before it could ask
        report = replace(self._report, environment={**gpu, **self._report.environment, **facts.result()})
        start_size = self._size(step.result())
        if self._found is not None:  # a value from the middle of a step may be larger than all of the step's inputs
            start_size = replace(
                start_size, elements=max(start_size.elements, self._size(self._found.program).elements)
            )
        report = replace(report, original=start_size, trials=self._lab.trials, seconds=session.seconds)
        report, source = session.folder.write_result(report, self._script, recording)
        return Result(report, session.folder.path, source)
