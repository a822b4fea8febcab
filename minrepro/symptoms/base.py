"""The interface of a kind of failure."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from minrepro.frameworks.base import Framework, ProgramGuess
from minrepro.frameworks.writer import Writer
from minrepro.model.failure import Failure
from minrepro.model.masking import Mask
from minrepro.model.program import Arg, Program
from minrepro.model.report import Cause, Note, Verified
from minrepro.model.script import Script
from minrepro.probe.protocol import ProbeOptions
from minrepro.trials.outcome import Isolation, Outcome

# Where the failure to compare with was seen. A paste may be cut off, or from a release with other class names. The
# same script fails at the same line, which tells apart errors that have no text.
Origin = Literal["run", "paste", "same script"]
_TELLING_SIZE = 16  # sizes that merely disagree with each other shrink further than this


@dataclass(frozen=True)
class Opinions:
    """What other runs say about the user's call. None stands for a run that was not made, or that has no vote."""

    on_gpu: bool = False
    op: str | None = None  # its family
    in_gradient: bool = False  # the forward call had passed
    misuse: str | None = None  # how it leaves its documented domain
    passes_as_is: str | None = None  # where the very same call passes, as in "on the CPU"
    passes_changed: str | None = None  # where it passes with another dtype or layout
    rejection: str | None = None  # a sentence on another run that refuses its arguments
    has_valid_shapes: bool = False  # a shape-only run accepts it
    fails_on_cpu: bool = False  # in the same way
    size_limit: tuple[str, int] | None = None  # a size at which it fails whatever the values, and below which it passes

    @property
    def as_misuse(self) -> Cause | None:
        if self.misuse is not None:
            return Cause("usage", f"The call is outside what its documentation allows: {self.misuse}.")
        return None

    @property
    def validity(self) -> str | None:
        """Return the best evidence that the call is valid, as sentences."""
        if self.passes_as_is is not None:
            return f"The same call passes {self.passes_as_is}."
        found = ["The framework's own check of shapes accepts the call."] if self.has_valid_shapes else []
        if self.passes_changed is not None:
            found.append(f"It passes {self.passes_changed}.")
        if self.size_limit is not None and (found or self.size_limit[1] >= _TELLING_SIZE):
            found.append("It passes with {} below {}.".format(*self.size_limit))
        return " ".join(found) or None


UNKNOWN = Cause("unknown", "No other run of this call shows whose fault it is.")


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
    never_ends = False  # so its script must be stopped from outside
    checks_values = False  # its script ends on an assertion of its own
    is_timed = False  # that assertion is on a time, so its trials run alone, and a run only names suspects
    clear_runs = 1  # in a row, before a smaller case is accepted
    is_between_calls = False  # no one call is at fault
    compares_devices = False  # that assertion needs the GPU and the CPU
    loses_values = False  # the process or the device takes the call's operands with it
    kills_worker = False  # each trial that shows it uses up a worker
    depends_on_heap = False  # so an earlier trial, or an early import, may make or hide it
    depends_on_free_memory = False  # so trials side by side may make or hide it
    keeps_sizes = False  # it is about how large they are, and a smaller size would only find this machine's limit
    advice: str | None = None  # what to do next if no script shows it, where reducing the source would not help
    slack_seconds = 5.0  # beyond five times the first trial, before one on the CPU is given up

    def __init__(self, failure: Failure, origin: Origin = "run") -> None:
        self.failure = failure
        self.origin = origin

    @classmethod
    def covers(cls, failure: Failure) -> bool:
        """Say whether this class stands for the failure. A subclass that says so too is preferred."""
        return failure.kind == cls.kind

    @classmethod
    def is_asked_for(cls, options: Mapping[str, Any]) -> bool:
        return cls.option is not None and bool(options.get(cls.option))

    @classmethod
    def shows_in_source(cls) -> bool:
        """Say whether the user's own script shows it by how it ends or by what it prints."""
        return not (cls.checks_values or cls.never_ends)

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

    def is_clear_in(self, outcome: Outcome, script: Script) -> bool:
        """Say whether an outcome that shows the failure does so with room to spare."""
        return True

    def shown_by_machine(self, outcome: Outcome) -> Failure | None:
        """Return the same for the outcome of a trivial program."""
        return self.shown_by(outcome) if self.ends_run else None

    def check_lines(self, writer: Writer) -> list[str]:
        """Return the script after its imports, with whatever it takes to show the failure."""
        return writer.plain_lines()

    def forms(self, guess: ProgramGuess, framework: Framework) -> Iterator[ProgramGuess]:
        """Yield the forms of a guess that are worth a trial."""
        yield guess

    def with_sound_inputs(self, program: Program) -> Program:
        """Return the program without input values that would trip its check whatever the calls do."""
        return program

    def admits(self, first: Program, case: Program) -> bool:
        """Say, without a trial, whether a candidate could show what the first failing Program does."""
        return True

    def is_promised_by(self, argument: Arg) -> bool:
        """Say whether an argument promises that this failure cannot happen. Without it, the bug would be another."""
        return False

    def title(self, shown: Failure) -> str:
        """Return the first line of a script. `shown` is worded as that script fails, and names the op."""
        return shown.title

    def masked(self, mask: Mask) -> Failure:
        """Return the failure with only what may be shared of its message."""
        return replace(self.failure, message=mask.text(self.failure.message))

    def quoted(self, verified: Verified) -> str:
        """Return what an issue quotes of a run of the script."""
        return verified.output

    def on_any_heap(self) -> Symptom | None:
        """Return the symptom that this failure has if it is a write past the end of a buffer."""
        return None

    def cause(self, opinions: Opinions) -> Cause:
        """Say whose fault it is, as far as the evidence goes."""
        return UNKNOWN

    def without_op(self) -> str:
        """Return the sentence for a run that failed so with no framework call behind it."""
        return f"No framework op is behind this: {self.masked(Mask()).title}"
