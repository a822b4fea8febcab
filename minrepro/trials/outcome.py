"""The interface of all runners, and what they return."""

from __future__ import annotations

import enum
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

from minrepro.model.budget import Budget
from minrepro.model.failure import HANG, Failure, exit_failure, signal_failure
from minrepro.model.messages import fatal_line, printable, unwrapped, with_kernel_assertion
from minrepro.model.script import Script
from minrepro.probe.layout import SCRIPT_NAME

_CHAIN = re.compile(r"\n\n(?:The above exception was the direct cause|During handling of the above exception).*\n\n")
_RANK = re.compile(r"^\[rank\d+\]: ?", re.MULTILINE)  # torch puts it before a traceback, once there is a process group
_RANK_CRASHED = re.compile(r"ProcessExitedException: process \d+ terminated with signal (SIG\w+)")
_IGNORED = re.compile(r"^Exception ignored .*\nTraceback .*\n(?:[ \t].*\n)*.*\n?", re.MULTILINE)  # in a finaliser
_JAX_NOTE = re.compile(r"-{10,}\nFor simplicity, JAX has removed.*")
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n((?:[ \t].*\n)*)([\w.<>]+)(?:: ?|$)", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\d+)', re.MULTILINE)


class Isolation(enum.IntEnum):
    """How far a trial is kept from the others, from the cheapest way to the soundest."""

    WARM = 0  # a worker that has run other trials; caches and heap state leak between them
    THREAD = 1  # a new thread of such a worker, which leaves behind what the framework caches for each thread
    FORK = 2  # a new fork of a parent that has only imported the framework
    COLD = 3  # a new interpreter with nothing of ours in it, not even a variable


@dataclass(frozen=True)
class Outcome:
    """How one trial ended."""

    status: int  # as a process's: 0, positive for an error, negative for a signal
    output: str = ""
    seconds: float = 0.0
    cut_off: Literal["time", "memory", "neighbours"] | None = None  # we ended or refused it: `status` says nothing
    written: dict[str, str] = field(default_factory=dict)  # those of `Script.writes` that are not empty
    script_name: str = SCRIPT_NAME  # as tracebacks in `output` have it
    hung: bool = False  # we ended it when its ranks had all come to rest

    @staticmethod
    def stopped(why: Literal["time", "memory", "rest"], output: str, seconds: float) -> Outcome:
        return Outcome(1, output, seconds, hung=True) if why == "rest" else Outcome(1, output, seconds, why)

    @property
    def passed(self) -> bool:
        return self.status == 0 and self.cut_off is None

    @cached_property
    def failures(self) -> tuple[Failure, ...]:
        """Return a signal, or each printed exception, outermost first.

        It has a location if the script itself raised it.
        """
        if self.passed or self.cut_off:
            return ()
        if self.hung:
            return (HANG,)
        if self.status < 0:
            return (signal_failure(-self.status, self.output),)
        found = []
        for text in _CHAIN.split(_JAX_NOTE.sub("", _IGNORED.sub("", _RANK.sub("", printable(self.output))))):
            if start := _TRACEBACK.search(text):
                name, message = unwrapped(start.group(2), text[start.end() :].strip())
                file, line = (_FRAME.findall(start.group(1)) or [("", "")])[-1]
                location = f"{SCRIPT_NAME}:{line}" if file == self.script_name else None
                found.append(Failure("exception", name, with_kernel_assertion(message, self.output), location=location))
        return (*self._crash_of_a_rank(), *reversed(found)) or (exit_failure(self.status, self.output),)

    def _crash_of_a_rank(self) -> list[Failure]:
        """The launcher may report a rank that has lost its peer before the peer that aborted."""
        if crashed := _RANK_CRASHED.search(self.output):
            return [Failure("signal", crashed[1], fatal_line(self.output))]
        has_aborted = "ProcessRaisedException" in self.output and "terminate called" in self.output
        return [Failure("signal", "SIGABRT", fatal_line(self.output))] if has_aborted else []

    @property
    def summary(self) -> str:
        if self.cut_off == "neighbours":
            return "not run, since it could take memory from others on the GPU"
        if self.cut_off:
            return f"over the {self.cut_off} limit"
        return self.failures[0].title if self.failures else "passes"


@dataclass(frozen=True)
class Hint:
    """Says which trials are likely to come."""

    framework: str
    env: Mapping[str, str] = field(default_factory=dict)  # what their scripts set
    spare_workers: int = 0  # to keep with an open device, where trials use up workers or many run at once
    fresh_runs: tuple[Mapping[str, str], ...] = ()  # for each run in a fresh process, what its script sets
    open_device: str | None = None  # a statement with which those processes open the device while they wait
    compiles_for: Literal["cpu", "gpu"] | None = None
    drops_env: bool = False  # a script without the variables will be tried too


class Runner(Protocol):
    """Runs scripts somewhere: on this machine, on several GPUs, or on a cluster."""

    jobs: int  # how many trials may run at once

    @property
    def ready(self) -> int:
        """Say how many of those would not have to wait for a spare worker."""

    def expect(self, hint: Hint) -> None:
        """Start what such trials will need. This returns at once, and never changes an outcome."""

    def run(self, script: Script, isolation: Isolation, timeout: float, budget: Budget) -> Outcome:
        """Run one trial, from any thread. For a worker, `timeout` does not count the import of the framework."""

    def close(self) -> None:
        """End every process that the runner started."""
