"""What each inquiry starts from, and what it may add to the result."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from minrepro.engine.oracle import Oracle
from minrepro.engine.programs import Programs
from minrepro.explain.earned import Earned, statements
from minrepro.frameworks.base import Framework
from minrepro.model.program import Program
from minrepro.model.report import Avoidance, Condition, Kernel, Note, Report


@dataclass(frozen=True)
class Verified:
    """A Program whose script has passed the gate."""

    reduced: Program
    first: Program  # the failing calls at the user's size
    oracle: Oracle[Program]
    report: Report  # with the explanation so far
    own_call: Program | None = None  # the user's op alone, at its size, if it fails so

    @property
    def programs(self) -> Programs:
        assert isinstance(self.oracle.subject, Programs)
        return self.oracle.subject

    @property
    def framework(self) -> Framework:
        return self.programs.framework

    @property
    def is_steady(self) -> bool:
        """One pass of a flaky script would prove nothing."""
        return self.oracle.evidence.runs == 1

    def with_addition(self, addition: Addition) -> Verified:
        return replace(self, report=addition.added_to(self.report))


@dataclass(frozen=True)
class Addition:
    """What one inquiry has found."""

    kernel: Kernel | None = None
    workarounds: tuple[Earned[Avoidance], ...] = ()  # narrower than those that are known, so they come first
    findings: tuple[Note, ...] = ()  # each tells of a file, of a tool that could not run, or of a search in vain
    condition: Earned[Condition] | None = None
    files: dict[str, str] = field(default_factory=dict)

    def added_to(self, report: Report) -> Report:
        workarounds = (*statements(self.workarounds), *report.workarounds)
        kernel = self.kernel or report.kernel
        condition = self.condition.statement if self.condition else report.condition
        report = replace(report, kernel=kernel, workarounds=workarounds, condition=condition)
        return report.with_findings(*self.findings)


def is_one_op(program: Program) -> bool:
    return sum(not call.sink for call in program.calls) == 1


def plain_and_awaited(program: Program) -> Program:
    """Return the calls without their check, and with a wait for the device after them."""
    return replace(program, check=None, settings={**program.settings, "synchronize": True, "wait": True})
