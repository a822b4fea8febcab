"""The interface of a kind of failure."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from minrepro.frameworks.writer import Writer
from minrepro.model.failure import Failure
from minrepro.model.program import Program
from minrepro.model.report import Note, Verified
from minrepro.probe.protocol import ProbeOptions
from minrepro.trials.outcome import Isolation, Outcome

# Where the failure to compare with was seen. A paste may be cut off, or from a release with other class names. The
# same script fails at the same line, which tells apart errors that have no text.
Origin = Literal["run", "paste", "same script"]


@dataclass(frozen=True)
class Opinions:
    """Which other runs accept the reduced call. None stands for a run that was not made, or that says nothing new."""

    on_gpu: bool
    shapes: bool | None = None
    cpu: bool | None = None
    cpu_at_original_size: bool | None = None


class Symptom(abc.ABC):
    """One way of going wrong: how to watch for it, assert it and recognise it.

    A subclass in a file of this package is all that a new kind needs. It sets `kind`, and defines `shown_by`.
    """

    kind: ClassVar[str]  # the `Failure.kind` that it stands for
    option: ClassVar[str | None] = None  # the option of `run` that asks for it
    isolation = Isolation.WARM  # the cheapest that can show it

    is_raised = False  # as an exception
    is_reported_late = False  # by whichever call comes to notice it
    ends_run = False  # by itself, so a faulty machine could be behind it too
    checks_values = False  # its script ends on an assertion of its own
    compares_devices = False  # that assertion needs the GPU and the CPU
    loses_values = False  # the process or the device takes the call's operands with it
    kills_worker = False  # each trial that shows it uses up a worker
    depends_on_heap = False  # so an earlier trial, or an early import, may make or hide it
    depends_on_free_memory = False  # so trials side by side may make or hide it
    slack_seconds = 5.0  # beyond five times the first trial, before one on the CPU is given up

    def __init__(self, failure: Failure, origin: Origin = "run") -> None:
        self.failure = failure
        self.origin = origin

    @classmethod
    def covers(cls, failure: Failure) -> bool:
        """Say whether this class stands for the failure. A subclass that says so too is preferred."""
        return failure.kind == cls.kind

    @classmethod
    def probe_options(cls, value: Any) -> ProbeOptions:
        """Return what the probe must watch for, given the value of `option`."""
        return {}

    @classmethod
    def from_title(cls, title: str) -> Failure | None:
        """Read back what `title` wrote at the top of a script, if it is of this kind."""
        return None

    @classmethod
    def when_absent(cls, environments: Sequence[Mapping[str, Any]]) -> tuple[Note, ...]:
        """Return what to add when a run with these processes did not show it."""
        return ()

    @abc.abstractmethod
    def shown_by(self, outcome: Outcome) -> Failure | None:
        """Return the failure in `outcome` that is the same as ours. Nothing else decides that."""

    def shown_by_machine(self, outcome: Outcome) -> Failure | None:
        """Return the same for the outcome of a trivial program."""
        return self.shown_by(outcome) if self.ends_run else None

    def check_lines(self, writer: Writer) -> list[str]:
        """Return the script after its imports, with whatever it takes to show the failure."""
        return writer.plain_lines()

    def with_sound_inputs(self, program: Program) -> Program:
        """Return the program without input values that would trip its check whatever the calls do."""
        return program

    def title(self, shown: Failure) -> str:
        """Return the first line of a script. `shown` is worded as that script fails, and names the op."""
        return shown.title

    def quoted(self, verified: Verified) -> str:
        """Return what an issue quotes of a run of the script."""
        return verified.output

    def on_any_heap(self) -> Symptom | None:
        """Return the symptom that this failure has if it is a write past the end of a buffer."""
        return None

    def cause(self, opinions: Opinions) -> tuple[Note, ...]:
        """Say whose fault it looks like."""
        return ()

    def without_op(self) -> str:
        """Return the sentence for a run that failed so with no framework call behind it."""
        return f"No framework op is behind this: {self.failure.title}"
