"""--hang: a job whose processes wait, and will never go on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.model.failure import HANG, Failure
from minrepro.model.masking import Mask
from minrepro.model.recording import Recording
from minrepro.model.report import Note, Report
from minrepro.probe.protocol import ProbeOptions
from minrepro.symptoms.base import NextRun, Preparation, Symptom
from minrepro.trials.outcome import Isolation, Outcome


class Hang(Symptom):
    """A script hangs if all its processes have come to rest. Only ranks that wait for each other are reproduced."""

    kind = HANG.kind
    option = "hang"
    isolation = Isolation.FORK
    seconds_at_rest = 10.0
    source_route = "never"

    @classmethod
    def shows_by_itself(cls) -> bool:
        return False

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        return {"hang": value}

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        return HANG if title == HANG.title else None

    def forms(self, guess: ProgramGuess, framework: Framework) -> Iterator[ProgramGuess]:
        """Yield the guess only if it has several ranks and runs on the CPU. Nothing is run that could hang a GPU."""
        if guess.program.world_size > 1 and not guess.program.on_gpu:
            yield guess

    def preparation(self, framework: Framework) -> Preparation:
        return replace(super().preparation(framework), has_fresh_runs=False)

    def without_script(self, report: Report, tried: Mapping[str, Outcome], next_step: Note) -> Report | None:
        if tried:
            return None
        note = Note("A script is written only for a hang in which ranks wait for each other.", "no-script")
        return report.with_findings(note, next_step)

    def next_step(self, recording: Recording, has_rerun: bool) -> NextRun | str:
        return "Next, read the stacks: they show what each process waits for."

    def shown_by(self, outcome: Outcome) -> Failure | None:
        return HANG if outcome.hung else None

    def masked(self, mask: Mask) -> Failure:
        return self.failure  # the words are minrepro's own

    def title(self, shown: Failure) -> str:
        return HANG.title
