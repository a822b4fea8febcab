"""Lets the controller ask a process for its stacks, even while native code holds the interpreter."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal

from . import layout
from .journal import Journal


def offer_stacks(journal: Journal) -> None:
    """The file is renamed last: its name tells the controller that the signal will not end the process."""
    path = journal.path(layout.STACKS)
    if not os.path.exists(path):
        descriptor = os.open(f"{path}.tmp", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        faulthandler.unregister(layout.STACK_SIGNAL)  # a forked child has its parent's
        # The handler goes when the interpreter shuts down, and the signal then does what it did before.
        with contextlib.suppress(ValueError):  # only the main thread may change that
            signal.signal(layout.STACK_SIGNAL, signal.SIG_IGN)
        faulthandler.register(layout.STACK_SIGNAL, descriptor, all_threads=True)
        os.replace(f"{path}.tmp", path)
