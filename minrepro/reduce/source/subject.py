"""The user's source as a case to reduce, and what its search needs to know."""

from __future__ import annotations

import abc
import ast
import re
from dataclasses import dataclass

from minrepro.model.masking import Mask
from minrepro.reduce.problem import Problem
from minrepro.reduce.source import text
from minrepro.reduce.source.groups import RANK_NAMES, relies_on_launcher
from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.private_values import private_values
from minrepro.reduce.source.rules import RULES
from minrepro.reduce.source.tree import Tree
from minrepro.reduce.subject import Subject

_NAMES_GPU = re.compile(r"'cuda[:']|\.cuda\(")

Key = tuple[str, ...]  # names an edit, in a way that outlasts other edits


@dataclass(frozen=True)
class Source:
    """Code of the user's as one canonical text, and what its trials need."""

    text: str
    world_size: int = 0  # with one, the text is what each of so many ranks runs
    preload: tuple[str, ...] | None = None  # what its fork parent imports; None if it needs a fresh interpreter
    reads_working_folder: bool = True
    may_run_on: bool = True  # a script may train for hours after a --match line, until its loops are cut


@dataclass
class Record:
    """What trials have shown of one edit."""

    factor: float = 1.0  # on the chance that its rule gives it
    lost_at: float = 0.0  # the size of the script when it last lost the failure
    gain: float = 0.0
    measured_at: float = 0.0  # the size of the script for which `gain` holds


def _functions_that_return(module: ast.Module) -> dict[str, bool]:
    """Return, for the name of each function, whether it has a result."""
    functions = (node for node in ast.walk(module) if isinstance(node, ast.FunctionDef))
    found: dict[str, bool] = {}
    for function in functions:
        has_result = any(isinstance(node, ast.Return) and node.value for node in ast.walk(function))
        found[function.name] = found.get(function.name, True) and has_result
    return found


class SourceSubject(Subject[Source]):
    """The cases that come from one start. The engine adds how to run them."""

    trial_seconds = 0.0  # about what one takes
    rules = RULES
    in_code = Mask()  # knows the words of the user's code
    trials_in_a_round = 6  # the same for any number of jobs, so that the result is too

    def __init__(self, start: Source) -> None:
        given = RANK_NAMES if start.world_size else ()
        self.may_lack = frozenset((*text.unbound_names(start.text), *given))  # the failure may be an unbound name
        self._relies_on_launcher = relies_on_launcher(start.text)
        self.records: dict[Key, Record] = {}
        returning = _functions_that_return(text.parse(start.text))
        self._returning = {name for name, has_result in returning.items() if has_result}

    @abc.abstractmethod
    def observation(self, case: Source) -> tuple[Tree, Seen]:
        """Return the case's tree, and what a run of it shows."""

    def prepare(self, best: Source) -> None:
        """Get ready for the candidates that come from this case."""

    def anticipate(self, case: Source) -> None:
        """Start the runs that follow if this case is accepted."""

    def keeps_form(self, case: Source) -> bool:
        """Return whether the script still makes sense: functions have their results, and groups a way to meet."""
        if relies_on_launcher(case.text) and not self._relies_on_launcher:
            return False
        now = _functions_that_return(text.parse(case.text))
        return all(has_result for name, has_result in now.items() if name in self._returning)

    def size(self, case: Source) -> tuple[int, ...]:
        names_gpu = bool(_NAMES_GPU.search(case.text))
        syntax = round(100 * text.size(case.text))
        private = len(private_values(Tree(case.text), self.in_code))
        return names_gpu, syntax, private, case.world_size, case.may_run_on, case.reads_working_folder


SourceProblem = Problem[Source, SourceSubject]
