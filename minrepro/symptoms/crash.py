"""Death by a signal: a segfault, or an abort in native code."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace

from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.model.failure import Failure
from minrepro.model.messages import fatal_line
from minrepro.model.recording import Recording
from minrepro.model.report import Cause, Verified
from minrepro.symptoms.base import Preparation
from minrepro.symptoms.exception import Raised
from minrepro.symptoms.opinions import Opinions

_NO_CRASHES = "No call should crash the process"
_CONFIRMING_FORKS = 2


class Crash(Raised):
    """Two crashes are the same if their signals are, and the last words of the native code."""

    kind = "signal"
    loses_values = True
    slack_seconds = 1.0  # a spoilt heap often hangs where it does not crash

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        found = re.fullmatch(r"(SIG[A-Z+\d]+)(?:: (.*))?", title)
        return Failure("signal", found[1], found[2] or "") if found else None

    def guesses(self, recording: Recording, framework: Framework) -> Iterator[ProgramGuess]:
        return framework.error_guesses(recording, was_raised=False)

    def needs_a_guess(self) -> bool:
        return False

    def confirming_forks(self, on_gpu: bool) -> int:
        """On the CPU, a crash may come from a heap that an earlier trial has spoilt."""
        return 0 if on_gpu else _CONFIRMING_FORKS

    def preparation(self, framework: Framework) -> Preparation:
        """To open the device early would change the heap."""
        return replace(super().preparation(framework), opens_device=False)

    def quoted(self, verified: Verified) -> str:
        """Quote the last words alone, without the native stack trace that follows them."""
        line = fatal_line(verified.output)
        if line and verified.error:
            return f"{self.failure.type}: {line}"
        return verified.error or ""

    def cause(self, opinions: Opinions) -> Cause:
        fault = None if opinions.passes_as_is else opinions.rejection
        if misuse := opinions.as_misuse:
            fault = misuse.text
        if fault:
            return Cause("usage", f"{fault} {_NO_CRASHES}, so the missing check is worth reporting too.")
        if opinions.validity:
            return Cause("library", f"{_NO_CRASHES}. {opinions.validity}")
        return Cause("unknown", f"{_NO_CRASHES}: valid or not, this one is worth reporting.")

    def without_op(self) -> str:
        text = f"The command was ended by {self.failure.type}, with no framework op behind it."
        if self.failure.type == "SIGKILL":
            text += " The kernel sends it when memory runs out, and schedulers when time does."
        return text
