"""Tries twins and workarounds. One counts only if it helps the reproducer and the op at its original size."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import wait
from dataclasses import dataclass

from minrepro.engine.oracle import Observation
from minrepro.explain.needs import Trial
from minrepro.frameworks.workarounds import Workaround
from minrepro.model.masking import Mask
from minrepro.model.program import Program
from minrepro.model.report import Note
from minrepro.model.threads import Threads
from minrepro.model.twin import Twin

_SLOW_TRIAL_S = 1.0


@dataclass(frozen=True)
class Tried:
    """How a twin fared on the reproducer, and at the original size unless that was needless."""

    twin: Twin[Program]
    small: Observation
    large: Observation | None

    @property
    def works(self) -> bool:
        return self.small.passed and self.large is not None and self.large.passed


def try_twin(
    twin: Twin[Program], reduced: Program, original: Program, trial: Trial, threads: Threads, always_both: bool = False
) -> Tried:
    """The original is seldom needed, so it starts early only if the reproducer is slow."""
    first = threads.start(trial, twin.apply(reduced))
    second = None if wait([first], _SLOW_TRIAL_S).done else threads.start(trial, twin.apply(original))
    if not always_both and (first.result().same or not first.result().is_known):
        return Tried(twin, first.result(), None)
    return Tried(twin, first.result(), second.result() if second else trial(twin.apply(original)))


def as_notes(
    workarounds: Iterable[Workaround], tried: Iterable[Tried], mask: Mask
) -> tuple[tuple[Note, ...], tuple[Note, ...]]:
    """Return the workarounds that work, and the other back ends that only change the error."""
    working, changing = [], []
    for workaround, each in zip(workarounds, tried):
        if each.works:
            working.append(Note(workaround.text, "workaround"))
        elif (
            workaround.is_same_call
            and each.large
            and each.large.is_known
            and not (each.large.same or each.large.passed)
        ):
            text = f"{workaround.text} only changes the error, to: {mask.title(each.large.summary)[:160]}"
            changing.append(Note(text, "changes-error"))
    return tuple(working), tuple(changing)
