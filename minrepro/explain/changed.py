"""Of all that has changed since the failing line last passed, finds what matters."""

from __future__ import annotations

from minrepro.explain import earned
from minrepro.explain.earned import Earned
from minrepro.explain.incident import event_of
from minrepro.explain.needs import Trial
from minrepro.frameworks.base import Framework
from minrepro.frameworks.earlier import changes
from minrepro.model.program import Program
from minrepro.model.recording import Recording


def changes_that_matter(call: Program, recording: Recording, framework: Framework, trial: Trial) -> list[Earned[str]]:
    """Return each change without which the user's call passes. If no one alone will do, try them all together."""
    event = event_of(call.calls[0], recording) or recording.event(recording.culprit)
    found = changes(event, recording, framework) if event else []
    alone = [earned.change(each.text, trial(undone)) for each in found if (undone := each.undo(call))]
    if any(alone) or len(found) < 2:
        return list(filter(None, alone))
    as_before: Program | None = call
    for each in found:
        as_before = as_before and each.undo(as_before)
    if not as_before:
        return []
    all_undone = trial(as_before)
    return list(filter(None, (earned.change(each.text, all_undone) for each in found)))
