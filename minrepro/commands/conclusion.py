"""From a first failing case to a report and a script. Programs and source share this."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

from minrepro.commands.session import Session
from minrepro.engine.control import ControlScript
from minrepro.engine.deliver import Wrapping
from minrepro.engine.find import Found
from minrepro.engine.minimize import Minimized, minimize
from minrepro.engine.oracle import Oracle
from minrepro.explain import notes
from minrepro.model.guess import Guess
from minrepro.model.report import Control, Report
from minrepro.model.script import Script

T = TypeVar("T")
_SAVE_INTERVAL_S = 1.0


@dataclass(frozen=True)
class Conclusion:
    """What is to be written."""

    report: Report
    script: Script | None = None


def minimize_in_folder(
    found: Found[T], oracle: Oracle[T], wrapping: Wrapping, session: Session, store: Callable[[Guess[T]], None]
) -> Minimized[T]:
    """Minimize, with the best script on disk all the while. `store` saves what it takes to resume from a case."""
    subject = oracle.subject
    stored_at = 0.0
    latest = found.guess

    def save(case: T) -> None:
        nonlocal latest, stored_at
        script = subject.render(case)
        latest = replace(found.guess, program=case)
        session.progress.size(subject.measure(case))
        session.folder.write_draft(wrapping.wrapped(script, oracle.title(case)))
        is_due = time.monotonic() > stored_at + _SAVE_INTERVAL_S
        if is_due and not script.files:  # values may be hundreds of megabytes
            stored_at = time.monotonic()
            store(latest)

    minimized = minimize(found, oracle, wrapping, save)
    delivers_files = minimized.delivered and minimized.delivered.script.files
    if minimized.stopped or not delivers_files:
        store(latest)
    return minimized


def conclusion_of(minimized: Minimized[T], known: Report, wrapping: Wrapping, session: Session) -> Conclusion:
    """Add to what is `known` the verdict of the gate. Nothing else says `reproduced`."""
    case = minimized.case
    delivered = minimized.delivered
    oracle = minimized.oracle
    failure = oracle.symptom.failure
    plain = oracle.subject.present(case)
    is_verified = delivered is not None and delivered.holds
    report = replace(
        known,
        verdict="reproduced" if is_verified else "not-reproduced",
        failure=oracle.subject.placed(case, failure),
        reduced=oracle.subject.measure(case),
        passes=minimized.passes,
        stopped=minimized.stopped,
    )
    if delivered is not None:
        findings = notes.about_runs(delivered.verified, failure, wrapping.changes_code(plain))
        report = replace(report, verified=delivered.verified).with_findings(*findings)
    if minimized.stopped:
        resume = session.folder.resumable_path
        note = notes.stopped_early(minimized.stopped, resume, has_script=True, is_verified=is_verified)
        report = report.with_findings(note)
    if delivered is not None and is_verified:
        return Conclusion(report, delivered.script)
    return Conclusion(report, wrapping.wrapped(plain, oracle.title(case)))


def with_control(report: Report, control: ControlScript | None, session: Session) -> Report:
    """Write control.py, and name its change in the report."""
    if control is None:
        return report
    session.folder.write_control(control.script)
    return replace(report, control=Control(control.change))


def stopped_before_a_script(known: Report, session: Session) -> Conclusion:
    reason = session.budget.stopped or "interrupted"
    note = notes.stopped_early(reason, session.folder.resumable_path)
    return Conclusion(replace(known, stopped=reason).with_findings(note))
