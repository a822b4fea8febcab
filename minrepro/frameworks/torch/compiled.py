"""Guesses at a failure of torch.compile: the graph that it took, in the ways in which it may have come to fail."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks import replay
from minrepro.frameworks.base import ProgramGuess
from minrepro.frameworks.torch import export
from minrepro.frameworks.torch.calls import GRAD, PYTHON_USES
from minrepro.frameworks.torch.graphs import lift_graph
from minrepro.frameworks.torch.lift import backward_call
from minrepro.frameworks.torch.regions import REPEAT, TWICE, with_compile_options
from minrepro.model.details import WrongGraph
from minrepro.model.failure import Failure
from minrepro.model.guess import Guess
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, CallResult, Program
from minrepro.model.recording import Event, Recording

_RECENT_GRAPHS = 2
_RECENT_RESULTS = 2
_REPLAYING_MODES = ("reduce-overhead", "max-autotune")


def graph_events(recording: Recording) -> list[Event]:
    """Return the graph that failed, or else the last that were compiled, which may be many steps back."""
    culprit = recording.event(recording.culprit)
    if culprit is not None and culprit.graph is not None:
        return [culprit] if culprit.graph in recording.graphs else []
    events = {
        event.serial: event for event in (*recording.earlier, *recording.events) if event.graph in recording.graphs
    }
    return [events[serial] for serial in sorted(events, reverse=True)[:_RECENT_GRAPHS]]


def program_of(event: Event, recording: Recording) -> Program:
    program = lift_graph(recording.graphs[event.graph or ""], event.call.regions)
    return replace(program, settings=event.settings, env=recording.env)


def _last_results(program: Program) -> list[CallResult]:
    return [result for call in reversed(program.calls) for result in call.results]


def _specialisations(program: Program) -> Iterator[ProgramGuess]:
    """A second shape makes the compiler start again with those sizes left open. A script can ask for that at once."""
    if export.is_exported(program):
        yield Guess("the exported graph", program)
        return
    static = program.map_inputs(lambda tensor: replace(tensor, dynamic=()))
    static = static.with_calls(
        replace(call, results=tuple(replace(r, tensor=replace(r.tensor, dynamic=())) for r in call.results))
        for call in static.calls
    )
    if not any(tensor.dynamic for tensor in program.inputs.values()):
        yield Guess("the compiled graph", static)
        return
    yield Guess("the compiled graph, for any sizes", with_compile_options(static, dynamic=True))
    yield Guess("the compiled graph, as it was recompiled", program)


def _used_by_python(program: Program) -> Iterator[ProgramGuess]:
    """Dynamo may have stopped at a branch or a loop over a tensor, and that is in no graph."""
    for result in _last_results(program)[:_RECENT_RESULTS]:
        for target in PYTHON_USES:
            use = Call(target, (Arg("self", Ref(result.name)),), regions=program.calls[-1].regions)
            yield Guess("what Dynamo had traced, and a use of its result", program.with_calls((*program.calls, use)))


def _differentiable_result(program: Program) -> CallResult | None:
    return next((result for result in _last_results(program) if result.tensor.requires_grad), None)


def _uses_cuda_graphs(program: Program) -> bool:
    regions = [region for region in program.regions if region.kind == "compile"]
    is_replayed = any(r.get("mode") in _REPLAYING_MODES or r.get("backend") == "cudagraphs" for r in regions)
    return is_replayed or bool(program.settings.get("inductor.triton.cudagraphs"))


def _in_two_turns(program: Program, failure: Failure) -> Iterator[ProgramGuess]:
    """A CUDA graph writes its results and its gradients to the same memory in each turn."""
    if not _uses_cuda_graphs(program):
        return
    if failure.phase == "backward" and (source := _differentiable_result(program)):
        turn = program.with_calls((*program.calls, backward_call(source)))
        yield Guess("the compiled graph and its gradient, twice", turn.within(REPEAT))
    for result in _last_results(program)[:1]:
        read = Call("torch.Tensor.clone", (Arg("input", Ref(result.name)),))
        twice = with_compile_options(program, **{TWICE: True})
        yield Guess("the compiled graph, called twice", twice.with_calls((*twice.calls, read)))


def _differentiated_twice(program: Program, source: CallResult) -> Iterator[ProgramGuess]:
    if leaves := [name for name, tensor in program.inputs.items() if tensor.requires_grad]:
        gradient = CallResult("gradient", program.inputs[leaves[0]], (0,))
        args = (
            Arg("outputs", Ref(source.name)),
            Arg("inputs", (Ref(leaves[0]),)),
            Arg("create_graph", True, keyword=True),
        )
        sinks = (Call(GRAD, args, (gradient,), sink=True), backward_call(gradient))
        yield Guess("the compiled graph, differentiated twice", program.with_calls((*program.calls, *sinks)))


def miscompiled(recording: Recording, details: WrongGraph) -> Iterator[ProgramGuess]:
    for event in graph_events(recording):
        names = recording.graphs[event.graph or ""].get("inputs", ())
        positions = {name: position for position, name in enumerate(names) if name}
        for guess in _specialisations(program_of(event, recording)):
            yield from replay.miscompiled(guess.program, positions, recording, details)


def replays(recording: Recording) -> Iterator[ProgramGuess]:
    for event in graph_events(recording):
        yield from _in_two_turns(next(_specialisations(program_of(event, recording))).program, recording.failure)


def guesses(recording: Recording) -> Iterator[ProgramGuess]:
    for event in graph_events(recording):
        for guess in _specialisations(program_of(event, recording)):
            program = guess.program
            if not program.calls:
                continue
            if event.serial != recording.culprit:
                yield from _in_two_turns(program, recording.failure)
            yield guess
            if event.phase == "trace":
                yield from _used_by_python(program)
            elif source := _differentiable_result(program):
                yield replace(guess, program=program.with_calls((*program.calls, backward_call(source))))
                if any(each.call.get("create_graph") for each in recording.events):
                    yield from _differentiated_twice(program, source)
