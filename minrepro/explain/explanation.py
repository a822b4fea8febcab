"""Puts together what can be learnt about a verified Program."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minrepro.engine.oracle import Oracle
from minrepro.engine.programs import Programs
from minrepro.explain import notes
from minrepro.explain.attachments import cudnn_logs, printed_files
from minrepro.explain.cause import cause_of, own_kernel
from minrepro.explain.condition.infer import find_condition
from minrepro.explain.earlier import what_changed
from minrepro.explain.needs import find_needs, first_stage
from minrepro.explain.own_call import own_call
from minrepro.explain.remedies import local_workarounds
from minrepro.explain.speed import faster_spellings
from minrepro.explain.variables import variables_at_fault
from minrepro.explain.workarounds import as_notes, try_twin
from minrepro.frameworks.base import ProgramGuess
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Avoidance, Cause, Condition, Note, Report
from minrepro.symptoms.base import Opinions


@dataclass(frozen=True)
class Explanation:
    """What follows the script."""

    cause: Cause
    needs: tuple[Note, ...] = ()
    workarounds: tuple[Avoidance, ...] = ()
    findings: tuple[Note, ...] = ()
    files: tuple[tuple[str, str], ...] = ()
    is_about_op: bool = True  # False where any op would fail
    condition: Condition | None = None

    def added_to(self, report: Report) -> Report:
        if not self.is_about_op and report.failure is not None:
            report = replace(report, failure=replace(report.failure, op=None, phase=None))
        report = report.with_findings(*self.findings)
        report = report if report.cause == self.cause else report.with_cause(self.cause)
        return replace(report, needs=self.needs, workarounds=self.workarounds, condition=self.condition)


def explain(
    program: Program,
    first: ProgramGuess,
    recording: Recording,
    subject: Programs,
    oracle: Oracle[Program],
    known_cause: Cause | None = None,
) -> Explanation:
    """Test statements about `program`. `first` holds the failing op at its original size."""
    if known_cause is not None:  # the recording has told all, and no variant of the script would add to it
        return Explanation(known_cause)
    if oracle.symptom.is_timed:
        cause, faster = faster_spellings(first.program, subject.framework, oracle)
        return Explanation(cause, workarounds=faster)
    if program.world_size:
        return Explanation(oracle.symptom.cause(Opinions()))
    trials, framework, failure = oracle.trials, subject.framework, recording.failure
    threads, original = trials.threads, first.program
    files = [threads.start(make, program, failure, subject, trials) for make in (cudnn_logs, printed_files)]
    variables = threads.start(variables_at_fault, program, recording, framework, oracle)
    is_steady = oracle.evidence.runs == 1  # one pass of a flaky script would prove nothing
    needs = threads.start(find_needs, program, framework, oracle.observation, threads) if is_steady else None
    known = [each for each in subject.workarounds(program) if is_steady and each.apply(original) != original]
    tried = threads.map(lambda each: try_twin(each, program, original, oracle.observation, threads), known)
    workarounds, changed_errors = as_notes(known, tried, recording.mask)
    has_own_code = any(map(framework.holds_users_code, program.calls))
    if has_own_code:
        cause = own_kernel(failure)
    else:
        cause = variables.result() or cause_of(program, first, tried, subject, oracle)
        if cause.kind == "usage" and (change := what_changed(recording, framework)):
            cause = replace(cause, text=f"{cause.text} {change}")
    stage = first_stage(framework.stages(program), oracle.observation) if is_steady else ()
    findings = (
        *stage,
        *notes.about_own_code(has_own_code),
        *changed_errors,
        *notes.about_libraries(framework.libraries(program)),
    )
    attached = tuple(item for made in files for item in made.result().items())
    needed, is_about_op = needs.result() if needs else (), not variables.result()
    call = own_call(original, program, oracle) if is_about_op and not has_own_code else None
    # These are timed, so all else must have ended. A mistake in the call is to be put right, not avoided.
    local = local_workarounds(call, framework, oracle) if call and not cause.is_users else ()
    condition, doubts = find_condition(call, program, framework, oracle) if call else (None, [])
    ways = (*local, *map(Avoidance.of, workarounds))
    return Explanation(cause, needed, ways, (*findings, *doubts), attached, is_about_op, condition)
