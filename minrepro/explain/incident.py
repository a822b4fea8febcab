"""What happened in the user's own run: where, when, on which tensors, and what was new about it."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from dataclasses import replace

from minrepro.explain import ranks
from minrepro.frameworks.base import Framework
from minrepro.frameworks.earlier import changes
from minrepro.frameworks.families import family_of, likeliest_culprit
from minrepro.model.coarsening import Coarsening
from minrepro.model.failure import Failure
from minrepro.model.literals import Apply, Lambda, Ref, Value
from minrepro.model.program import Arg, Call, Program
from minrepro.model.recording import Event, Operand, Recording
from minrepro.model.report import Incident
from minrepro.model.strides import dense_strides
from minrepro.model.tensor import Tensor
from minrepro.probe.layout import OPTIMIZERS

_MOST_ORIGINS = 4
_LONGEST_ARGUMENT = 80
_MANY_OPERANDS = 8  # with this many, the recorded call is not preferred to the guess's
_PROPERTIES = ("shape", "dtype", "device", "strides")
_SERIAL = re.compile(r"(?:.*/)?(\d+)[:.]\d+")  # in the name of a result or of an input


def _event_of(call: Call, recording: Recording) -> Event | None:
    """Return the recorded event that a call was made from. The one that reported the error may be a later one."""
    events = {event.serial: event for event in (*recording.earlier, *recording.events)}
    results = [result.name for result in call.results]
    for name in (*results, *call.operands):
        serial = _SERIAL.fullmatch(name)
        event = events.get(int(serial[1])) if serial else None
        if event and family_of(event.call) == family_of(call):
            return event
    return None


def _is_code(value: Value) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_code, value))
    return isinstance(value, Apply | Lambda)


def _as_written(name: str | None) -> str:
    """Return a parameter's name without the underscore that the probe puts after each one of a user's kernel."""
    return (name or "").removesuffix("_")


def _call_text(call: Call, shown: dict[str, str], recording: Recording, framework: Framework) -> str | None:
    """Spell the call with `shown` for its tensors, and with `...` for what is long, or may be data."""
    is_made_up_loop = call.args and isinstance(call.args[0].value, Lambda)  # around the user's body
    if call.is_stand_in or is_made_up_loop:
        return None
    writer = framework.writer(Program({}, ()))
    writer.text.update(shown)

    def text(arg: Arg, safe: Arg) -> str:
        is_shown = not _is_code(arg.value) and repr(arg.value) == repr(safe.value)
        spelled = writer.literal(arg.value) if is_shown else "..."
        if len(spelled) > _LONGEST_ARGUMENT:
            spelled = "..."
        return f"{_as_written(arg.name)}={spelled}" if arg.keyword else spelled

    reach = max(recording.mask.sizes, default=0)
    safe_call = Coarsening(recording.mask).call(call, reach=reach)
    target = call.target.replace("torch.nn.functional.", "F.")
    args = ", ".join(map(text, call.args, safe_call.args))
    return f"{target}({args})"


def _calls_before_failure(event: Event, recording: Recording) -> list[Event]:
    """Return the other calls that had finished when this one failed, outside the backward pass."""
    # A backward pass fails on what has been written since its forward call.
    end = recording.culprit if recording.failure.phase == "backward" and recording.culprit else event.serial
    finished = [other for other in recording.events if other.finished and other.node < 0]
    return [other for other in finished if other.serial < end and other.serial != event.serial]


def _by_whom(event: Event) -> str:
    call = event.call
    return f"by {call.name} at {call.location}" if call.location else f"by {call.name}"


def _origin(storage: int, earlier: list[Event], writes: list[Event]) -> str | None:
    """Say which call last wrote to a storage in place, or else which one made it."""
    for write in reversed(writes):
        if write.operands[0].storage == storage:
            return f"last written in place {_by_whom(write)}"
    for maker in earlier:
        is_a_view = any(operand.storage == storage for operand in maker.operands)
        if not is_a_view and any(output.storage == storage for output in maker.outputs):
            return f"made {_by_whom(maker)}"
    return None


def _lists(event: Event) -> dict[str, list[Operand]]:
    """Return the arguments that are lists of tensors, by name."""
    lists = {}
    for arg in event.call.args:
        items = arg.value if isinstance(arg.value, tuple) else ()
        if arg.name and (refs := [item for item in items if isinstance(item, Ref)]):
            lists[arg.name] = [event.operands[int(ref.name)] for ref in refs]
    return lists


def _disagreements(event: Event, recording: Recording) -> Iterator[str]:
    """Yield how the lists that run beside a call's first, as an optimizer's state does, first differ from it."""
    (first_name, first), *others = _lists(event).items() or [("", [])]
    for name, operands in others if event.phase != "backward" else ():  # a gradient's lists are not side by side
        pairs = enumerate(zip(first, operands)) if len(first) == len(operands) else ()
        for index, (one, other) in pairs:
            differing = [each for each in _PROPERTIES if getattr(one.tensor, each) != getattr(other.tensor, each)]
            if differing and other.tensor.rank:  # a count or a scale is one number
                owner = recording.scene.weights.get(str(one.storage), f"{first_name}[{index}]")
                ours, theirs = (_property(operand.tensor, differing[0]) for operand in (one, other))
                yield f"{name}[{index}] has the {differing[0]} {theirs}, and {owner} has {ours}"
                break


def _property(tensor: Tensor, name: str) -> object:
    return (tensor.strides or dense_strides(tensor.shape)) if name == "strides" else getattr(tensor, name)


def _origins(event: Event, recording: Recording, framework: Framework) -> Iterator[str]:
    """Yield where the call's first operands came from, and who wrote to its result afterwards."""
    roles = {arg.value.name: arg.name for arg in event.call.args if isinstance(arg.value, Ref)}
    earlier = _calls_before_failure(event, recording)
    writes = [other for other in earlier if other.operands and framework.writes_in_place(other.call)]
    for index, operand in enumerate(event.operands[:_MOST_ORIGINS]):
        role = roles.get(str(index))
        if role is None and (index or len(_lists(event)) > 1):
            continue
        role = "input" if role in (None, "self") else _as_written(role)
        weight_name = recording.scene.weights.get(str(operand.storage))
        is_weight = operand.tensor.requires_grad and operand.tensor.leaf
        if weight_name:
            yield f"{role} is {weight_name}"
        elif operand.storage and not is_weight:  # what an optimiser writes is not always recorded
            origin = _origin(operand.storage, earlier, writes)
            if origin:
                yield f"{role} was {origin}"
    if not event.outputs:
        return
    for write in reversed(writes):
        if write.serial > event.serial and write.operands[0].storage == event.outputs[0].storage:
            yield f"the result was written in place {_by_whom(write)}"
            return


def _owner(event: Event, recording: Recording) -> str | None:
    """Return the layer that owns a weight of the call."""
    for operand in event.operands if len(_lists(event)) < 2 else ():  # such lists hold the weights of many layers
        weight_name = recording.scene.weights.get(str(operand.storage))
        if weight_name:
            owner, _, _ = weight_name.rpartition(".")
            return owner or None
    return None


def _layer_around(event: Event, recording: Recording) -> str | None:
    """Return the innermost layer that owns the weights of both the last call before this one and the next."""
    same_pass = [other for other in recording.events if other.outputs and (other.node >= 0) == (event.node >= 0)]
    written = [other for other in same_pass if "." in other.call.target]  # and so no autograd node
    before = (_owner(other, recording) for other in reversed(written) if other.serial < event.serial)
    after = (_owner(other, recording) for other in written if other.serial > event.serial)
    first, second = (next(filter(None, owners), "").split(".") for owners in (before, after))
    shared = [name for name, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], zip(first, second))]
    if first == second or event not in written:  # the call may lie between two uses of that layer
        return None
    if len(first) > len(shared) and first[len(shared)].isdigit():  # a list of layers makes no call of its own
        shared = shared[:-1]
    return ".".join(shared) or None


def _module(event: Event, recording: Recording) -> str | None:
    """Return the layer that made the call."""
    if event.serial == recording.culprit and recording.scene.module:
        return recording.scene.module
    return _owner(event, recording) or _layer_around(event, recording)


def _ends_a_step(recording: Recording) -> bool:
    """Return whether the failure came in the update after a backward pass, before any call that takes a gradient."""
    since = itertools.takewhile(lambda event: event.phase != "backward", reversed(recording.events))
    culprit = recording.event(recording.culprit)
    if culprit is None or not recording.scene.step or recording.failure.phase == "backward":
        return False
    is_update = any(region.kind == "no_grad" for region in culprit.call.regions)
    is_tracked = (output.tensor.requires_grad and not output.tensor.leaf for e in since for output in e.outputs)
    is_in_optimizer = recording.events[-1].call.target.startswith(OPTIMIZERS)
    return (is_update or is_in_optimizer) and not any(is_tracked)


def _blamed_call(first: Program, reduced: Program, failure: Failure) -> Call | None:
    """Return the call at the user's sizes that the reduction has arrived at."""
    named = [call for call in reduced.calls if family_of(call) == failure.op]
    blamed = named[-1] if named else likeliest_culprit(reduced)
    names = {result.name for result in blamed.results}
    alike = [call for call in first.calls if family_of(call) == family_of(blamed)]
    for call in alike:
        if any(result.name in names for result in call.results):
            return call
    return alike[0] if alike else None


def _of_one_process(
    recording: Recording, failure: Failure, framework: Framework, first: Program | None, reduced: Program | None
) -> Incident | None:
    if not recording.events and failure.location is None:  # all that there is, is a log
        return None
    scene = recording.scene
    is_in_backward = recording.failure.phase == "backward"
    event = recording.event(recording.culprit)
    call_text = None
    if first is not None and reduced is not None and not first.world_size:
        call = _blamed_call(first, reduced, failure)
        if call:
            event = _event_of(call, recording) or event
            shown = {name: str(first.tensors[name]) for name in call.operands}
            call_text = _call_text(call, shown, recording, framework)
    if event is None or event.graph is not None:
        return Incident(failure.location, scene.module, scene.step, call_text, is_in_backward=is_in_backward)
    if event.replayable and (call_text is None or len(event.operands) < _MANY_OPERANDS):
        shown = {str(index): str(operand.tensor) for index, operand in enumerate(event.operands)}
        call_text = _call_text(event.call, shown, recording, framework)
    value, limit = framework.offending_index(event, recording) or (None, None)
    return Incident(
        failure.location or event.call.location,
        _module(event, recording),
        scene.step,
        call_text,
        value,
        limit,
        tuple(changes(event, recording, framework)),
        (*_disagreements(event, recording), *_origins(event, recording, framework)),
        is_in_backward,
    )


def incident_of(
    recording: Recording,
    failure: Failure,
    framework: Framework,
    first: Program | None = None,
    reduced: Program | None = None,
) -> Incident | None:
    """Describe the failure as it happened in the user's run, on each rank if there are several.

    `first` holds the calls at the user's sizes, and `reduced` says which of them is to blame.
    """
    incident = _of_one_process(recording, failure, framework, first, reduced)
    if incident is not None and _ends_a_step(recording):
        incident = replace(incident, is_after_backward=True)
    own_call = incident.call if incident else None
    of_ranks = ranks.incidents(recording, own_call)
    if not of_ranks:
        return incident
    return replace(incident or Incident(), ranks=of_ranks)
