"""How a run ended."""

from __future__ import annotations

import signal
from dataclasses import dataclass

from minrepro.model.messages import fatal_line, headline, is_sticky


@dataclass(frozen=True)
class Failure:
    """One error, crash, log line or wrong value. `symptoms.symptom_of` says what follows from its kind."""

    kind: str
    type: str  # an exception's class, or a signal's name
    message: str
    op: str | None = None  # the kernel family, the same across ranks and spellings
    phase: str | None = None  # forward, backward, trace, compile or run
    location: str | None = None
    pattern: str | None = None  # the regular expression of --match

    @property
    def title(self) -> str:
        return ": ".join(part for part in (self.type, headline(self.message)) if part)

    @property
    def at_location(self) -> str:
        """Its line as a part of a sentence, with a space before it, or nothing."""
        return f" at {self.location}" if self.location else ""

    @property
    def is_reported_late(self) -> bool:
        """Whether it is the device's word on an earlier call, reported by whichever call came to notice it."""
        return is_sticky(self.message)


HANG = Failure("hang", "Hang", "the ranks wait for each other, and the script never ends")


def exit_failure(status: int, output: str) -> Failure:
    """Describe a failing exit status with no traceback before it."""
    return Failure("exception", f"Exit status {status}", fatal_line(output) or output.strip().rpartition("\n")[2])


def signal_failure(number: int, output: str) -> Failure:
    """Describe a death by signal. Real-time signals have no names of their own."""
    names = {int(member): member.name for member in signal.Signals}
    return Failure("signal", names.get(number, f"SIGRTMIN{number - signal.SIGRTMIN:+}"), fatal_line(output))
