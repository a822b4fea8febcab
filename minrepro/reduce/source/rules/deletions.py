"""Rules that take something out."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.rules.proposal import EVEN, LIKELY, REMOTE, SURE, UNLIKELY, Proposal
from minrepro.reduce.source.text import is_import, names_defined
from minrepro.reduce.source.tree import Function, Tree, code, last_name, parameters, variables

_LONG_LIST = 3
_RUN = 8  # statements, in a block that is several times as long
_CALLED_BY_NAME = ("__init__", "__call__", "forward", "call", "setup", "backward")
_SEEDED = ("default_rng", "RandomState")  # without their argument, each run would get other values


def _with_dependents(tree: Tree, statement: ast.stmt) -> list[ast.stmt]:
    """Return a statement, and the later ones of its block that could not run without it."""
    block = tree.block_of(statement)
    position = block.index(statement)
    lost = names_defined(statement).difference(*map(names_defined, block[:position]))
    if isinstance(scope := tree.scope_of(statement), Function):
        lost -= {parameter.arg for parameter in parameters(scope)}
    dropped = [statement]
    for later in block[position + 1 :]:
        if lost & variables(later, ast.Load):
            dropped.append(later)
            lost |= names_defined(later)
        else:
            lost -= names_defined(later)
    return dropped


def _chance_of_dropping(tree: Tree, statement: ast.stmt, seen: Seen) -> float:
    names = names_defined(statement)
    if isinstance(statement, ast.FunctionDef) and isinstance(tree.parents[statement], ast.ClassDef):
        if statement.name in _CALLED_BY_NAME:  # a compiler may have run it unseen
            return EVEN if seen.never_ran(statement.body[0]) else REMOTE
        return LIKELY if seen.never_ran(statement.body[0]) else UNLIKELY
    if names and not any(tree.read_counts[name] for name in names):
        return EVEN if getattr(statement, "decorator_list", None) else SURE
    function = tree.enclosing(statement, ast.FunctionDef)
    may_have_been_compiled = function is not None and seen.never_ran(function.body[0])
    if seen.never_ran(statement) and not may_have_been_compiled:
        return LIKELY
    if isinstance(statement, ast.Expr) and last_name(statement.value) == "print":
        return SURE
    return UNLIKELY if names else EVEN


def drop_statements(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Drop a statement with those that need it. In a long block, drop runs of them too."""
    if not isinstance(node, ast.stmt):
        return
    if isinstance(node, ast.Pass):  # left over from a block that was emptied, and then taken out of its loop
        if len(tree.block_of(node)) > 1:
            yield Proposal({node: None}, LIKELY)
        return
    is_used_import = is_import(node) and any(tree.read_counts[name] for name in names_defined(node))
    is_result = isinstance(node, ast.Return) and tree.parents[node] is tree.scope_of(node)
    dropped = _with_dependents(tree, node)
    if not is_used_import and not is_result and seen.failing.isdisjoint(dropped):
        chance = _chance_of_dropping(tree, node, seen)
        yield Proposal(dict.fromkeys(dropped), min(chance, REMOTE) if node is tree.module.body[-1] else chance)
    block = tree.block_of(node)
    position = block.index(node)
    if len(block) >= 3 * _RUN and position % _RUN == 0:
        run = [each for each in block[position : position + _RUN] if not names_defined(each)]
        yield Proposal(dict.fromkeys(set(run) - seen.failing), UNLIKELY, "run")


def _items_of(items: Sequence[ast.AST], chance: float) -> Iterator[Proposal]:
    for position, item in enumerate(items):
        yield Proposal({item: None}, chance, f"{last_name(item) or position}")
    if len(items) >= _LONG_LIST:
        half = len(items) // 2
        yield Proposal(dict.fromkeys(items[:half]), chance / 2, f"first {half}")
        yield Proposal(dict.fromkeys(items[half:]), chance / 2, f"from {half}")


def drop_items(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Drop arguments, which include the layers of a Sequential, and the items of a list, tuple or dict."""
    if isinstance(node, ast.Call) and last_name(node) not in _SEEDED:
        for keyword in node.keywords:
            yield Proposal({keyword: None}, EVEN, f"{keyword.arg}=")
        if len(node.args) > 1 and all(isinstance(argument, ast.Call) for argument in node.args):
            yield from _items_of(node.args, EVEN if "Sequential" in last_name(node) else REMOTE)
        elif node.args:
            yield Proposal({node.args[-1]: None}, UNLIKELY if len(node.args) > 2 else REMOTE, f"{len(node.args)}")
    elif isinstance(node, ast.List | ast.Tuple | ast.Set) and tree.is_value(node) and len(node.elts) > 1:
        yield from _items_of(node.elts, UNLIKELY if isinstance(node, ast.Tuple) else EVEN)
    elif isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values):
            if key is not None:
                yield Proposal({key: None, value: None}, EVEN, code(key))


def _is_read(tree: Tree, target: ast.expr) -> bool:
    """Return whether a variable or an attribute that this target assigns is read anywhere."""
    names = [target.attr] if isinstance(target, ast.Attribute) else variables(target, ast.Store)
    return any(tree.read_counts[name] for name in names)


def _about_assignment(tree: Tree, node: ast.Assign) -> Iterator[Proposal]:
    target, value = node.targets[0], node.value
    names = variables(target, ast.Store)
    block = tree.block_of(node)
    is_read_later = any(tree.reads(name, block[block.index(node) + 1 :]) for name in names)
    if names and not is_read_later:
        is_read_at_all = any(tree.read_counts[name] for name in names)
        is_last = node is tree.module.body[-1]
        yield Proposal({node: ast.Expr(value)}, EVEN if is_read_at_all and not is_last else SURE, "target")
    if not isinstance(target, ast.Tuple):
        return
    read = [each for each in target.elts if _is_read(tree, each)]
    if len(read) == 1:
        position = target.elts.index(read[0])
        item = code(value.elts[position]) if isinstance(value, ast.Tuple) else f"({code(value)})[{position}]"
        yield Proposal({node: f"{code(read[0])} = {item}"}, LIKELY, "one item")
    elif isinstance(value, ast.Tuple):
        unread = ((left, right) for left, right in zip(target.elts, value.elts) if left not in read)
        yield from (Proposal({left: None, right: None}, SURE, code(left)) for left, right in unread)


def drop_clauses(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Drop decorators, annotations, base classes, imported names and the targets of assignments."""
    for decorator in getattr(node, "decorator_list", ()):
        yield Proposal({decorator: None}, UNLIKELY, f"@{last_name(decorator)}")
    annotation = getattr(node, "annotation" if isinstance(node, ast.arg) else "returns", None)
    if annotation is not None:
        yield Proposal({annotation: None}, SURE, "annotation")
    if isinstance(node, ast.Import | ast.ImportFrom) and len(node.names) > 1:
        for alias in node.names:
            if not tree.read_counts[alias.asname or alias.name.partition(".")[0]]:
                yield Proposal({alias: None}, SURE, alias.name)
    elif isinstance(node, ast.ClassDef):
        yield from (Proposal({base: None}, REMOTE, last_name(base)) for base in node.bases)
    elif isinstance(node, ast.With) and len(node.items) > 1:
        yield from (Proposal({item: None}, EVEN, last_name(item.context_expr)) for item in node.items)
    elif isinstance(node, ast.withitem) and isinstance(node.optional_vars, ast.Name):
        if not tree.read_counts[node.optional_vars.id]:
            yield Proposal({node.optional_vars: None}, SURE)
    elif isinstance(node, ast.comprehension):
        yield from (Proposal({test: None}, EVEN) for test in node.ifs)
    elif isinstance(node, ast.AnnAssign) and node.value and not isinstance(tree.parents[node], ast.ClassDef):
        yield Proposal({node: f"{code(node.target)} = {code(node.value)}"}, SURE)
    elif isinstance(node, ast.Assign):
        yield from _about_assignment(tree, node)
