"""The last touches to a reduced script. None changes what it does."""

from __future__ import annotations

import libcst as cst

from minrepro.reduce.source.tree import Tree, simple


def polished(source: str) -> str:
    """Return the script with double quotes, and a blank line after the imports."""
    tree = Tree(source)
    strings = (node for node in tree.find(cst.SimpleString) if not tree.enclosing(node, cst.FormattedString))
    plain = [node for node in strings if node.quote == "'" and '"' not in node.value and "\\" not in node.value]
    lines = tree.edited({node: node.with_changes(value=node.value.replace("'", '"')) for node in plain}).splitlines()
    is_import = [bool(simple(node, cst.Import) or simple(node, cst.ImportFrom)) for node in tree.module.body]
    end = is_import.index(False) if False in is_import else 0
    if end and lines[end]:
        lines.insert(end, "")
    return "\n".join(lines) + "\n"
