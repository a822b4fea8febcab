"""--hang: a job whose processes wait, and will never go on."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.model.failure import HANG, Failure
from minrepro.model.masking import Mask
from minrepro.probe.protocol import ProbeOptions
from minrepro.symptoms.base import Symptom
from minrepro.trials.outcome import Isolation, Outcome


class Hang(Symptom):
    """A script hangs if all its processes have come to rest. Only ranks that wait for each other are reproduced."""

    kind = HANG.kind
    option = "hang"
    isolation = Isolation.FORK
    never_ends = True
    advice = "Next, read the stacks: they show what each process waits for."

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        return {"hang": value}

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        return HANG if title == HANG.title else None

    def forms(self, guess: ProgramGuess, framework: Framework) -> Iterator[ProgramGuess]:
        """Nothing is run that could hang a GPU."""
        if guess.program.world_size > 1 and not guess.program.on_gpu:
            yield guess

    def shown_by(self, outcome: Outcome) -> Failure | None:
        return HANG if outcome.hung else None

    def masked(self, mask: Mask) -> Failure:
        return self.failure  # the words are minrepro's own

    def title(self, shown: Failure) -> str:
        return HANG.title
