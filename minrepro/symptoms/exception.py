"""An exception, or a failing exit status with no traceback."""

from __future__ import annotations

import re

from minrepro.model.failure import Failure
from minrepro.model.messages import core_sentence, error_codes, is_sticky
from minrepro.model.report import Note
from minrepro.symptoms.base import Opinions, Origin, Symptom
from minrepro.trials.outcome import Outcome

_MIN_PASTED_TEXT = 24  # less than this is the start of too many errors
_DELIBERATE = re.compile(
    r"out of (range|bounds)|outside the valid range|is not in \[|\bmust (be|have|match)\b|should be|at least"
    r"|modified by an inplace operation|a second time|does not work for|not positive.definite|only (defined|for)\b"
    r"|Negative dimension",
    re.IGNORECASE,
)
_INTERNAL = re.compile(r"internal|please report|check failed|unimplemented", re.IGNORECASE)


class Raised(Symptom):
    """Two exceptions are the same if their types and core sentences are, and the codes in those."""

    kind = "exception"
    is_raised = True
    ends_run = True

    def __init__(self, failure: Failure, origin: Origin = "run") -> None:
        super().__init__(failure, origin)
        self._sentence, self._codes = core_sentence(failure.message), error_codes(failure.message)
        if is_sticky(failure.message):
            self.is_reported_late = self.loses_values = self.kills_worker = True

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        found = re.fullmatch(r"((?!SIG)\w+|Exit status \d+)(?:: (.*))?", title)
        return Failure("exception", found[1], found[2] or "") if found else None

    def _is_pasted_form_of(self, found: Failure) -> bool:
        """Classes get renamed between releases, and a paste may have lost its spaces or its end."""
        short, long = sorted(
            ("".join(text.split()) for text in (self._sentence, core_sentence(found.message))), key=len
        )
        has_same_codes = all(ours == theirs for ours, theirs in zip(self._codes, error_codes(found.message)))
        return len(short) >= _MIN_PASTED_TEXT and long.startswith(short) and has_same_codes

    def _is_same(self, found: Failure) -> bool:
        ours = self.failure
        if found.kind != ours.kind:
            return False
        if self.origin == "paste" and self._is_pasted_form_of(found):
            return True
        if self.origin == "same script" and not self._sentence and found.location != ours.location:
            return False
        # A sticky error takes the type of whichever call happens to report it.
        has_same_type = found.type == ours.type or self.is_reported_late
        return has_same_type and (core_sentence(found.message), error_codes(found.message)) == (
            self._sentence,
            self._codes,
        )

    def shown_by(self, outcome: Outcome) -> Failure | None:
        return next(filter(self._is_same, outcome.failures), None)

    def _cause_where_cpu_fails(self, opinions: Opinions) -> str | None:
        if opinions.cpu is False and opinions.cpu_at_original_size:
            return "The CPU accepts the call at its original size, but rejects this smaller one."
        if opinions.shapes is False:
            return "A shape-only run rejects this call too, so this looks like a usage error."
        if opinions.cpu is False:
            return "The CPU rejects this call too, so this looks like a usage error or an unsupported case."
        if _DELIBERATE.search(self.failure.title) and not _INTERNAL.search(self.failure.title):
            return "The error reads like a deliberate check of the arguments, so this looks like a usage error."
        return "A shape-only run accepts the forward call." if opinions.shapes else None

    def cause(self, opinions: Opinions) -> tuple[Note, ...]:
        text: str | None
        # A shape-only run and a CPU run sometimes disagree, so only both together speak of a library bug.
        if opinions.shapes and opinions.cpu:
            text = "The CPU and a shape-only run both accept this call, so this looks like a library bug."
        elif opinions.cpu:
            text = "The CPU accepts this call" + (
                ", but a shape-only run does not." if opinions.shapes is False else "."
            )
        else:
            text = self._cause_where_cpu_fails(opinions)
        return (Note(text, "cause"),) if text else ()

    def without_op(self) -> str:
        failure = self.failure
        if failure.type.startswith("Exit status"):
            return f"The command ended with {failure.type.lower()}, but with no uncaught exception or signal."
        where = f" at {failure.location}" if failure.location else ""
        return f"This is a plain Python error{where}, with no framework op behind it: {failure.title}"
