"""Turns edits of the syntax tree into candidates for the Problem."""

from __future__ import annotations

import abc
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import libcst as cst

from minrepro.reduce.problem import Problem
from minrepro.reduce.source import text
from minrepro.reduce.source.observe import Observer, StandIns
from minrepro.reduce.source.tree import Edit, EditRule, Tree
from minrepro.reduce.subject import Subject


@dataclass(frozen=True)
class Source:
    """The user's script as one canonical text, and what its trials need. A stopped run stores one under these names."""

    text: str
    preload: tuple[str, ...] | None = None  # what its fork parent imports; None if it needs a fresh interpreter
    reads_working_folder: bool = True
    may_run_on: bool = True  # a script may train for hours after a --match line, until its loops are cut


class SourceSubject(Subject[Source]):
    """The user's source as its passes see it. The engine adds how to run it."""

    def __init__(self, start: str) -> None:
        self.unbound = text.unbound_names(start)  # the failure may be one of them
        self._stand_ins: tuple[str, StandIns] | None = None

    @abc.abstractmethod
    def observer(self, source: Source) -> Observer:
        """Return an observer that runs its copies as trials of `source` are run."""

    def stand_ins(self, source: Source) -> StandIns:
        """Return what the expressions were worth, from a new run if the text has changed since the last."""
        if self._stand_ins is None or self._stand_ins[0] != source.text:
            self._stand_ins = source.text, self.observer(source).values(tree_of(source.text))
        return self._stand_ins[1]

    def size(self, case: Source) -> tuple[int, ...]:
        return (*text.size(case.text), case.may_run_on, case.reads_working_folder)


SourceProblem = Problem[Source, SourceSubject]
tree_of = functools.lru_cache(maxsize=1)(Tree)


def _runnable(problem: SourceProblem, edited: str) -> Source | None:
    """Return the candidate in its canonical form, unless it can be seen to be broken."""
    try:
        missing = text.unbound_names(edited) - problem.subject.unbound
        if not missing <= text.ARRAY_IMPORTS.keys():
            return None
        imports = [text.ARRAY_IMPORTS[name] for name in sorted(missing)]
        return replace(problem.best, text=text.canonical(text.with_preamble(edited, imports)))
    except SyntaxError:
        return None


def try_edits(problem: SourceProblem, edits: Iterable[tuple[int, Edit]]) -> int | None:
    """Accept the first edit that keeps the failure, and return the number that came with it."""
    before, numbers = problem.best.text, []

    def candidates() -> Iterator[Source | None]:
        for number, edit in edits:
            try:
                edited = tree_of(before).edited(edit)
            except Exception:  # libcst refuses an impossible tree with errors of several, unrelated types
                continue
            numbers.append(number)
            yield _runnable(problem, edited)

    found = problem.first(candidates())
    if found is None:
        return None
    problem.consider(_runnable(problem, text.without_orphans(problem.best.text, before)))
    return numbers[found]


def _edits_from(tree: Tree, start: int, rule: EditRule) -> Iterator[tuple[int, Edit]]:
    for position, node in itertools.islice(enumerate(tree.sites), start, None):
        with contextlib.suppress(cst.CSTValidationError, cst.ParserSyntaxError):
            yield from ((position, edit) for edit in rule(tree, node))


def sweep(problem: SourceProblem, rule: EditRule) -> None:
    """Apply a rule at each node. After a success it goes on from the same place, not from the start."""
    position: int | None = 0
    while position is not None:
        position = try_edits(problem, _edits_from(tree_of(problem.best.text), position, rule))
