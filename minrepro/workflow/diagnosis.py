"""What is learnt about a reduced Program: its needs, its workarounds, its likely cause, and files to attach."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from minrepro.diagnose.cause import Opinions, find_cause
from minrepro.diagnose.cudnn_logs import with_logging
from minrepro.diagnose.needs import find_needs
from minrepro.diagnose.workarounds import find_workarounds
from minrepro.frameworks.switches import switches
from minrepro.model.messages import is_from_cudnn
from minrepro.model.program import Program
from minrepro.model.report import Note
from minrepro.report import explain
from minrepro.trials.outcome import Isolation
from minrepro.workflow.oracle import Lab, TrialOracle
from minrepro.workflow.overrun import OverrunOracle

_LOGGED_RUN_S = 60.0
_JOBS_TO_SPARE_ONE = 4


@dataclass(frozen=True)
class Diagnosis:
    needs: tuple[Note, ...]
    workarounds: tuple[Note, ...]
    findings: tuple[Note, ...]
    files: dict[str, str]


def _cudnn_logs(lab: Lab, program: Program) -> dict[str, str]:
    if not program.on_gpu or program.free_bytes is not None or not is_from_cudnn(lab.failure.message):
        return {}
    return lab.run(with_logging(lab.framework.render(program)), Isolation.COLD, _LOGGED_RUN_S).written


def _attachments(lab: Lab, program: Program) -> dict[str, str]:
    scripts = lab.framework.attachments(program, lab.failure.phase)
    outcomes = {name: lab.run(script, Isolation.WARM) for name, script in scripts.items()}
    return {name: outcome.output for name, outcome in outcomes.items() if outcome.passed}


def start_slow_trials(lab: Lab, first: Program) -> None:
    """Those of the diagnosis that do not depend on the result, where there are jobs to spare."""
    if lab.runner.jobs >= _JOBS_TO_SPARE_ONE and first.free_bytes is None:
        for switch in switches(lab.framework.name, first, lab.failure.phase):
            if switch.is_slow and (switched := switch.apply(first)) != first:
                lab.anticipate(switched)


def diagnose(oracle: TrialOracle, program: Program, first: Program) -> Diagnosis:
    """`first` is the failing op at its original size."""
    lab, trial = oracle.lab, oracle.verdict
    failure, framework = lab.failure, lab.framework
    with ThreadPoolExecutor(5) as pool:
        logs = pool.submit(_cudnn_logs, lab, program)
        attachments = pool.submit(_attachments, lab, program)
        shapes, cpu = pool.submit(lab.passes_shape_only, program), pool.submit(lab.passes_on_cpu, program)
        needs = pool.submit(find_needs, program, framework, trial)
        workarounds, findings = find_workarounds(
            switches(framework.name, program, failure.phase), program, first, trial
        )
    findings += explain.about_libraries(libraries := framework.libraries(program))
    if isinstance(oracle, OverrunOracle):
        findings += (
            Note("The signal changes with the state of the heap: the call writes outside its buffers.", "cause"),
        )
    if failure.kind == "nan":
        findings += explain.about_nan(cpu.result(), program.on_gpu)
    elif failure.kind in ("exception", "signal") and not libraries and program.free_bytes is None:
        at_first = lab.passes_on_cpu(first) if cpu.result() is False else None
        findings += find_cause(failure, Opinions(shapes.result(), cpu.result(), at_first))
    return Diagnosis(needs.result(), workarounds, findings, {**attachments.result(), **logs.result()})
