"""The last touches to a reduced script. None changes what it does."""

from __future__ import annotations

import ast
import io
import itertools
import tokenize

from minrepro.reduce.source.text import is_import, parse


def _with_double_quotes(source: str) -> list[str]:
    lines = source.splitlines()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        (row, start), (last_row, end) = token.start, token.end
        is_plain = token.type == tokenize.STRING and token.string[0] == "'" and not {'"', "\\"} & set(token.string)
        if is_plain and row == last_row:
            line = lines[row - 1]
            lines[row - 1] = line[:start] + token.string.replace("'", '"') + line[end:]
    return lines


def _without_spare_brackets(source: str) -> str:
    """Return the source with `return a, b` in place of `return (a, b)`, and likewise for an assignment."""
    lines = source.encode().splitlines()  # columns count bytes
    for statement in ast.walk(parse(source)):
        value = statement.value if isinstance(statement, ast.Return | ast.Assign) else None
        if isinstance(value, ast.Tuple) and len(value.elts) > 1 and value.lineno == value.end_lineno:
            line = lines[value.lineno - 1]
            if line[value.col_offset :] == ast.unparse(value).encode():
                lines[value.lineno - 1] = line[: value.col_offset] + line[value.col_offset + 1 : -1]
    return b"\n".join(lines).decode() + "\n"


def polished(source: str) -> str:
    """Return the script with double quotes, and with a blank line after its imports and after each definition."""
    lines = _with_double_quotes(_without_spare_brackets(source))
    pairs = list(itertools.pairwise(parse(source).body))
    for statement, following in reversed(pairs):
        ends_imports = is_import(statement) and not is_import(following)
        end = statement.end_lineno or 0
        if (ends_imports or isinstance(statement, ast.FunctionDef | ast.ClassDef)) and lines[end]:
            lines.insert(end, "")
    return "\n".join(lines) + "\n"
