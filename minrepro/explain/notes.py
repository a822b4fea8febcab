"""The one-line findings that say what happened."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from minrepro.model.budget import StopReason
from minrepro.model.coarsening import Coarsening
from minrepro.model.failure import Failure
from minrepro.model.masking import Mask
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Report, Verified
from minrepro.report.folder import RECORDING
from minrepro.symptoms import symptom_of
from minrepro.symptoms.base import NextRun
from minrepro.trials.outcome import Outcome

_LONGEST_TITLE = 200
_MIB = 1 << 20
HOLDS_VALUES = Note("The reproducer holds values from your run. Look at them before you share it.", "data")
SOURCE_PASSES = Note("As one file in the sandbox, the code passes.", "no-script")
_DID_NOT_FAIL = Note("The command did not fail, so there is nothing to reduce.")
_USE_NAN = Note("A NaN may have led to this. Run again with --nan to find where it was made.", "hint")
_ABOUT_A_NAN = re.compile(r"\bnans?\b|(not|non)[ -]?finite|input_val >= zero|between 0 and 1", re.IGNORECASE)
_OF_A_DEAD_END = ("no-script", "tried", "context", "next", "cause")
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
    """Say that the command did not fail, and what else the user could try."""
    notes = [_DID_NOT_FAIL]
    if could_hide:
        notes.append(Note("If it fails without minrepro, add --rerun to try once more with other hooks.", "hint"))
    for warning in _KNOWN_WARNINGS:
        if warning in stderr:
            notes.append(Note(f"It printed a known warning. To reduce that, add: --match '{warning}'", "hint"))
    return tuple(notes)


def inconclusive(report: Report, unexamined: Sequence[str]) -> Report:
    """Return the report of a check that has found nothing, and has not looked at these parts of the run."""
    first = Note("Nothing was found, but not all of the run could be examined.")
    parts = (Note(f"Not examined: {part.rstrip('.')}.", "unexamined") for part in dict.fromkeys(unexamined))
    others = (note for note in report.findings if note != _DID_NOT_FAIL)
    return replace(report, verdict="inconclusive", findings=(first, *parts, *others))


def survived(error: Failure) -> Note:
    """Mention an error that a framework call raised, and that the run seems to have got over."""
    where = f" at {error.location}" if error.location else ""
    title = Mask().title(error.title)[:_LONGEST_TITLE]
    text = f"A framework call raised an error{where}, but nothing shows that this ended the run: {title}"
    return Note(f"{text.rstrip('.')}. To reduce it, let it be the error that ends the run.", "hint")


def about_recording(recording: Recording) -> tuple[Note, ...]:
    if not recording.error_details.was_caught:
        return ()
    text = "The script caught this error, formatted its traceback and later exited with a failing status."
    return (Note(f"{text} If it had recovered from the error, the run ended for another reason.", "hint"),)


def about_a_nan(failure: Failure) -> tuple[Note, ...]:
    """Point to --nan, if the error is a check that such a value trips."""
    is_an_error = failure.kind == "exception"
    return (_USE_NAN,) if is_an_error and _ABOUT_A_NAN.search(failure.message) else ()


def _about_earlier_calls(recording: Recording) -> list[Note]:
    """Say how often the failing call had succeeded before, if that is known."""
    culprit = recording.event(recording.culprit)
    if culprit is None or not (culprit.replayable or culprit.operands):
        return []
    # In steps that only repeat, some calls are not counted.
    is_left_out = culprit.node >= 0 or culprit.call.name.startswith(("_foreach", "_fused"))
    is_undercounted = is_left_out or recording.scene.has_uncounted_calls
    if culprit.successes:
        least = "at least " if is_undercounted else ""
        history = f"had already succeeded {least}{culprit.successes:,} times"
    elif is_undercounted:
        return []
    else:
        history = "had not run before"
    return [Note(f"The call that failed ({culprit.call.name}), with the same shapes, {history}.", "context")]


def _about_free_memory(recording: Recording) -> list[Note]:
    if not recording.free_bytes:
        return []
    first = recording.free_bytes[0] // _MIB
    last = recording.free_bytes[-1] // _MIB
    if first == last:
        return []
    return [Note(f"Free device memory went from {first:,} MiB to {last:,} MiB over the last steps.", "context")]


def nothing_reproduced(recording: Recording, tried: Mapping[str, Outcome], spared_neighbours: bool) -> tuple[Note, ...]:
    """Say that no script shows the failure, what was tried, and what the recording tells of it."""
    where = recording.failure.at_location
    notes = [Note(f"The failure{where} was recorded, but no script built from the recording shows it.", "no-script")]
    if recording.has_lost_its_step:
        text = f"The step is longer than the recording, which holds its last {len(recording.events):,} calls"
        notes.append(Note(f"{text} and the first of each distinct one.", "context"))
    for description, outcome in tried.items():
        notes.append(Note(f"Tried {description}: {recording.mask.title(outcome.summary)}", "tried"))
    if recording.rank is not None:
        notes.append(Note(f"The first failure was on rank {recording.rank}.", "context"))
    notes += _about_earlier_calls(recording)
    notes += _about_free_memory(recording)
    if spared_neighbours:
        reason = "Other jobs, a desktop or the host itself may need this GPU's memory."
        advice = "Run again on a GPU that is free, or add --fill-gpu, which may crash them."
        notes.append(Note(f"{reason} {advice}", "hint"))
    return tuple(notes)


def before_the_end(report: Report) -> Report:
    """Return the report without what it says of having no script, since the search goes on."""
    findings = tuple(note for note in report.findings if note.kind not in _OF_A_DEAD_END)
    return replace(report, findings=findings, cause=None)


def with_no_script(report: Report, sentence: str) -> Report:
    """Add a sentence to the note which says that there is no script."""
    for position, note in enumerate(report.findings):
        if note.kind == "no-script":
            longer = replace(note, text=f"{note.text.rstrip('.')}. {sentence}")
            return replace(report, findings=(*report.findings[:position], longer, *report.findings[position + 1 :]))
    return report.with_findings(Note(sentence, "no-script"))


def without_source(report: Report, reason: str) -> Report:
    """Say why the user's own code cannot be sliced. To ask for --source would then be of no use."""
    advice = Note(f"Next, file issue.md, and attach {RECORDING}. It holds no code and no values.", "next")
    findings = tuple(advice if note.kind == "next" and "--source" in note.text else note for note in report.findings)
    return with_no_script(replace(report, findings=findings), f"Your own code cannot be sliced, since {reason}.")


def with_no_slice(report: Report, tried: Mapping[str, Outcome], mask: Mask, whole: Outcome | None) -> Report:
    """Say that the user's own code has not shown the failure either. `whole` is how all of it ended, if it was run."""
    attempts = (Note(f"Tried {name}: {mask.title(outcome.summary)}", "tried") for name, outcome in tried.items())
    if whole is None:
        return with_no_script(report, "No slice of your own code shows it.").with_findings(*attempts)
    report = replace(report, findings=tuple(note for note in report.findings if note.kind != "next"))
    if whole.passed:
        report = report.with_findings(SOURCE_PASSES)
    else:
        sentence = f"As one file in the sandbox, the code does not fail the same way: {mask.title(whole.summary)}"
        report = with_no_script(report, sentence)
    advice = Note("Next, if the failure is the framework's, file issue.md as it is.", "next")
    return report.with_findings(*attempts, advice)


def next_step(step: NextRun | str, command_with: Callable[[str], str | None]) -> Note:
    """Word what the user can do next. `command_with` spells their command with more options, if it is known."""
    if isinstance(step, str):
        return Note(step, "next")
    command = command_with(step.options)
    if command is None:
        return Note(f"Next, to {step.purpose}, run the job again under `minrepro run {step.options}`.", "next")
    return Note(f"Next, to {step.purpose}, run: {command}", "next")


def about_own_code(has_any: bool) -> tuple[Note, ...]:
    text = "The kernel in repro.py is your own code, with lines removed. Read it before you share it."
    return (Note(text, "source"),) if has_any else ()


def about_libraries(names: Sequence[str]) -> tuple[Note, ...]:
    text = "The failing call belongs to {0}, so report it to the maintainers of {0}."
    return tuple(Note(text.format(name), "library") for name in names)


def about_runs(verified: Verified, failure: Failure, was_redacted: bool) -> tuple[Note, ...]:
    """Say what is unusual about the runs in fresh processes."""
    if not verified.failed and was_redacted:
        text = "The script failed in trials, but not once a private path, name or secret was taken out of it."
        return (Note(f"{text} Put that back in repro.py to run it, and do not share it so."),)
    if not verified.failed:
        return (Note("The script failed in trial workers, but not in fresh processes."),)
    notes = []
    if verified.rate < 1:
        notes.append(Note(f"The failure is flaky: it failed {verified.failed} of {verified.runs} runs.", "flaky"))
    return (*notes, *symptom_of(failure).about_runs(verified))


def _holds_users_values(program: Program, has_guessed_values: bool) -> bool:
    """Return whether the script holds a number or a text that a recording would not disclose."""
    coarsening = Coarsening(Mask.of_program(program))
    recipes = [tensor.values for tensor in program.inputs.values()]
    if any(recipe.data is not None for recipe in recipes):
        return True
    constants = [recipe.number for recipe in recipes if recipe.kind == "constant" and math.isfinite(recipe.number)]
    if not has_guessed_values and any(coarsening.element(number) != number for number in constants):
        return True
    reach = max(coarsening.mask.sizes, default=0)
    return any(repr(coarsening.call(call, reach).args) != repr(call.args) for call in program.calls)


def about_program(program: Program, has_guessed_values: bool) -> tuple[Note, ...]:
    """Say what a reader should know of the script's values and of the memory that it leaves free."""
    notes = []
    if _holds_users_values(program, has_guessed_values):
        notes.append(HOLDS_VALUES)
    recipes = [tensor.values for tensor in program.inputs.values()]
    if any(recipe.kind == "constant" and math.isnan(recipe.number) for recipe in recipes):
        notes.append(_USE_NAN)
    if has_guessed_values:
        notes.append(Note("The run's own values were not recorded. Those in the script are a guess.", "data"))
    if program.free_bytes is not None:
        how = "a limit on the allocator" if program.is_limited else "a ballast"
        text = f"It fails when device memory is short: {how} leaves it {program.free_bytes // _MIB} MiB."
        notes.append(Note(text, "memory"))
    return tuple(notes)


def stopped_early(reason: StopReason, resume: Path | None, has_script: bool = False, is_verified: bool = False) -> Note:
    text = "Interrupted" if reason == "interrupted" else "The time budget ran out"
    if is_verified:
        text += ". repro.py is the smallest script that was verified so far."
    elif has_script:
        text += ". repro.py is the smallest script so far: it failed in a trial, but was not verified."
    else:
        text += " before a script that fails was found."
    if resume:
        text += f" To go on: minrepro reduce {shlex.quote(str(resume))}"
    return Note(text, "hint")


def stopped_with_script(report: Report, reason: StopReason | None, resume: Path | None) -> Report:
    """Return the report of a run that was stopped while it explained a verified script."""
    reason = reason or "interrupted"
    return replace(report, stopped=reason).with_findings(
        stopped_early(reason, resume, has_script=True, is_verified=True)
    )
