"""`minrepro run`: trace the command once, then reduce what it recorded."""

from __future__ import annotations

import math
import shlex
import time
from dataclasses import replace
from pathlib import Path

from minrepro.capture.blame import Blame, find_blames, make_recording
from minrepro.capture.command import Command, find_python
from minrepro.capture.launch import Run, attach_variables, launch
from minrepro.capture.notebook import as_script
from minrepro.capture.process import Process
from minrepro.model.budget import Budget
from minrepro.model.errors import UsageError
from minrepro.model.messages import is_sticky
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Report
from minrepro.probe import layout
from minrepro.probe.layout import FRAMEWORKS
from minrepro.report import explain
from minrepro.workflow.options import Options
from minrepro.workflow.progress import Progress
from minrepro.workflow.reduction import Reduction
from minrepro.workflow.session import Result, Session, open_session
from minrepro.workflow.warm_up import WarmUp, expect_cold_runs, python_of

_ATTACH_TIMEOUT_S = 10.0


def _not_attached(journal: Path) -> str:
    variables = " ".join(f"{name}={shlex.quote(value)}" for name, value in attach_variables(journal).items())
    return (
        "The tracer has not attached to any Python process. A container, a remote worker, `python -I` or `env -i` "
        f"hides it. To attach it by hand, set these where the script runs: {variables}"
    )


class _Watch:
    """Looks at the journal while the command runs."""

    def __init__(self, session: Session, journal: Path) -> None:
        self._session = session
        self._journal = journal
        self._warn_at = time.monotonic() + _ATTACH_TIMEOUT_S
        self._warm_up = WarmUp(session, journal)

    def __call__(self) -> None:
        if time.monotonic() > self._warn_at:
            self._warn_at = math.inf
            if not (self._journal / layout.ATTACHED).exists():
                self._session.progress.notice(_not_attached(self._journal))
        self._warm_up.poll()


def _reject_bad_input(blame: Blame, command: Command) -> None:
    failure = blame.failure
    if blame.in_framework:
        return
    if failure.type in ("SyntaxError", "IndentationError", "TabError"):
        raise UsageError(f"The script has a syntax error: {failure.message}")
    missing = next((name for name in FRAMEWORKS if failure.message == f"No module named '{name}'"), None)
    if missing is not None:
        python = blame.process.description["python"] if blame.process else command.python
        raise UsageError(f"{missing} is not installed in {python}. Name the interpreter that has it with --python.")
    if command.argv[1:2] == ("-m",) and f"No module named {command.argv[2].partition('.')[0]}" in failure.message:
        raise UsageError(f"No such module: {command.argv[2]}")


class _Job:
    """The user's command. It runs once, and again only with their leave."""

    def __init__(self, session: Session, command: Command) -> None:
        self._session = session
        self._command = command
        self._runs = 0

    def _trace(self, **probe_options: object) -> tuple[Run, Blame | None]:
        session = self._session
        self._runs += 1
        journal = session.scratch / f"journal-{self._runs}"
        session.progress.phase("")
        options = {**session.options.for_probe(), **probe_options}
        run = launch(
            self._command,
            journal,
            options,
            session.budget,
            _Watch(session, journal),
            2 if session.options.stdout_is_ours else None,
        )
        for fault in _tracer_faults(run):
            session.progress.notice(f"The tracer met a problem, and the script went on: {fault}")
        return run, None if session.budget.stopped else next(iter(find_blames(run, session.options.match)), None)

    def _may_rerun(self, purpose: str) -> bool:
        session = self._session
        return not session.budget.stopped and (
            session.options.rerun or session.progress.confirm(f"Run the command again, {purpose}?")
        )

    def _conclude(self, report: Report) -> Result:
        report = replace(report, seconds=self._session.seconds, stopped=self._session.budget.stopped)
        return Result(self._session.folder.write_result(report, None, None)[0], self._session.folder.path)

    def _python(self, blame: Blame) -> str:
        if blame.process is not None:
            return python_of(blame.process, self._session.options)
        return self._command.python or find_python(self._session.options.python)

    def _reduce(self, blame: Blame, recording: Recording) -> Result:
        self._session.folder.save_recording(recording)
        # A bare crash may depend on the heap, so its interpreters must start just as the recipient's will.
        if blame.process is not None and blame.failure.message:
            expect_cold_runs(self._session, blame.process, [blame.failure.message])
        return Reduction(self._session, recording, self._python(blame)).run()

    def _reduce_source(self, blame: Blame, recording: Recording | None) -> Result:
        from minrepro.workflow.source import reduce_source  # libcst is slow to import

        return reduce_source(self._session, self._command, blame.failure, self._python(blame), recording)

    def _second_look(self, recording: Recording) -> tuple[Blame, Recording] | None:
        """The process or the device took the op's inputs with it. Find that op for sure, and save them first."""
        culprit = recording.event(recording.culprit)
        is_unplaced = is_sticky(recording.failure.message) or (culprit is not None and culprit.call.name == "backward")
        if is_unplaced and not self._session.options.sync:
            run, blame = self._trace(sync=True)
            recording = (make_recording(blame, run) if blame else None) or recording
        culprit = recording.event(recording.culprit)
        wanted = [culprit.call.target, culprit.call.location] if culprit else None
        run, blame = self._trace(sync=True, save_before=wanted)
        again = make_recording(blame, run) if blame else None
        return (blame, again) if blame and again else None

    def run(self) -> Result:
        session = self._session
        run, blame = self._trace()
        used_torch = any("torch" in process.description["frameworks"] for process in Process.all_in(run.journal))
        is_watching = session.options.nan or session.options.compare
        # Tracing public calls turns off a few fast paths, and the fault may be in one of them.
        if blame is None and used_torch and session.options.rerun and not is_watching and not session.budget.stopped:
            session.progress.notice("No failure. Running again with less tracing.")
            run, blame = self._trace(light=True)
        if blame is None:
            findings: tuple[Note, ...] = (
                (Note("Interrupted before the command failed."),) if session.budget.stopped else ()
            )
            findings = findings or explain.no_failure(
                run.stderr, could_hide=used_torch and not is_watching and self._runs == 1
            )
            used_gpu = any("gpu" in process.description["environment"] for process in Process.all_in(run.journal))
            if session.options.compare and not used_gpu:
                findings += (Note("No op ran on a GPU, so nothing was compared with the CPU.", "hint"),)
            return self._conclude(Report("no-failure", findings=findings))
        _reject_bad_input(blame, self._command)
        recording = make_recording(blame, run)
        if session.options.source:
            return self._reduce_source(blame, recording)
        if recording is None:
            is_attached = (run.journal / layout.ATTACHED).exists()
            findings = explain.no_framework_op(blame.failure) if is_attached else (Note(_not_attached(run.journal)),)
            seen = blame.process.description if blame.process else {"frameworks": [], "environment": {}}
            report = Report(
                "not-reproduced", blame.failure, next(reversed(seen["frameworks"]), None), findings=findings
            )
            return self._conclude(replace(report, environment=seen["environment"]))
        result = self._reduce(blame, recording)
        lost_values = recording.failure.kind == "signal" or is_sticky(recording.failure.message)
        if result.source is None and lost_values and self._may_rerun("to save the inputs of the op that failed"):
            result = self._reduce(*second) if (second := self._second_look(recording)) else result
        can_reduce_source = self._command.script is not None and not is_watching and not session.budget.stopped
        question = "Reduce the script's own source? That runs changed copies of it many times, in a sandbox."
        if result.source is None and can_reduce_source and session.progress.confirm(question):
            return self._reduce_source(blame, recording)
        return result


def _tracer_faults(run: Run) -> list[str]:
    logs = (process.tracer_log.strip() for process in Process.all_in(run.journal))
    return list(dict.fromkeys(log.splitlines()[-1] for log in logs if log))


def run_command(command: Command, options: Options, progress: Progress, budget: Budget) -> Result:
    if options.source and (command.script is None or options.nan or options.compare):
        raise UsageError("--source needs a script (not -m or a command), and works without --nan and --compare.")
    with open_session(
        options, progress, budget, command.script.stem if command.script else "run", command.argv
    ) as session:
        return _Job(session, as_script(command, session.scratch)).run()
