"""What a command returns."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from minrepro.model.report import Report
from minrepro.report.issue import escaped, explanation_text, fenced


@dataclass(frozen=True)
class Result:
    """The report and the script, as they were written to `folder`. Jupyter shows it as the script and its findings."""

    report: Report
    folder: Path
    source: str | None = None  # the text of repro.py

    @property
    def verdict(self) -> str:
        return self.report.verdict

    def _repr_markdown_(self) -> str:
        report = self.report
        cause = escaped(report.cause.statement) if report.cause else ""
        code = fenced(self.source, "python") if self.source else ""
        listed = explanation_text(report, with_values=True)
        heading = f"**{self.verdict}**: {escaped(str(self.folder))}"
        return "\n\n".join(part for part in (heading, code, cause, listed) if part)
