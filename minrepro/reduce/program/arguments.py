"""Passes that make the arguments of calls plainer."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from minrepro.model import expressions
from minrepro.model.literals import Apply, Ref, Value, leaves, map_leaves
from minrepro.model.program import Arg, Call, Program
from minrepro.reduce.program.rules import ProgramProblem
from minrepro.reduce.program.slots import names_axes

_POSITION = re.compile(r"pad|offset|start|begin|index|indices|diagonal|shift|value|other|seed|etitem__")


def _with_arg(program: Program, index: int, number: int, value: Value) -> Program:
    call = program.calls[index]
    args = (*call.args[:number], replace(call.args[number], value=value), *call.args[number + 1 :])
    return program.with_call(index, replace(call, args=args))


def _defaults(program: Program) -> Iterator[Program]:
    yield program.with_calls(replace(c, args=tuple(a for a in c.args if not a.optional)) for c in program.calls)
    for index, call in enumerate(program.calls):
        for number, arg in enumerate(call.args):
            is_unknown_last = arg.name is None and number == len(call.args) - 1 and not isinstance(arg.value, Ref)
            if arg.optional or (is_unknown_last and number and not call.name.startswith("__")):
                yield program.with_call(index, replace(call, args=call.args[:number] + call.args[number + 1 :]))


def reset_arguments(problem: ProgramProblem) -> None:
    problem.each(_defaults)


def apply_op_rules(problem: ProgramProblem) -> None:
    def rewrites(program: Program) -> Iterator[Program | None]:
        for index in range(len(program.calls)):
            yield from problem.subject.rules.rewrites(program, index)

    problem.each(rewrites)


def _simpler_expressions(program: Program) -> Iterator[Program]:
    for index, call in enumerate(program.calls):
        for number, arg in enumerate(call.args):
            yield from (_with_arg(program, index, number, value) for value in expressions.simpler(arg.value))


def _keywords_in(value: Value) -> int:
    return sum(len(node.keywords) for node in expressions.nodes(value) if isinstance(node, Apply))


def _with_one_size_gone(program: Program, value: Value) -> Iterator[Program]:
    """Yield the program with one size set to 1, in an input that only this expression reads."""
    uses = Counter(name for call in program.calls for name in call.operands)
    for leaf in leaves(value):
        if isinstance(leaf, Ref) and uses[leaf.name] == 1 and (tensor := program.inputs.get(leaf.name)):
            for gone in sorted(set(tensor.shape) - {1}, reverse=True):
                shape = tuple(1 if size == gone else size for size in tensor.shape)
                yield program.with_inputs({leaf.name: tensor.resized(shape)})


def _without_offsetting_options(program: Program) -> Iterator[Program]:
    """No op's rules reach into an expression. There an option may make up for a size, as padding does for a kernel."""
    for index, call in enumerate(program.calls):
        for number, arg in enumerate(call.args):
            for value in expressions.simpler(arg.value):
                has_same_operands = set(leaves(value)) >= {leaf for leaf in leaves(arg.value) if isinstance(leaf, Ref)}
                if has_same_operands and _keywords_in(value) < _keywords_in(arg.value):
                    yield from _with_one_size_gone(_with_arg(program, index, number, value), value)


def simplify_expressions(problem: ProgramProblem) -> None:
    problem.each(_simpler_expressions)
    problem.each(_without_offsetting_options)


def shorten_code(problem: ProgramProblem) -> None:
    def proposals(program: Program) -> Iterator[Program]:
        for index in range(len(program.calls)):
            yield from problem.subject.rules.smaller_code(program, index)

    problem.each(proposals)


def _list_length(call: Call) -> int:
    lists = (arg.value for arg in call.args if isinstance(arg.value, tuple))
    return max((len(items) for items in lists if all(isinstance(item, Ref) for item in items)), default=0)


def _shorter_lists(program: Program) -> Iterator[Program]:
    for index, call in enumerate(program.calls):
        length = size = _list_length(call)
        while (size := size // 2) > 0:
            for start in range(0, length, size):
                args = (
                    replace(arg, value=arg.value[:start] + arg.value[start + size :])
                    if isinstance(arg.value, tuple) and len(arg.value) == length
                    else arg
                    for arg in call.args
                )
                yield program.with_call(index, replace(call, args=tuple(args)))


def shorten_lists(problem: ProgramProblem) -> None:
    """Lists of tensors lose items, and the lists that run beside them lose the same."""
    while problem.first(_shorter_lists(problem.best)) is not None:
        pass


def use_scalars(problem: ProgramProblem) -> None:
    def proposals(program: Program) -> Iterator[Program]:
        for index, call in enumerate(program.calls):
            for number, arg in enumerate(call.args if problem.subject.rules.takes_scalars(call) else ()):
                if number and isinstance(arg.value, Ref) and arg.value.name in program.inputs:
                    yield _with_arg(program, index, number, 1.0 if program.inputs[arg.value.name].is_float else 1)

    problem.each(proposals)


def _plainer(leaf: Value, call: Call, arg: Arg) -> list[Value]:
    """A size or a count of zero is a case of its own, which fails for reasons of its own."""
    if type(leaf) is float:
        return [0.0, 1.0, 0.5, float(f"{leaf:.1g}")]
    if type(leaf) is not int:
        return []
    if isinstance(arg.value, tuple):
        return [0, 1, -1] if "pad" in (arg.name or "") else []
    is_position = names_axes(arg) or _POSITION.search(arg.name or call.name)
    return [0, 1, -1] if is_position or leaf < 1 else [1]


def _replacing(value: Value, position: int, new: Value) -> Value:
    positions = itertools.count()
    return map_leaves(value, lambda leaf: new if next(positions) == position else leaf)


def _plainer_literals(program: Program) -> Iterator[Program]:
    for index, call in enumerate(program.calls):
        for number, arg in enumerate(call.args):
            for position, leaf in enumerate(leaves(arg.value)):
                for new in _plainer(leaf, call, arg):
                    yield _with_arg(program, index, number, _replacing(arg.value, position, new))


def simplify_literals(problem: ProgramProblem) -> None:
    problem.each(_plainer_literals)
