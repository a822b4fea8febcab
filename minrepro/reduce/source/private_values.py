"""Finds the literals of a slice that came from the user's run, and not from their code. They may be data."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import replace

from minrepro.model.failure import Failure
from minrepro.model.masking import HIDDEN, Mask
from minrepro.reduce.source.text import has_many_digits, many_numbers
from minrepro.reduce.source.tree import Tree

NEUTRAL_TEXT = "text"


def _is_private(node: ast.AST, in_code: Mask) -> bool:
    if not isinstance(node, ast.Constant):
        return bool(many_numbers(node))
    if isinstance(node.value, str):
        return not in_code.knows_every_word(node.value)
    return has_many_digits(node.value) and repr(node.value) not in in_code.names


def private_values(tree: Tree, in_code: Mask) -> list[ast.AST]:
    """Return the texts, long fractions and lists of numbers that may be data. `in_code` has the words of their code."""
    return [node for node in tree.nodes if _is_private(node, in_code)]


def private_texts(source: str, in_code: Mask) -> list[str]:
    values = (node.value for node in private_values(Tree(source), in_code) if isinstance(node, ast.Constant))
    return list(dict.fromkeys(value for value in values if isinstance(value, str)))


def with_gaps(failure: Failure, texts: Iterable[str]) -> Failure:
    """Return the failure with a gap where it quotes one of these texts, so that any other text is the same failure."""
    message = failure.message
    for each in texts:
        message = re.sub(rf"""(?<=['"]){re.escape(each)}(?=['"])""", HIDDEN, message)
    return replace(failure, message=message)
