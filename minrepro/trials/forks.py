"""The controller's end of `probe/fork_server.py`."""

from __future__ import annotations

import contextlib
import json
import select
import socket
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from minrepro.model.budget import Budget
from minrepro.model.messages import lingers
from minrepro.model.wire import received
from minrepro.probe import layout
from minrepro.probe.protocol import ServerOptions, TrialRequest, WorkerMessage
from minrepro.trials.limits import IMPORT_TIMEOUT_S, POLL_S, kill_group, read_output, supervise
from minrepro.trials.outcome import Outcome

_EXIT_S = 10.0


class ParentGone(Exception):
    """The fork parent died, most likely while it imported the framework."""


class Worker:
    """One fork, which may not have started yet."""

    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._buffer = b""
        self._pid: int | None = None
        self.usable = True
        self.trials = 0

    def _has_message(self, timeout: float) -> bool:
        if b"\n" not in self._buffer and select.select([self._channel], [], [], timeout)[0]:
            try:
                chunk = self._channel.recv(4096)
            except ConnectionError:
                chunk = b""
            if not chunk:
                raise ParentGone
            self._buffer += chunk
        return b"\n" in self._buffer

    def _message(self) -> WorkerMessage:
        line, _, self._buffer = self._buffer.partition(b"\n")
        return received(WorkerMessage, line)

    def _read_start(self) -> None:
        message = self._message()
        self._pid = message["pid"] if message["status"] is None else None

    def has_started(self) -> bool:
        """Say whether the fork is ready, or raise ParentGone if it never will be."""
        while self._pid is None and self._has_message(0):
            self._read_start()
        return self._pid is not None

    def _await_start(self, budget: Budget) -> int:
        deadline = time.monotonic() + IMPORT_TIMEOUT_S
        while self._pid is None:
            budget.check()
            if self._has_message(POLL_S):
                self._read_start()
            elif time.monotonic() > deadline:
                raise ParentGone
        return self._pid

    def run(
        self, request: TrialRequest, timeout: float, memory: int, budget: Budget, hangs_after: float | None = None
    ) -> Outcome:
        self.usable = False
        self.trials += 1
        pid = self._await_start(budget)
        started = time.monotonic()
        try:
            self._channel.sendall(json.dumps(request).encode() + b"\n")
        except ConnectionError as error:
            raise ParentGone from error
        log = Path(request["log"])
        if why := supervise(pid, self._has_message, log, timeout, memory, budget, hangs_after):
            return Outcome.stopped(why, read_output(log), time.monotonic() - started)
        reply = self._message()
        output = read_output(log)
        self.usable = reply["usable"] and not lingers(output)
        return Outcome(reply["status"] or 0, output, time.monotonic() - started)

    def close(self, wait: bool = False) -> None:
        """End the worker.

        With `wait`, return only when it is gone: the parent closes the channel when it has reaped it.
        """
        with self._channel, contextlib.suppress(ParentGone):
            while self._pid is None and self._has_message(_EXIT_S if wait else 0):
                self._read_start()
            if self._pid is not None:
                kill_group(self._pid)
            while wait and self._has_message(_EXIT_S):
                self._message()


class ForkParent:
    """A process that imports, and then only forks. It dies with the thread that started it."""

    def __init__(self, python: Sequence[str], options: ServerOptions, env: Mapping[str, str], folder: Path) -> None:
        self._control, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [*python, layout.MAIN, "fork_server", json.dumps({**options, "control": theirs.fileno()})],
                pass_fds=[theirs.fileno()],
                env=env,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def _ask(self, kind: bytes) -> socket.socket:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                socket.send_fds(self._control, [kind], [theirs.fileno()])
            except OSError as error:
                ours.close()
                raise ParentGone from error
        return ours

    def fork(self, opens_device: bool = False) -> Worker:
        """Return a worker at once. Its process appears when the parent has finished its imports."""
        return Worker(self._ask(layout.FORK_SPARE if opens_device else layout.FORK_PLAIN))

    def load_compiler(self, for_gpu: bool) -> None:
        with contextlib.suppress(ParentGone):  # the first trial will show why
            self._ask(layout.LOAD_GPU_COMPILER if for_gpu else layout.LOAD_CPU_COMPILER).close()

    def close(self) -> None:
        kill_group(self._process.pid)
        self._process.wait()
        self._control.close()
