"""What happened in the user's own run: where, when, on which tensors, and what was new about it."""

from __future__ import annotations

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
from minrepro.model.recording import Event, Recording
from minrepro.model.report import Incident

_MOST_ORIGINS = 4
_LONGEST_ARGUMENT = 80
_SERIAL = re.compile(r"(?:.*/)?(\d+)[:.]\d+")  # in the name of a result or of an input


def _event_of(call: Call, recording: Recording) -> Event | None:
    """The call that reported the error may be a later one than the call that made it."""
    events = {event.serial: event for event in (*recording.earlier, *recording.events)}
    serials = (_SERIAL.fullmatch(name) for name in (*(result.name for result in call.results), *call.operands))
    found = (events.get(int(serial[1])) for serial in serials if serial)
    return next((event for event in found if event and family_of(event.call) == family_of(call)), None)


def _is_code(value: Value) -> bool:
    return isinstance(value, Apply | Lambda) or (isinstance(value, tuple) and any(map(_is_code, value)))


def _as_written(name: str | None) -> str:
    """The probe puts an underscore after each parameter of a user's kernel."""
    return (name or "").removesuffix("_")


def _call_text(call: Call, shown: dict[str, str], recording: Recording, framework: Framework) -> str | None:
    """Spell the call with `shown` for its tensors, and with `...` for what is long, or may be data."""
    if call.args and isinstance(call.args[0].value, Lambda):  # a loop that a guess has made up around the user's body
        return None
    writer = framework.writer(Program({}, ()))
    writer.text.update(shown)

    def text(arg: Arg, safe: Arg) -> str:
        is_shown = not _is_code(arg.value) and repr(arg.value) == repr(safe.value)
        spelled = writer.literal(arg.value) if is_shown else "..."
        if len(spelled) > _LONGEST_ARGUMENT:
            spelled = "..."
        return f"{_as_written(arg.name)}={spelled}" if arg.keyword else spelled

    safe_call = Coarsening(recording.mask).call(call, reach=max(recording.mask.sizes, default=0))
    args = map(text, call.args, safe_call.args)
    return f"{call.target.replace('torch.nn.functional.', 'F.')}({', '.join(args)})"


def _origins(event: Event, recording: Recording, framework: Framework) -> Iterator[str]:
    names = {leaf.name: arg.name for arg in event.call.args if isinstance(leaf := arg.value, Ref)}
    others = [other for other in recording.events if other.finished and other.node < 0 and other.serial != event.serial]
    # A backward pass fails on what has been written since its forward call.
    end = recording.culprit if recording.failure.phase == "backward" and recording.culprit else event.serial
    writes = [o for o in others if o.serial < end and o.operands and framework.writes_in_place(o.call)]

    def writers_of(storage: int) -> list[Event]:
        return [write for write in writes if write.operands[0].storage == storage]

    for index, operand in enumerate(event.operands[:_MOST_ORIGINS]):
        role, is_weight = names.get(str(index)), operand.tensor.requires_grad and operand.tensor.leaf
        if role is None and index:
            continue
        role = "input" if role in (None, "self") else _as_written(role)
        if weight := recording.scene.weights.get(str(operand.storage)):
            yield f"{role} is {weight}"
        elif operand.storage and not is_weight:  # what an optimiser writes is not always recorded
            makers = [o for o in others if o.serial < end and any(out.storage == operand.storage for out in o.outputs)]
            writers = writers_of(operand.storage)
            for maker in writers[-1:] or makers[:1]:
                verb = "last written in place" if writers else "made"
                yield f"{role} was {verb} by {maker.call.name}" + (
                    f" at {maker.call.location}" if maker.call.location else ""
                )
    for output in event.outputs[:1]:
        for writer in [write for write in writers_of(output.storage) if write.serial > event.serial][-1:]:
            yield f"the result was written in place by {writer.call.name} at {writer.call.location}"


def _module(event: Event | None, recording: Recording) -> str | None:
    scene = recording.scene
    if event is None or (event.serial == recording.culprit and scene.module):
        return scene.module
    owners = (scene.weights.get(str(operand.storage)) for operand in event.operands)
    return next((name.rpartition(".")[0] or None for name in owners if name), None)


def _of_one_process(
    recording: Recording, failure: Failure, framework: Framework, first: Program | None, reduced: Program | None
) -> Incident | None:
    if not recording.events and failure.location is None:  # all that there is, is a log
        return None
    event, call_text = recording.event(recording.culprit), None
    scene, is_in_backward = recording.scene, recording.failure.phase == "backward"
    if first is not None and reduced is not None and not first.world_size:
        blamed = next((c for c in reversed(reduced.calls) if family_of(c) == failure.op), likeliest_culprit(reduced))
        names = {result.name for result in blamed.results}
        alike = [call for call in first.calls if family_of(call) == family_of(blamed)]
        if call := next((each for each in alike if names & {r.name for r in each.results}), next(iter(alike), None)):
            event = _event_of(call, recording) or (event if event and event.graph is None else None)
            shown = {name: str(first.tensors[name]) for name in call.operands}
            call_text = _call_text(call, shown, recording, framework)
    if event is None or event.graph is not None:
        return Incident(failure.location, scene.module, scene.step, call_text, is_in_backward=is_in_backward)
    if event.replayable and (call_text is None or len(event.operands) < 8):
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
        tuple(_origins(event, recording, framework)),
        is_in_backward,
    )


def incident_of(
    recording: Recording,
    failure: Failure,
    framework: Framework,
    first: Program | None = None,
    reduced: Program | None = None,
) -> Incident | None:
    """`first` holds the calls at the user's sizes, and `reduced` says which of them is to blame."""
    incident = _of_one_process(recording, failure, framework, first, reduced)
    each = ranks.incidents(recording, incident.call if incident else None)
    return replace(incident or Incident(), ranks=each) if each else incident
