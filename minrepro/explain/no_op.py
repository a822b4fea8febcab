"""What to say of an error that no op is behind."""

from __future__ import annotations

from minrepro.model.recording import Recording
from minrepro.model.report import Cause, Note


def what_happened(recording: Recording) -> Note:
    failure = recording.failure
    where = f" at {failure.location}" if failure.location else ""
    title = recording.mask.title(failure.title)
    text = f"A library raised this{where}, with no op behind it that a script could replay: {title}"
    return Note(text, "no-script")


def cause_of(recording: Recording) -> Cause | None:
    """Return what is known of the cause. Nothing was run, so only a broken rule can blame anyone."""
    sample = recording.error_details.sample
    if sample is not None and sample.shape is not None:
        return Cause("usage", "A DataLoader stacks its samples into a batch, so they must all have one shape.")
    if recording.error_details.is_batching:
        return Cause("unknown", "It came while a DataLoader made one batch of your samples. Do their shapes differ?")
    return None
