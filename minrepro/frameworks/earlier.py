"""How the failing call differs from the last one that its line made and that passed."""

from __future__ import annotations

from minrepro.frameworks import replay
from minrepro.frameworks.base import Framework
from minrepro.model.literals import Ref
from minrepro.model.recording import Event, Recording


def _distance(event: Event, culprit: Event) -> int:
    pairs = [(a.tensor, b.tensor) for a, b in zip(event.operands, culprit.operands)]
    axes = sum(old != new for a, b in pairs for old, new in zip(a.shape, b.shape))
    return axes + sum((a.dtype != b.dtype) + abs(a.rank - b.rank) for a, b in pairs)


def last_passing(culprit: Event, recording: Recording) -> Event | None:
    """One line may call many layers, so the call that is most alike stands for this one."""
    line = (culprit.call.target, culprit.call.location, len(culprit.operands))
    passed = [
        event
        for event in (*recording.earlier, *recording.events)
        if event.finished and (event.call.target, event.call.location, len(event.operands)) == line
    ]
    before = (event for event in reversed(passed) if event.serial < culprit.serial)
    return min(before, key=lambda event: _distance(event, culprit), default=None)


def named_sizes(event: Event, recording: Recording, framework: Framework) -> dict[str, int]:
    parameters = next(framework.size_parameters(replay.link([event], recording), 0), None)
    return dict(parameters.sizes) if parameters else {}


def changes(event: Event, recording: Recording, framework: Framework) -> list[str]:
    """Return the named sizes that differ, and the operands whose difference those do not tell."""
    earlier = event.call.location and last_passing(event, recording)
    if not earlier or not _distance(earlier, event):
        return []
    then, now = (named_sizes(each, recording, framework) for each in (earlier, event))
    sizes = [
        f"{name} was {then[name]}, and is now {size}" for name, size in now.items() if then.get(name, size) != size
    ]
    roles = {arg.value.name: arg.name for arg in event.call.args if isinstance(arg.value, Ref) and arg.name != "self"}
    pairs = ((a.tensor, b.tensor) for a, b in zip(earlier.operands, event.operands))
    operands = [
        f"{roles.get(str(index)) or 'an operand'} was {old}, and is now {new}"
        for index, (old, new) in enumerate(pairs)
        if old.dtype != new.dtype or (not sizes and old.shape != new.shape)
    ]
    return [*sizes, *dict.fromkeys(operands)]
