"""The gate for sentences: a statement reaches the report only together with the runs that support it.

Each function here takes a statement and its runs, and returns nothing if they are not the evidence that its kind needs.
No other file makes an `Earned`, and an `Explanation` holds nothing else.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from minrepro.engine.oracle import Observation
from minrepro.model.report import Avoidance, Cause, Condition, Note
from minrepro.symptoms.opinions import UNKNOWN

S = TypeVar("S", covariant=True)


@dataclass(frozen=True)
class Earned(Generic[S]):
    """A statement, and the runs that show it."""

    statement: S
    runs: tuple[Observation, ...]


def statements(earned: Iterable[Earned[S]]) -> tuple[S, ...]:
    return tuple(each.statement for each in earned)


def need(text: str, without: Observation, *more: Observation) -> Earned[Note] | None:
    """The script needs a thing if it ends in another way without it."""
    if without.same or not without.is_known:
        return None
    return Earned(Note(text, "need"), (without, *more))


def change(text: str, undone: Observation) -> Earned[str] | None:
    """A change in the user's run matters if their call passes once it is undone."""
    return Earned(text, (undone,)) if undone.passed else None


def workaround(way: Avoidance, runs: Sequence[Observation]) -> Earned[Avoidance] | None:
    """A change is a way around if all its runs pass. The user's own call, at its size, must be among them."""
    if not runs or not all(run.passed for run in runs):
        return None
    return Earned(way, tuple(runs))


def condition(found: Condition, runs: Sequence[Observation]) -> Earned[Condition] | None:
    """A condition must have foretold all its new calls. If it tells calls apart, it needs some from each side."""
    has_foretold_all = 0 < found.agreed == found.tested
    has_failing = any(run.same for run in runs)
    has_passing = any(run.passed for run in runs)
    tells_calls_apart = found.expression != found.scope
    if has_foretold_all and has_failing and (has_passing or not tells_calls_apart):
        return Earned(found, tuple(runs))
    return None


def cause(found: Cause, runs: Sequence[Observation], breaks_a_rule: bool = False) -> Earned[Cause]:
    """Return the cause, or `unknown` in the place of one that nothing supports.

    The library is blamed only if the call, or one beside it, has passed somewhere. The user is blamed only for a broken
    rule, or on the word of a run that has ended otherwise than theirs.
    """
    known = tuple(run for run in runs if run.is_known)
    if found.kind in ("library", "unsupported"):
        is_supported = any(run.passed for run in known)
    elif found.kind == "usage":
        is_supported = breaks_a_rule or any(not run.same for run in known)
    else:
        is_supported = found.kind == "unknown" or bool(known)
    return Earned(found if is_supported else UNKNOWN, known)


def remark(note: Note, runs: Sequence[Observation]) -> Earned[Note] | None:
    """Any other sentence reports runs, which must all have come to an end."""
    if not runs or not all(run.is_known for run in runs):
        return None
    return Earned(note, tuple(runs))
