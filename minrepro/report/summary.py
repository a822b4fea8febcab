"""The lines about the user's own run and about the condition, for the terminal, a notebook and the issue alike."""

from __future__ import annotations

from minrepro.model.ranks import grouped
from minrepro.model.report import Condition, Incident


def incident_lines(incident: Incident | None, with_values: bool = True) -> list[str]:
    if incident is None:
        return []
    step = None if incident.step is None else f"in step {incident.step + (not incident.is_after_backward):,}"
    layer, phase = (
        incident.module and f"in layer {incident.module}",
        ("in the backward pass" if incident.is_in_backward else ""),
    )
    place = ", ".join(filter(None, (incident.location, layer, step, phase)))
    lines = [place, incident.call]
    if with_values and incident.value is not None:
        lines.append(f"index {incident.value} is outside a range of {incident.limit}")
    if incident.changed:
        lines.append(f"changed since this line last passed: {'; '.join(incident.changed)}")
    ranks = ((r.rank, " in ".join(filter(None, (r.location, r.call)))) for r in incident.ranks or ())
    return [line for line in (*lines, *incident.origins, *grouped(pair for pair in ranks if pair[1])) if line]


def condition_line(condition: Condition) -> str:
    return f"{condition.text} Checked on {condition.agreed} more calls of the same rank."
