"""What happened in the user's own run: where, when, on which tensors, and what was new about it."""

from __future__ import annotations

import itertools
import re
from dataclasses import replace

from minrepro.explain import origins, ranks
from minrepro.explain.layers import layer_of
from minrepro.explain.lineage import operands_of, traced_operands
from minrepro.frameworks.base import Framework
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.earlier import changes
from minrepro.frameworks.families import binding_of, family_of, likeliest_culprit
from minrepro.model.coarsening import Coarsening
from minrepro.model.details import Sample
from minrepro.model.failure import Failure
from minrepro.model.literals import Apply, Lambda, Ref, Value
from minrepro.model.program import Arg, Call, Program
from minrepro.model.recording import Event, Recording
from minrepro.model.report import Incident
from minrepro.probe.layout import OPTIMIZERS

_MOST_ORIGINS = 4
_LONGEST_ARGUMENT = 80
_MANY_OPERANDS = 8  # with this many, the recorded call is not preferred to the guess's
_ABOUT_AN_INDEX = re.compile(r"out of (range|bounds)|not in \[|valid range|device-side assert")
_SERIAL = re.compile(r"(?:.*/)?(\d+)[:.]\d+")  # in the name of a result or of an input


def event_of(call: Call, recording: Recording) -> Event | None:
    """Return the recorded event that a call was made from. The one that reported the error may be a later one."""
    events = {event.serial: event for event in (*recording.earlier, *recording.events)}
    serials = (_SERIAL.fullmatch(name) for name in (*(result.name for result in call.results), *call.operands))
    named = [events[int(serial[1])] for serial in serials if serial and int(serial[1]) in events]
    same_op = (event for event in named if family_of(event.call) == family_of(call))
    its_gradient = (event for event in named[:1] if event.node >= 0)
    return next(itertools.chain(same_op, its_gradient), None)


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


def _roles(call: Call) -> dict[str, int]:
    """Return the position among the operands of each tensor that is an argument by itself, by the argument's name."""
    roles: dict[str, int] = {}
    for arg in call.args:
        if isinstance(arg.value, Ref):
            name = "input" if arg.name in (None, "self") else _as_written(arg.name)
            roles.setdefault(name, call.operands.index(arg.value.name))
    return dict(itertools.islice(roles.items(), _MOST_ORIGINS))


def _operands(event: Event, call: Call, recording: Recording, framework: Framework) -> origins.Operands:
    """Return the operands of the call that has failed, each with its past, by the names of their parameters."""
    is_traced = bool(recording.error_details.lineage)
    nodes = traced_operands(recording.error_details.lineage) if is_traced else operands_of(event, recording, framework)
    if len(nodes) != len(call.operands) or not _roles(call):  # a list, or a call that was recorded in another form
        return {
            f"the operand {node.tensor}": node for node in nodes[:_MOST_ORIGINS] if len(origins.lists_of(event)) < 2
        }
    return {role: nodes[position] for role, position in _roles(call).items()}


def _misfits(operands: origins.Operands, alone: Program, message: str) -> dict[str, int]:
    """Return the sizes that the operands disagree about, if the error names all of them."""
    misfits = origins.broadcast_misfits(operands)
    if binding := binding_of(alone.calls[0]):
        try:
            by_argument = binding.misfits(CallView(alone, 0))
        except NoRule:
            by_argument = {}
        misfits = {"input" if name == "self" else name: size for name, size in by_argument.items()}
    named = set(map(int, re.findall(r"\d+", message)))
    return misfits if named.issuperset(misfits.values()) else {}


def _origins(
    event: Event, alone: Program, reduced: Program | None, recording: Recording, framework: Framework
) -> list[str]:
    """Return where the trouble came in. If no property of an operand is to blame, say what computed them."""
    call, message = alone.calls[0], recording.failure.message
    operands = _operands(event, call, recording, framework)
    needs_a_write = reduced is None or any(map(framework.writes_in_place, reduced.calls))
    is_overwritten = recording.failure.phase == "backward" and needs_a_write and event.outputs
    found = [
        *origins.disagreeing_lists(event, recording),
        *origins.of_dtypes(operands, message),
        *origins.of_sizes(operands, _misfits(operands, alone, message)),
        *(origins.of_layouts(operands, reduced) if reduced else ()),
        *(origins.of_indices(operands) if _ABOUT_AN_INDEX.search(message) else ()),
        *(origins.later_writes(event, _roles(call), recording, framework) if is_overwritten else ()),
    ]
    return [*(found or origins.makers(operands)), *origins.weights(operands)]


def _of_sample(sample: Sample | None) -> tuple[str, ...]:
    if sample is None:
        return ()
    name = "one sample" if sample.index is None else f"sample {sample.index}"
    if sample.shape is None:
        return (f"the data set was making {name}",)
    return (f"{name} has the shape {sample.shape}, where others in its batch have {sample.usual}",)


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
    if not named and any(region.kind == failure.op for region in reduced.regions):  # a loop is to blame, and no call
        return None
    blamed = named[-1] if named else likeliest_culprit(reduced)
    names = {result.name for result in blamed.results}
    alike = [call for call in first.calls if family_of(call) == family_of(blamed)]
    for call in alike:
        if any(result.name in names for result in call.results):
            return call
    return alike[0] if alike else None


def _of_scene(recording: Recording, location: str | None) -> Incident:
    """Return what the stack of the failure has shown."""
    scene = recording.scene
    is_in_backward = recording.failure.phase == "backward"
    is_the_stacks_call = location == recording.failure.location and not is_in_backward
    return Incident(
        location,
        scene.module,
        scene.step,
        is_in_backward=is_in_backward,
        iteration=scene.turns[-1].turn if scene.turns else None,
        turns=scene.turns,
        library_location=scene.library_line if is_the_stacks_call else None,
        called_from=scene.script_line if is_the_stacks_call else None,
        origins=_of_sample(recording.error_details.sample),
    )


def _of_one_process(
    recording: Recording, failure: Failure, framework: Framework, first: Program | None, reduced: Program | None
) -> Incident | None:
    if not recording.events and failure.location is None:  # all that there is, is a log
        return None
    event = recording.event(recording.culprit)
    incident = _of_scene(recording, failure.location or (event.call.location if event else None))
    if recording.error_details.is_batching:  # the call is one of the loader's own
        return incident
    alone = None
    if first is not None and reduced is not None and not first.world_size:
        call = _blamed_call(first, reduced, failure)
        if call:
            event = event_of(call, recording) or event
            shown = {name: str(first.tensors[name]) for name in call.operands}
            incident = replace(incident, call=_call_text(call, shown, recording, framework))
            alone = first.with_calls([call])
    if event is None:
        return incident
    is_forward_alone = reduced is not None and not reduced.ends_in_gradient and event.phase == "forward"
    if is_forward_alone and event.finished:  # it had returned, and a later call has reported its error
        incident = replace(incident, is_in_backward=False)
    if event.graph is not None:
        traced = alone or _traced_call(event, recording, framework)
        is_traced = traced is not None and recording.error_details.lineage
        found = _origins(event, traced, reduced, recording, framework) if traced and is_traced else ()
        whole = framework.whole_of(event, recording)
        is_under_gradient = alone is not None and alone.ends_in_gradient
        is_shown = whole is None or is_under_gradient or (incident.call or "").startswith(f"{whole}(")
        return replace(incident, origins=tuple(found) if is_shown else (f"it is a part of {whole}", *found))
    if alone is not None and event.node >= 0 and not event.replayable:  # a gradient op, from which the call was rebuilt
        return replace(incident, module=layer_of(event, recording)) if event.serial == recording.culprit else incident
    if event.replayable and (incident.call is None or len(event.operands) < _MANY_OPERANDS):
        shown = {str(index): str(operand.tensor) for index, operand in enumerate(event.operands)}
        incident = replace(incident, call=_call_text(event.call, shown, recording, framework))
    value, limit = framework.offending_index(event, recording) or (None, None)
    found = _origins(event, _as_program(event), reduced, recording, framework)
    return replace(
        incident,
        module=layer_of(event, recording),
        value=value,
        limit=limit,
        changed=tuple(change.text for change in changes(event, recording, framework)),
        origins=(*incident.origins, *found),
        library_location=incident.library_location if event.serial == recording.culprit else None,
    )


def _as_program(event: Event) -> Program:
    return Program({str(index): operand.tensor for index, operand in enumerate(event.operands)}, (event.call,))


def _traced_call(event: Event, recording: Recording, framework: Framework) -> Program | None:
    calls = framework.calls_of(event, recording)
    return Program({}, tuple(calls[-1:])) if calls else None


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
