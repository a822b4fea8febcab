"""The interface of all runners, and what they return."""

from __future__ import annotations

import enum
import re
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, Protocol

from minrepro.model.failure import Failure, exit_failure
from minrepro.model.messages import fatal_line, printable, unwrapped, with_kernel_assertion
from minrepro.model.script import Script

_CHAIN = re.compile(r"\n\n(?:The above exception was the direct cause|During handling of the above exception).*\n\n")
_JAX_NOTE = re.compile(r"-{10,}\nFor simplicity, JAX has removed.*")
_TRACEBACK = re.compile(r"Traceback \(most recent call last\):\n(?:[ \t].*\n)*([\w.<>]+)(?:: ?|$)", re.MULTILINE)


class Isolation(enum.IntEnum):
    """From cheapest to soundest."""

    WARM = 0  # a worker that has run other trials; caches and heap state leak between them
    THREAD = 1  # a new thread of such a worker, which leaves behind what the framework caches for each thread
    FORK = 2  # a new fork of a parent that has only imported the framework
    COLD = 3  # a new interpreter with nothing of ours in it


@dataclass(frozen=True)
class Outcome:
    status: int  # as a process's: 0, positive for an error, negative for a signal
    output: str = ""
    seconds: float = 0.0
    cut_off: Literal["time", "memory"] | None = None  # we ended it, so `status` says nothing
    written: dict[str, str] = field(default_factory=dict)  # those of `Script.writes` that are not empty

    @property
    def passed(self) -> bool:
        return self.status == 0 and self.cut_off is None

    @cached_property
    def failures(self) -> tuple[Failure, ...]:
        """How it failed: a signal, or each exception of the chain that was printed, outermost first."""
        if self.passed or self.cut_off:
            return ()
        if self.status < 0:
            return (Failure("signal", signal.Signals(-self.status).name, fatal_line(self.output)),)
        found = []
        for text in _CHAIN.split(_JAX_NOTE.sub("", printable(self.output))):
            if start := _TRACEBACK.search(text):
                name, message = unwrapped(start.group(1), text[start.end() :].strip())
                found.append(Failure("exception", name, with_kernel_assertion(message, self.output)))
        return tuple(reversed(found)) or (exit_failure(self.status, self.output),)

    @property
    def summary(self) -> str:
        if self.cut_off:
            return f"over the {self.cut_off} limit"
        return self.failures[0].title if self.failures else "passes"


class Runner(Protocol):
    jobs: int  # how many trials may run at once

    @property
    def ready(self) -> int:
        """How many of those would not have to wait for a worker of the stock."""

    def prepare(self, framework: str, env: Mapping[str, str], stock: int = 0) -> None:
        """A hint that such scripts will come. A stock is of workers that open the GPU ahead of need."""

    def run(self, script: Script, isolation: Isolation, timeout: float) -> Outcome:
        """Safe to call from several threads. `timeout` does not count the time to import the framework."""

    def close(self) -> None:
        """End every process that the runner started."""
