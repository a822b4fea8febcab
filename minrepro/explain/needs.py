"""Turns each thing that survived the reduction into a statement, tested by taking that thing away."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from minrepro.engine.oracle import Observation
from minrepro.model.literals import Ref, leaves
from minrepro.model.program import Program
from minrepro.model.report import Note
from minrepro.model.size_parameters import SizeParameters
from minrepro.model.tensor import Tensor, Values
from minrepro.model.threads import Threads
from minrepro.reduce.program.axes import all_size_parameters
from minrepro.reduce.program.rules import Rules
from minrepro.reduce.program.tensors import retyped

_MAX_STATEMENTS = 16
_REGION_WORDS = {"repeat": "a second step", "ddp": "DistributedDataParallel", "cuda_graph": "a CUDA graph capture"}
Trial = Callable[[Program], Observation]
_Question = Callable[[Trial], "str | None"]


def _without(need: str, alternative: str, variant: Program) -> _Question:
    def ask(trial: Trial) -> str | None:
        seen = trial(variant)
        return None if seen.same or not seen.is_known else f"{need} ({alternative} {seen.words})"

    return ask


def _boundary(parameters: SizeParameters, name: str) -> _Question:
    def ask(trial: Trial) -> str | None:
        size = parameters.sizes[name]
        below, above = (parameters.build({**parameters.sizes, name: size + step}) for step in (-1, 1))
        if below is None or (seen := trial(below)).same or not seen.is_known:
            return None
        relation = "≥" if above is not None and trial(above).same else "="
        return f"{name} {relation} {size} ({size - 1} {seen.words})"

    return ask


def _layout(tensor: Tensor) -> str:
    return "channels-last layout" if tensor.is_channels_last else f"strides {tensor.strides}"


def _about_input(program: Program, name: str) -> Iterator[_Question]:
    tensor = program.inputs[name]
    roles = (arg.name for call in program.calls for arg in call.args if Ref(name) in leaves(arg.value))
    role = next(roles, None) or "an input"
    role = "input" if role == "self" else role

    def changed(new: Tensor) -> Program:
        return program.with_inputs({name: new})

    if tensor.strides is not None:
        yield _without(f"{role} in {_layout(tensor)}", "contiguous", changed(replace(tensor, strides=None)))
    if tensor.offset:
        yield _without(
            f"{role} at an offset that is not a multiple of 16 bytes", "aligned", changed(replace(tensor, offset=0))
        )
    if tensor.values.kind in ("constant", "ones") and not tensor.is_float and tensor.constant > 0:
        parameters = SizeParameters(
            {role: int(tensor.constant)}, lambda new: changed(replace(tensor, values=Values.of(new[role])))
        )
        yield _boundary(parameters, role)
    elif tensor.values.kind not in ("zeros", "ones"):
        values = f"= {tensor.constant}" if tensor.values.kind in ("constant", "ones") else "with varied values"
        yield _without(f"{role} {values}", "zero", changed(replace(tensor, values=Values())))
    others = [n for n, t in program.inputs.items() if n != name and t.is_float and t.like is None]
    has_one_role = sum(call.operands.count(name) for call in program.calls if not call.sink) == 1
    if tensor.requires_grad and has_one_role and others and not any(program.inputs[n].requires_grad for n in others):
        swapped = program.map_inputs(
            lambda t: replace(t, requires_grad=t.is_float and not t.requires_grad and not t.like)
        )
        yield _without(f"only in the {role} gradient", "the gradient of the other inputs", swapped)


def _questions(program: Program, rules: Rules) -> Iterator[_Question]:
    parameters = next(all_size_parameters(program, rules))
    yield from (_boundary(parameters, name) for name, size in parameters.sizes.items() if size > parameters.floor(name))
    for dtype in dict.fromkeys(tensor.dtype for tensor in program.inputs.values()):
        if dtype not in ("float32", "int64", "int32", "bool"):
            yield _without(dtype, "float32", retyped(program, dtype, "float32"))
    for name in program.inputs:
        yield from _about_input(program, name)
    if program.calls[-1].sink and program.check is None:
        is_second = any(call.sink and call.results for call in program.calls[:-1])
        words = ("the second derivative", "the first") if is_second else ("the backward pass", "the forward pass")
        yield _without(words[0], f"{words[1]} alone", program.with_calls(program.calls[:-1]))
    for region in program.regions:
        yield _without(
            _REGION_WORDS.get(region.kind, region.kind), "the same without it", program.without_regions(region)
        )
    for index, call in enumerate(program.calls):
        for arg in call.args:
            if arg.optional and arg.name and isinstance(arg.value, str | bool | float):
                variant = program.with_call(index, call.without(arg.name))
                yield _without(f"{arg.name}={arg.value!r}", "the default", variant)
    for name, value in program.settings.items():
        if name not in ("wait", "synchronize"):
            settings = {other: v for other, v in program.settings.items() if other != name}
            yield _without(f"{name} = {value!r}", "the default", replace(program, settings=settings))
    for name, text in program.env.items():
        env = {other: v for other, v in program.env.items() if other != name}
        yield _without(f"{name}={text}", "unset, it", replace(program, env=env))
    if program.free_bytes is not None:
        alternative = f"without the {'limit' if program.is_limited else 'ballast'}, it"
        yield _without("little free device memory", alternative, replace(program, free_bytes=None))


def first_stage(stages: Sequence[tuple[str, Program]], trial: Trial) -> tuple[Note, ...]:
    """Name the first back end of a compiler that shows the failure. Each does more than the one before."""
    passed: list[str] = []
    for name, program in stages:
        seen = trial(program)
        if seen.same:
            before = f" It passes with {' and '.join(passed)}." if passed else ""
            return (Note(f"It first fails with the back end {name}.{before}", "stage"),)
        if seen.passed:
            passed.append(name)
    return ()


def find_needs(program: Program, rules: Rules, trial: Trial, threads: Threads) -> tuple[Note, ...]:
    questions = list(_questions(program, rules))[:_MAX_STATEMENTS]
    return tuple(Note(text, "need") for text in threads.map(lambda ask: ask(trial), questions) if text)
