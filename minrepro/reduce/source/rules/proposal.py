"""What a rule gives."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from typing import NamedTuple

from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.tree import Edit, Tree

# How often an edit keeps the failure, as far as can be told before a trial. Only the order of trials depends on these.
SURE, LIKELY, EVEN, UNLIKELY, REMOTE = 0.92, 0.75, 0.5, 0.25, 0.1


class Proposal(NamedTuple):
    """One edit. Its `label` tells it from the rule's other edits at the same node, and outlasts edits elsewhere."""

    edit: Edit
    chance: float
    label: str = ""


Rule = Callable[[Tree, ast.AST, Seen], Iterable[Proposal]]  # gives the proposals for one node
