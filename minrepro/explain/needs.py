"""Turns each thing that survived the reduction into a statement, tested by taking that thing away."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from minrepro.engine.oracle import Observation
from minrepro.explain import earned
from minrepro.explain.earned import Earned
from minrepro.frameworks.families import with_other_options
from minrepro.model.literals import Ref, leaves
from minrepro.model.program import Program
from minrepro.model.report import Note
from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.model.tensor import INFERENCE, Tensor, Values
from minrepro.model.threads import Threads
from minrepro.reduce.program.axes import all_size_parameters
from minrepro.reduce.program.rules import Rules
from minrepro.reduce.program.tensors import retyped

_MAX_STATEMENTS = 16
_ALIGNMENT = 8
_USUAL_DTYPES = ("float32", "int64", "int32", "bool", "complex64")
_REGION_WORDS = {
    "repeat": "a second step",
    "ddp": "DistributedDataParallel",
    "cuda_graph": "a CUDA graph capture",
    "export": "torch.export",
    "function": "tf.function",
    "jvp_rule": "the rule of a custom_jvp",
}
Trial = Callable[[Program], Observation]
_Question = Callable[[Trial], "Earned[Note] | None"]


def region_words(kind: str) -> str:
    return _REGION_WORDS.get(kind, kind)


def _without(need: str, alternative: str, variant: Program) -> _Question:
    """Return the question that states `need` if the variant, which lacks it, ends another way."""

    def ask(trial: Trial) -> Earned[Note] | None:
        seen = trial(variant)
        return earned.need(f"{need} ({alternative} {seen.words})", seen)

    return ask


def _boundary(parameters: SizeParameters, name: str) -> _Question:
    """Return the question whether a size is at a boundary: one less does not fail the same way."""

    def ask(trial: Trial) -> Earned[Note] | None:
        size = parameters.sizes[name]
        below = parameters.build({**parameters.sizes, name: size - 1})
        # An alignment would spare one of these.
        larger = (size + 1, size + _ALIGNMENT - size % _ALIGNMENT)
        above = [parameters.build({**parameters.sizes, name: each}) for each in larger]
        if below is None:
            return None
        seen = trial(below)
        if seen.same or not seen.is_known:
            return None
        seen_above = {each: trial(program) for each, program in zip(larger, above) if program is not None}
        spared = [(each, other.words) for each, other in seen_above.items() if other.is_known and not other.same]
        text = f"{name} ≥ {size} ({size - 1} {seen.words})"
        if spared:
            other_size, words = spared[0]
            text = f"{name} of {size}, not {size - 1} (it {seen.words}) or {other_size} (it {words})"
            if words == seen.words:
                text = f"{name} of {size}, not {size - 1} or {other_size} (each {words})"
        return earned.need(text, seen, *seen_above.values())

    return ask


def _layout(tensor: Tensor) -> str:
    return "channels-last layout" if tensor.is_channels_last else f"strides {tensor.strides}"


def _role(program: Program, name: str) -> str:
    """Return what to call an input: the name of the first parameter that it is passed as."""
    for call in program.calls:
        for arg in call.args:
            if Ref(name) not in leaves(arg.value):
                continue
            if arg.name == "self":
                return "input"
            return arg.name or "an input"
    return "an input"


def _is_only_gradient(program: Program, name: str) -> bool:
    """Return whether this input has one use, and is the only one of several that could have a gradient and does."""
    uses = sum(call.operands.count(name) for call in program.calls if not call.sink)
    if uses != 1 or not program.inputs[name].requires_grad:
        return False
    others = [tensor for other, tensor in program.inputs.items() if other != name]
    differentiable = [tensor for tensor in others if tensor.is_float and tensor.like is None]
    return bool(differentiable) and not any(tensor.requires_grad for tensor in differentiable)


def _with_opposite_gradient(tensor: Tensor) -> Tensor:
    return replace(tensor, requires_grad=tensor.is_float and not tensor.requires_grad and not tensor.like)


def _about_input(program: Program, name: str) -> Iterator[_Question]:
    """Yield the questions on one input's layout, alignment, values and gradient."""
    tensor = program.inputs[name]
    role = _role(program, name)

    def changed(new: Tensor) -> Program:
        return program.with_inputs({name: new})

    def filled(numbers: Sizes) -> Program:
        return changed(replace(tensor, values=Values.of(numbers[role])))

    if tensor.strides is not None:
        contiguous = changed(replace(tensor, strides=None))
        yield _without(f"{role} in {_layout(tensor)}", "contiguous", contiguous)
    if tensor.form == INFERENCE:
        yield _without(f"{role} made in inference mode", "made outside it", changed(replace(tensor, form="dense")))
    if tensor.offset:
        aligned = changed(replace(tensor, offset=0))
        yield _without(f"{role} at an offset that is not a multiple of 16 bytes", "aligned", aligned)
    is_constant = tensor.values.kind in ("constant", "ones")
    if is_constant and not tensor.is_float and tensor.constant > 0:
        yield _boundary(SizeParameters({role: int(tensor.constant)}, filled), role)
    elif tensor.values.kind not in ("zeros", "ones"):
        values = f"= {tensor.constant}" if is_constant else "with varied values"
        yield _without(f"{role} {values}", "zero", changed(replace(tensor, values=Values())))
    if _is_only_gradient(program, name):
        swapped = program.map_inputs(_with_opposite_gradient)
        yield _without(f"a gradient for {role}", "one for the other inputs alone", swapped)


def _about_backward(program: Program) -> _Question:
    before = program.calls[:-1]
    shorter = program.with_calls(before)
    is_second_derivative = any(call.sink and call.results for call in before)
    if is_second_derivative:
        return _without("the second derivative", "the first alone", shorter)
    return _without("the backward pass", "the forward pass alone", shorter)


def _about_arguments(program: Program) -> Iterator[_Question]:
    for index, call in enumerate(program.calls):
        for arg in call.args:
            if arg.optional and arg.name and isinstance(arg.value, str | bool | float):
                variant = with_other_options(program, index, call.without(arg.name))
                yield _without(f"{arg.name}={arg.value!r}", "the default", variant)


def _about_regions(program: Program) -> Iterator[_Question]:
    kinds: list[str] = []
    for whole in dict.fromkeys(region.whole for region in program.regions):
        need = f"a second {whole.kind}" if whole.kind in kinds else region_words(whole.kind)
        kinds.append(whole.kind)
        if whole.get("jit_compile") is True:
            need += " with jit_compile=True"
        bodies = (region for region in program.regions if region.whole == whole)
        yield _without(need, "the same without it", program.without_regions(*bodies))


def _about_process(program: Program) -> Iterator[_Question]:
    """Yield the questions on the settings, the environment variables and the free memory."""
    for name, value in program.settings.items():
        if name not in ("wait", "synchronize"):
            settings = dict(program.settings)
            del settings[name]
            yield _without(f"{name} = {value!r}", "the default", replace(program, settings=settings))
    for name, text in program.env.items():
        env = dict(program.env)
        del env[name]
        yield _without(f"{name}={text}", "unset, it", replace(program, env=env))
    if program.free_bytes is not None:
        means = "limit" if program.is_limited else "ballast"
        yield _without("little free device memory", f"without the {means}, it", replace(program, free_bytes=None))


def _questions(program: Program, rules: Rules) -> Iterator[_Question]:
    """Yield a question for each thing in the program that could be plainer, in the order of the report."""
    parameters = next(all_size_parameters(program, rules))
    for name, size in parameters.sizes.items():
        if size > parameters.floor(name):
            yield _boundary(parameters, name)
    for dtype in dict.fromkeys(tensor.dtype for tensor in program.inputs.values()):
        if dtype not in _USUAL_DTYPES:
            yield _without(dtype, "float32", retyped(program, dtype, "float32"))
    for name in program.inputs:
        yield from _about_input(program, name)
    if program.calls[-1].sink and program.check is None:
        yield _about_backward(program)
    yield from _about_regions(program)
    yield from _about_arguments(program)
    yield from _about_process(program)


def first_stage(stages: Sequence[tuple[str, Program]], trial: Trial) -> Earned[Note] | None:
    """Name the first back end of a compiler that shows the failure. Each does more than the one before."""
    passed: dict[str, Observation] = {}
    for name, program in stages:
        seen = trial(program)
        if seen.same:
            before = f" It passes with {' and '.join(passed)}." if passed else ""
            note = Note(f"It first fails with the back end {name}.{before}", "stage")
            return earned.remark(note, [*passed.values(), seen])
        if seen.passed:
            passed[name] = seen
    return None


def find_needs(program: Program, rules: Rules, trial: Trial, threads: Threads) -> tuple[Earned[Note], ...]:
    """Return a note for each thing that the program does not fail the same way without."""
    questions = list(_questions(program, rules))[:_MAX_STATEMENTS]
    return tuple(filter(None, threads.map(lambda ask: ask(trial), questions)))
