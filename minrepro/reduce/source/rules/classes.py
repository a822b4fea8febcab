"""Rules that do away with a class."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.rules.inlining import bindings, calls_of
from minrepro.reduce.source.rules.proposal import UNLIKELY, Proposal
from minrepro.reduce.source.tree import Replacement, Tree, code, parameters, rewritten

_CALL_METHODS = ("forward", "__call__", "call")


def _methods(node: ast.ClassDef) -> dict[str, ast.FunctionDef]:
    return {item.name: item for item in node.body if isinstance(item, ast.FunctionDef)}


def _member_names(tree: Tree, node: ast.ClassDef, members: Sequence[str]) -> dict[str, str]:
    """Return a top-level name for each member. The method that a call of the object runs is named after the class."""
    taken = {name.id for name in tree.find(ast.Name)}
    unique = {}
    for member in members:
        name = node.name.lower() if member in _CALL_METHODS else member
        while name in taken:
            name += "_"
        taken.add(name)
        unique[member] = name
    return unique


def flatten_classes(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Flatten a class with one instance: its attributes become variables, and its methods functions."""
    if not isinstance(node, ast.ClassDef) or len(calls := calls_of(tree, node.name)) != 1:
        return
    [call] = calls
    statement = tree.statement_of(call)
    assert statement is not None
    methods = _methods(node)
    constructor = methods.pop("__init__", None)
    own = [item for item in tree.find(ast.Attribute, node) if code(item.value) == "self"]
    names = _member_names(tree, node, list(dict.fromkeys([*methods, *(item.attr for item in own)])))
    assignment = tree.parents[call]
    holders = {code(call), *(map(code, assignment.targets) if isinstance(assignment, ast.Assign) else ())}
    outside = [item for item in tree.find(ast.Attribute) if item.attr in names and code(item.value) in holders]

    edit: dict[ast.AST, Replacement] = {item: names[item.attr] for item in (*own, *outside)}
    edit[call] = next((names[method] for method in _CALL_METHODS if method in methods), "None")
    edit.update(dict.fromkeys(line for line in tree.find(ast.Expr, node) if code(line).startswith("super(")))
    edit.update(dict.fromkeys(parameter for method in methods.values() for parameter in parameters(method)[:1]))
    functions = [rewritten(method, edit) for method in methods.values()]
    for function in functions:
        function.name = names[function.name]
    setup = [*bindings(constructor, call, skipped=1), *rewritten(constructor, edit).body] if constructor else []
    yield Proposal({**edit, node: functions, statement: [*setup, rewritten(statement, edit)]}, 1.5 * UNLIKELY)


def use_one_layer(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Make one of a model's layers in place of the model."""
    if not isinstance(node, ast.ClassDef) or not (constructor := _methods(node).get("__init__")):
        return
    layers = [line for line in tree.find(ast.Assign, constructor) if isinstance(line.value, ast.Call)]
    known = {name: seen.values[name].stand_in for name in tree.find(ast.Name, constructor) if name in seen.values}
    for line in layers:
        layer = rewritten(line.value, {name: text for name, text in known.items() if text})
        edit = dict.fromkeys(calls_of(tree, node.name), layer)
        yield Proposal({**edit, node: None}, 2 * UNLIKELY / len(layers), code(line.targets[0]))
