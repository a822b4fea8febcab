"""A parsed script, and edits to it as data."""

from __future__ import annotations

import ast
import copy
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

from minrepro.reduce.source import text

# What a node becomes: another node, source text, several statements, or nothing.
Replacement = ast.AST | str | Sequence[ast.AST] | None
Edit = Mapping[Any, Replacement]  # by the node that is replaced
Function = ast.FunctionDef | ast.Lambda
_Node = TypeVar("_Node", bound=ast.AST)

_NEVER_VALUES = (ast.JoinedStr, ast.pattern)
_NEEDS_A_BODY = (ast.stmt, ast.ExceptHandler, ast.match_case)


def statements(source: str) -> list[ast.stmt]:
    return text.parse(source).body


def expression(source: str) -> ast.expr:
    return ast.parse(source, mode="eval").body


def code(node: ast.AST) -> str:
    return ast.unparse(ast.fix_missing_locations(node) if isinstance(node, ast.stmt | ast.Module) else node)


def last_name(node: ast.AST | None) -> str:
    """Return the last word of a dotted name, or of the one that is called. `partial(f, ...)` is named after `f`."""
    if isinstance(node, ast.Call):
        is_partial = last_name(node.func) == "partial" and bool(node.args)
        return last_name(node.args[0] if is_partial else node.func)
    if isinstance(node, ast.Attribute):
        return node.attr
    return node.id if isinstance(node, ast.Name) else ""


def first_name(node: ast.AST) -> str:
    """Return the variable at the start of a chain of attributes, calls and subscripts."""
    while isinstance(node, ast.Attribute | ast.Subscript | ast.Call):
        node = node.func if isinstance(node, ast.Call) else node.value
    return node.id if isinstance(node, ast.Name) else ""


def variables(node: ast.AST, context: type[ast.expr_context]) -> set[str]:
    """Return the variables that are read (ast.Load) or assigned (ast.Store) anywhere in a node."""
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name) and isinstance(part.ctx, context)}


def parameters(function: Function) -> list[ast.arg]:
    return [*function.args.posonlyargs, *function.args.args]


class _Editor:
    """Copies the nodes above those that change. A replacement may hold nodes of the original, even its own."""

    def __init__(self, edit: Edit) -> None:
        self._edit = edit

    def _replacements(self, node: ast.AST) -> list[ast.AST]:
        if node not in self._edit:
            return [self.inside(node)]
        new = self._edit[node]
        if isinstance(new, str):
            return [*statements(new)] if isinstance(node, ast.stmt) else [expression(new)]
        if new is None:
            return []
        return [new] if isinstance(new, ast.AST) else list(new)

    def inside(self, node: _Node) -> _Node:
        edited = copy.copy(node)
        for field, value in ast.iter_fields(node):
            if isinstance(value, ast.AST):
                setattr(edited, field, next(iter(self._replacements(value)), None))
            elif isinstance(value, list):
                setattr(edited, field, self._items(value))
        if isinstance(edited, _NEEDS_A_BODY) and getattr(edited, "body", None) == []:
            edited.body = [ast.Pass()]  # type: ignore[union-attr]
        return edited

    def _items(self, items: list[Any]) -> list[Any]:
        edited: list[Any] = []
        for item in items:
            edited += self._replacements(item) if isinstance(item, ast.AST) else [item]
        return edited


def rewritten(node: _Node, edit: Edit) -> _Node:
    """Return a copy of `node` with the edits that fall inside it."""
    return _Editor(edit).inside(node)


class Tree:
    """A script with each node's parent."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.module = text.parse(source)
        self.parents = {child: node for node in ast.walk(self.module) for child in ast.iter_child_nodes(node)}

    def ancestors(self, node: ast.AST) -> Iterator[ast.AST]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def enclosing(self, node: ast.AST, kind: type[_Node]) -> _Node | None:
        return next((above for above in self.ancestors(node) if isinstance(above, kind)), None)

    def scope_of(self, node: ast.AST) -> ast.AST:
        """Return the innermost function around a node, or else the module."""
        return next((above for above in self.ancestors(node) if isinstance(above, Function)), self.module)

    def statement_of(self, node: ast.AST) -> ast.stmt | None:
        return node if isinstance(node, ast.stmt) else self.enclosing(node, ast.stmt)

    def block_of(self, statement: ast.AST) -> list[ast.stmt]:
        """Return the statements among which this one stands."""
        fields = (value for _, value in ast.iter_fields(self.parents[statement]))
        return next(value for value in fields if isinstance(value, list) and statement in value)

    def find(self, kind: type[_Node], within: ast.AST | None = None) -> list[_Node]:
        """Return the nodes of a kind, each before those inside it and in the order of the text."""
        found = []
        waiting = [within or self.module]
        while waiting:
            node = waiting.pop()
            if isinstance(node, kind):
                found.append(node)
            waiting += reversed(list(ast.iter_child_nodes(node)))
        return found

    @cached_property
    def nodes(self) -> list[ast.AST]:
        return [node for node in self.find(ast.AST) if not isinstance(node, ast.expr_context | ast.operator)]

    @cached_property
    def imported(self) -> dict[str, str]:
        """The dotted path of each imported name."""
        return {name: path for node in self.nodes for name, path in text.origins(node).items()}

    @cached_property
    def read_counts(self) -> Counter[str]:
        return text.names_read(self.module)

    def is_imported(self, node: ast.AST) -> bool:
        """Return whether this is an imported name, or a plain attribute of one."""
        while isinstance(node, ast.Attribute):
            node = node.value
        return isinstance(node, ast.Name) and node.id in self.imported

    def is_value(self, node: ast.AST) -> bool:
        """Return whether this is an expression that is read, and so could be any other."""
        if not isinstance(node, ast.expr) or isinstance(node, ast.Starred | ast.Slice):
            return False
        if not isinstance(getattr(node, "ctx", ast.Load()), ast.Load):
            return False
        for part in (node, *self.ancestors(node)):
            parent = self.parents.get(part)
            is_annotation = part in (getattr(parent, "annotation", None), getattr(parent, "returns", None))
            if is_annotation or isinstance(parent, _NEVER_VALUES):
                return False
        return True

    def _is_shadowed(self, name: ast.Name, within: ast.AST) -> bool:
        for above in self.ancestors(name):
            if above is self.parents.get(within):
                break
            is_inner = isinstance(above, Function) and above is not self.scope_of(within)
            if isinstance(above, Function) and is_inner and name.id in (each.arg for each in parameters(above)):
                return True
        return False

    def reads(self, name: str, within: Sequence[ast.AST]) -> list[ast.Name]:
        """Return the reads of a variable in some nodes, but not those of an inner function's own parameter."""
        found = []
        for part in within:
            named = (node for node in self.find(ast.Name, part) if node.id == name and isinstance(node.ctx, ast.Load))
            found += [node for node in named if not self._is_shadowed(node, part)]
        return found

    def edited(self, edit: Edit) -> str:
        return code(rewritten(self.module, edit)) + "\n"
