"""Rules that do away with a class."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.rules.inlining import bindings, calls_of
from minrepro.reduce.source.rules.proposal import EVEN, UNLIKELY, Proposal
from minrepro.reduce.source.text import is_fresh_tensor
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


def _with_known_values(tree: Tree, node: ast.AST, seen: Seen) -> ast.AST:
    """Return an expression that needs no variable of its scope, as far as those have stand-ins."""
    known = {name: seen.values[name].stand_in for name in tree.find(ast.Name, node) if name in seen.values}
    return rewritten(node, {name: text for name, text in known.items() if text})


def feed_one_layer(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Make one layer in place of a model, and give it a tensor of the shape that it got inside the model."""
    if node not in seen.layer_inputs:
        return
    fresh = [call for call in tree.find(ast.Call) if is_fresh_tensor(call) and call in seen.values]
    inputs = [call for call in fresh if seen.values[call].stand_in == seen.layer_inputs[node]]
    called = list(seen.layer_inputs)
    inner = called[called.index(node) + 1 :] if inputs else []
    for layer in inner:
        edit: dict[ast.AST, Replacement] = dict.fromkeys(inputs, seen.layer_inputs[layer])
        edit[node] = _with_known_values(tree, layer, seen)
        yield Proposal(edit, EVEN / len(inner), code(layer))


def use_one_layer(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Make one of a model's layers in place of the model."""
    if not isinstance(node, ast.ClassDef) or not (constructor := _methods(node).get("__init__")):
        return
    layers = [line for line in tree.find(ast.Assign, constructor) if isinstance(line.value, ast.Call)]
    for line in layers:
        edit = dict.fromkeys(calls_of(tree, node.name), _with_known_values(tree, line.value, seen))
        yield Proposal({**edit, node: None}, 2 * UNLIKELY / len(layers), code(line.targets[0]))
