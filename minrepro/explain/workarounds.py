"""Tries variants as twins, and lists those that avoid the failure, each once.

A twin counts only if it helps both the reproducer and the op at its original size.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, replace

from minrepro.engine.oracle import Observation
from minrepro.explain import earned
from minrepro.explain.earned import Earned
from minrepro.explain.needs import Trial
from minrepro.model.masking import Mask
from minrepro.model.program import Program
from minrepro.model.report import Avoidance, Note
from minrepro.model.threads import Threads
from minrepro.model.variant import Variant

_SLOW_TRIAL_S = 1.0
_MAX_QUOTED = 160


@dataclass(frozen=True)
class Tried:
    """How a variant fared on the reproducer, and at the original size unless that was needless."""

    variant: Variant
    small: Observation
    large: Observation | None

    @property
    def runs(self) -> list[Observation]:
        return [self.small, self.large] if self.large else [self.small]

    @property
    def works(self) -> bool:
        return self.small.passed and self.large is not None and self.large.passed


def try_twin(
    variant: Variant, reduced: Program, original: Program, trial: Trial, threads: Threads, always_both: bool = False
) -> Tried:
    """Run both programs under a variant. The original is seldom needed, and starts early only if the other is slow."""
    running = threads.start(trial, variant.applied(reduced))
    is_slow = not wait([running], _SLOW_TRIAL_S).done
    early = threads.start(trial, variant.applied(original)) if is_slow else None
    small = running.result()
    if not always_both and (small.same or not small.is_known):
        return Tried(variant, small, None)
    large = early.result() if early else trial(variant.applied(original))
    return Tried(variant, small, large)


def _with_switch(pasted: Earned[Avoidance], twin: Tried) -> Earned[Avoidance] | None:
    way = pasted.statement
    code = f"{way.code}\n# or, for the whole run: {twin.variant.switch}"
    return earned.workaround(replace(way, code=code), [*pasted.runs, *twin.runs])


def avoidances(pasted: Mapping[str, Earned[Avoidance] | None], tried: Iterable[Tried]) -> tuple[Earned[Avoidance], ...]:
    """Return the changes with lines to paste, and then the other twins that work.

    `pasted` is by `Variant.key`, and holds None for a change that passes with a wrong result.
    """
    found = dict(pasted)
    for twin in (each for each in tried if each.works):
        variant = twin.variant
        if variant.key not in found:
            change = variant.switch or variant.context or variant.advice
            found[variant.key] = earned.workaround(
                Avoidance(f"{change} (result not compared)", "workaround"), twin.runs
            )
        elif (lines := pasted.get(variant.key)) and variant.switch is not None:
            found[variant.key] = _with_switch(lines, twin)
    return tuple(filter(None, found.values()))


def changed_errors(tried: Iterable[Tried], mask: Mask) -> Iterator[Earned[Note] | None]:
    """Yield a sentence on each other back end that only changes the error."""
    for each in tried:
        variant, large = each.variant, each.large
        if variant.is_same_call and large is not None and large.fails_differently:
            error = mask.title(large.summary)[:_MAX_QUOTED]
            note = Note(f"It fails {variant.name} too, with another error: {error}", "changes-error")
            yield earned.remark(note, [large])
