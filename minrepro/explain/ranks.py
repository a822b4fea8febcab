"""What the ranks of a job were doing, and at which collective they parted."""

from __future__ import annotations

from minrepro.model.ranks import Collective, Rank, first_disagreement, grouped, standoff
from minrepro.model.recording import Recording
from minrepro.model.report import Cause, Note, RankIncident, Report
from minrepro.probe.layout import DDP_BACKWARD

_MOST_STACKS = 4
_RULE = "All ranks of a group must make the same collectives in the same order, on tensors of the same size."
_UNEVEN = "That happens where one rank has more batches than another."


def _placed(collective: Collective) -> str:
    return f"{collective} at {collective.call.location}" if collective.call.location else str(collective)


def cause_of(recording: Recording) -> Cause | None:
    made = first_disagreement(recording.ranks)
    is_ordered = bool(made)
    made = made or standoff(recording.ranks)
    if not made:
        return None
    each = "; ".join(grouped((rank, _placed(collective)) for rank, collective in made.items()))
    if not is_ordered:
        return Cause("usage", f"Each rank waits for a call that another will make only after its own ({each}).")
    number = (next(iter(made.values())).number or 0) + 1
    names = {collective.call.name for collective in made.values()}
    why = _UNEVEN if DDP_BACKWARD in names and len(names) > 1 else _RULE
    return Cause("usage", f"The ranks first disagree at collective {number:,} of their group ({each}). {why}")


def _incident(rank: Rank, recording: Recording, own_call: str | None, differing: Collective | None) -> RankIncident:
    waiting = rank.waits_in or differing
    if rank.rank == recording.rank and recording.culprit is not None and own_call and not rank.stack:
        return RankIncident(rank.rank, recording.failure.location, own_call)
    return RankIncident(
        rank.rank,
        (waiting.call.location if waiting else None) or rank.location,
        str(waiting) if waiting else None,
        rank.calls,
        rank.stack,
    )


def incidents(recording: Recording, own_call: str | None) -> tuple[RankIncident, ...] | None:
    differing = first_disagreement(recording.ranks)
    return tuple(_incident(rank, recording, own_call, differing.get(rank.rank)) for rank in recording.ranks) or None


def _ends_of_stack(rank: Rank) -> str:
    """Return the user's innermost frame, the call that it makes, and the innermost of all."""
    own = max((i for i, frame in enumerate(rank.stack) if frame.startswith(f"{rank.location} ")), default=0)
    below = [
        frame for frame in rank.stack[own + 1 :] if not frame.endswith((" in wrapper", " in handle_torch_function"))
    ]
    return " > ".join([rank.stack[own], *(below if len(below) < 3 else (below[0], "...", below[-1]))])


def findings(recording: Recording) -> tuple[Note, ...]:
    ranks = recording.ranks
    stacks = grouped((rank.rank, _ends_of_stack(rank)) for rank in ranks if rank.stack)[:_MOST_STACKS]
    notes = [Note(f"The stack of {text}", "stack-trace") for text in stacks]
    if ranks and len(ranks) < ranks[0].world_size:
        text = f"Only {len(ranks)} of {ranks[0].world_size} ranks were seen."
        notes.append(Note(f"{text} Trace each node, and give all the recordings to `minrepro reduce`.", "hint"))
    return tuple(notes)


def with_account(report: Report, recording: Recording) -> Report:
    """Add what the ranks were doing. Their disagreement is the cause, unless it is only the echo of an op's error."""
    if report.cause is not None:
        return report
    report = report.with_findings(*findings(recording))
    failed_while_waiting = any(rank.rank == recording.rank and rank.waits_in for rank in recording.ranks)
    cause = cause_of(recording) if recording.culprit is None or failed_while_waiting else None
    return report.with_cause(cause) if cause else report
