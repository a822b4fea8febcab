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
from minrepro.trials.environment import ON_DEMAND, SHARING, for_ranks, recipient_environment
from minrepro.trials.forks import ForkParent, ParentGone
from minrepro.trials.limits import IMPORT_TIMEOUT_S, available_memory, default_jobs
from minrepro.trials.outcome import Hint, Isolation, Outcome
from minrepro.trials.places import Place
from minrepro.trials.pool import ParentKey, WorkerPool
from minrepro.trials.prestart import Prestart
from minrepro.trials.room import Room, TensorMemory

_MEMORY_SHARE = 0.8  # of what is available, for all trials together
_LARGE_TRIALS_AT_ONCE = 4  # more jobs than this seldom all hold large tensors
_MOST_WAITING = 4  # interpreters that have imported, for the gate
_PATIENCE_AT_THE_GATE = 3  # times that of a trial, before a script is said to hang
_REFUSED = Outcome(1, cut_off="neighbours")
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
        self.set_limits(jobs or default_jobs(), Room(), is_strict=jobs is not None)

    def set_limits(self, jobs: int, room: Room, is_strict: bool) -> None:
        """Call this only while no trial runs. What is free is known once the user's script has left.

        With `is_strict`, the user has named the number of jobs, and no process beyond it is started early.
        """
        self.jobs, self._room = min(jobs, room.workers), room
        self._memory = int(available_memory() * _MEMORY_SHARE) // min(self.jobs, _LARGE_TRIALS_AT_ONCE)
        # On two cores, three verifying runs at once end sooner than two and then one.
        self._slot_count = min(3 if jobs == 2 and not is_strict else jobs, room.workers)
        self._slots = threading.Semaphore(self._slot_count)
        self._tensor_memory = TensorMemory(room.tensor_bytes)
        self._most_waiting = jobs if is_strict else _MOST_WAITING
        self._pool.most_open = room.workers
        if room.is_shared and not ON_DEMAND.items() <= self._fresh_env.items():
            self._fresh_env.update(ON_DEMAND)
            self._prestart.close()

    @property
    def open_workers(self) -> int:
        return self._pool.count

    @property
    def ready(self) -> int:
        ready = self._pool.ready()
        return self.jobs if ready is None else min(ready, self.jobs)

    def expect(self, hint: Hint) -> None:
        fresh_runs = hint.fresh_runs[: self._most_waiting]
        hint = replace(hint, fresh_runs=fresh_runs)
        if self._room.fraction is not None:  # a worker's limit must be set before it opens the device
            hint = replace(hint, spare_workers=0)
        if self._room.workers < self.jobs + self._most_waiting:
            hint = replace(hint, open_device=None)
        elif hint.open_device is not None:
            self._pool.most_open = self._room.workers - self._most_waiting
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
        if self._room.refuses(script):
            return _REFUSED
        # The card is looked at before each such trial, since another job may have come, and that needs it empty.
        script = replace(script, exclusive=script.exclusive or script.fills_gpu)
        with (
            self._turn(script, isolation),
            self._tensor_memory.taken(script.device_bytes, before_waiting=budget.give_way),
            tempfile.TemporaryDirectory(dir=self._place.root, ignore_cleanup_errors=True) as name,
        ):
            budget.check()
            if script.runs_alone:  # it is timed, and an import beside it would slow it
                self._prestart.wait_for_imports(budget)
            # With one job, the device may allow one context only.
            if script.exclusive or (self.jobs == 1 and isolation >= Isolation.FORK):
                self._pool.empty()
                self._prestart.free_device()
            if script.fills_gpu and not self._room.may_fill():
                return _REFUSED
            if isolation is Isolation.COLD and script.hangs_after is None and (started := self._prestart.take(script)):
                with contextlib.nullcontext() if started.holds_device else self._pool.making_room():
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
            if script.preallocates and isolation is Isolation.COLD and not self._room.is_shared:
                held.enter_context(self._preallocating)
            with self._exclusive:
                for _ in range(self._slot_count if script.exclusive or script.runs_alone else 1):
                    held.enter_context(self._slots)
            yield

    def _run_fresh(
        self, script: Script, env: dict[str, str], folder: Path, log: Path, timeout: float, budget: Budget
    ) -> Outcome:
        with self._pool.making_room():
            env = {**env, **for_ranks(log.parent)} if script.hangs_after else env
            hangs_after = script.hangs_after and _PATIENCE_AT_THE_GATE * script.hangs_after
            process = FreshProcess(self._place.fresh_command(self._python, log.parent), folder, log, env, hangs_after)
            outcome = with_written_files(process.finish(timeout, self._memory, budget), script, folder)
        return replace(outcome, status=self._place.script_status(outcome.status))

    def _run_in_worker(
        self, script: Script, isolation: Isolation, folder: Path, log: Path, timeout: float, budget: Budget
    ) -> Outcome:
        variables = tuple(sorted(script.env.items()))
        key = ParentKey(script.framework, variables, script.preload or (), script.suits_spare_worker)
        request = TrialRequest(
            folder=str(folder),
            log=str(log),
            in_thread=isolation is Isolation.THREAD,
            ranks_env=for_ranks(log.parent) if script.hangs_after else None,
            gpu_fraction=self._room.fraction if script.on_gpu else None,
            most_kept_bytes=self._room.tensor_bytes // self.jobs,
            confinement=self._place.confinement(log.parent),
        )
        may_be_used = isolation < Isolation.FORK and not script.hangs_after
        worker = self._pool.take(key, may_be_used, budget)
        try:
            if may_be_used:  # to stop the trial would lose the worker, and all that it has loaded
                budget.commit()
            outcome = worker.run(request, timeout, self._memory, budget, script.hangs_after)
        finally:
            self._pool.give_back(key, worker, keep=self.jobs, must_go=script.exclusive)
        return replace(outcome, output=outcome.output.replace(f"{folder}/{SCRIPT_NAME}", SCRIPT_NAME))

    def close(self) -> None:
        self._pool.close()
        self._prestart.close()
