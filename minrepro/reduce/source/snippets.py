"""The edits of source reduction, for a piece of code that is part of something else, such as a kernel."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from minrepro.reduce.source import text
from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.rules.deletions import drop_items, drop_statements
from minrepro.reduce.source.rules.inlining import hoist_blocks, inline_variables
from minrepro.reduce.source.rules.values import take_operands
from minrepro.reduce.source.tree import Tree

_RULES = (drop_statements, hoist_blocks, drop_items, take_operands, inline_variables)


def smaller_versions(source: str) -> Iterator[str]:
    """Yield each version that one edit makes, and in which every name still has a meaning."""
    tree = Tree(source)
    unbound = text.unbound_names(source)
    # Later statements come first: what they read can go once they have.
    nodes = sorted(tree.nodes, key=lambda node: -node.lineno if isinstance(node, ast.stmt) else 0)
    for rule in _RULES:
        for proposal in (each for node in nodes for each in rule(tree, node, Seen())):
            try:
                edited = text.without_orphans(tree.edited(proposal.edit), tree.read_counts)
                is_whole = text.unbound_names(edited) <= unbound
            except SyntaxError:
                continue
            if is_whole:
                yield edited
