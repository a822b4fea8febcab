"""Machine or op: does a trivial program, which sets no variable, fail the same way?"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from minrepro.engine.deliver import Claim, Delivered, Wrapping, deliver, with_claim_that_fits
from minrepro.engine.trials import Trials
from minrepro.machine.findings import Fix, Machine, crowding, hardware_faults
from minrepro.machine.gpus import Gpu, all_gpus, visible
from minrepro.machine.interpreter import Interpreter
from minrepro.machine.smoke_test import run_smoke_test, smoke_test
from minrepro.model.budget import Budget
from minrepro.model.recording import Recording
from minrepro.model.report import Note
from minrepro.model.script import Script
from minrepro.model.threads import Threads
from minrepro.symptoms.base import Symptom
from minrepro.trials.environment import recipient_environment
from minrepro.trials.limits import default_jobs
from minrepro.trials.outcome import Isolation


@dataclass(frozen=True)
class MachineFault:
    """A smoke test that fails as the job did, with what may be behind it and the fixes that worked."""

    delivered: Delivered
    findings: tuple[Note, ...]
    fixes: tuple[Note, ...]


def wants_gpu(recording: Recording) -> bool:
    """A job may fail on its way to the GPU, before it has used one."""
    message = recording.failure.message.lower()
    return "gpu" in recording.environment or any(word in message for word in ("cuda", "cudnn", "cublas", "nvidia"))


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


def working_fixes(
    machine: Machine, python: str, script: Script, env: Mapping[str, str], threads: Threads, budget: Budget
) -> tuple[Note, ...]:
    def works(fix: Fix) -> bool:
        changed = {name: value for name, value in {**env, **fix.changes}.items() if value is not None}
        return run_smoke_test(python, script, changed, budget).outcome.passed

    # Two runs would get in each other's way if they preallocate, or if the card is short of room.
    is_tight = any(gpu.is_exclusive or any(crowding(gpu)) for gpu in machine.gpus)
    fixes = machine.fixes()
    results = threads.map(works, fixes, 1 if script.preallocates or is_tight else default_jobs())
    return tuple(Note(fix.line, "fix") for fix, has_worked in zip(fixes, results) if has_worked)


def passes_in_a_fork(recording: Recording, trials: Trials) -> bool:
    """Run the smoke test beside the first guess. It has the run's variables, so that both share a fork parent."""
    script = replace(smoke_test([recording.framework], wants_gpu(recording)), env=recording.env)
    return trials.run(script, Isolation.FORK).passed


def find_machine_fault(
    recording: Recording, symptom: Symptom, python: str, wrapping: Wrapping, trials: Trials
) -> MachineFault | None:
    """Run the smoke test in fresh processes, as a recipient on this machine would."""
    if not symptom.ends_run:
        return None
    trials.progress.phase("checking the machine")
    names: Sequence[str] = [*(name for name in recording.imported if name != recording.framework), recording.framework]
    script, env = smoke_test(names, wants_gpu(recording)), recipient_environment()
    watched = run_smoke_test(python, script, env, trials.budget)
    if (shown := symptom.shown_by_machine(watched.outcome)) is None:
        return None

    def deliver_with(claim: Claim) -> Delivered:
        return deliver(script, shown.title, claim, symptom.shown_by_machine, wrapping, trials, trials.budget)

    delivered = with_claim_that_fits(deliver_with)
    if not delivered.holds:
        return None
    loaded = tuple(dict.fromkeys((*recording.libraries, *watched.libraries)))
    machine = Machine(Interpreter.inspect(python), all_gpus(), names, loaded)
    headline = Note("A trivial convolution fails the same way: the fault is the machine's.", "cause")
    fixes = working_fixes(machine, python, script, env, trials.threads, trials.budget)
    return MachineFault(delivered, (headline, *machine.findings(), *machine.loaded_libraries()), fixes)
