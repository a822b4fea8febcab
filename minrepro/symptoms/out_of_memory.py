"""An exception that says that memory ran out."""

from __future__ import annotations

from minrepro.model.failure import Failure
from minrepro.model.messages import is_out_of_memory
from minrepro.model.report import Cause
from minrepro.symptoms.base import Opinions
from minrepro.symptoms.exception import Raised
from minrepro.trials.outcome import Outcome


class OutOfMemory(Raised):
    """It is recognised as any exception is, but what else holds memory decides whether it shows."""

    depends_on_free_memory = True

    @classmethod
    def covers(cls, failure: Failure) -> bool:
        return super().covers(failure) and is_out_of_memory(failure.message)

    def shown_by_machine(self, outcome: Outcome) -> Failure | None:
        """Whichever library is first to find the card full words the error, and that differs from run to run."""
        return next((found for found in outcome.failures if is_out_of_memory(found.message)), None)

    def cause(self, opinions: Opinions) -> Cause:
        return Cause("resources", "The call asked for more memory than it could get.")
