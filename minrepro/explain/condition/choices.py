"""What can be changed about the user's call beside its sizes: its dtype, its operands' layouts and its arguments."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from minrepro.frameworks.base import Framework
from minrepro.frameworks.call_view import CallView, NoRule
from minrepro.frameworks.families import binding_of, family_of, is_heavy, with_other_options
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Program
from minrepro.model.strides import channels_last_order, dense_strides
from minrepro.model.tensor import Tensor
from minrepro.reduce.program.tensors import retyped

Word = str | bool
_IMAGE_RANKS = (4, 5)
# What the families call an argument, and the operand that it holds.
_FIELD_OF_ARGUMENT = {"is_causal": "causal", "dropout_p": "dropout", "attn_mask": "bias", "mask": "bias"}
_NAME_OF_OPERAND = {"attn_mask": "mask", "self": "input"}


@dataclass(frozen=True)
class Choice:
    """One thing about a call, with its value in the user's and all that it may have."""

    name: str
    own: Word
    values: Sequence[Word]
    apply: Callable[[Program, Word], Program | None]
    read: Callable[[Program], Word] | None = None  # where sizes can undo it, as a size of 1 does a transposition
    is_an_option: bool = False  # its last value leaves out an argument


def identifier(label: str) -> str:
    return re.sub(r"\W+", "_", label).strip("_")


def operands(program: Program) -> dict[str, tuple[str, Tensor]]:
    """Return the tensor arguments of the first call by the names that a condition gives them, with their own names."""
    call, found = program.calls[0], {}
    for arg in call.args:
        if arg.name and isinstance(arg.value, Ref) and arg.value.name in program.inputs:
            is_mask = arg.name == "bias" and family_of(call) == "attention"
            name = "mask" if is_mask else _NAME_OF_OPERAND.get(arg.name, arg.name)
            found[name] = (arg.name, program.inputs[arg.value.name])
    return found


def with_operand(program: Program, name: str, change: Callable[[Tensor], Tensor]) -> Program:
    """Change one operand alone, if the call has it."""
    argument, tensor = operands(program).get(name, (None, None))
    if argument is None or tensor is None:
        return program
    return CallView(program, 0).with_tensors(**{argument: change(tensor)})


def _is_channels_last(tensor: Tensor) -> bool:
    """Return whether a tensor is channels-last and not contiguous too, as it is with one channel or one position."""
    if tensor.rank not in _IMAGE_RANKS:
        return False
    return tensor.shape[1] != 1 and math.prod(tensor.shape[2:]) != 1 and tensor.is_channels_last


def _layout(program: Program) -> Iterator[Choice]:
    call, first = program.calls[0], program.calls[0].operands[0]
    tensor = program.inputs[first]
    is_image = is_heavy(call) and family_of(call) not in ("attention", "matmul") and tensor.rank in _IMAGE_RANKS
    names = [name for name, each in program.inputs.items() if _is_channels_last(each)] or [first]

    def apply(other: Program, layout: Word) -> Program | None:
        def laid_out(each: Tensor) -> Tensor:
            order = channels_last_order(each.rank) if layout == "channels_last" else None
            return replace(each, strides=dense_strides(each.shape, order))

        other = other.with_inputs({name: laid_out(other.inputs[name]) for name in names if name in other.inputs})
        return other if _is_channels_last(other.inputs[first]) == (layout == "channels_last") else None

    if is_image and (tensor.strides is None or _is_channels_last(tensor)):
        own = "contiguous" if tensor.strides is None else "channels_last"
        yield Choice("layout", own, ("contiguous", "channels_last"), apply)


def _dtype(program: Program, framework: Framework) -> Iterator[Choice]:
    """To change one of several float types would change whether they agree."""
    own = program.inputs[program.calls[0].operands[0]].dtype
    is_autocast = any(region.kind == "autocast" for region in program.calls[0].regions)
    floats = {tensor.dtype for tensor in program.inputs.values() if tensor.is_float}
    if own in framework.float_dtypes and not is_autocast and len(floats) == 1:
        yield Choice("dtype", own, framework.float_dtypes, lambda other, dtype: retyped(other, own, str(dtype)))


def _setting(name: str, value: object) -> Choice:
    """A flag has its own value. Any other setting is as the user has made it, or at its default."""
    own, default = (value, not value) if isinstance(value, bool) else (str(value), "default")

    def apply(program: Program, wanted: Word) -> Program:
        kept = {other: each for other, each in program.settings.items() if other != name or wanted == own}
        return replace(program, settings=kept)

    return Choice(identifier(name), own, (own, default), apply)


def _switches(program: Program) -> Iterator[Choice]:
    """Yield what the op's family can turn on and off."""
    binding = binding_of(program.calls[0])
    if binding is None:
        return

    def switch(name: str, own: bool) -> Choice:
        def apply(other: Program, wanted: Word) -> Program | None:
            view = CallView(other, 0)
            is_set = binding.switches(view).get(name, wanted) == wanted
            return other if is_set else binding.switched(view, name, bool(wanted))

        return Choice(
            name, own, (True, False), apply, lambda other: binding.switches(CallView(other, 0)).get(name, False)
        )

    with contextlib.suppress(NoRule):
        yield from [switch(name, own) for name, own in binding.switches(CallView(program, 0)).items()]


def main_choices(program: Program, framework: Framework) -> list[Choice]:
    """Return those that are varied in all experiments."""
    settings = (
        _setting(name, value) for name, value in program.settings.items() if name not in ("wait", "synchronize")
    )
    layouts = _layout(program) if framework.has_strides else ()
    return [*_switches(program), *layouts, *settings, *_dtype(program, framework)]


def _contiguity(name: str) -> Choice:
    def apply(program: Program, is_contiguous: Word) -> Program:
        return with_operand(program, name, lambda tensor: replace(tensor, strides=None)) if is_contiguous else program

    def read(program: Program) -> bool:
        return name not in operands(program) or operands(program)[name][1].strides is None

    return Choice(f"{name}_contiguous", False, (False, True), apply, read)


def _gradient(name: str, own: bool) -> Choice:
    def apply(program: Program, wanted: Word) -> Program:
        return with_operand(program, name, lambda tensor: replace(tensor, requires_grad=bool(wanted), leaf=True))

    return Choice(f"{name}_requires_grad", own, (own, not own), apply)


def _presence(arg: Arg) -> Choice:
    """An optional argument is as the user has given it, or left out. A flag or a word goes by its own value."""
    assert arg.name is not None
    argument, name = arg.name, _FIELD_OF_ARGUMENT.get(arg.name, arg.name)
    given: Word = True
    left_out: Word = False
    if isinstance(arg.value, bool):
        given, left_out = arg.value, not arg.value
    elif isinstance(arg.value, str):
        given, left_out = arg.value, "default"
    elif argument not in _FIELD_OF_ARGUMENT and not isinstance(arg.value, Ref):
        name = f"{argument}_given"

    def apply(program: Program, wanted: Word) -> Program:
        call = program.calls[0]
        if wanted == given:
            return program
        changed = call.with_values(**{argument: wanted}) if isinstance(arg.value, bool) else call.without(argument)
        return with_other_options(program, 0, changed)

    return Choice(name, given, (given, left_out), apply, is_an_option=True)


def _is_geometry(arg: Arg, program: Program) -> bool:
    """Return whether an argument is among the op's sizes, and is varied with them."""
    if not isinstance(arg.value, tuple) and type(arg.value) is not int:
        return False
    binding, call = binding_of(program.calls[0]), program.calls[0]
    if binding is None or arg.name is None:
        return True
    without = program.with_call(0, call.without(arg.name))
    try:
        return bool(binding.read(CallView(without, 0)).quantities() != binding.read(CallView(program, 0)).quantities())
    except NoRule:
        return True


def _argument(name: str, own: Word, values: Sequence[Word]) -> Choice:
    def apply(program: Program, value: Word) -> Program:
        call = program.calls[0]
        if value == own:
            return program
        if any(arg.name == name for arg in call.args):
            return program.with_call(0, call.with_values(**{name: value}))
        return program.with_call(0, replace(call, args=(*call.args, Arg.option(name, value))))

    return Choice(name, own, list(dict.fromkeys((own, *values))), apply)


def _of_arguments(program: Program, documented: Mapping[str, Sequence[Word]]) -> Iterator[Choice]:
    """`documented` holds the values of each flag and mode, the default first."""
    call = program.calls[0]
    flags: dict[str, Sequence[Word]] = {
        a.name: (True, False) for a in call.args if a.name and isinstance(a.value, bool)
    }
    words = {} if binding_of(call) else {**flags, **documented}
    for name, values in words.items():
        own = call.get(name, values[0])
        if isinstance(own, str | bool):
            yield _argument(name, own, values)
    for arg in call.args:
        if arg.optional and arg.name and arg.name not in words and not _is_geometry(arg, program):
            yield _presence(arg)


def side_choices(program: Program, main: Sequence[Choice], documented: Mapping[str, Sequence[Word]]) -> list[Choice]:
    """Return those that seldom matter. Each is tried once, and varied further only if it makes the user's call pass."""
    choices = []
    for name, (_, tensor) in operands(program).items():
        contiguous = with_operand(program, name, lambda each: replace(each, strides=None))
        is_switched = any(choice.read and choice.read(contiguous) != choice.own for choice in main)
        has_layout = _is_channels_last(tensor) and any(choice.name == "layout" for choice in main)
        if tensor.strides is not None and not is_switched and not has_layout:
            choices.append(_contiguity(name))
        if tensor.is_float and (tensor.requires_grad or program.calls[-1].sink):
            choices.append(_gradient(name, tensor.requires_grad))
    return [*choices, *_of_arguments(program, documented)]
