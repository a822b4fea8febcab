"""Passes a signal on to the user's command, unless the command has been sent it too."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import queue
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from types import FrameType
from typing import Any

from minrepro.capture.witness import Witness
from minrepro.model.budget import Budget

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# How schedulers tell a job to save its state.
WARNINGS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG, signal.SIGXCPU)
PASSED_ON = (*STOPS, *WARNINGS)

_SENDING_S = 0.1  # a scheduler signals the processes of a job one after the other
_LOOK_S = 0.2


@functools.cache
def ignored_at_start() -> frozenset[int]:
    """Return the signals that `nohup` or a shell's `&` has turned off. Call it before any handler is set."""
    return frozenset(number for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN)


class Forwarder:
    """Collects the signals that minrepro is sent, and interrupts the budget on those that ask for a stop."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._previous: dict[int, Any] = {}
        self._received: queue.SimpleQueue[tuple[int, float] | None] = queue.SimpleQueue()
        self.stops: list[int] = []
        self.stopped_at: float | None = None  # the time of the first, since the epoch

    def listen(self) -> None:
        if threading.current_thread() is threading.main_thread():  # no other may set a handler
            ignored_at_start()
            self._previous = {number: signal.signal(number, self._receive) for number in PASSED_ON}

    def stop_listening(self) -> None:
        """Put the handlers back. A program that has called `minimize` now gets the stop that was held up."""
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
        for number in self.stops[:1]:
            if self._previous[number] in (signal.SIG_DFL, signal.default_int_handler):
                signal.raise_signal(number)

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self._received.put((number, time.monotonic()))
        if number in ignored_at_start():
            return
        if number in STOPS:
            self.stopped_at = self.stopped_at or time.time()
            self.stops.append(number)
            self._budget.interrupt()
        previous = self._previous.get(number)
        if callable(previous) and previous is not signal.default_int_handler:
            previous(number, frame)

    @contextlib.contextmanager
    def as_at_start(self) -> Iterator[None]:
        """Ignore what was ignored at the start, so that a process which is started meanwhile inherits that."""
        ignored = ignored_at_start() & self._previous.keys()
        for number in ignored:
            signal.signal(number, signal.SIG_IGN)
        try:
            yield
        finally:
            for number in ignored:
                signal.signal(number, self._receive)

    def serve(self, process: subprocess.Popen[bytes], started: float, witness: Witness) -> None:
        """Pass signals on until the process has ended. One that came before it had `started` cannot have reached it."""
        witnessed_at: dict[int, float] = {}

        def ask_witness() -> None:
            witnessed_at.update(dict.fromkeys(witness.new_signals(), time.monotonic()))

        while process.returncode is None:
            try:
                received = self._received.get(timeout=_LOOK_S)
            except queue.Empty:
                ask_witness()  # or a signal that only the job was sent would count for a later one
                continue
            if received is None:
                continue
            number, received_at = received
            time.sleep(max(received_at + _SENDING_S - time.monotonic(), 0))
            ask_witness()
            was_witnessed = witnessed_at.get(number, -math.inf) > received_at - _SENDING_S
            if received_at < started or not was_witnessed:
                process.send_signal(number)
            else:
                _send_to_own_group(process, number)

    def wake(self) -> None:
        """Let `serve` see at once that its process has ended."""
        self._received.put(None)


def _send_to_own_group(process: subprocess.Popen[bytes], number: int) -> None:
    """Send a signal for our group to the group that the script has founded, if any. A shell's job is that group."""
    with contextlib.suppress(OSError):
        if process.returncode is None and os.getpgid(process.pid) == process.pid:
            os.killpg(process.pid, number)


@contextlib.contextmanager
def forwarding(budget: Budget) -> Iterator[Forwarder]:
    forwarder = Forwarder(budget)
    forwarder.listen()
    try:
        yield forwarder
    finally:
        forwarder.stop_listening()
