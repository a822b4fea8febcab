"""Tries the known workarounds. One counts only if it helps the reproducer and the op at its original size."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from concurrent.futures import wait

from minrepro.engine.oracle import Observation
from minrepro.explain.needs import Trial
from minrepro.frameworks.workarounds import Workaround
from minrepro.model.program import Program
from minrepro.model.report import Note
from minrepro.model.threads import Threads

_SLOW_TRIAL_S = 1.0


def _observations(small: Program, large: Program, trial: Trial, threads: Threads) -> Iterator[Observation]:
    """The second is seldom needed, so it starts early only if the first is slow."""
    first = threads.start(trial, small)
    second = None if wait([first], _SLOW_TRIAL_S).done else threads.start(trial, large)
    yield first.result()
    yield second.result() if second else trial(large)


def _judge(workaround: Workaround, reduced: Program, original: Program, trial: Trial, threads: Threads) -> Note | None:
    small, large = workaround.apply(reduced), workaround.apply(original)
    if small == reduced or large == original:
        return None
    for seen, where in zip(_observations(small, large, trial, threads), ("", " at the original size")):
        if seen.same or not seen.is_known:
            return None
        if not seen.passed:
            return Note(f"{workaround.text} only changes the error{where}, to: {seen.summary[:160]}", "changes-error")
    return Note(workaround.text, "workaround")


def find_workarounds(
    known: Iterable[Workaround], reduced: Program, original: Program, trial: Trial, threads: Threads
) -> tuple[tuple[Note, ...], tuple[Note, ...]]:
    """Return the workarounds that work, and those that only change the error."""
    notes = [note for note in threads.map(lambda each: _judge(each, reduced, original, trial, threads), known) if note]
    working = tuple(note for note in notes if note.kind == "workaround")
    return working, tuple(note for note in notes if note not in working)
