"""What to say of an error that no op is behind."""

from __future__ import annotations

from minrepro.model.recording import Recording
from minrepro.model.report import Cause, Note
from minrepro.model.wording import Wording, wording_of


def what_happened(recording: Recording) -> Note:
    failure = recording.failure
    where = f" at {failure.location}" if failure.location else ""
    title = recording.mask.title(failure.title)
    text = f"A library raised this{where}, with no op behind it that a script could replay: {title}"
    return Note(text, "no-script")


def cause_of(recording: Recording) -> Cause | None:
    """Return the cause, going by who raised the error and in which words. Nothing was run to test it."""
    wording = wording_of(recording.failure.title)
    if recording.error_details.is_batching:
        return Cause("usage", "It came while a DataLoader made one batch of your samples. Do their shapes differ?")
    if wording is Wording.INTERNAL or recording.failure.type == "AssertionError":
        return None
    if wording is Wording.UNSUPPORTED:
        return Cause("unsupported", "The error states a limit of the framework.")
    if recording.is_outside_ops or wording.is_check:
        return Cause("usage", "The error is the framework's own check of how it is used.")
    return None
