"""Where a step's time goes, as far as the recording tells."""

from __future__ import annotations

from minrepro.frameworks.base import Framework
from minrepro.frameworks.replay import timed_events
from minrepro.model.details import Timings
from minrepro.model.recording import Recording
from minrepro.model.report import Note
from minrepro.probe.protocol import TimedCall

_MOST_LISTED = 4
_LEAST_LISTED = 0.05  # of a step, for each call but the costliest


def in_words(seconds: float) -> str:
    return f"{seconds:,.2f} s" if seconds >= 1 else f"{seconds * 1000:.3g} ms"


def _seconds(call: TimedCall) -> float:
    return call["forward"] + call["backward"]


def _share(call: TimedCall, location: str | None, step_seconds: float, whole: str) -> Note:
    seconds = _seconds(call)
    # The call was timed by itself, and may take longer so than the whole step does.
    parts = f"{in_words(seconds)} of {in_words(step_seconds)}" if seconds <= step_seconds else in_words(step_seconds)
    if call["backward"]:
        parts += f", {call['backward'] / seconds:.0%} of it in the backward pass"
    subject = f"{call['op']} at {location}" if location else call["op"]
    return Note(f"{subject} takes about {min(seconds / step_seconds, 1):.0%} of {whole} ({parts}).", "share")


def findings(recording: Recording, timings: Timings, framework: Framework) -> tuple[Note, ...]:
    """Return a sentence on each of the costliest calls."""
    step_seconds = timings.step_seconds or 0.0
    if not step_seconds > 0:
        return ()
    whole = "a step" if timings.is_step else "the run"
    costliest = sorted(timed_events(recording, timings), key=lambda pair: -_seconds(pair[1]))
    notes: list[Note] = []
    for event, call in costliest[:_MOST_LISTED]:
        if notes and _seconds(call) < _LEAST_LISTED * step_seconds:
            break
        locations = (each.location for each in framework.calls_of(event, recording) if each.location)
        notes.append(_share(call, next(locations, None), step_seconds, whole))
    return tuple(notes) or (Note(f"No op takes a tenth of {whole} ({in_words(step_seconds)}).", "share"),)
