"""The lines about the user's own run and about the condition, for the terminal, a notebook and the issue alike."""

from __future__ import annotations

from collections.abc import Iterator

from minrepro.model.ranks import grouped
from minrepro.model.report import Condition, Incident, Kernel, Turn


def _turn_in_words(turn: Turn) -> str:
    is_a_line = ":" in turn.loop
    return f"turn {turn.turn:,} of the loop at {turn.loop}" if is_a_line else f"{turn.loop} {turn.turn:,}"


def _when(incident: Incident) -> Iterator[str]:
    """Yield the user's own counts. Where their loop has none, say what minrepro has counted."""
    yield from (f"in {_turn_in_words(turn)}" for turn in dict.fromkeys(incident.turns) if turn.turn is not None)
    if incident.iteration is None and incident.step:
        yield f"after {incident.step:,} backward pass{'es' if incident.step > 1 else ''}"


def _place(incident: Incident) -> str:
    location = incident.location
    if location and incident.library_location:
        location += f" (through {incident.library_location})"
    caller = incident.called_from and f"called from {incident.called_from}"
    layer = incident.module and f"in layer {incident.module}"
    phase = "in the backward pass" if incident.is_in_backward else None
    return ", ".join(filter(None, (location, caller, layer, *_when(incident), phase)))


def incident_lines(incident: Incident | None, with_values: bool = True) -> list[str]:
    if incident is None:
        return []
    lines = [_place(incident), incident.call]
    if with_values and incident.value is not None:
        lines.append(f"index {incident.value} is outside a range of {incident.limit}")
    if incident.changed:
        lines.append(f"changed since this line last passed: {'; '.join(incident.changed)}")
    ranks = ((r.rank, " in ".join(filter(None, (r.location, r.call)))) for r in incident.ranks or ())
    return [line for line in (*lines, *incident.origins, *grouped(pair for pair in ranks if pair[1])) if line]


def kernel_lines(kernel: Kernel | None) -> list[str]:
    if kernel is None:
        return []
    library = f", of {kernel.library}" if kernel.library else ""
    lines = (
        kernel.name and f"Kernel: {kernel.name}{library}",
        kernel.engine and f"cuDNN's engine: {kernel.engine}",
        kernel.reason and f"cuDNN's own words: {kernel.reason}",
        kernel.sanitizer and f"compute-sanitizer: {kernel.sanitizer}",
    )
    return [line for line in lines if line]


def condition_line(condition: Condition) -> str:
    return f"{condition.text} Checked on {condition.agreed} more calls of the same rank."
