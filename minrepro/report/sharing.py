"""What `report.json` and `issue.md` may say of the user's own run. The terminal shows all of it."""

from __future__ import annotations

from dataclasses import replace

from minrepro.model.masking import Mask
from minrepro.model.recording import Recording
from minrepro.model.report import Incident, Report
from minrepro.symptoms import symptom_of

_NEAR_THE_RANGE = 100


def _without_far_index(incident: Incident | None) -> Incident | None:
    """Keep an index that has just missed its range. One that is far off is no index, but data such as an id."""
    if incident is None or incident.value is None or incident.limit is None:
        return incident
    is_near = -_NEAR_THE_RANGE <= incident.value <= incident.limit + _NEAR_THE_RANGE
    return incident if is_near else replace(incident, value=None)


def shareable_report(report: Report, recording: Recording | None) -> Report:
    """Return the report with only the safe part of the original error. Notes mask their own quotes."""
    if report.failure is None:
        return report
    mask = (recording.mask if recording else Mask()).with_printed(report.verified.output)
    failure = symptom_of(report.failure).masked(mask)
    return replace(report, failure=failure, incident=_without_far_index(report.incident))
