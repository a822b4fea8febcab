"""An exception, or a failing exit status with no traceback."""

from __future__ import annotations

import re

from minrepro.model.failure import Failure
from minrepro.model.masking import Mask, could_be
from minrepro.model.messages import core_sentence, error_codes, is_sticky, lingers
from minrepro.model.report import Cause
from minrepro.model.wording import Wording, wording_of
from minrepro.symptoms.base import UNKNOWN, Opinions, Origin, Symptom
from minrepro.trials.outcome import Outcome

_MIN_PASTED_TEXT = 24  # less than this is the start of too many errors
_HUGE_SIZE = 1024  # a check that objects only to sizes this large is a limit of the kernel


class Raised(Symptom):
    """Two exceptions are the same if their types and core sentences are, and the codes in those."""

    kind = "exception"
    is_raised = True
    ends_run = True

    def __init__(self, failure: Failure, origin: Origin = "run") -> None:
        super().__init__(failure, origin)
        self._sentence, self._codes = core_sentence(failure.message), error_codes(failure.message)
        if is_sticky(failure.message):
            self.is_reported_late = self.loses_values = True
        self.kills_worker = self.loses_values or lingers(failure.message)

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
        has_same_codes = error_codes(found.message) == self._codes
        return has_same_type and has_same_codes and could_be(ours.message, found.message)

    def shown_by(self, outcome: Outcome) -> Failure | None:
        return next(filter(self._is_same, outcome.failures), None)

    @staticmethod
    def _cause_of_check(opinions: Opinions) -> Cause:
        """A check in a backward pass objects to what autograd gave it, since the user's own call was accepted."""
        if opinions.has_valid_shapes and opinions.size_limit and opinions.size_limit[1] >= _HUGE_SIZE:
            return Cause("unsupported", f"The error is a limit of this kernel. {opinions.validity}")
        if opinions.in_gradient:
            return UNKNOWN
        cure = f" The call passes {opinions.passes_changed}." if opinions.passes_changed else ""
        return Cause("usage", f"The error is the op's own check of its arguments.{cure}")

    def cause(self, opinions: Opinions) -> Cause:
        wording, validity = wording_of(self.failure.title), opinions.validity
        if misuse := opinions.as_misuse:
            return misuse
        if wording is Wording.MISUSE:
            return Cause("usage", opinions.rejection or "The error is the framework's own check of how it is called.")
        if opinions.passes_as_is and (wording.is_check or wording is Wording.UNSUPPORTED):
            return Cause("unsupported", f"The error states a limit of this implementation. {validity}")
        if opinions.passes_as_is:
            return Cause("library", f"The same call passes {opinions.passes_as_is}.")
        if wording is Wording.UNSUPPORTED:
            return Cause("unsupported", f"The error states a limit of this op. {validity or ''}".strip())
        if opinions.rejection:
            return Cause("usage", opinions.rejection)
        if wording is Wording.INTERNAL and validity:
            return Cause("library", f"The error is internal, not a check of the arguments. {validity}")
        return self._cause_of_check(opinions) if wording.is_check else UNKNOWN

    def without_op(self) -> str:
        failure = self.failure
        if failure.type.startswith("Exit status"):
            return f"The command ended with {failure.type.lower()}, but with no uncaught exception or signal."
        where = f" at {failure.location}" if failure.location else ""
        return f"This is a plain Python error{where}, with no framework op behind it: {self.masked(Mask()).title}"
