"""The one-line findings that say what happened."""

from __future__ import annotations

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from minrepro.model.failure import Failure
from minrepro.model.messages import is_sticky
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Verified

# Each is free of quotes and of characters that are special in a regular expression.
_KNOWN_WARNINGS = (
    "None of the algorithms provided by cuDNN",
    "Failed to determine best cudnn convolution algorithm",
    "Results mismatch between different convolution algorithms",
    "Results do not match the reference",
    "Trying algorithm",
    "Constant folding an instruction is taking",
    "Very slow compile",
    "Plan failed with",
    "Applied workaround for CuDNN issue",
    "cuDNN SDPA backward got",
    "RNN module weights are not part of single contiguous chunk",
    "even kernel lengths and odd dilation",
    "ran out of memory trying to allocate",
)


def no_failure(stderr: str, could_hide: bool) -> tuple[Note, ...]:
    notes = [Note("The command did not fail, so there is nothing to reduce.")]
    if could_hide:
        notes.append(Note("If it fails without minrepro, add --rerun to try once more with less tracing.", "hint"))
    for warning in _KNOWN_WARNINGS:
        if warning in stderr:
            notes.append(Note(f"It printed a known warning. To reduce that, add: --match '{warning}'", "hint"))
    return tuple(notes)


def no_framework_op(failure: Failure) -> tuple[Note, ...]:
    where = f" at {failure.location}" if failure.location else ""
    if failure.kind == "signal":
        cause = " The kernel sends it when memory runs out, and schedulers when time does." * (
            failure.type == "SIGKILL"
        )
        return (Note(f"The command was ended by {failure.type}, with no framework op behind it.{cause}"),)
    if failure.type.startswith("Exit status"):
        return (Note(f"The command ended with {failure.type.lower()}, but with no uncaught exception or signal."),)
    return (Note(f"This is a plain Python error{where}, with no framework op behind it: {failure.title}"),)


def nothing_reproduced(recording: Recording, tried: Mapping[str, str]) -> tuple[Note, ...]:
    notes = [Note("The failure was recorded, but no script built from the recording shows it.")]
    notes += [Note(f"Tried {description}: {ending}", "tried") for description, ending in tried.items()]
    culprit = recording.event(recording.culprit)
    if recording.rank is not None:
        notes.append(Note(f"The first failure was on rank {recording.rank}.", "context"))
    if culprit is not None and (culprit.replayable or culprit.operands):
        # In steps that only repeat, these calls are not counted.
        least = "at least " * (culprit.node >= 0 or culprit.call.name.startswith(("_foreach", "_fused")))
        history = f"had already succeeded {least}{culprit.successes:,} times"
        history = history if culprit.successes else "had not run before"
        notes.append(Note(f"The same call, with the same shapes, {history}.", "context"))
    if recording.free_bytes:
        first, last = (f"{free >> 20:,} MiB" for free in (recording.free_bytes[0], recording.free_bytes[-1]))
        notes.append(Note(f"Free device memory went from {first} to {last} over the last steps.", "context"))
    notes.append(Note(f"Next: {_next_experiment(recording)}", "next"))
    return tuple(notes)


def _next_experiment(recording: Recording) -> str:
    culprit, failure = recording.event(recording.culprit), recording.failure
    if is_sticky(failure.message) or (failure.kind == "signal" and culprit is None):
        return "run again with --sync --rerun, which blames the op that caused the error and saves its inputs."
    if failure.kind == "signal" and not recording.values:
        return "run again with --rerun, which saves the inputs of the op that crashed."
    if recording.free_bytes and recording.free_bytes[-1] < 1 << 30:
        return "halve the batch size. Under 1 GiB was free, so this may be out-of-memory in disguise."
    return "run again with --source, which reduces the script itself."


def about_libraries(names: Sequence[str]) -> tuple[Note, ...]:
    text = "The failing call belongs to {0}, so report it to the maintainers of {0}."
    return tuple(Note(text.format(name), "library") for name in names)


def about_nan(passes_on_cpu: bool | None, on_gpu: bool) -> tuple[Note, ...]:
    if passes_on_cpu:
        return (Note("The CPU gives finite values for the same inputs, so this looks like a library bug.", "cause"),)
    if on_gpu and passes_on_cpu is None:
        return ()
    return (Note("The CPU gives this non-finite value: it is the model's arithmetic, and no library bug.", "cause"),)


def about_result(rung: str, program: Program, verified: Verified) -> tuple[Note, ...]:
    notes = []
    if not verified.failed:
        notes.append(Note("The script failed in trial workers, but not in fresh processes."))
    elif verified.rate < 1:
        notes.append(Note(f"The failure is flaky: it failed {verified.failed} of {verified.runs} runs.", "flaky"))
    holders = [tensor.values.data for tensor in program.inputs.values() if tensor.values.data is not None]
    if holders:
        notes.append(Note("The reproducer holds values from your run. Look at them before you share it.", "data"))
    if "guessed" in rung:
        notes.append(Note("The run's own values were not recorded. Those in the script are a guess.", "data"))
    if program.free_bytes is not None:
        text = f"It fails only when device memory is short: a ballast leaves {program.free_bytes >> 20} MiB free."
        notes.append(Note(text, "memory"))
    return tuple(notes)


def stopped_early(reason: str | None, has_script: bool, is_verified: bool = False, resume: Path | None = None) -> Note:
    text = "Interrupted" if reason == "interrupted" else "The time budget ran out"
    if has_script:
        text += ". repro.py is the smallest script so far" + (
            "." if is_verified else ": it failed in a trial, but was not verified."
        )
    else:
        text += " before a script that fails was found."
    return Note(text + (f" To go on: minrepro reduce {shlex.quote(str(resume))}" if resume else ""), "hint")
