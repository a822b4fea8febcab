"""What can be said about a source text without running it: its one spelling, its size and its unbound names."""

from __future__ import annotations

import ast
import builtins
import math
import symtable
import sys
import warnings
from collections import Counter

from minrepro.probe.layout import FRAMEWORKS

# The names that stand-ins use.
USUAL_IMPORTS = {
    "torch": "import torch",
    "jax": "import jax",
    "jnp": "import jax.numpy as jnp",
    "tf": "import tensorflow as tf",
    "np": "import numpy as np",
    "os": "import os",
    "Path": "from pathlib import Path",
    "SimpleNamespace": "from types import SimpleNamespace",
}
# What whoever reads a bug report has installed.
PLAIN_PACKAGES = frozenset((*FRAMEWORKS, "keras", "numpy", *sys.stdlib_module_names))
_PREDEFINED = frozenset((*dir(builtins), "__file__", "__builtins__", "__class__", "__annotations__"))

# How much a reader must take in. Any other node counts 1. A fresh tensor is more than a name, and less than a call.
_STATEMENT, _FRESH_TENSOR, _OTHER_LIBRARY = 6, 3, 40
_LONGEST_SHAPE = 5
_WEIGHTS: dict[type[ast.AST], int] = {
    ast.ClassDef: 30,
    ast.FunctionDef: 10,
    ast.For: 15,
    ast.While: 15,
    ast.Lambda: 3,
    ast.arg: 3,
    ast.Name: 2,
    ast.Call: 2,
    ast.Expr: 0,
    ast.Load: 0,
    ast.Store: 0,
}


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


def is_import(node: ast.AST) -> bool:
    return isinstance(node, ast.Import | ast.ImportFrom)


def origins(statement: ast.AST) -> dict[str, str]:
    """Return what each name that an import binds stands for, as a dotted path."""
    if isinstance(statement, ast.ImportFrom):
        return {alias.asname or alias.name: f"{statement.module}.{alias.name}" for alias in statement.names}
    if not isinstance(statement, ast.Import):
        return {}
    found = {}
    for alias in statement.names:
        package = alias.name.partition(".")[0]
        found[alias.asname or package] = alias.name if alias.asname else package
    return found


def package_of(dotted: str) -> str:
    return dotted.partition(".")[0]


def is_fresh_tensor(node: ast.AST) -> bool:
    """Return whether this is a plain stand-in, such as `torch.ones(2, 3)`."""
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Attribute):
        return False
    is_made = node.func.attr in ("ones", "zeros") or (node.func.attr == "to" and is_fresh_tensor(node.func.value))
    return is_made and all(part.id in USUAL_IMPORTS for part in ast.walk(node) if isinstance(part, ast.Name))


def _weight(node: ast.AST) -> int:
    if isinstance(node, ast.Call) and is_fresh_tensor(node):
        return _FRESH_TENSOR + len(node.keywords)
    own = _WEIGHTS.get(type(node), 1)
    if isinstance(node, ast.stmt):
        own += _STATEMENT
    if not PLAIN_PACKAGES.issuperset(map(package_of, origins(node).values())):
        own += _OTHER_LIBRARY
    return own + sum(map(_weight, ast.iter_child_nodes(node)))


def size(source: str) -> float:
    """Return the measure that orders scripts: their syntax, and the digits of their numbers."""
    module = parse(source)
    constants = [node.value for node in ast.walk(module) if isinstance(node, ast.Constant)]
    numbers = [value for value in constants if type(value) is int and value > 1]
    bits = 2 * sum(map(math.log2, set(numbers))) + sum(map(math.log2, numbers)) / 2
    long_fractions = [value for value in constants if has_many_digits(value)]
    return _weight(module) + bits + 2 * len(long_fractions)


def has_many_digits(value: object) -> bool:
    """Return whether a constant is a float with more digits than a setting has. It may be a value of the user's."""
    return isinstance(value, float) and float(f"{value:.3g}") != value


def many_numbers(node: ast.AST) -> list[float]:
    """Return the items of a list that holds only numbers, and more than most shapes. It may be the user's data."""
    if not isinstance(node, ast.List) or len(node.elts) <= _LONGEST_SHAPE:
        return []
    try:
        items = ast.literal_eval(node)
    except (ValueError, TypeError):
        return []
    return items if all(type(item) in (int, float) for item in items) else []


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


def _name(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else node.attr if isinstance(node, ast.Attribute) else ""


def names_read(node: ast.AST) -> Counter[str]:
    """Count the reads of variables and of attributes, by their names."""
    named = (part for part in ast.walk(node) if isinstance(part, ast.Name | ast.Attribute))
    return Counter(_name(part) for part in named if isinstance(part.ctx, ast.Load))


def names_defined(statement: ast.AST) -> set[str]:
    """Return the variables, or attributes of `self`, that a statement is there to define."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if not isinstance(statement, ast.Assign):
        return set(origins(statement))
    targets = [part for target in statement.targets for part in getattr(target, "elts", [target])]
    are_own = all(isinstance(target, ast.Name) or ast.unparse(target).startswith("self.") for target in targets)
    return set(map(_name, targets)) if are_own else set()


def without_orphans(source: str, once_read: Counter[str]) -> str:
    """Return the source without the definitions that were read once and no longer are, and so on upstream."""
    module = parse(source)
    is_changed = True
    while is_changed:
        is_changed = False
        read = names_read(module)
        for node in ast.walk(module):
            body = getattr(node, "body", None)
            if not isinstance(body, list):
                continue
            kept = [statement for statement in body if not _is_orphan(statement, read, once_read)]
            is_changed |= len(kept) < len(body)
            body[:] = kept or [ast.Pass()]
    return ast.unparse(module) + "\n"


def _is_orphan(statement: ast.stmt, read: Counter[str], once_read: Counter[str]) -> bool:
    names = names_defined(statement)
    if not any(once_read[name] for name in names):
        return False
    return not any(read[name] for name in names)


def with_imports(source: str, missing: set[str]) -> str:
    """Add the usual imports of some names. They go after the others, since a variable may have to be set first."""
    body = parse(source).body
    first_use = next((index for index, statement in enumerate(body) if missing & names_read(statement).keys()), 0)
    place = max((index + 1 for index in range(first_use) if is_import(body[index])), default=0)
    body[place:place] = parse("\n".join(USUAL_IMPORTS[name] for name in sorted(missing))).body
    return ast.unparse(ast.Module(body, [])) + "\n"


def completed(source: str, may_lack: frozenset[str] = frozenset()) -> str | None:
    """Return the source with the imports that its stand-ins need, or None if it can be seen to be broken."""
    try:
        missing = unbound_names(source) - may_lack
    except SyntaxError:
        return None
    if not missing <= USUAL_IMPORTS.keys():
        return None
    return with_imports(source, missing) if missing else source


def after_imports(source: str) -> tuple[list[str], list[str]]:
    """Return the lines up to the last of the top-level imports that come before any definition, and the rest."""
    body = parse(source).body
    end = 0
    for index, statement in enumerate(body):
        if is_import(statement):
            end = index + 1
        elif names_defined(statement):
            break
    head, rest = (ast.unparse(ast.Module(part, [])).splitlines() for part in (body[:end], body[end:]))
    return head, rest


def ends_on_expression(source: str) -> bool:
    return isinstance(parse(source).body[-1], ast.Expr)


def imported_modules(source: str) -> list[str]:
    """Return the modules that the script imports at its top level."""
    names: list[str] = []
    for statement in parse(source).body:
        if isinstance(statement, ast.Import):
            names += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.append(statement.module)
    return list(dict.fromkeys(names))
