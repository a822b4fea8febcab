"""Rules that change a function's parameters together with the arguments that it is given.

A function is often called through a transform, as in `jit(grad(f))(x)`, or by another name that was given to that.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.rules.proposal import EVEN, LIKELY, REMOTE, UNLIKELY, Proposal
from minrepro.reduce.source.tree import Edit, Function, Replacement, Tree, code, last_name, parameters

# Keywords of a transform that have one entry for each argument.
_PER_ARGUMENT = ("in_axes", "in_dims", "in_specs", "in_shardings", "input_signature")
_CALL_METHODS = ("forward", "__call__", "call")


def _mentions(tree: Tree, function: Function) -> list[ast.AST]:
    """Return the expressions that stand for the function. For the method that a call runs, those of its objects."""
    if isinstance(function, ast.Lambda):
        return [function]
    owner = tree.parents[function]
    if not isinstance(owner, ast.ClassDef):
        return [*tree.reads(function.name, [tree.module])]
    classes = tree.reads(owner.name, [tree.module])
    if function.name == "__init__":
        return [*classes]
    if function.name in _CALL_METHODS:
        return [tree.parents[name] for name in classes]
    return [node for node in tree.find(ast.Attribute) if node.attr == function.name]


def _uses(tree: Tree, function: Function) -> tuple[list[ast.Call], list[ast.Call]]:
    """Return the calls that give the function its arguments, and the transforms on the way."""
    calls: list[ast.Call] = []
    transforms: list[ast.Call] = []
    waiting = _mentions(tree, function)
    for node in waiting:
        parent = tree.parents[node]
        following: list[ast.AST] = []
        if isinstance(parent, ast.Call) and parent.func is node:
            calls.append(parent)
        elif isinstance(parent, ast.Call) and parent.args[:1] == [node]:
            transforms.append(parent)
            following = [parent]
        elif isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Name):
            following = [*tree.reads(parent.targets[0].id, [tree.module])]
        waiting += [each for each in following if each not in waiting]
    decorators = [each for each in getattr(function, "decorator_list", ()) if isinstance(each, ast.Call)]
    return calls, [*transforms, *decorators]


def _own_parameters(tree: Tree, function: Function) -> list[ast.arg]:
    is_method = isinstance(tree.parents[function], ast.ClassDef)
    return parameters(function)[is_method:]


def _body(function: Function) -> list[ast.AST]:
    return [*function.body] if isinstance(function.body, list) else [function.body]


def _arguments_for(calls: list[ast.Call], position: int, name: str) -> list[ast.expr | ast.keyword]:
    by_position = [call.args[position] for call in calls if position < len(call.args)]
    return [*by_position, *(keyword for call in calls for keyword in call.keywords if keyword.arg == name)]


def _without_parameter(tree: Tree, function: Function, parameter: ast.arg) -> dict[ast.AST, Replacement]:
    calls, transforms = _uses(tree, function)
    position = _own_parameters(tree, function).index(parameter)
    edit: dict[ast.AST, Replacement] = dict.fromkeys([parameter, *_arguments_for(calls, position, parameter.arg)])
    for keyword in (each for call in transforms for each in call.keywords if each.arg in _PER_ARGUMENT):
        edit.update(dict.fromkeys(getattr(keyword.value, "elts", [])[position : position + 1]))
    defaults = dict(zip(reversed(parameters(function)), reversed(function.args.defaults)))
    if parameter in defaults:
        edit[defaults[parameter]] = None
    return edit


def drop_parameters(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Drop a parameter and its arguments. Where it is read, its value is put."""
    if not isinstance(node, Function):
        return
    calls, _ = _uses(tree, node)
    for parameter in _own_parameters(tree, node):
        edit = _without_parameter(tree, node, parameter)
        reads = tree.reads(parameter.arg, _body(node))
        values = [seen.values[read] for read in reads if read in seen.values]
        if not reads:
            yield Proposal(edit, LIKELY if calls else REMOTE, parameter.arg)
        elif values and values[0].stand_in:
            edit.update(dict.fromkeys(reads, values[0].stand_in))
            yield Proposal(edit, REMOTE if values[0].is_array else LIKELY, f"{parameter.arg} known")


def _around_all(tree: Tree, reads: list[ast.Name]) -> list[ast.AST]:
    """Return the expressions that hold all of the reads, from the innermost out."""
    around = [above for above in tree.ancestors(reads[0]) if tree.is_value(above)]
    return [above for above in around if all(above in tree.ancestors(read) for read in reads)]


def pass_inner_value(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Give a function a fresh tensor in place of what it would compute from an argument, such as a model's output.

    Unlike a stand-in in its body, that value still comes from the argument, so a transform still follows it.
    """
    if not isinstance(node, Function):
        return
    calls, _ = _uses(tree, node)
    for position, parameter in enumerate(_own_parameters(tree, node)):
        reads = tree.reads(parameter.arg, _body(node))
        given = _arguments_for(calls, position, parameter.arg)
        arguments = [each.value if isinstance(each, ast.keyword) else each for each in given]
        for inner in _around_all(tree, reads) if reads and arguments else ():
            value = seen.values.get(inner)
            if value is not None and value.is_array and value.stand_in:
                edit: Edit = {inner: parameter.arg, **dict.fromkeys(arguments, value.stand_in)}
                is_object = not seen.values.get(reads[0], value).is_array
                label = f"{parameter.arg} {last_name(inner) or code(inner)}"
                yield Proposal(edit, EVEN if is_object else UNLIKELY, label)
