"""Puts together what can be learnt about a verified Program."""

from __future__ import annotations

from dataclasses import dataclass, replace

from minrepro.engine.oracle import Oracle
from minrepro.engine.programs import Programs
from minrepro.explain import notes
from minrepro.explain.attachments import cudnn_logs, printed_files
from minrepro.explain.needs import find_needs
from minrepro.explain.variables import variables_at_fault
from minrepro.explain.workarounds import find_workarounds
from minrepro.frameworks.workarounds import in_float32
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Report
from minrepro.symptoms.base import Opinions


@dataclass(frozen=True)
class Explanation:
    """What follows the script."""

    needs: tuple[Note, ...] = ()
    workarounds: tuple[Note, ...] = ()
    findings: tuple[Note, ...] = ()
    files: tuple[tuple[str, str], ...] = ()
    is_about_op: bool = True  # False where any op would fail

    def added_to(self, report: Report) -> Report:
        if not self.is_about_op and report.failure is not None:
            report = replace(report, failure=replace(report.failure, op=None, phase=None))
        return replace(report.with_findings(*self.findings), needs=self.needs, workarounds=self.workarounds)


def _cause(program: Program, first: Program, subject: Programs, oracle: Oracle[Program]) -> tuple[Note, ...]:
    """No other run has a vote on another library's kernel, or on a shortage of memory."""
    if libraries := subject.framework.libraries(program):
        return notes.about_libraries(libraries)
    if program.free_bytes is not None:
        return ()
    shapes = oracle.trials.threads.start(subject.passes_shape_only, program)
    cpu = subject.passes_on_cpu(program)
    at_first = subject.passes_on_cpu(first) if cpu is False and oracle.symptom.ends_run else None
    return oracle.symptom.cause(Opinions(program.on_gpu, shapes.result(), cpu, at_first))


def explain(
    program: Program, first: Program, recording: Recording, subject: Programs, oracle: Oracle[Program]
) -> Explanation:
    """Test statements about `program`. `first` is the failing op at its original size."""
    trials, framework, failure = oracle.trials, subject.framework, recording.failure
    start = trials.threads.start
    files = [start(make, program, failure, subject, trials) for make in (cudnn_logs, printed_files)]
    cause = start(_cause, program, first, subject, oracle)
    variables = start(variables_at_fault, program, recording, framework, oracle)
    needs: tuple[Note, ...] = ()
    workarounds: tuple[Note, ...] = ()
    changed_errors: tuple[Note, ...] = ()
    if oracle.evidence.runs == 1:  # one pass of a flaky script would prove nothing
        finding_needs = start(find_needs, program, framework, oracle.observation, trials.threads)
        known = (*framework.workarounds(program, failure.phase), *in_float32(program))
        workarounds, changed_errors = find_workarounds(known, program, first, oracle.observation, trials.threads)
        needs = finding_needs.result()
    attached = tuple(item for made in files for item in made.result().items())
    findings = (*changed_errors, *(variables.result() or cause.result()))
    return Explanation(needs, workarounds, findings, attached, is_about_op=not variables.result())
