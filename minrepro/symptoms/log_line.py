"""--match: a warning or a line of a native log, from a script that otherwise ends well."""

from __future__ import annotations

import re
from typing import Any, ClassVar

from minrepro.model.failure import Failure
from minrepro.model.masking import could_be
from minrepro.model.messages import core_sentence, matching_line, without_log_prefix
from minrepro.probe.protocol import ProbeOptions
from minrepro.reduce.program import PASSES_BUT_SIZES
from minrepro.symptoms.base import Symptom
from minrepro.trials.outcome import Isolation, Outcome

_LINES_COMPARED = 2000  # each costs several regular expressions
_STATES_A_DURATION = re.compile(r"\b(taking|took|takes|than|after|exceed\w*)\W{1,4}[\d.]+ ?(m?s|sec\w*|min\w*)\b")


class LogLine(Symptom):
    """A line is the same if the user's pattern matches it. A script's title has no pattern, and is compared whole."""

    kind = "match"
    option: ClassVar[str | None] = "match"
    isolation = Isolation.FORK  # a line may be printed only once in a process, or as the device opens

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        return {"match": value}

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        is_error_or_signal = re.match(r"\w*(Error|Exception)\b|SIG[A-Z]", title)
        return None if is_error_or_signal else Failure("match", "", title)

    def _line_in(self, output: str) -> str | None:
        if self.failure.pattern is not None:
            return matching_line(self.failure.pattern, output)
        if not core_sentence(self.failure.message):
            return None
        lines = map(without_log_prefix, output.splitlines()[-_LINES_COMPARED:])
        return next((line for line in lines if could_be(self.failure.message, line)), None)

    def shown_by(self, outcome: Outcome) -> Failure | None:
        if not outcome.passed:
            return None
        line = self._line_in(outcome.output)
        return None if line is None else Failure("match", "", line, pattern=self.failure.pattern)


class Alarm(LogLine):
    """A line that says that something takes long. At the least size that sets it off, it would show only by chance."""

    option = None
    passes = PASSES_BUT_SIZES
    repeated_guesses = 0  # a time that is long only now and then is noise
    keeps_sizes_in_source = True

    @classmethod
    def covers(cls, failure: Failure) -> bool:
        return super().covers(failure) and _STATES_A_DURATION.search(failure.message) is not None
