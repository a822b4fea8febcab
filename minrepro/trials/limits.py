"""Time and memory limits of a running trial."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path
from typing import Literal

import psutil

from minrepro.model.budget import Budget
from minrepro.trials import cgroups
from minrepro.trials.activity import Activity, family_of

POLL_S = 0.05
_FAMILY_LOOK_S = 0.5  # to list a trial's processes is to read all of the machine's
IMPORT_TIMEOUT_S = 300.0  # a first import from a network file system can take minutes
BYTES_PER_JOB = 1 << 30
_MAX_JOBS = 12
_OUTPUT_BYTES = 2 << 20
_LOG_LIMIT_BYTES = 256 << 20


def usable_cpus() -> int:
    """A container may see every CPU of its host, and be allowed the time of two."""
    return min([len(os.sched_getaffinity(0)), *cgroups.cpu_limits()])


def available_memory() -> int:
    """Return bytes that this machine, and the control groups that we run in, can still give."""
    return min([psutil.virtual_memory().available, *cgroups.memory_left()])


def default_jobs() -> int:
    return min(usable_cpus(), max(available_memory() // BYTES_PER_JOB, 2), _MAX_JOBS)


def _private_bytes(processes: list[psutil.Process]) -> int:
    """Return the memory of the largest of the processes. A sum would count twice what a fork has inherited."""
    largest = 0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            memory = process.memory_info()
            largest = max(largest, memory.rss - memory.shared)
    return largest


def kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def supervise(
    pid: int,
    finished: Callable[[float], bool],
    log: Path,
    timeout: float,
    memory: int,
    budget: Budget,
    hangs_after: float | None = None,
) -> Literal["time", "memory", "rest"] | None:
    """Wait for `finished`, or say which limit was passed. Memory is polled: CUDA cannot start under an rlimit."""
    deadline, activity = time.monotonic() + timeout + (hangs_after or 0), Activity(pid)
    family: list[psutil.Process] = []
    next_look = 0.0
    while not finished(POLL_S):
        budget.check()
        if time.monotonic() > next_look:
            family = family_of(pid)
            next_look = time.monotonic() + _FAMILY_LOOK_S
        if time.monotonic() > deadline:
            return "time"
        if hangs_after is not None and activity.idle_seconds() >= hangs_after:
            return "rest"
        if _private_bytes(family) > memory or log.stat().st_size > _LOG_LIMIT_BYTES:
            return "memory"
    return None


def read_output(log: Path) -> str:
    """Return the start and the end of a log. The error comes first in a module dump, and last in a long log."""
    with log.open("rb") as file:
        head = file.read(_OUTPUT_BYTES)
        file.seek(max(file.tell(), log.stat().st_size - _OUTPUT_BYTES))
        return (head + file.read()).decode(errors="replace")
