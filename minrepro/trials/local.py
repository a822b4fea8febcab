"""Runs trials on this machine."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path

from minrepro.model.budget import Budget
from minrepro.model.script import Script
from minrepro.probe import layout
from minrepro.trials.cold import HeadStart, run_cold, with_written_files
from minrepro.trials.forks import ParentGone, Request
from minrepro.trials.limits import IMPORT_TIMEOUT_S, available_memory, usable_cpus
from minrepro.trials.outcome import Isolation, Outcome
from minrepro.trials.pool import WorkerPool

_MAX_JOBS = 12
_BYTES_PER_JOB = 1 << 30
_JOBS_WITH_ROOM_TO_SPARE = 8  # jobs are limited by free device memory
# Preallocation would leave no room for a second trial, and a compilation cache would hide what the compiler says.
SHARING = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "JAX_ENABLE_COMPILATION_CACHE": "false",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
}


def default_jobs() -> int:
    return min(usable_cpus(), max(available_memory() // _BYTES_PER_JOB, 2), _MAX_JOBS)


def trial_environment() -> dict[str, str]:
    """Ours, less what a Program may carry: the script must set what it needs by itself."""
    inherited = {name: value for name, value in os.environ.items() if not layout.is_behaviour_variable(name)}
    inherited.pop(layout.JOURNAL_VARIABLE, None)
    return {**inherited, **SHARING}


class LocalRunner:
    def __init__(
        self, python: str, scratch: Path, budget: Budget, jobs: int | None = None, device: str | None = None
    ) -> None:
        self.python = python
        self._scratch = scratch
        self._budget = budget
        self._env = trial_environment() | ({} if device is None else {"CUDA_VISIBLE_DEVICES": device})
        self._pool = WorkerPool(python, self._env, scratch)
        self._exclusive = threading.Lock()
        self._head_starts: list[HeadStart] = []
        self.set_jobs(jobs or default_jobs())

    def set_jobs(self, jobs: int) -> None:
        """Only while no trial runs. How many fit on a device is known once the user's script has left it."""
        self.jobs = jobs
        self._memory = int(available_memory() * 0.8) // min(jobs, 4)
        # On two cores, three verifying runs at once end sooner than two and then one.
        self._places = 3 if jobs == 2 else jobs
        self._slots = threading.Semaphore(self._places)

    @property
    def ready(self) -> int:
        ready = self._pool.ready()
        return self.jobs if ready is None else min(ready, self.jobs)

    def prepare(self, framework: str, env: Mapping[str, str], stock: int = 0) -> None:
        self._pool.parent(framework, env)
        if stock and self.jobs > 1:
            self._pool.keep_in_stock(framework, env, min(stock, self.jobs))

    def expect_cold_runs(self, framework: str, count: int, env: Mapping[str, str]) -> None:
        """Of scripts that set `env`. Their interpreters start now. Call it from a thread that outlives them."""
        missing = count - sum(started.suits(framework, env) for started in self._head_starts)
        if self.jobs > 1 and available_memory() > 2 * (len(self._head_starts) + missing) * _BYTES_PER_JOB:
            arguments = (self.python, framework, self._scratch, self._env, env)
            self._head_starts += [HeadStart(*arguments) for _ in range(missing)]

    def open_device_for_cold_runs(self) -> None:
        """The driver makes contexts in turns, so those that start together would wait for each other."""
        for started in list(self._head_starts) if self.jobs >= _JOBS_WITH_ROOM_TO_SPARE else ():
            started.open_device()

    def _free_device(self) -> None:
        self._pool.empty()
        if any(started.holds_device for started in self._head_starts):
            self._drop_head_starts()

    def _drop_head_starts(self) -> None:
        while self._head_starts:
            self._head_starts.pop().close()

    def _head_start(self, script: Script) -> HeadStart | None:
        for started in list(self._head_starts):
            with contextlib.suppress(ValueError):  # another trial took it
                if started.suits(script.framework, script.env):
                    self._head_starts.remove(started)
                    return started
        return None

    def run(self, script: Script, isolation: Isolation, timeout: float) -> Outcome:
        with self._turn(script.exclusive), tempfile.TemporaryDirectory(dir=self._scratch) as name:
            self._budget.check()
            folder, log = Path(name), Path(name, "output.log")
            log.touch()
            # With one job, the device may allow one context only.
            if script.exclusive or (self.jobs == 1 and isolation >= Isolation.FORK):
                self._free_device()
            if isolation is Isolation.COLD and (started := self._head_start(script)):
                return started.run(script, timeout, self._memory, self._budget)
            script.write_files(folder)
            if isolation is not Isolation.COLD:
                with contextlib.suppress(ParentGone):  # a cold run shows what is wrong with the import
                    return self._run_in_worker(script, isolation, folder, log, timeout)
            (folder / "repro.py").write_text(script.source, encoding="utf-8")
            timeout += IMPORT_TIMEOUT_S if isolation is not Isolation.COLD else 0
            outcome = run_cold([self.python, "repro.py"], folder, log, self._env, timeout, self._memory, self._budget)
            return with_written_files(outcome, script, folder)

    @contextlib.contextmanager
    def _turn(self, exclusive: bool) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            with self._exclusive:
                for _ in range(self._places if exclusive else 1):
                    held.enter_context(self._slots)
            yield

    def _run_in_worker(self, script: Script, isolation: Isolation, folder: Path, log: Path, timeout: float) -> Outcome:
        worker = self._pool.take(script, isolation < Isolation.FORK, self._budget)
        try:
            request = Request(script.source, folder, log, in_thread=isolation is Isolation.THREAD)
            return worker.run(request, timeout, self._memory, self._budget)
        finally:
            self._pool.give_back(script, worker, keep=self.jobs)

    def close(self) -> None:
        self._pool.close()
        self._drop_head_starts()
