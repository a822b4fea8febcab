"""Death by a signal: a segfault, or an abort in native code."""

from __future__ import annotations

import re

from minrepro.model.failure import Failure
from minrepro.model.messages import fatal_line
from minrepro.model.report import Cause, Verified
from minrepro.symptoms.base import Opinions, Symptom
from minrepro.symptoms.exception import Raised
from minrepro.trials.outcome import Outcome

_OVERRUN_SIGNALS = ("SIGSEGV", "SIGBUS", "SIGFPE", "SIGABRT")


def _is_bare(failure: Failure) -> bool:
    """A check that aborts says so, and is another failure."""
    return failure.type in _OVERRUN_SIGNALS and not failure.message


class Crash(Raised):
    """Two crashes are the same if their signals are, and the last words of the native code."""

    kind = "signal"
    is_raised = False
    loses_values = kills_worker = depends_on_heap = True
    slack_seconds = 1.0  # an overrun often hangs where it does not crash

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        found = re.fullmatch(r"(SIG[A-Z+\d]+)(?:: (.*))?", title)
        return Failure("signal", found[1], found[2] or "") if found else None

    def quoted(self, verified: Verified) -> str:
        line = fatal_line(verified.output)  # a native stack trace follows it
        return f"{self.failure.type}: {line}" if line and verified.error else verified.error or ""

    def on_any_heap(self) -> Symptom | None:
        return Overrun(self.failure) if _is_bare(self.failure) else None

    def cause(self, opinions: Opinions) -> Cause:
        crashes = "No call should crash the process"
        rejection = None if opinions.passes_as_is else opinions.rejection
        if fault := (misuse.text if (misuse := opinions.as_misuse) else rejection):
            return Cause("usage", f"{fault} {crashes}, so the missing check is worth reporting too.")
        if opinions.validity:
            return Cause("library", f"{crashes}. {opinions.validity}")
        return Cause("unknown", f"{crashes}: valid or not, this one is worth reporting.")

    def without_op(self) -> str:
        text = f"The command was ended by {self.failure.type}, with no framework op behind it."
        if self.failure.type == "SIGKILL":
            text += " The kernel sends it when memory runs out, and schedulers when time does."
        return text


class Overrun(Crash):
    """A write past the end of a buffer. What it hits depends on the heap, so any bare crash is the same failure."""

    @classmethod
    def covers(cls, failure: Failure) -> bool:
        return False  # one run cannot tell; trials on several heaps do

    def shown_by(self, outcome: Outcome) -> Failure | None:
        return next(filter(_is_bare, outcome.failures), None)

    def cause(self, opinions: Opinions) -> Cause:
        cause = super().cause(opinions)
        overrun = "The signal changes with the state of the heap: the call writes outside its buffers."
        return Cause(cause.kind, f"{overrun} {cause.text}")
