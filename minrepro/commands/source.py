"""`--source`: from the user's failing script, or from a stopped reduction of it, to a finished output folder."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import socket
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from minrepro.capture.command import Command
from minrepro.commands.conclusion import Conclusion, conclusion_of, minimize_in_folder, stopped_before_a_script
from minrepro.commands.result import Result
from minrepro.commands.session import Session
from minrepro.engine.deliver import Wrapping
from minrepro.engine.find import NotFound, find_failing
from minrepro.engine.oracle import Oracle
from minrepro.engine.sources import Sources, ways_to_run
from minrepro.engine.trials import Trials
from minrepro.frameworks import framework_named
from minrepro.machine.gpus import Gpu, all_gpus, visible, with_uuid
from minrepro.model.errors import Stopped, UsageError
from minrepro.model.failure import Failure
from minrepro.model.guess import Guess
from minrepro.model.masking import Mask
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Report, Size
from minrepro.model.script import Script
from minrepro.probe import layout
from minrepro.reduce.source.edits import Source
from minrepro.reduce.source.modules import standalone
from minrepro.reduce.source.paths import portable
from minrepro.reduce.source.text import count_lines
from minrepro.report.folder import RESUME_SOURCE
from minrepro.report.header import stack_line
from minrepro.symptoms import symptom_of
from minrepro.trials.local import LocalRunner
from minrepro.trials.mirror import Mirror
from minrepro.trials.places import SandboxedPlace
from minrepro.trials.sandbox import choose_sandbox

_CLOCK_SLACK_S = 2.0  # file systems round their times
# What a launcher would set for a job of one process.
_GROUP_OF_ONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
_OWN_CODE = (
    "repro.py holds your own code, with lines removed, and ran only in a sandbox. Read it before you run or share it."
)


@dataclass(frozen=True)
class SourceJob:
    """All that a source reduction starts from. A stopped run stores one under these names."""

    text: str
    failure: Failure
    python: str
    working_folder: str
    started: float  # when the user's script did, since the epoch: it may write again the files that it wrote since
    seconds: float  # that it took
    original_lines: int
    origin: str = ""  # of the output folder, as `origin_of` gives it
    framework: str | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    peak_bytes: int = 0  # of device memory, which a copy of the script may take too
    gpu_uuid: str | None = None


def origin_of(folder: Path) -> str:
    """Return a mark that a folder keeps when it is moved, and loses when it is copied or sent."""
    identity = f"{socket.gethostname()} {os.getuid()} {folder.stat().st_ino}"
    return hashlib.sha256(identity.encode()).hexdigest()


def job_of(
    session: Session, command: Command, failure: Failure, python: str, recording: Recording | None, is_a_rank: bool
) -> SourceJob:
    """Return the job for a script that has just failed. Its text is the script and its modules, as one file."""
    assert command.script is not None
    env = dict(layout.behaviour_variables(os.environ))
    if is_a_rank:
        env.update(_GROUP_OF_ONE)
    try:
        text = standalone(command.script, command.argv[2:], env)
    except (OSError, SyntaxError, UnicodeError) as error:
        raise UsageError(f"--source cannot read {command.script} or a module that it imports: {error}") from error
    started = time.time() - session.seconds - _CLOCK_SLACK_S
    working_folder = str(command.folder or Path.cwd())
    job = SourceJob(text, failure, python, working_folder, started, session.seconds, count_lines(text))
    if recording is None:
        return job
    return replace(
        job,
        framework=recording.framework,
        environment=recording.environment,
        peak_bytes=recording.peak_bytes,
        gpu_uuid=recording.gpu_uuid,
    )


def _conclude(job: SourceJob, oracle: Oracle[Source], known: Report, session: Session) -> Conclusion:
    """Find a way to run the script that fails in the sandbox, and minimize it."""

    def store(guess: Guess[Source]) -> None:
        session.folder.save_for_resuming(RESUME_SOURCE, replace(job, text=guess.program.text), redacts=False)

    session.progress.phase("running the script in the sandbox")
    try:
        found = find_failing(ways_to_run(job.text), oracle)
    except Stopped:
        return stopped_before_a_script(known, session)
    if isinstance(found, NotFound):
        *_, outcome = found.tried.values()
        ending = Mask().title(outcome.summary)
        note = Note(f"As one file in the sandbox, the script does not fail the same way: {ending}")
        return Conclusion(known.with_findings(note))
    wrapping = Wrapping(session.folder.redactor, stack_line(job.environment))
    minimized = minimize_in_folder(found, oracle, wrapping, session, store)
    conclusion = conclusion_of(minimized, known, wrapping, session)
    report = conclusion.report
    if minimized.case.reads_working_folder:
        need = "may need" if minimized.stopped else "needs"
        note = Note(f"repro.py {need} files from your working folder. Run it from there.", "data")
        report = report.with_findings(note)
    return Conclusion(report.with_findings(Note(_OWN_CODE, "source")), conclusion.script)


def _sandboxed_place(session: Session, job: SourceJob) -> SandboxedPlace:
    """Return where trials run: a sandbox with a mirror of the working folder. The user is told which sandbox."""
    sandbox = choose_sandbox(session.scratch)
    session.progress.notice(f"Sandbox: {sandbox.description}")
    own_folders = (session.folder.path.resolve(), session.scratch.resolve())
    mirror = Mirror.of(Path(job.working_folder), job.started, own_folders)
    return SandboxedPlace(session.scratch, sandbox, mirror)


def _original_script(job: SourceJob) -> Script:
    """Return the user's script with what it needs of the device. Each reduced copy is run like it."""
    on_gpu = "gpu" in job.environment
    preallocates = on_gpu and job.framework is not None and framework_named(job.framework).preallocates(os.environ)
    return Script(job.framework or "", job.text, on_gpu=on_gpu, preallocates=preallocates, device_bytes=job.peak_bytes)


def _gpu_of(job: SourceJob) -> Gpu | None:
    """Return the GPU that the script ran on, or else the first that is visible."""
    gpus = all_gpus()
    return with_uuid(job.gpu_uuid, gpus) or next(iter(visible(gpus)), None)


def reduce_source(session: Session, job: SourceJob, recording: Recording | None = None) -> Result:
    """Reduce the job's script in a sandbox, and finish the output folder."""
    session.budget.start()
    job = replace(job, origin=origin_of(session.folder.path))
    session.folder.save_for_resuming(RESUME_SOURCE, job, redacts=False)
    place = _sandboxed_place(session, job)
    symptom = symptom_of(job.failure)
    script = _original_script(job)

    def is_private(text: str) -> bool:
        return session.folder.redactor.text(text) != text

    respell = functools.partial(portable, working=Path(job.working_folder), is_private=is_private)
    original = Size(lines=job.original_lines)
    known = Report("not-reproduced", job.failure, job.framework, original, environment=job.environment)
    jobs = symptom.source_jobs(session.options.jobs)
    with contextlib.closing(LocalRunner(job.python, place, jobs)) as runner:
        gpu = _gpu_of(job) if script.on_gpu else None
        if gpu:
            runner.set_limits(runner.jobs, session.room_on(gpu, job.peak_bytes), is_strict=bool(jobs))
        trials = Trials(runner, session.threads, session.budget, session.progress, timeout=3 * job.seconds + 5)
        subject = Sources(script, symptom, trials, place.shared, respell)
        oracle = Oracle(trials, subject, symptom)
        conclusion = _conclude(job, oracle, known, session)
    return session.finish(replace(conclusion.report, trials=trials.count), conclusion.script, recording)
