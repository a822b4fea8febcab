"""Runs trials on this machine."""

from __future__ import annotations

import contextlib
import os
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from minrepro.model.budget import Budget
from minrepro.model.script import Script
from minrepro.probe.layout import SCRIPT_NAME
from minrepro.probe.protocol import ServerOptions, TrialRequest
from minrepro.trials.cold import FreshProcess, with_written_files
from minrepro.trials.environment import SHARING, recipient_environment
from minrepro.trials.forks import ForkParent, ParentGone
from minrepro.trials.limits import IMPORT_TIMEOUT_S, available_memory, default_jobs
from minrepro.trials.outcome import Isolation, Outcome
from minrepro.trials.places import Place
from minrepro.trials.pool import ParentKey, WorkerPool
from minrepro.trials.prestart import Hint, Prestart

_MEMORY_SHARE = 0.8  # of what is available, for all trials together
_LARGE_TRIALS_AT_ONCE = 4  # more jobs than this seldom all hold large tensors
_USUAL_IMPORT_S = 60.0  # for a script that no fork may run


class LocalRunner:
    """Runs trials in one interpreter, on one device. Use it only from threads that outlive it."""

    def __init__(self, python: str, place: Place, jobs: int | None = None, device: str | None = None) -> None:
        self._python = python
        self._place = place
        self._fresh_env = {**recipient_environment(), **place.env}
        if device is not None:
            self._fresh_env["CUDA_VISIBLE_DEVICES"] = device
        self._worker_env = {**self._fresh_env, **SHARING}
        self._pool = WorkerPool(self._start_parent)
        self._prestart = Prestart(python, place.root, self._fresh_env, self._pool)
        self._exclusive = threading.Lock()
        self._preallocating = threading.Lock()
        self.set_jobs(jobs or default_jobs())

    def set_jobs(self, jobs: int) -> None:
        """Call this only while no trial runs. How many fit on a device is known once the user's script has left it."""
        self.jobs = jobs
        self._memory = int(available_memory() * _MEMORY_SHARE) // min(jobs, _LARGE_TRIALS_AT_ONCE)
        # On two cores, three verifying runs at once end sooner than two and then one.
        self._slot_count = 3 if jobs == 2 else jobs
        self._slots = threading.Semaphore(self._slot_count)

    @property
    def ready(self) -> int:
        ready = self._pool.ready()
        return self.jobs if ready is None else min(ready, self.jobs)

    def expect(self, hint: Hint) -> None:
        self._prestart.follow(hint, self.jobs)

    def _start_parent(self, key: ParentKey) -> ForkParent:
        is_generated = self._place.runs_generated_scripts
        options = ServerOptions(
            control=-1,
            controller=os.getpid() if is_generated else None,
            framework=key.framework if is_generated else None,
            preload=list(key.preload),
        )
        env = {**self._worker_env, **dict(key.variables)}
        return ForkParent(self._place.interpreter(self._python), options, env, self._place.root)

    def run(self, script: Script, isolation: Isolation, timeout: float, budget: Budget) -> Outcome:
        with (
            self._turn(script, isolation),
            tempfile.TemporaryDirectory(dir=self._place.root, ignore_cleanup_errors=True) as name,
        ):
            budget.check()
            # With one job, the device may allow one context only.
            if script.exclusive or (self.jobs == 1 and isolation >= Isolation.FORK):
                self._pool.empty()
                self._prestart.free_device()
            if isolation is Isolation.COLD and (started := self._prestart.take(script)):
                return started.run(script, timeout, self._memory, budget)
            trial = Path(name)
            folder, log = self._place.folder_for(script, trial), trial / "output.log"
            log.touch()
            script.write(folder)
            if isolation is Isolation.COLD:
                return self._run_fresh(script, self._fresh_env, folder, log, timeout, budget)
            if script.preload is None:
                return self._run_fresh(script, self._worker_env, folder, log, timeout + _USUAL_IMPORT_S, budget)
            try:
                return self._run_in_worker(script, isolation, folder, log, timeout, budget)
            except ParentGone:  # a fresh process shows what is wrong with the import
                return self._run_fresh(script, self._worker_env, folder, log, timeout + IMPORT_TIMEOUT_S, budget)

    @contextlib.contextmanager
    def _turn(self, script: Script, isolation: Isolation) -> Iterator[None]:
        with contextlib.ExitStack() as held:
            if script.preallocates and isolation is Isolation.COLD:
                held.enter_context(self._preallocating)
            with self._exclusive:
                for _ in range(self._slot_count if script.exclusive else 1):
                    held.enter_context(self._slots)
            yield

    def _run_fresh(
        self, script: Script, env: dict[str, str], folder: Path, log: Path, timeout: float, budget: Budget
    ) -> Outcome:
        process = FreshProcess(self._place.fresh_command(self._python, log.parent), folder, log, env)
        outcome = with_written_files(process.finish(timeout, self._memory, budget), script, folder)
        return replace(outcome, status=self._place.script_status(outcome.status))

    def _run_in_worker(
        self, script: Script, isolation: Isolation, folder: Path, log: Path, timeout: float, budget: Budget
    ) -> Outcome:
        key = ParentKey(script.framework, tuple(sorted(script.env.items())), script.preload or ())
        request = TrialRequest(
            folder=str(folder),
            log=str(log),
            in_thread=isolation is Isolation.THREAD,
            confinement=self._place.confinement(log.parent),
        )
        worker = self._pool.take(key, isolation < Isolation.FORK, budget)
        try:
            outcome = worker.run(request, timeout, self._memory, budget)
        finally:
            self._pool.give_back(key, worker, keep=self.jobs, must_go=script.exclusive)
        return replace(outcome, output=outcome.output.replace(f"{folder}/{SCRIPT_NAME}", SCRIPT_NAME))

    def close(self) -> None:
        self._pool.close()
        self._prestart.close()
