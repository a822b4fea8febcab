"""The rules that make numbers plain: they lower sizes, counts and steps, and blur values."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.rules.proposal import EVEN, LIKELY, REMOTE, UNLIKELY, Proposal
from minrepro.reduce.source.text import has_many_digits, many_numbers
from minrepro.reduce.source.tree import Tree

# A size of 1 broadcasts, and compilers treat it as a constant. That is often another bug with the same words.
_LEAST = 2


def _lower(value: int) -> dict[int, float]:
    """Return the numbers to try, with their chances. Once most sizes are 2, most layers can be bypassed."""
    chances = {value // 2: UNLIKELY, value // 16: UNLIKELY, _LEAST: LIKELY}
    return {lower: chance for lower, chance in chances.items() if _LEAST <= lower < value}


def lower_numbers(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Lower equal numbers together, since they are often one size, and then each alone."""
    if node is tree.module:
        equal: dict[int, list[ast.AST]] = {}
        for constant in tree.find(ast.Constant):
            if type(constant.value) is int:
                equal.setdefault(constant.value, []).append(constant)
        for value, constants in equal.items():
            for lower, chance in _lower(value).items():
                yield Proposal(dict.fromkeys(constants, str(lower)), chance, f"{value} to {lower}")
    elif isinstance(node, ast.Constant) and type(node.value) is int and node.value > _LEAST:
        yield Proposal({node: str(_LEAST)}, REMOTE, f"{node.value} alone")


def round_numbers(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Round every long fraction to its first digit."""
    if node is tree.module:
        long = [constant for constant in tree.find(ast.Constant) if has_many_digits(constant.value)]
        yield Proposal({constant: repr(float(format(constant.value, ".0e"))) for constant in long}, LIKELY)


def level_lists(tree: Tree, node: ast.AST, seen: Seen) -> Iterator[Proposal]:
    """Replace a list of many numbers by as many of its least, or of its greatest."""
    numbers = many_numbers(node)
    for name, extreme in (("least", min), ("greatest", max)) if numbers else ():
        yield Proposal({node: f"[{extreme(numbers)!r}] * {len(numbers)}"}, EVEN, name)
