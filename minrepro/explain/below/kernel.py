"""Names the GPU kernel and cuDNN's engine, from cuDNN's own logs of the script and from a profile of it."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from dataclasses import replace

from minrepro.engine.trials import FULL_RUN_S
from minrepro.explain.below.subject import Addition, Verified, is_one_op, plain_and_awaited
from minrepro.frameworks.base import KERNEL_PREFIX
from minrepro.frameworks.families import is_heavy
from minrepro.logs.kernels import engines_in, kernel_in, library_of, short_name
from minrepro.model.program import Program
from minrepro.model.report import Kernel, Note
from minrepro.model.script import Script
from minrepro.trials.outcome import Isolation, Outcome

API_LOG = "cudnn_api.log"
FRONTEND_LOG = "cudnn_frontend.log"
# cuDNN reads these at its first use in a process, so only a cold run will do.
LOG_VARIABLES = {
    "CUDNN_LOGLEVEL_DBG": "3",
    "CUDNN_LOGINFO_DBG": "1",
    "CUDNN_LOGDEST_DBG": API_LOG,
    "CUDNN_FRONTEND_LOG_INFO": "1",
    "CUDNN_FRONTEND_LOG_FILE": FRONTEND_LOG,
}
_IS_OF_AN_OP = re.compile(r"cudnnBackend|cudnn[A-Za-z]*(Forward|Backward)|cudnnCTC|\[cudnn_frontend\]")
_ONLY_PREPARES = re.compile(
    r"nchwToNhwc|nhwcToNchw|[Tt]ransform|Memset|Memcpy|workspace|convert|Fill|distribution_|wrapped_"
)
_PASS_OF_KERNEL = {"wgrad": "ConvBwdFilter", "dgrad": "ConvBwdData"}


def frontend_log_level(program: Program) -> str:
    """Return the level for cuDNN's frontend log. Level 1 also reads tensors back, which a graph's capture forbids."""
    captures_a_graph = any(region.kind == "cuda_graph" or region.get("mode") for region in program.regions)
    return "10" if captures_a_graph else "1"


def _with_logging(script: Script, program: Program) -> Script:
    variables = {**LOG_VARIABLES, "CUDNN_FRONTEND_LOG_INFO": frontend_log_level(program)}
    source = f"import os\nos.environ.update({variables!r})\n{script.source}"
    return replace(script, source=source, env={**variables, **script.env}, writes=(API_LOG, FRONTEND_LOG))


def _longest_kernel(outcome: Outcome, of_gradient: bool) -> str | None:
    """Return the kernel that does the op's work. Those that make its inputs, or change their layout, are left out."""
    lines = (line for line in outcome.output.splitlines() if line.startswith(KERNEL_PREFIX))
    launches = [json.loads(line.removeprefix(KERNEL_PREFIX)) for line in lines]
    in_phase = [(seconds, name) for seconds, name, is_backward in launches if is_backward in (of_gradient, None)]
    times: dict[str, float] = defaultdict(float)
    for seconds, name in in_phase:
        if not _ONLY_PREPARES.search(name):
            times[short_name(name)] += seconds
    of_libraries = [name for name in times if library_of(name) in ("cuDNN", "cuBLAS")]
    longest = max(of_libraries or times, key=times.__getitem__, default=None)
    return None if longest == "kernel" else longest  # a template of that name is told only by its arguments


def _engine_of(name: str | None, logs: str, of_gradient: bool) -> str | None:
    """Return the engine of the pass that a kernel belongs to, where that can be told."""
    engines = {op: number for op, number in engines_in(logs).items() if op.startswith("ConvBwd") == of_gradient}
    named = [op for word, op in _PASS_OF_KERNEL.items() if word in (name or "") and op in engines]
    passes = named or list(engines)
    return f"{passes[0]}_eng{engines[passes[0]]}" if len(passes) == 1 else None


def _of_a_call_that_returns(known: Kernel, name: str | None, logs: str, of_gradient: bool) -> Kernel:
    """The reasons in its log are those of engines that were passed over, and say nothing about the one that ran."""
    engine = _engine_of(name, logs, of_gradient) if engines_in(logs) else known.engine
    library = (library_of(name) if name else None) or ("cuDNN" if engine else None)
    return Kernel(name, "cuDNN" if engine and library == "cuBLAS" else library, engine)


def name_kernel(case: Verified) -> Addition:
    program, framework = plain_and_awaited(case.reduced), case.framework
    if not program.on_gpu or program.free_bytes is not None or program.world_size:
        return Addition()
    is_users = case.report.cause is not None and case.report.cause.is_users
    if is_users and not any(map(is_heavy, program.calls)):
        return Addition()
    # A call that fails may not launch its kernel at all, and the profile would then show only innocent ones.
    returns = case.oracle.symptom.checks_values
    is_profiled = returns and is_one_op(program) and not framework.builds_kernels(program)
    script = framework.render(program, framework.profiled_lines if is_profiled else None)
    outcome = case.oracle.trials.run(_with_logging(script, program), Isolation.COLD, FULL_RUN_S)
    files = outcome.written if any(map(_IS_OF_AN_OP.search, outcome.written.values())) else {}
    logs = "\n".join(files.values())
    kernel = kernel_in(logs) or Kernel()
    if returns:
        name = _longest_kernel(outcome, program.ends_in_gradient)
        kernel = _of_a_call_that_returns(kernel, name, logs, program.ends_in_gradient) if is_profiled else Kernel()
    elif not is_one_op(program) and kernel.reason is None:  # the engine that ran last may be an innocent one
        kernel = Kernel()
    attached = [Note(f"cuDNN's logs of the script: {', '.join(files)}", "attached")] if files else []
    return Addition(kernel if kernel != Kernel() else None, findings=tuple(attached), files=files)
