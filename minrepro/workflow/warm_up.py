"""What the reduction will need, started while the user's script still runs or exits."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from minrepro.capture.command import find_python
from minrepro.capture.process import Process
from minrepro.diagnose.cudnn_logs import LOG_VARIABLES
from minrepro.diagnose.gpus import all_gpus, visible
from minrepro.frameworks import framework_named
from minrepro.frameworks.base import Framework
from minrepro.model.failure import Failure
from minrepro.model.messages import is_from_cudnn, is_out_of_memory, is_sticky
from minrepro.trials.local import LocalRunner
from minrepro.workflow.options import Options
from minrepro.workflow.session import Session
from minrepro.workflow.settle import COLD_RUNS

_STOCK_TO_COMPILE = 8
_STOCK_TO_USE_UP = 9  # about as many as open before the first trial
_AMPLE_MIB_PER_WORKER = 1024


def python_of(process: Process, options: Options) -> str:
    return find_python(options.python) if options.python else str(process.description["python"])


def stock_for(framework: Framework, failure: Failure) -> int:
    """Opening a GPU takes up to a second, which matters where many workers are used up or used at once."""
    if failure.kind == "match":  # the line may be printed as the device opens
        return 0
    if framework.compiles_each_trial:
        return _STOCK_TO_COMPILE
    return _STOCK_TO_USE_UP if failure.kind == "signal" or is_sticky(failure.message) else 0


def _local_runner(session: Session, process: Process) -> LocalRunner | None:
    options = session.options
    is_local = process.description["frameworks"] and not (options.source or options.ray or options.devices)
    return session.runner(python_of(process, options)) if is_local else None


def _errors_of(process: Process) -> list[str]:
    return [link["message"] for link in process.ending.get("chain", ())]


def expect_cold_runs(session: Session, process: Process, messages: Iterable[str]) -> None:
    """Those that verify the result, and one more for the logs of a cuDNN error."""
    if runner := _local_runner(session, process):
        framework = process.description["frameworks"][-1]
        runner.expect_cold_runs(framework, COLD_RUNS, {})
        if "gpu" in process.description["environment"] and any(map(is_from_cudnn, messages)):
            runner.expect_cold_runs(framework, 1, LOG_VARIABLES)


def _is_our_child(process: Process) -> bool:
    with contextlib.suppress(OSError):
        return f"\nPPid:\t{os.getpid()}\n" in Path(f"/proc/{process.description['pid']}/status").read_text()
    return False


def _stock_while_exiting(process: Process) -> int:
    """Only where the job is over, and the memory that the workers take can matter to no one."""
    description, errors = process.description, _errors_of(process)
    on_first_gpu = "gpu" in description["environment"] and not description["environment"].get("gpu_index")
    if not on_first_gpu or not errors or any(map(is_out_of_memory, errors)) or not _is_our_child(process):
        return 0
    framework = framework_named(description["frameworks"][-1])
    stock = max(stock_for(framework, Failure("exception", "", message)) for message in errors)
    gpu = next(iter(visible(all_gpus())), None) if stock else None
    if gpu is None or gpu.faults or gpu.is_exclusive:
        return 0
    return stock if gpu.total_mib - gpu.used_mib > stock * _AMPLE_MIB_PER_WORKER else 0


class WarmUp:
    """Follows the first process that imports a framework."""

    def __init__(self, session: Session, journal: Path) -> None:
        self._session = session
        self._journal = journal
        self._folder: Path | None = None
        self._stock: int | None = None  # known once that process has failed

    def poll(self) -> None:
        if self._folder is None:
            self._start_fork_parent()
        elif (process := Process(self._folder)).ending:  # an interpreter takes about a second to exit
            if self._stock is None:
                expect_cold_runs(self._session, process, _errors_of(process))
                self._stock = _stock_while_exiting(process)
            if self._stock and (runner := _local_runner(self._session, process)):
                runner.prepare(process.description["frameworks"][-1], process.description["env"], self._stock)

    def _start_fork_parent(self) -> None:
        """It only imports, and so takes no device memory."""
        for process in [] if self._session.options.ray else Process.all_in(self._journal):
            if frameworks := process.description["frameworks"]:
                runner = self._session.runner(python_of(process, self._session.options))
                runner.prepare(frameworks[0], process.description["env"])
                framework_named(frameworks[0])  # imports our code for it now, and not after the failure
                self._folder = process.folder
                return
