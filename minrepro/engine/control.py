"""control.py: the delivered script with one named change, and verified to pass."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from minrepro.engine.deliver import Wrapping
from minrepro.engine.oracle import Observation, Oracle
from minrepro.engine.programs import Programs
from minrepro.engine.trials import FULL_RUN_S, Trials
from minrepro.model.program import Program
from minrepro.model.script import Script
from minrepro.reduce.source.changes import changes_for, one_less
from minrepro.reduce.source.polish import polished
from minrepro.symptoms.base import Symptom
from minrepro.trials.outcome import Isolation

_MOST_EDITS = 6  # of a rebuilt script's text


@dataclass(frozen=True)
class ControlScript:
    """A script that differs from the result in one way."""

    change: str  # completes "It passes ..."
    script: Script
    run: Observation | None = None  # once its very bytes have passed


def controls_of_program(case: Program, oracle: Oracle[Program]) -> Iterator[ControlScript]:
    """Yield the twins under which a Program passes, and then changes to its text."""
    subject = oracle.subject
    devices = subject.other_devices(case) if isinstance(subject, Programs) else []
    # A script that compares a device with the CPU would there compare the CPU with itself.
    trivial = {each.name for each in devices if each not in oracle.symptom.second_opinions(devices)}
    for name, twin in subject.twins(case).items():
        if name not in trivial and oracle.observation(twin(case)).passed:
            yield ControlScript(name, subject.present(twin(case)))
    if not oracle.symptom.has_plain_call or case.world_size:
        return
    script = subject.present(case)
    for change in [*one_less(script.source), *changes_for(script.source, ())][:_MOST_EDITS]:
        if changed := change.applied(script.source):
            yield ControlScript(change.name, replace(script, source=polished(changed)))


def first_that_passes(
    candidates: Iterable[ControlScript], symptom: Symptom, wrapping: Wrapping, trials: Trials, isolation: Isolation
) -> ControlScript | None:
    """Return the first candidate whose very bytes, with their header, pass in a process of their own."""
    for candidate in candidates:
        shipped = wrapping.as_control(candidate.script, candidate.change)
        outcome = trials.run(shipped, isolation, FULL_RUN_S)
        if outcome.passed and not symptom.shown_by(outcome):
            return replace(candidate, script=shipped, run=Observation.of(outcome))
    return None
