"""What can be learnt about a verified script that is the user's own code."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from minrepro.engine.control import ControlScript
from minrepro.engine.oracle import Observation
from minrepro.engine.sources import Sources
from minrepro.explain import earned
from minrepro.explain.cause import runs_of_the_script
from minrepro.explain.earned import Earned
from minrepro.explain.explanation import Explanation
from minrepro.model.report import Avoidance, Cause
from minrepro.model.threads import Threads
from minrepro.reduce.source.changes import Change, one_less
from minrepro.reduce.source.subject import Source
from minrepro.symptoms.base import Symptom
from minrepro.symptoms.opinions import UNKNOWN, Opinions

_MOST_TRIED = 6


def _control_first(case: Source, subject: Sources) -> list[Change]:
    others = [change for change in subject.changes(case) if not subject.control or change.name != subject.control.name]
    return [*filter(None, [subject.control]), *others]


def controls_of_source(case: Source, subject: Sources) -> Iterator[ControlScript]:
    """Yield the script under the change that has guarded its reduction, and then under others."""
    for change in [*_control_first(case, subject), *one_less(case.text)]:
        if subject.outcome_if_passing(case, change) and (changed := subject.changed(case, change)):
            yield ControlScript(change.name, subject.present(changed))


def _cause(symptom: Symptom, change: str | None) -> Cause:
    """Blame the user only on evidence. That a script passes with a change does not show its code to be wrong."""
    cause = symptom.cause(Opinions(passes_changed=change))
    if not cause.is_users and cause != UNKNOWN:
        return cause
    return Cause("unknown", f"It passes {change}, which does not show whose fault it is.") if change else UNKNOWN


def _passing_runs(cases: Sequence[Source], change: Change, subject: Sources) -> list[Observation]:
    """Return the runs of these cases under a change, or none unless they all pass."""
    runs = []
    for case in cases:
        outcome = subject.outcome_if_passing(case, change)
        if outcome is None:
            return []
        runs.append(Observation.of(outcome))
    return runs


def explain_source(
    case: Source, control: ControlScript | None, subject: Sources, symptom: Symptom, threads: Threads
) -> Explanation:
    """Return the cause, and each change that helps both the result and the slice at the user's own sizes."""

    def as_workaround(change: Change) -> Earned[Avoidance] | None:
        runs = _passing_runs([case, subject.start] if subject.start else [case], change, subject)
        return earned.workaround(Avoidance(f"the same code {change.name}", "workaround", change.code), runs)

    changes = [change for change in _control_first(case, subject) if change.is_workaround][:_MOST_TRIED]
    ways = threads.map(as_workaround, changes if symptom.has_control_in_source else [])
    runs = runs_of_the_script(symptom)
    if control is not None and control.run is not None:
        runs.append(control.run)
    cause = earned.cause(_cause(symptom, control.change if control else None), runs)
    return Explanation(cause, workarounds=tuple(filter(None, ways)))
