"""What can be said about a source text without running it: its one spelling, its size and its unbound names.

This runs on every candidate, so it uses the interpreter's own parser, which is many times faster than libcst's.
"""

from __future__ import annotations

import ast
import builtins
import symtable
import warnings
from collections import Counter

# The names by which fresh tensors are made.
ARRAY_IMPORTS = {
    "torch": "import torch",
    "jnp": "import jax.numpy as jnp",
    "tf": "import tensorflow as tf",
    "np": "import numpy as np",
}
_PREDEFINED = frozenset((*dir(builtins), "__file__", "__builtins__", "__class__", "__annotations__"))
# A literal is less than a fresh tensor, and that is less than a name, which needs code to define it.
_FRESH_TENSOR = 2
_WEIGHTS: dict[type[ast.AST], int] = {
    ast.ClassDef: 60,
    ast.FunctionDef: 30,
    ast.For: 30,
    ast.arg: 10,
    ast.Name: 3,
    ast.Tuple: 3,
    ast.Assign: 5,
    ast.AugAssign: 5,
    ast.Pass: 0,
    ast.Load: 0,
    ast.Store: 0,
}
Size = tuple[int, int, int]


def parse(source: str) -> ast.Module:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def canonical(source: str) -> str:
    """Return one statement to a line, with no comments or spare brackets, so that equal programs have equal text."""
    return ast.unparse(parse(source)) + "\n"


def count_lines(source: str) -> int:
    return sum(bool(line.strip()) for line in source.splitlines())


def with_preamble(source: str, lines: list[str]) -> str:
    """`lines` come first, but for `__future__` imports."""
    own = source.splitlines()
    future = [line for line in own if line.startswith("from __future__ ")]
    return "\n".join([*dict.fromkeys(future), *lines, *(line for line in own if line not in future)]) + "\n"


def _is_fresh_tensor(node: ast.AST) -> bool:
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    is_made = node.func.attr in ("ones", "zeros") or (node.func.attr == "to" and _is_fresh_tensor(node.func.value))
    return is_made and all(part.id in ARRAY_IMPORTS for part in ast.walk(node) if isinstance(part, ast.Name))


def _weight(node: ast.AST) -> int:
    if isinstance(node, ast.Import | ast.ImportFrom):
        return 0
    if _is_fresh_tensor(node):
        return _FRESH_TENSOR
    return _WEIGHTS.get(type(node), 1) + sum(map(_weight, ast.iter_child_nodes(node)))


def size(source: str) -> Size:
    """Return the key that orders scripts: less syntax, then smaller numbers, then shorter text."""
    module = parse(source)
    constants = (node.value for node in ast.walk(module) if isinstance(node, ast.Constant))
    return _weight(module), sum(value for value in constants if type(value) is int), len(source)


def unbound_names(source: str) -> set[str]:
    """Return the names that are read and never bound, or raise SyntaxError for what the compiler rejects."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        compile(source, "repro.py", "exec", dont_inherit=True)
        tables = [symtable.symtable(source, "repro.py", "exec")]
    read, bound = set(), set()
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is tables[0] or symbol.is_global():
                read |= {symbol.get_name()} if symbol.is_referenced() else set()
                bound |= {symbol.get_name()} if symbol.is_assigned() or symbol.is_imported() else set()
    return set() if " import *" in source else read - bound - _PREDEFINED


def _reads(module: ast.Module) -> Counter[str]:
    named = (node for node in ast.walk(module) if isinstance(node, ast.Name | ast.Attribute))
    return Counter(_name(node) for node in named if isinstance(node.ctx, ast.Load))


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def _defined(statement: ast.AST) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    return {_name(target) for target in statement.targets} if isinstance(statement, ast.Assign) else set()


def without_orphans(source: str, earlier: str) -> str:
    """Return `source` less the definitions that were read in `earlier` and no longer are, and so on upstream."""
    module, once_read = parse(source), set(_reads(parse(earlier)))
    is_changed = True
    while is_changed:
        orphans, is_changed = once_read - set(_reads(module)), False
        for node in ast.walk(module):
            if isinstance(body := getattr(node, "body", None), list):
                kept = [item for item in body if not (names := _defined(item)) or not names <= orphans]
                is_changed |= len(kept) < len(body)
                body[:] = kept or [ast.Pass()]
    return ast.unparse(module) + "\n"


def imported_modules(source: str) -> list[str]:
    """Return the modules that the script imports at its top level."""
    names: list[str] = []
    for statement in parse(source).body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.append(statement.module)
    return list(dict.fromkeys(names))
