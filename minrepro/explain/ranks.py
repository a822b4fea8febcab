"""What the ranks of a job were doing, and at which collective they parted."""

from __future__ import annotations

from collections.abc import Mapping

from minrepro.model.ranks import Collective, Rank, first_disagreement, grouped, standoff
from minrepro.model.recording import Recording
from minrepro.model.report import Cause, Note, RankIncident, Report
from minrepro.probe.layout import DDP_BACKWARD

_MOST_STACKS = 4
_WRAPPER_FRAMES = (" in wrapper", " in handle_torch_function")
_RULE = "All ranks of a group must make the same collectives in the same order, on tensors of the same size."
_UNEVEN = "That happens where one rank has more batches than another."


def _placed(collective: Collective) -> str:
    return f"{collective} at {collective.call.location}" if collective.call.location else str(collective)


def _on_each_rank(made: Mapping[int, Collective]) -> str:
    return "; ".join(grouped((rank, _placed(collective)) for rank, collective in made.items()))


def _disagreement(made: Mapping[int, Collective]) -> Cause:
    """Word the first place where the ranks made different collectives."""
    any_collective = next(iter(made.values()))
    number = (any_collective.number or 0) + 1
    names = {collective.call.name for collective in made.values()}
    why = _UNEVEN if DDP_BACKWARD in names and len(names) > 1 else _RULE
    each = _on_each_rank(made)
    return Cause("usage", f"The ranks first disagree at collective {number:,} of their group ({each}). {why}")


def cause_of(recording: Recording) -> Cause | None:
    """Return the cause, if the ranks made different collectives or wait for each other."""
    differing = first_disagreement(recording.ranks)
    if differing:
        return _disagreement(differing)
    waiting = standoff(recording.ranks)
    if not waiting:
        return None
    each = _on_each_rank(waiting)
    return Cause("usage", f"Each rank waits for a call that another will make only after its own ({each}).")


def _incident(rank: Rank, recording: Recording, own_call: str | None, differing: Collective | None) -> RankIncident:
    failed_in_op = rank.rank == recording.rank and recording.culprit is not None
    if failed_in_op and own_call and not rank.stack:
        return RankIncident(rank.rank, recording.failure.location, own_call)
    waiting = rank.waits_in or differing
    if not waiting:
        return RankIncident(rank.rank, rank.location, None, rank.calls, rank.stack)
    location = waiting.call.location or rank.location
    return RankIncident(rank.rank, location, str(waiting), rank.calls, rank.stack)


def incidents(recording: Recording, own_call: str | None) -> tuple[RankIncident, ...] | None:
    """Return where each rank was and in which call, or None for a job without ranks."""
    differing = first_disagreement(recording.ranks)
    return tuple(_incident(rank, recording, own_call, differing.get(rank.rank)) for rank in recording.ranks) or None


def _ends_of_stack(rank: Rank) -> str:
    """Return the user's innermost frame, the call that it makes, and the innermost of all."""
    own_frames = [index for index, frame in enumerate(rank.stack) if frame.startswith(f"{rank.location} ")]
    own = max(own_frames, default=0)
    below = [frame for frame in rank.stack[own + 1 :] if not frame.endswith(_WRAPPER_FRAMES)]
    if len(below) > 2:
        below = [below[0], "...", below[-1]]
    return " > ".join([rank.stack[own], *below])


def findings(recording: Recording) -> tuple[Note, ...]:
    """Return notes on the ranks' stacks, and on ranks that were not seen."""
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
    if recording.culprit is not None and not failed_while_waiting:
        return report
    cause = cause_of(recording)
    return report.with_cause(cause) if cause else report
