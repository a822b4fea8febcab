"""Machine or op: does a trivial program fail the same way? Also `minrepro doctor`, which asks the same alone."""

from __future__ import annotations

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from minrepro.diagnose.gpus import Gpu, all_gpus, visible
from minrepro.diagnose.interpreter import Interpreter
from minrepro.diagnose.machine import Machine, crowding, hardware_faults
from minrepro.diagnose.trivial import Probed, run_trivial, trivial_script
from minrepro.model.budget import Budget
from minrepro.model.errors import UsageError
from minrepro.model.messages import is_out_of_memory
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Verified
from minrepro.model.script import Script
from minrepro.trials.local import default_jobs
from minrepro.trials.signature import shown_failure
from minrepro.workflow.oracle import verified_by

_RUNS = 3


@dataclass(frozen=True)
class Fault:
    script: Script
    verified: Verified
    findings: tuple[Note, ...]
    fixes: tuple[Note, ...]


def wants_gpu(recording: Recording) -> bool:
    """A job may fail on its way to the GPU, before it has used one."""
    message = recording.failure.message.lower()
    return "gpu" in recording.environment or any(word in message for word in ("cuda", "cudnn", "cublas", "nvidia"))


def _runs_at_once(frameworks: Sequence[str], gpus: list[Gpu]) -> int:
    """Two runs would get in each other's way if they preallocate, or if the card is short of room."""
    preallocates = "tensorflow" in frameworks or (
        "jax" in frameworks and os.environ.get("XLA_PYTHON_CLIENT_PREALLOCATE", "").lower() not in ("false", "0")
    )
    is_tight = any(gpu.is_exclusive or any(crowding(gpu)) for gpu in visible(gpus))
    return 1 if gpus and (preallocates or is_tight) else default_jobs()


def _explain(
    python: str, script: Script, frameworks: Sequence[str], gpus: list[Gpu], probed: Probed, budget: Budget
) -> tuple[tuple[Note, ...], tuple[Note, ...]]:
    machine = Machine(Interpreter.inspect(python), gpus, frameworks, probed.libraries)
    fixes = machine.fixes()
    with ThreadPoolExecutor(_runs_at_once(frameworks, gpus)) as pool:
        tried = pool.map(lambda fix: run_trivial(python, script, fix.changes, budget), fixes)
        working = [fix for fix, probed in zip(fixes, tried) if probed.outcome.passed]
    return (*machine.findings(), *machine.loaded_libraries()), tuple(Note(fix.line, "fix") for fix in working)


def find_fault(recording: Recording, python: str, gpus: list[Gpu], budget: Budget) -> Fault | None:
    """Run trivial programs in the job's own environment."""
    failure = recording.failure
    frameworks = [*(name for name in recording.imported if name != recording.framework), recording.framework]
    script = trivial_script(frameworks, wants_gpu(recording), recording.env)

    def shows(probed: Probed) -> bool:
        # Whichever library is first to find the card full words the error, and that differs from run to run.
        both_full = is_out_of_memory(failure.message) and is_out_of_memory(probed.outcome.summary)
        return both_full or shown_failure(failure, probed.outcome) is not None

    first = run_trivial(python, script, {}, budget)
    if failure.kind not in ("exception", "signal") or not shows(first):
        return None
    with ThreadPoolExecutor(_runs_at_once(frameworks, gpus)) as pool:
        repeats = [first, *pool.map(lambda _: run_trivial(python, script, {}, budget), range(_RUNS - 1))]
    verified = verified_by(_RUNS, [probed.outcome for probed in repeats if shows(probed)], first.outcome.summary)
    loaded = tuple(dict.fromkeys((*recording.libraries, *first.libraries)))
    findings, fixes = _explain(python, script, frameworks, gpus, Probed(first.outcome, loaded), budget)
    headline = Note("A trivial convolution fails the same way: the fault is the machine's.", "cause")
    return Fault(script, verified, (headline, *findings), fixes)


def failing_gpu(recording: Recording, gpus: list[Gpu]) -> Gpu | None:
    index, seen = recording.environment.get("gpu_index", 0), visible(gpus)
    return seen[index] if isinstance(index, int) and index < len(seen) else None


def administrator_note(gpu: Gpu) -> str:
    facts = "\n".join(f"- {note.text}" for note in hardware_faults(gpu))
    return (
        f"# GPU {gpu.index} reports hardware faults\n\nA job failed on this card, which reports:\n\n{facts}\n\n"
        f"Driver {gpu.driver}, {gpu.uuid}. Nothing on it was changed, and no further work was sent to it.\n"
        f"To see the counters: `nvidia-smi -i {gpu.index} -q -d ECC,ROW_REMAPPER`\n"
    )


@dataclass(frozen=True)
class Checkup:
    framework: str
    version: str
    status: str  # "ok", "no-gpu" or "broken"
    error: str | None
    findings: tuple[Note, ...]
    fixes: tuple[Note, ...]


def _checkup(interpreter: Interpreter, framework: str, gpus: list[Gpu], budget: Budget) -> Checkup:
    script = trivial_script([framework], bool(gpus))
    probed = run_trivial(interpreter.path, script, {}, budget)
    version = interpreter.frameworks[framework]
    if not probed.outcome.passed:
        findings, fixes = _explain(interpreter.path, script, [framework], gpus, probed, budget)
        return Checkup(framework, version, "broken", probed.outcome.summary, findings, fixes)
    if not gpus:
        note = Note("There is no GPU here, as on a login node. A convolution works on the CPU.", "device")
        return Checkup(framework, version, "no-gpu", None, (note,), ())
    machine = Machine(interpreter, gpus, [framework], probed.libraries)
    findings = (*machine.findings(), *machine.loaded_libraries())
    is_sound = not any(note.kind in ("hardware", "build", "device") for note in findings)
    return Checkup(framework, version, "ok" if is_sound else "broken", None, findings, ())


def doctor(python: str, budget: Budget) -> list[Checkup]:
    interpreter, gpus = Interpreter.inspect(python), all_gpus()
    if not interpreter.frameworks:
        raise UsageError(f"None of torch, jax and tensorflow is installed in {python}. Name another with --python.")
    with ThreadPoolExecutor(1 if gpus else 3) as pool:
        return list(pool.map(lambda name: _checkup(interpreter, name, gpus, budget), interpreter.frameworks))


def crowding_notes(gpu: Gpu | None) -> list[Note]:
    return list(crowding(gpu)) if gpu else []
