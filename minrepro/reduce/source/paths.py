"""Respells the user's own paths, so that a script can be shared and still leads to the same files."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Callable
from pathlib import Path

from minrepro.reduce.source.text import parse, with_preamble

_HOME = 'os.path.expanduser("~")'


class _Respeller(ast.NodeTransformer):
    def __init__(self, working: Path, is_private: Callable[[str], bool]) -> None:
        self._is_private = is_private
        home = os.path.expanduser("~").rstrip("/")
        self._home = re.compile(rf"(?<![\w.]){re.escape(home)}(?![\w.-])" if home else r"(?!)")
        self._working = re.compile(rf"(?<![\w.]){re.escape(str(working))}(?![\w.-])")
        self.uses_os = False

    def _parts(self, text: str) -> list[ast.expr]:
        """Return the pieces of an f-string that is equal to `text`."""
        parts: list[ast.expr] = []
        for position, piece in enumerate(self._home.split(text)):
            if position:
                self.uses_os = True
                parts.append(ast.FormattedValue(ast.parse(_HOME, mode="eval").body, -1))
            if piece:
                parts.append(ast.Constant(self._working.sub(".", piece) if self._is_private(piece) else piece))
        return parts

    def visit_Constant(self, node: ast.Constant) -> ast.expr:
        if not isinstance(node.value, str) or not self._is_private(node.value):
            return node
        match self._parts(node.value):
            case [ast.Constant() as plain]:
                return plain
            case [ast.FormattedValue(value=ast.Call() as call), ast.Constant(value=str(rest))] if rest[0] == "/":
                return ast.Call(call.func, [ast.Constant(f"~{rest}")], [])
            case parts:
                return ast.JoinedStr(parts)

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.expr:
        parts: list[ast.expr] = []
        for part in node.values:
            is_text = isinstance(part, ast.Constant) and isinstance(part.value, str)
            parts += self._parts(str(getattr(part, "value", ""))) if is_text else [self.generic_visit(part)]  # type: ignore[list-item]
        return ast.JoinedStr(parts)


def portable(source: str, working: Path, is_private: Callable[[str], bool]) -> str:
    """Return `source` with the home folder asked for at run time, and a private working folder as a relative path."""
    if not is_private(source):
        return source
    respeller = _Respeller(working, is_private)
    text = ast.unparse(respeller.visit(parse(source))) + "\n"
    return with_preamble(text, ["import os"]) if respeller.uses_os and not text.startswith("import os\n") else text
