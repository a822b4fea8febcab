"""`minrepro from-log`: rebuild the operations of a pasted log, and reduce them where there is a GPU."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from minrepro.capture.command import find_python
from minrepro.diagnose.gpus import Gpu, all_gpus, visible
from minrepro.diagnose.interpreter import Interpreter
from minrepro.frameworks import framework_named
from minrepro.frameworks.base import Attempt
from minrepro.logs.assumed import completed
from minrepro.logs.programs import programs
from minrepro.logs.reader import Log, read_log
from minrepro.logs.reply import reply_text
from minrepro.logs.script import comment, whole_script
from minrepro.model.budget import Budget
from minrepro.model.errors import Stopped
from minrepro.model.failure import Failure
from minrepro.model.messages import core_sentence
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Report, Size
from minrepro.model.script import Script
from minrepro.reduce.order import count_elements
from minrepro.report.folder import SCRIPT
from minrepro.trials.outcome import Isolation, Runner
from minrepro.workflow.options import Options
from minrepro.workflow.progress import Progress
from minrepro.workflow.reduction import Reduction
from minrepro.workflow.session import Result, Session, open_session

REPLY = "reply.md"
_FIRST_LOOKS = 8
_FIRST_LOOK_TIMEOUT_S = 120.0
_MIN_SHARED_TEXT = 24


def _is_same_error(logged: Failure, seen: Failure) -> bool:
    """Exception classes get renamed between releases, and a paste may have lost spaces or its end."""
    short, long = sorted(("".join(core_sentence(each.message).split()) for each in (logged, seen)), key=len)
    return logged.kind == seen.kind and len(short) >= _MIN_SHARED_TEXT and long.startswith(short)


def _machine(interpreter: Interpreter, framework: str, gpu: Gpu) -> dict[str, Any]:
    versions = {framework: interpreter.frameworks[framework], "python": interpreter.version}
    versions |= interpreter.matching("jaxlib") if framework == "jax" else {}
    if wheels := interpreter.matching(r"nvidia-cudnn(-cu\d+)?"):
        versions["cudnn"] = next(iter(wheels.values()))
    return {**versions, "gpu": gpu.name, "driver": gpu.driver}


def _write(session: Session, report: Report, script: Script | None, *findings: Note) -> Result:
    report = replace(report, findings=(*report.findings, *findings), seconds=session.seconds)
    report, source = session.folder.write_result(replace(report, stopped=session.budget.stopped), script, None)
    return Result(report, session.folder.path, source)


class _Rebuild:
    def __init__(self, session: Session, log: Log, report: Report) -> None:
        self._session = session
        self._log = log
        self._framework = framework = framework_named(log.operations[0].framework)
        operations = [completed(operation) for operation in log.operations]
        self._programs = [programs(operation, framework.name) for operation in operations]
        plainest = [variants[0] for variants in self._programs]
        self._script = whole_script(framework, list(zip(operations, plainest)))
        self._size = Size(sum(len(p.calls) for p in plainest), sum(count_elements(p, framework) for p in plainest))
        self._assumed = ", ".join(dict.fromkeys(name for operation in log.operations for name in operation.missing))
        notes = [Note(f"Not in the log, so assumed: {self._assumed}.", "assumed")] if self._assumed else []
        self._report = replace(
            report,
            failure=log.failure and replace(log.failure, op="conv"),
            framework=framework.name,
            original=self._size,
            findings=(*report.findings, *notes),
        )

    def unverified(self, *findings: Note) -> Result:
        report = replace(self._report, verdict="unverified", reduced=self._size)
        return _write(self._session, report, self._script, *findings)

    def _attempts(self) -> list[Attempt]:
        """An error is most likely from the last operation in the log, and a warning from the first."""
        is_warning = self._log.failure is not None and self._log.failure.kind == "match"
        numbered = list(enumerate(self._programs, 1))[:: 1 if is_warning else -1]
        return [Attempt(f"operation {n} of the log", program, "conv") for n, each in numbered for program in each]

    def _failure_here(self, attempts: Sequence[Attempt], runner: Runner) -> Failure | None:
        """The log's failure as this machine words it. Where the log has none, the first that an operation gives."""
        logged = self._log.failure
        if logged is not None and logged.kind == "match":
            return logged
        self._session.progress.phase("running the log's operations")
        for attempt in attempts[: _FIRST_LOOKS if logged else None]:
            script = self._framework.render(attempt.program)
            outcome = runner.run(script, Isolation.FORK, _FIRST_LOOK_TIMEOUT_S)
            self._session.progress.trial(outcome.summary)
            for seen in outcome.failures:
                if logged is None or _is_same_error(logged, seen):
                    return seen
        return logged

    def _marked(self, result: Result) -> Result:
        """Reduction writes the script anew, without the comments."""
        if result.source is None or not self._assumed or result.report.verdict == "environment":
            return result
        header, end, code = result.source.partition('\n"""\n')
        note = comment(f"Not in the log, so assumed before the reduction: {self._assumed}")
        source = header + end + note + code
        self._session.folder.write(SCRIPT, source)
        return replace(result, source=source)

    def run(self) -> Result:
        session, name = self._session, self._framework.name
        interpreter, gpus = Interpreter.inspect(find_python(session.options.python)), visible(all_gpus())
        if name not in interpreter.frameworks:
            return self.unverified(Note(f"Not run: {name} is not installed. Name an interpreter with --python."))
        if not gpus or gpus[0].faults:
            return self.unverified(Note(f"Not run: {'the GPU reports faults' if gpus else 'there is no GPU here'}."))
        attempts, logged = self._attempts(), self._log.environment
        machine = _machine(interpreter, name, gpus[0])
        report = replace(self._report, environment={**machine, "log": logged}, reduced=self._size)
        session.folder.write_script(self._script)
        session.budget.start()
        try:
            failure = self._failure_here(attempts, session.runner_for(interpreter.path, gpus, gpus[0], gpus[0].name))
        except Stopped:
            return _write(session, report, self._script, Note("Stopped before a script that fails was found."))
        if failure is None:
            return _write(session, report, self._script, Note("The log names no error, and its operations pass here."))
        notes = [] if self._log.failure else [Note("The log names no error. This is what its operation raises here.")]
        differing = [f"{key} {value}" for key, value in logged.items() if value not in str(machine.get(key, value))]
        if differing:
            notes.append(
                Note(f"The log is from {', '.join(differing)}, unlike this machine: a pass here clears nothing.")
            )
        failure = replace(failure, op="conv", phase="compile" if name == "jax" else None)
        report = replace(report, failure=failure, findings=(*notes, *report.findings))
        recording = Recording(name, failure, environment=report.environment)
        result = Reduction(session, recording, interpreter.path).run(attempts, start=report)
        if result.source is not None:
            return self._marked(result)
        # What a reduction advises is about a recording, and there is none.
        kept = tuple(note for note in result.report.findings if note.kind != "next" and "recording" not in note.text)
        note = Note(f"No operation of the log failed that way here. repro.py holds them all; send {REPLY} for more.")
        return _write(session, replace(result.report, findings=kept, original=self._size), self._script, note)


def from_log(text: str, options: Options, progress: Progress, budget: Budget, run: bool = True) -> Result:
    log = read_log(text)
    report = Report(
        "not-reproduced",
        log.failure,
        environment=log.environment,
        findings=log.findings,
        operations=tuple(operation.described() for operation in log.operations),
    )
    with open_session(options, progress, budget, "log") as session:
        if log.operations:
            rebuild = _Rebuild(session, log, report)
            result = rebuild.run() if run else rebuild.unverified()
        else:
            note = Note(f"The log describes no operation. {REPLY} asks the reporter for a recording.", "next")
            result = _write(session, report, None, note)
        session.folder.write(REPLY, reply_text(log, result.report.verdict))
        return result
