"""The files that maintainers ask for: cuDNN's own logs of the result, and what the framework can print about it."""

from __future__ import annotations

from dataclasses import replace

from minrepro.engine.programs import Programs
from minrepro.engine.trials import FULL_RUN_S, Trials
from minrepro.model.failure import Failure
from minrepro.model.messages import is_from_cudnn
from minrepro.model.program import Program
from minrepro.model.script import Script
from minrepro.trials.outcome import Isolation

_API_LOG = "cudnn_api.log"
_FRONTEND_LOG = "cudnn_frontend.log"
# cuDNN reads these at its first use in a process, so only a cold run will do.
LOG_VARIABLES = {
    "CUDNN_LOGLEVEL_DBG": "3",
    "CUDNN_LOGINFO_DBG": "1",
    "CUDNN_LOGDEST_DBG": _API_LOG,
    "CUDNN_FRONTEND_LOG_INFO": "1",
    "CUDNN_FRONTEND_LOG_FILE": _FRONTEND_LOG,
}


def _with_logging(script: Script) -> Script:
    source = f"import os\nos.environ.update({LOG_VARIABLES!r})\n{script.source}"
    return replace(script, source=source, env={**LOG_VARIABLES, **script.env}, writes=(_API_LOG, _FRONTEND_LOG))


def cudnn_logs(program: Program, failure: Failure, subject: Programs, trials: Trials) -> dict[str, str]:
    """Run a program that fails in cuDNN with its logging on, and return the logs by file name."""
    if not program.on_gpu or program.free_bytes is not None or not is_from_cudnn(failure.message):
        return {}
    script = _with_logging(subject.render(program))
    return trials.run(script, Isolation.COLD, FULL_RUN_S).written


def printed_files(program: Program, failure: Failure, subject: Programs, trials: Trials) -> dict[str, str]:
    """Run the framework's scripts that describe the program, and return their output by file name."""
    scripts = subject.framework.attachments(program, failure.phase)
    outcomes = {name: trials.run(script, Isolation.WARM) for name, script in scripts.items()}
    return {name: outcome.output for name, outcome in outcomes.items() if outcome.passed}
