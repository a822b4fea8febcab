"""Passes that take something out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set

import libcst as cst

from minrepro.reduce.source.tree import Edit, Tree, body_of, simple, statements


def _runs_ending_at(items: Sequence[cst.CSTNode], item: cst.CSTNode) -> Iterator[Edit]:
    """Over all the items these are the halves, the quarters and so on, counted from the end."""
    end = items.index(item) + 1
    length = 1 << len(items).bit_length()
    while length := length // 2:
        if (len(items) - end) % length == 0 and length <= end:
            yield dict.fromkeys(items[end - length : end])


def drop_statements(tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
    if isinstance(node, cst.BaseStatement) and isinstance(block := tree.parents[node], cst.Module | cst.IndentedBlock):
        yield from _runs_ending_at(body_of(block), node)


def drop_items(tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
    """Drop arguments, which include the layers of a Sequential, and the items of a list, tuple or dict."""
    if isinstance(node, cst.Call | cst.List | cst.Tuple | cst.Set | cst.Dict):
        items = node.args if isinstance(node, cst.Call) else node.elements
        for item in reversed(items):
            yield from _runs_ending_at(items, item)
    elif isinstance(node, cst.Arg) and isinstance(tree.parents[node], cst.ClassDef):
        yield {node: None}


def drop_clauses(tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
    """Drop decorators, annotations, parameters, `else` and the like, imported names and assignments' targets."""
    if isinstance(node, cst.Decorator | cst.Else | cst.Finally | cst.ExceptHandler | cst.CompIf | cst.Param) or (
        isinstance(node, cst.Annotation) and not isinstance(tree.parents[node], cst.AnnAssign)
    ):
        yield {node: None}
    elif isinstance(node, cst.Import | cst.ImportFrom) and not isinstance(node.names, cst.ImportStar):
        for dropped in node.names:
            kept = [alias.with_changes(comma=cst.MaybeSentinel.DEFAULT) for alias in node.names if alias is not dropped]
            if kept:
                yield {node: node.with_changes(names=kept)}
    elif isinstance(node, cst.AugAssign):
        yield {node: cst.Assign([cst.AssignTarget(node.target)], node.value)}
    elif assignment := simple(node, cst.Assign):
        yield {node: statements(tree.code(assignment.value))}
        target, value = assignment.targets[0].target, assignment.value
        if isinstance(target, cst.Tuple) and isinstance(value, cst.Tuple):
            pairs = zip(target.elements, value.elements)
            yield {node: statements("\n".join(f"{tree.code(a.value)} = {tree.code(b.value)}" for a, b in pairs))}


def _operands(node: cst.CSTNode) -> list[cst.BaseExpression]:
    if isinstance(node, cst.Call):
        receiver = node.func.value if isinstance(node.func, cst.Attribute) else None
        # Numbers and options seldom stand in for a call's result, and would only cost trials.
        given = (argument.value for argument in node.args if not argument.keyword)
        return [part for part in (receiver, *given) if part and not isinstance(part, cst.BaseNumber | cst.BaseString)]
    if isinstance(node, cst.BinaryOperation | cst.BooleanOperation):
        return [node.left, node.right]
    if isinstance(node, cst.IfExp):
        return [node.body, node.orelse]
    if isinstance(node, cst.UnaryOperation):
        return [node.expression]
    if isinstance(node, cst.Subscript):
        return [node.value]
    return [element.value for element in node.elements] if isinstance(node, cst.List | cst.Tuple) else []


def take_subexpressions(tree: Tree, node: cst.CSTNode) -> Iterator[Edit]:
    """Replace an expression by the variables at its bottom, then by its direct operands."""
    if isinstance(node, cst.Call) and len(node.args) == 1 and node.args[0].star == "*":  # Sequential(*[layer])
        for item in _operands(node.args[0].value):
            yield {node: tree.code(item)}
    if not (direct := _operands(node)) or not tree.is_value(node):
        return
    deep = [part for operand in direct for part in _operands(operand)]
    for part in deep:
        deep += _operands(part)
    imported = {alias.evaluated_alias or alias.evaluated_name for alias in tree.imports}
    for part in (*(part for part in deep if isinstance(part, cst.Name)), *direct):
        if (text := tree.code(part)).partition(".")[0] not in imported or "(" in text:
            yield {node: text}


def never_ran(tree: Tree, ran: Set[int]) -> list[cst.CSTNode]:
    """Return the outermost statements with no line in `ran`. Declarations run no code, so they do not count."""
    idle: dict[cst.CSTNode, None] = {}
    for node in tree.all_statements:
        is_declaration = simple(node, cst.Global) or simple(node, cst.Nonlocal) or tree.code(node).startswith("from __")
        if not is_declaration and ran.isdisjoint(tree.lines[node]) and idle.keys().isdisjoint(tree.ancestors(node)):
            idle[node] = None
    return list(idle)
