"""What the failures have in common that raise nothing, so that their script must assert them."""

from __future__ import annotations

import re
from typing import ClassVar

from minrepro.model.failure import Failure
from minrepro.model.masking import Mask
from minrepro.symptoms.base import Symptom
from minrepro.trials.outcome import Outcome


class OwnCheck(Symptom):
    """Only the script's own assertion counts. A framework asserts too, on arguments that shrinking has made wrong."""

    checks_values = True
    fault: ClassVar[str]  # what is said of the result or the gradient
    own_message: ClassVar[str]  # a pattern for the assertion's message, in the scripts of any release

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        is_ours = re.fullmatch(rf"AssertionError: the (result|gradient) of .* {re.escape(cls.fault)}", title)
        return Failure(cls.kind, "", title) if is_ours else None

    def title(self, shown: Failure) -> str:
        what = "gradient" if shown.phase == "backward" else "result"
        return f"AssertionError: the {what} of {shown.op or 'the call'} {self.fault}"

    def masked(self, mask: Mask) -> Failure:
        return self.failure  # the words are minrepro's own

    def _is_own(self, found: Failure) -> bool:
        is_in_script = found.location is not None
        return found.type == "AssertionError" and is_in_script and re.match(self.own_message, found.message) is not None

    def shown_by(self, outcome: Outcome) -> Failure | None:
        return next(filter(self._is_own, outcome.failures), None)
