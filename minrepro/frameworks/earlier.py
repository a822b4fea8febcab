"""How the failing call differs from the last one that its line made and that passed."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from minrepro.frameworks import replay
from minrepro.frameworks.base import Framework
from minrepro.model.literals import Ref
from minrepro.model.program import Program
from minrepro.model.recording import Event, Recording
from minrepro.model.tensor import Tensor


def _distance(event: Event, culprit: Event) -> int:
    pairs = [(a.tensor, b.tensor) for a, b in zip(event.operands, culprit.operands)]
    axes = sum(old != new for a, b in pairs for old, new in zip(a.shape, b.shape))
    return axes + sum((a.dtype != b.dtype) + abs(a.rank - b.rank) for a, b in pairs)


def _has_other_weights(event: Event, culprit: Event, recording: Recording) -> bool:
    """Return whether the call is another layer's. A weight keeps its shape from step to step."""
    pairs = zip(event.operands, culprit.operands)
    return any(
        str(new.storage) in recording.scene.weights and old.tensor.shape != new.tensor.shape for old, new in pairs
    )


def last_passing(culprit: Event, recording: Recording) -> Event | None:
    """One line may call many layers, so the call that is most alike stands for this one."""
    line = (culprit.call.target, culprit.call.location, len(culprit.operands))
    passed = [
        event
        for event in (*recording.earlier, *recording.events)
        if event.finished and (event.call.target, event.call.location, len(event.operands)) == line
    ]
    end = culprit.serial
    if recording.scene.library_line:  # the library makes many calls for that line, which has not returned in this step
        of_backward_passes = (event.serial for event in recording.events if event.phase == "backward")
        end = max((serial for serial in of_backward_passes if serial < culprit.serial), default=0)
    before = (event for event in reversed(passed) if event.serial < end)
    of_this_layer = (event for event in before if not _has_other_weights(event, culprit, recording))
    return min(of_this_layer, key=lambda event: _distance(event, culprit), default=None)


def named_sizes(event: Event, recording: Recording, framework: Framework) -> dict[str, int]:
    parameters = next(framework.size_parameters(replay.link([event], recording), 0), None)
    return dict(parameters.sizes) if parameters else {}


@dataclass(frozen=True)
class Change:
    """One way in which the call differs from the earlier one."""

    text: str
    undo: Callable[[Program], Program | None]  # in a program whose first call is the one that failed


def _with_size(name: str, size: int, framework: Framework, program: Program) -> Program | None:
    parameters = next(framework.size_parameters(program, 0), None)
    return parameters.build({**parameters.sizes, name: size}) if parameters and name in parameters.sizes else None


def _with_operands(old: Mapping[int, Tensor], program: Program) -> Program | None:
    """Return the program with the shapes and dtypes that these operands had, by their positions."""
    names = program.calls[0].operands
    if not all(position < len(names) and names[position] in program.inputs for position in old):
        return None
    changed = {
        names[i]: replace(program.inputs[names[i]].resized(was.shape), dtype=was.dtype) for i, was in old.items()
    }
    return program.with_inputs(changed)


def changes(event: Event, recording: Recording, framework: Framework) -> list[Change]:
    """Return the named sizes that differ, and the operands whose difference those do not tell."""
    earlier = event.call.location and last_passing(event, recording)
    if not earlier or not _distance(earlier, event):
        return []
    then, now = (named_sizes(each, recording, framework) for each in (earlier, event))
    found = [
        Change(
            f"{name} was {then[name]}, and is now {size}", functools.partial(_with_size, name, then[name], framework)
        )
        for name, size in now.items()
        if then.get(name, size) != size
    ]
    has_named_sizes = bool(found)
    roles = {arg.value.name: arg.name for arg in event.call.args if isinstance(arg.value, Ref) and arg.name != "self"}
    for index, (before, after) in enumerate(zip(earlier.operands, event.operands)):
        old, new = before.tensor, after.tensor
        if old.dtype != new.dtype or (not has_named_sizes and old.shape != new.shape):
            undone = old.resized(new.shape) if has_named_sizes else old
            text = f"{roles.get(str(index)) or 'an operand'} was {old}, and is now {new}"
            found.append(Change(text, functools.partial(_with_operands, {index: undone})))
    return list({change.text: change for change in found}.values())
