"""A parsed script, and edits to it as data."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, TypeVar

import libcst as cst
from libcst.metadata import MetadataWrapper, PositionProvider

# What a node becomes: another node, an expression's source, several statements, or nothing.
Replacement = cst.CSTNode | str | Sequence[cst.CSTNode] | None
Edit = Mapping[cst.CSTNode, Replacement]
EditRule = Callable[["Tree", cst.CSTNode], Iterable[Edit]]  # the edits to try at one node, boldest first
_Node = TypeVar("_Node", bound=cst.CSTNode)

_NEVER_VALUES = (cst.Import, cst.ImportFrom, cst.Annotation, cst.FormattedString, cst.MatchPattern, cst.Decorator)
_BINDERS = (cst.AssignTarget, cst.AsName, cst.Del, cst.NameItem)


class _Index(cst.CSTVisitor):
    def __init__(self) -> None:
        self.parents: dict[cst.CSTNode, cst.CSTNode] = {}
        self.children: dict[cst.CSTNode, list[cst.CSTNode]] = {}
        self._path: list[cst.CSTNode] = []

    def on_visit(self, node: cst.CSTNode) -> bool:
        is_spacing = isinstance(node, cst.BaseParenthesizableWhitespace | cst.TrailingWhitespace | cst.Comma)
        if self._path and not is_spacing:
            self.parents[node] = self._path[-1]
            self.children[self._path[-1]].append(node)
        self.children[node] = []
        self._path.append(node)
        return not is_spacing

    def on_leave(self, original_node: cst.CSTNode) -> None:
        self._path.pop()


class _Editor(cst.CSTTransformer):
    def __init__(self, edit: Edit, above: set[cst.CSTNode]) -> None:
        self._edit = edit
        self._above = above

    def on_visit(self, node: cst.CSTNode) -> bool:
        return node in self._above

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        new = self._edit.get(original_node, updated_node)
        if isinstance(new, str):
            return cst.parse_expression(new if new.isidentifier() else f"({new})")
        if isinstance(new, cst.CSTNode):
            return new
        return cst.FlattenSentinel(new) if new else cst.RemoveFromParent()


def statements(source: str) -> list[cst.BaseStatement]:
    return list(cst.parse_module(source + "\n").body)


def body_of(node: cst.CSTNode | None) -> list[cst.BaseStatement]:
    """Return the statements of a module, a block, or a compound statement's first block."""
    body = getattr(node, "body", ())
    return body_of(body) if isinstance(body, cst.CSTNode) else list(body)


def simple(node: cst.CSTNode, kind: type[_Node]) -> _Node | None:
    """Return what a one-line statement holds, if it is of that kind."""
    inner = node.body[0] if isinstance(node, cst.SimpleStatementLine) else None
    return inner if isinstance(inner, kind) else None


class Tree:
    """A script with each node's parent and lines. Its source must be canonical: one statement to a line."""

    def __init__(self, source: str) -> None:
        self.source = source
        self.module = cst.parse_module(source)
        index = _Index()
        self.module.visit(index)
        self.parents, self._children = index.parents, index.children

    def code(self, node: cst.CSTNode) -> str:
        return self.module.code_for_node(node)

    def ancestors(self, node: cst.CSTNode) -> Iterator[cst.CSTNode]:
        while node in self.parents:
            node = self.parents[node]
            yield node

    def enclosing(self, node: cst.CSTNode, kind: type[_Node]) -> _Node | None:
        return next((above for above in self.ancestors(node) if isinstance(above, kind)), None)

    def find(self, kind: type[_Node], within: cst.CSTNode | None = None) -> list[_Node]:
        """Return the nodes of a kind, in the order of the text."""
        found, waiting = [], [within or self.module]
        while waiting:
            node = waiting.pop()
            found += [node] if isinstance(node, kind) else []
            waiting += reversed(self._children[node])
        return found

    @cached_property
    def sites(self) -> list[cst.CSTNode]:
        """Return outer nodes before inner ones, and later statements first: what they read can go once they have."""
        found: list[cst.CSTNode] = []
        waiting: list[cst.CSTNode] = [self.module]
        while waiting:
            found.append(node := waiting.pop())
            children = self._children[node]
            waiting += children if isinstance(node, cst.Module | cst.IndentedBlock) else reversed(children)
        return found

    @cached_property
    def all_statements(self) -> list[cst.BaseStatement]:
        return [node for node in self.parents if isinstance(node, cst.BaseStatement)]

    def statement_of(self, node: cst.CSTNode) -> cst.BaseStatement | None:
        return next((above for above in self.ancestors(node) if isinstance(above, cst.BaseStatement)), None)

    @cached_property
    def imports(self) -> list[cst.ImportAlias]:
        return self.find(cst.ImportAlias)

    @cached_property
    def lines(self) -> dict[cst.CSTNode, range]:
        positions = MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)
        return {node: range(span.start.line, span.end.line + 1) for node, span in positions.items()}

    def is_value(self, node: cst.CSTNode) -> bool:
        """Say whether this is an expression that is read, and so could be any other."""
        if not isinstance(node, cst.BaseExpression) or isinstance(node, cst.StarredElement):
            return False
        parent = self.parents[node]
        if isinstance(parent, cst.Element | cst.StarredElement):
            return self.is_value(self.parents[parent])
        if isinstance(parent, _BINDERS) or any(
            getattr(parent, role, None) is node for role in ("target", "name", "attr", "keyword")
        ):
            return False
        return not any(isinstance(above, _NEVER_VALUES) for above in self.ancestors(node))

    def reads(self, name: str, within: cst.CSTNode | None = None) -> list[cst.Name]:
        return [node for node in self.find(cst.Name, within) if node.value == name and self.is_value(node)]

    def rewritten(self, node: _Node, edit: Edit) -> _Node:
        """Return `node` with the edits that fall inside it."""
        above = {ancestor for changed in edit for ancestor in self.ancestors(changed)}
        result: Any = node.visit(_Editor(edit, above))
        return result  # type: ignore[no-any-return]

    def edited(self, edit: Edit) -> str:
        return self.rewritten(self.module, edit).code
