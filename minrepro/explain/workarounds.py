"""Tries variants as twins, and lists those that avoid the failure, each once.

A twin counts only if it helps both the reproducer and the op at its original size.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from concurrent.futures import wait
from dataclasses import dataclass, replace

from minrepro.engine.oracle import Observation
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


def avoidances(pasted: Mapping[str, Avoidance], tried: Iterable[Tried]) -> tuple[Avoidance, ...]:
    """Return the changes with lines to paste, and then the other twins that work. `pasted` is by `Variant.key`."""
    found = dict(pasted)
    for variant in (each.variant for each in tried if each.works):
        if variant.key not in found:
            change = variant.switch or variant.context or variant.advice
            found[variant.key] = Avoidance(f"{change} (result not compared)", "workaround")
        elif variant.key in pasted and variant.switch is not None:
            way = found[variant.key]
            found[variant.key] = replace(way, code=f"{way.code}\n# or, for the whole run: {variant.switch}")
    return tuple(found.values())


def changed_errors(tried: Iterable[Tried], mask: Mask) -> tuple[Note, ...]:
    """Return a sentence on each other back end that only changes the error."""
    notes = []
    for each in tried:
        variant, large = each.variant, each.large
        if variant.is_same_call and large is not None and large.fails_differently:
            error = mask.title(large.summary)[:_MAX_QUOTED]
            change = variant.switch or variant.context or variant.advice
            notes.append(Note(f"{change} only changes the error, to: {error}", "changes-error"))
    return tuple(notes)
