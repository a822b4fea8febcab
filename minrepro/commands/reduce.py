"""`minrepro reduce`: reduce a recording from another machine, or go on after a stop."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

from minrepro.capture.blame import is_peer_lost
from minrepro.capture.command import find_python
from minrepro.commands.investigate import Investigation
from minrepro.commands.options import Options
from minrepro.commands.result import Result
from minrepro.commands.session import open_session
from minrepro.frameworks import framework_named, xla_flags
from minrepro.frameworks.base import ProgramGuess
from minrepro.frameworks.vetting import KERNELS, harmless_variables, vetted
from minrepro.github import gists
from minrepro.machine.gpus import all_gpus, visible
from minrepro.machine.interpreter import Interpreter
from minrepro.model import archive
from minrepro.model.budget import Budget
from minrepro.model.cuda import version_of
from minrepro.model.errors import Stopped, UsageError
from minrepro.model.progress import Progress
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Report
from minrepro.probe.layout import KERNEL_LAUNCH
from minrepro.report.folder import RESUME_BEST, RESUME_RECORDING, RESUME_SOURCE
from minrepro.symptoms import symptom_of
from minrepro.trials.limits import IMPORT_TIMEOUT_S
from minrepro.trials.outcome import Isolation, Runner

MAX_EVENTS = 500_000
_ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}


def local_paths(name: str, downloads: Path) -> list[Path]:
    """Return the file or folder of this name, or the recordings of the gist at this address."""
    if not gists.is_address(name):
        if not Path(name).exists():
            raise UsageError(f"{name} does not exist.")
        return [Path(name)]
    paths = []
    for text in gists.recordings_at(name):
        paths.append(downloads / f"gist-{len(list(downloads.iterdir())) + 1}.txt")
        paths[-1].write_text(text, errors="replace")
    return paths


def _load(path: Path) -> Recording:
    if path.is_dir() and not (path / RESUME_RECORDING).is_file():
        raise UsageError(f"{path} holds no unfinished reduction: it has ended, or the failure was never recorded.")
    recording = archive.read(path / RESUME_RECORDING if path.is_dir() else path, Recording)
    if len(recording.events) + len(recording.earlier) > MAX_EVENTS:
        raise UsageError(f"{path} holds more than {MAX_EVENTS:,} ops.")
    return replace(recording, env=harmless_variables(recording.env), device_env={})


def safe_guesses(
    recording: Recording, libraries: Collection[str], first: Sequence[ProgramGuess] = ()
) -> tuple[list[ProgramGuess], set[str]]:
    """Return all the guesses at once, so that a damaged recording is refused before anything runs."""
    framework, symptom = framework_named(recording.framework), symptom_of(recording.failure)
    guesses, refused = [], set()
    try:
        if recording.failure.pattern is not None:
            re.compile(recording.failure.pattern)
        framework.whole_step(recording)
        for guess in (*first, *symptom.guesses(recording, framework)):
            if not recording.could_have_held(guess.program):
                continue
            program, dropped = vetted(framework, guess.program, libraries)
            refused |= dropped
            if program.calls:
                compile(framework.render(program, symptom.check_lines).source, "repro.py", "exec", dont_inherit=True)
                guesses.append(replace(guess, program=program))
    except Exception as error:  # a lift may trip over nonsense anywhere
        raise UsageError(f"The recording is damaged: {type(error).__name__}: {str(error)[:200]}") from error
    return guesses, refused


def _local_environment(recording: Recording, python: str) -> tuple[dict[str, object], list[Note]]:
    """Return this machine, and how it differs from the recorded one."""
    interpreter, name, there = Interpreter.inspect(python), recording.framework, recording.environment
    pinned = version_of(there.get(name))
    install = f"pip install {name}=={pinned}" if pinned else f"pip install {name}"
    if name not in interpreter.frameworks:
        raise UsageError(f"{name} is not installed in {python}. For the recorded version: {install}")
    here: dict[str, object] = {"python": interpreter.version, name: interpreter.frameworks[name]}
    if "gpu" in there:
        here["gpu"] = next((gpu.name for gpu in visible(all_gpus())), "no GPU")
        wheels = interpreter.matching(r"nvidia-cudnn-cu\d+")
        if wheels:
            here["cudnn"] = interpreter.cudnn_version()
        if cudnn := version_of(there.get("cudnn")):
            install += "".join(f" '{wheel}=={cudnn}.*'" for wheel in wheels)
    shared = [key for key in (name, "cudnn", "gpu") if key in here and key in there]
    differing = [
        key for key in shared if (version_of(here[key]) or here[key]) != (version_of(there[key]) or there[key])
    ]
    facts = "; ".join(f"{key} is {here[key]} here, and was {there[key]}" for key in differing)
    text = f"This is not the recorded stack, so a pass here does not mean no bug: {facts}. To match it: {install}"
    return here, [Note(text, "stack")] if differing else []


def _unknown_flags(recording: Recording, runner: Runner, budget: Budget) -> list[str]:
    """XLA ends any process that is given a flag it does not know. That may be the recorded failure itself."""
    if not xla_flags.has_any(recording.env) or xla_flags.unknown_in(recording.failure.message):
        return []
    framework, unknown = framework_named(recording.framework), list[str]()
    with contextlib.suppress(Stopped):
        while True:  # each variable is checked in its turn
            env = {**xla_flags.without(recording.env, unknown), **_ON_THE_CPU}
            script = framework.render(framework.through_xla(framework.trivial_program(False, env)))
            found = xla_flags.unknown_in(runner.run(script, Isolation.COLD, IMPORT_TIMEOUT_S, budget).output)
            if set(found) <= set(unknown):
                break
            unknown += found
    return unknown


def _best_so_far(path: Path) -> list[ProgramGuess]:
    if not (path / RESUME_BEST).is_file():
        return []
    return [archive.read(path / RESUME_BEST, ProgramGuess)]


def _resume_source(folder: Path, options: Options, progress: Progress, budget: Budget) -> Result:
    """What such a folder holds is code, so one that may be a stranger's is run only when the user says so."""
    from minrepro.commands.source import SourceJob, origin_of, reduce_source  # libcst is slow to import

    job = archive.read(folder / RESUME_SOURCE, SourceJob)
    if job.origin != origin_of(folder):
        if not options.source:
            raise UsageError(
                f"{folder} holds source code, and was copied or comes from elsewhere. Going on would run that code. "
                "If you trust it, add --source."
            )
        job = replace(job, python=find_python(None), working_folder=str(Path.cwd()))
    job = replace(job, python=find_python(options.python or job.python))
    with open_session(options, progress, budget, folder.stem, resumed=None if options.out else folder) as session:
        return reduce_source(session, job)


def reduce_recordings(
    paths: Sequence[Path], libraries: Collection[str], options: Options, progress: Progress, budget: Budget
) -> Result:
    """Of several recordings, the first failure is reduced. A folder is resumed in place."""
    if len(paths) == 1 and (paths[0] / RESUME_SOURCE).is_file():
        return _resume_source(paths[0], options, progress, budget)
    loaded = [(_load(path), path) for path in paths]
    recording, path = min(loaded, key=lambda pair: (is_peer_lost(pair[0].failure), pair[0].time))
    ranks = {rank.rank: rank for each, _ in loaded for rank in each.ranks}  # each node has recorded its own
    recording = replace(recording, ranks=tuple(ranks[number] for number in sorted(ranks)))
    guesses, refused = safe_guesses(recording, (*libraries, *([KERNELS] if options.source else [])), _best_so_far(path))
    python = options.local_python() or find_python(None)
    here, notes = ({**recording.environment}, []) if options.ray else _local_environment(recording, python)
    if KERNEL_LAUNCH in refused:
        refused.remove(KERNEL_LAUNCH)
        notes.append(Note("It holds the source of a Triton kernel, which was not run. If you trust it, add --source."))
    elif any(event.call.target == KERNEL_LAUNCH and not event.replayable for event in recording.events):
        notes.append(Note("The job launched its own Triton kernels. To include them, record with --with-kernels."))
    if refused:
        listed = ", ".join(sorted(refused)[:5])
        notes.append(Note(f"Not run, as no plain tensor operation: {listed}. --allow-import NAME admits a library's."))
    for note in notes:
        progress.notice(note.text)
    resumed = path if path.is_dir() and options.out is None else None
    with open_session(options, progress, budget, path.stem, resumed=resumed) as session:
        if resumed is None:
            session.folder.save_recording(recording, session.threads)
        recording = replace(recording, environment={**here, "recorded": recording.environment})
        if unknown := [] if options.ray else _unknown_flags(recording, session.runner(python), budget):
            text = f"This version of XLA does not know these flags, so they were left out: {' '.join(unknown)}"
            notes.append(Note(text, "stack"))
            progress.notice(text)
            recording = replace(recording, env=xla_flags.without(recording.env, unknown))
            programs = (replace(g.program, env=xla_flags.without(g.program.env, unknown)) for g in guesses)
            guesses = [replace(guess, program=program) for guess, program in zip(guesses, programs)]
        return Investigation(session, recording, python, guesses).run(Report("not-reproduced", findings=tuple(notes)))
