"""What the hooks that see a call need from the tracer that records it."""

from __future__ import annotations

import threading
from typing import Any, Callable, Protocol, Sequence

from ..journal import Journal
from .recorder import Callee
from .repeats import Repeats

Work = Callable[[], Any]  # makes the call that is being recorded


class ThreadState(threading.local):
    """Where the current thread stands in the recording."""

    busy = False  # inside a call that is recorded as a whole, or in the tracer's own work
    parent = 0
    owes_mode = False  # the function mode is handling a backward call, and so is off the stack
    repeats: Repeats | None = None


class CallTracer(Protocol):
    """Takes a call from a hook, makes it, and records as much of it as is needed."""

    journal: Journal
    thread: ThreadState
    on_query: Callable[[Any, Sequence[Any]], None] | None  # is shown each call that is not recorded

    def callee(self, function: Any) -> Callee | None:
        """Return what is known about the function, or None for a call to leave alone."""

    def public_call(
        self, work: Work, function: Any, callee: Callee, types: Any, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> Any:
        """Make a call that the function mode has seen, and return its result."""

    def run(
        self, work: Work, function: Any, callee: Callee, args: Sequence[Any], kwargs: dict[str, Any], aten: bool = False
    ) -> Any:
        """Make and record a call, and return its result. `aten` marks an op below autograd."""
