"""Rules that put something simpler in the place of an expression."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from minrepro.reduce.source.observe import Seen, Value
from minrepro.reduce.source.rules.proposal import EVEN, LIKELY, REMOTE, SURE, UNLIKELY, Proposal
from minrepro.reduce.source.text import is_fresh_tensor
from minrepro.reduce.source.tree import Tree, code, last_name

_LITERALS = (ast.Constant, ast.JoinedStr, ast.Slice)
_DEEP_OPERANDS = 3


def _operands(tree: Tree, node: ast.AST) -> list[ast.expr]:
    """Return the parts of an expression that might do in its place."""
    parts: list[ast.expr] = []
    if isinstance(node, ast.Call):
        receiver = [node.func.value] if isinstance(node.func, ast.Attribute) else []
        parts = [*receiver, *node.args]
    elif isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    elif isinstance(node, ast.BoolOp):
        parts = node.values
    elif isinstance(node, ast.IfExp):
        parts = [node.body, node.orelse]
    elif isinstance(node, ast.UnaryOp):
        parts = [node.operand]
    elif isinstance(node, ast.Subscript | ast.Attribute | ast.NamedExpr):
        parts = [node.value]
    elif isinstance(node, ast.List | ast.Tuple):
        parts = node.elts
    elif isinstance(node, ast.Dict):
        parts = node.values
    parts = [part.value if isinstance(part, ast.Starred) else part for part in parts]
    return [part for part in parts if not isinstance(part, _LITERALS) and not tree.is_imported(part)]


def _chance_of_taking(whole: Value | None, part: Value | None, is_unused: bool) -> float:
    """Go by what the two were worth. An expression that has no value has failed, or has never run."""
    if whole is None:
        if part is None:
            return EVEN if is_unused else UNLIKELY
        return 0
    if is_unused:
        return UNLIKELY
    if part is None:
        return REMOTE
    if whole.kind == part.kind:
        return LIKELY if whole.is_array else EVEN
    return UNLIKELY if whole.is_array and part.is_array else 0


def take_operands(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Replace an expression by one of its operands, or by one further down that is of its own kind."""
    parent = tree.parents.get(node)
    is_callee = isinstance(parent, ast.Call) and parent.func is node
    if not tree.is_value(node) or is_fresh_tensor(node) or (is_callee and isinstance(node, ast.Attribute)):
        return
    whole = seen.values.get(node)
    statement = tree.statement_of(node)
    is_compiled = statement is not None and seen.never_ran(statement)
    operands = _operands(tree, node)
    for position, part in enumerate(operands):
        chance = _chance_of_taking(whole, seen.values.get(part), isinstance(parent, ast.Expr))
        is_wrapped_function = is_callee and position == 0
        if is_compiled or is_wrapped_function:
            chance = EVEN if len(operands) == 1 else UNLIKELY
        elif whole is None and seen.values.get(part) and statement not in seen.failing:
            chance = UNLIKELY
        yield Proposal({node: part}, chance, f"{position} {last_name(part)}")
    deeper = [inner for part in operands for inner in _operands(tree, part)]
    for part in deeper:
        deeper += _operands(tree, part)
    alike = [part for part in deeper if whole is not None and whole.is_array and seen.values.get(part) == whole]
    for part in alike[-_DEEP_OPERANDS:]:
        yield Proposal({node: part}, EVEN, f"deep {last_name(part)}")
    if isinstance(node, ast.Call) and len(node.args) == 1 and isinstance(node.args[0], ast.Starred):
        for part in _operands(tree, node.args[0].value):  # Sequential(*[layer])
            yield Proposal({node: part}, EVEN, f"starred {last_name(part)}")


def sum_operands(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Replace a loss by the sum of something that it is computed from."""
    whole = seen.values.get(node)
    if whole is None or not whole.is_scalar or is_fresh_tensor(node):
        return
    parts = _operands(tree, node)
    parts += [inner for part in parts for inner in _operands(tree, part)]
    for part in parts:
        value = seen.values.get(part)
        if value is not None and value.is_array and not value.is_scalar and "float" in value.kind:
            total = f"tf.reduce_sum({code(part)})" if value.stand_in.startswith("tf.") else f"({code(part)}).sum()"
            yield Proposal({node: total}, EVEN, last_name(part))


def _reads_parameter(tree: Tree, node: ast.AST) -> bool:
    """Return whether the value comes from a function's arguments, which a transform may be following."""
    names = (name for name in tree.find(ast.Name, node) if name.id not in tree.imported)
    return tree.scope_of(node) is not tree.module and any(names)


def use_stand_ins(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Replace an expression by a literal, or by a fresh tensor of the shape that it last had."""
    value = seen.values.get(node)
    if value is None or not value.stand_in or isinstance(tree.parents[node], ast.Expr) or code(node) == value.stand_in:
        return
    if not any(word in value.stand_in for word in (".ones(", ".zeros(")):
        yield Proposal({node: value.stand_in}, LIKELY if tree.scope_of(node) is not tree.module else SURE)
    else:
        yield Proposal({node: value.stand_in}, UNLIKELY if _reads_parameter(tree, node) else EVEN)
