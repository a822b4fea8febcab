"""Finds the literals of a slice that came from the user's run, and not from their code. They may be data."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from dataclasses import replace

from minrepro.model.failure import Failure
from minrepro.model.masking import HIDDEN, Mask
from minrepro.reduce.source.text import has_many_digits
from minrepro.reduce.source.tree import Tree

NEUTRAL_TEXT = "text"


def private_values(tree: Tree, in_code: Mask) -> list[ast.Constant]:
    """Return the texts and the long fractions that are not known to be safe. `in_code` has the words of their code."""

    def is_private(value: object) -> bool:
        if isinstance(value, str):
            return not in_code.knows_every_word(value)
        return has_many_digits(value) and repr(value) not in in_code.names

    return [constant for constant in tree.find(ast.Constant) if is_private(constant.value)]


def private_texts(source: str, in_code: Mask) -> list[str]:
    values = (constant.value for constant in private_values(Tree(source), in_code))
    return list(dict.fromkeys(value for value in values if isinstance(value, str)))


def with_gaps(failure: Failure, texts: Iterable[str]) -> Failure:
    """Return the failure with a gap where it quotes one of these texts, so that any other text is the same failure."""
    message = failure.message
    for each in texts:
        message = re.sub(rf"""(?<=['"]){re.escape(each)}(?=['"])""", HIDDEN, message)
    return replace(failure, message=message)
