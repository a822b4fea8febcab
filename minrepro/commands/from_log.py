"""`minrepro from-log`: rebuild the operations of a pasted log, and reduce them where there is a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minrepro.capture.command import find_python
from minrepro.commands.investigate import Investigation
from minrepro.commands.options import Options
from minrepro.commands.result import Result
from minrepro.commands.session import Session, open_session
from minrepro.engine.deliver import Wrapping
from minrepro.frameworks import framework_named
from minrepro.frameworks.base import ProgramGuess
from minrepro.frameworks.families import family_of
from minrepro.logs.reader import Log, read_log
from minrepro.logs.reply import Rebuilt, reply_text, would_ask_for_a_recording
from minrepro.logs.script import comment, programs_of, whole_script
from minrepro.machine.gpus import Gpu, all_gpus, driver_fault, visible
from minrepro.machine.interpreter import Interpreter
from minrepro.machine.origin import install_source
from minrepro.model.budget import Budget
from minrepro.model.errors import Stopped
from minrepro.model.failure import Failure
from minrepro.model.guess import Guess
from minrepro.model.progress import Progress
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Report, Size
from minrepro.model.script import Script
from minrepro.reduce.program.order import count_elements
from minrepro.report.folder import REPLY
from minrepro.report.header import stack_line, without_docstring
from minrepro.report.issue import escaped, fenced
from minrepro.symptoms import symptom_of
from minrepro.trials.outcome import Isolation, Runner

_MAX_QUOTED_SCRIPT = 4000
_FIRST_LOOKS = 8
_FIRST_LOOK_TIMEOUT_S = 120.0


def _machine(interpreter: Interpreter, framework: str, gpu: Gpu) -> dict[str, Any]:
    versions = {framework: interpreter.frameworks[framework], "python": interpreter.version}
    versions |= interpreter.matching("jaxlib") if framework == "jax" else {}
    if cudnn := interpreter.cudnn_version():
        versions["cudnn"] = cudnn
    return {**versions, "gpu": gpu.name, "driver": gpu.driver}


class _Rebuild:
    def __init__(self, session: Session, log: Log, report: Report, wanted: str | None) -> None:
        self._session = session
        self._log = log
        self._logged = symptom_of(log.failure, "paste") if log.failure else None
        self._framework = framework = framework_named(log.framework_for_scripts(wanted))
        self._operations = operations = [each for each in log.operations if framework.name in each.frameworks]
        self._programs = [programs_of(operation, framework) for operation in operations]
        plainest = [variants[0] for variants in self._programs]
        self._script = whole_script(framework, operations)
        self._op = operations[-1].op.family if log.blames_its_operations else None
        self._size = Size(sum(len(p.calls) for p in plainest), sum(count_elements(p, framework) for p in plainest))
        self._assumed = ", ".join(dict.fromkeys(name for operation in operations for name in operation.missing))
        notes = [Note(f"Not in the log, so assumed: {self._assumed}.", "assumed")] if self._assumed else []
        lost = [name for operation in operations for name in operation.not_rebuilt(framework.name)]
        lost += [
            f"the {each.op.noun}, which {framework.name} cannot spell"
            for each in log.operations
            if each not in operations
        ]
        notes += [Note(f"In the log, but not rebuilt: {', '.join(dict.fromkeys(lost))}.", "assumed")] if lost else []
        self._report = replace(
            report,
            failure=log.failure and replace(log.failure, op=self._op),
            framework=framework.name,
            original=self._size,
            findings=(*report.findings, *notes),
        )

    def _all_operations(self, report: Report) -> Script:
        wrapping = Wrapping(self._session.folder.redactor, stack_line(report.environment, "GPU not stated"))
        return wrapping.wrapped(self._script, report.failure.title if report.failure else "Reproducer")

    def _without_result(self, report: Report, *findings: Note) -> Result:
        report = replace(report, original=self._size, reduced=self._size, stopped=self._session.budget.stopped)
        return self._session.finish(report.with_findings(*findings), self._all_operations(report))

    def unverified(self, *findings: Note) -> Result:
        return self._without_result(replace(self._report, verdict="unverified"), *findings)

    def _guesses(self) -> list[ProgramGuess]:
        """An error is most likely from the last operation in the log, and a warning from the first."""
        is_warning = self._logged is not None and not self._logged.ends_run
        numbered = list(enumerate(zip(self._operations, self._programs), 1))[:: 1 if is_warning else -1]
        return [
            Guess(
                f"operation {number} of the log",
                program,
                operation.op.family if any(family_of(c) == operation.op.family for c in program.calls) else None,
            )
            for number, (operation, programs) in numbered
            for program in programs
        ]

    def _failure_here(self, guesses: Sequence[ProgramGuess], runner: Runner) -> Failure | None:
        """Return the log's failure as this machine words it, or else the first that an operation gives."""
        logged, session = self._logged, self._session
        if logged is not None and not logged.ends_run:
            return logged.failure
        session.progress.phase("running the log's operations")
        for guess in guesses[: _FIRST_LOOKS if logged else None]:
            script = self._framework.render(guess.program)
            outcome = runner.run(script, Isolation.FORK, _FIRST_LOOK_TIMEOUT_S, session.budget)
            session.progress.trial(outcome.summary)
            if seen := logged.shown_by(outcome) if logged else next(iter(outcome.failures), None):
                return replace(seen, location=None)
        return self._log.failure

    def run(self) -> Result:
        session, name = self._session, self._framework.name
        if not self._log.blames_its_operations:
            return self.unverified(
                Note("Not run: the error that ended the run has nothing to do with these operations.")
            )
        interpreter, cards = Interpreter.inspect(find_python(session.options.python)), all_gpus()
        gpus = visible(cards)
        if name not in interpreter.frameworks:
            return self.unverified(
                Note(
                    f"Not run: {name} is not installed. Name an interpreter with --python, or another framework "
                    "with --framework."
                )
            )
        if not gpus:
            return self.unverified(Note(f"Not run: {driver_fault() or 'there is no GPU here.'}"))
        if gpus[0].faults:
            return self.unverified(Note(f"Not run: the GPU reports {gpus[0].faults[0]}."))
        guesses, logged = self._guesses(), self._log.environment
        machine = _machine(interpreter, name, gpus[0])
        report = replace(self._report, environment={**machine, "log": logged}, reduced=self._size)
        session.folder.write_draft(self._all_operations(report))
        session.budget.start()
        try:
            needed = max((guess.program.device_bytes for guess in guesses), default=0)
            runner = session.runner_for(interpreter.path, cards, gpus[0], gpus[0].name, needed)
            failure = self._failure_here(guesses, runner)
        except Stopped:
            return self._without_result(report, Note("Stopped before a script that fails was found."))
        if failure is None:
            return self._without_result(report, Note("The log names no error, and its operations pass here."))
        notes = [] if self._log.failure else [Note("The log names no error. This is what its operation raises here.")]
        differing = [f"{key} {value}" for key, value in logged.items() if value not in str(machine.get(key, value))]
        if differing:
            notes.append(
                Note(f"The log is from {', '.join(differing)}, unlike this machine: a pass here clears nothing.")
            )
        failure = replace(failure, op=self._op, phase="compile" if name == "jax" else None)
        report = replace(report, failure=failure, findings=(*notes, *report.findings))
        recording = Recording(name, failure, environment=report.environment)
        assumed = comment(f"Not in the log, so assumed before the reduction: {self._assumed}") if self._assumed else ""
        result = Investigation(session, recording, interpreter.path, guesses, assumed).run(report)
        if result.source is not None:
            return result
        # What an investigation advises is about a recording, and there is none.
        kept = tuple(note for note in result.report.findings if note.kind not in ("next", "no-script"))
        if result.report.stopped:
            return self._without_result(replace(result.report, findings=kept))
        note = Note(f"No operation of the log failed that way here. repro.py holds them all; send {REPLY} for more.")
        return self._without_result(replace(result.report, findings=kept), note)


def _for_reply(result: Result) -> Rebuilt:
    report, code = result.report, without_docstring(result.source or "")
    return Rebuilt(
        report.verdict,
        fenced(code, "python") if 0 < len(code) <= _MAX_QUOTED_SCRIPT else None,
        escaped(stack_line(report.environment)) if report.verdict != "unverified" and not report.stopped else "",
        escaped(report.cause.statement) if report.cause and report.cause.kind != "unknown" else None,
        next((escaped(way.text) for way in report.workarounds), None),
    )


def from_log(
    text: str,
    options: Options,
    progress: Progress,
    budget: Budget,
    run: bool = True,
    framework: str | None = None,
    install_from: str | None = None,
) -> Result:
    log, install = read_log(text), install_source(install_from)
    findings = log.findings
    if install is None and would_ask_for_a_recording(log):
        hint = "To have the reply ask for a recording, say with --install-from where the reporter can get minrepro."
        findings += (Note(hint, "hint"),)
    operations = tuple(dict(operation.facts) for operation in log.operations)
    report = Report(
        "not-reproduced",
        log.failure,
        log.framework,
        environment=log.environment,
        findings=findings,
        operations=operations,
    )
    with open_session(options, progress, budget, "log") as session:
        session.failure_is_public = True
        if log.operations:
            rebuild = _Rebuild(session, log, report, framework)
            result = rebuild.run() if run else rebuild.unverified()
        else:
            result = session.finish(report.with_findings(Note(f"The log describes no operation. See {REPLY}.", "next")))
        session.folder.write(REPLY, reply_text(log, _for_reply(result) if log.operations else None, install))
        return result
