"""Lists the last ops of a run, for an issue that has no script."""

from __future__ import annotations

from minrepro.frameworks import framework_named
from minrepro.model.program import Call
from minrepro.model.recording import Event, Recording

_MOST_OPS = 12
_MOST_OPERANDS = 6


def _located(text: str, call: Call) -> str:
    return text[:250] + (f"  # {call.location}"[:100] if call.location else "")


def _of_event(event: Event, recording: Recording) -> str:
    graph = recording.graphs.get(event.graph or "")
    function = graph.get("function") if isinstance(graph, dict) else None
    operands = ", ".join(str(operand.tensor) for operand in event.operands[:_MOST_OPERANDS])
    return _located(f"{event.call.target}({function or operands})", event.call)


def _of_call_in_graph(call: Call) -> str:
    results = ", ".join(str(result.tensor) for result in call.results[:_MOST_OPERANDS])
    return _located(f"    {call.target} -> {results}", call)


def last_ops(recording: Recording) -> str:
    """Return a line for each of the last calls. A graph is listed once, and the one that failed with its last ops."""
    latest: dict[str | int, Event] = {}
    for event in recording.events:
        latest.pop(event.graph or event.serial, None)
        latest[event.graph or event.serial] = event
    lines = []
    for event in list(latest.values())[-_MOST_OPS:]:
        lines.append(_of_event(event, recording))
        if event.graph is not None and event.serial == recording.culprit:
            inside = framework_named(recording.framework).calls_of(event, recording)
            lines += map(_of_call_in_graph, inside[-_MOST_OPS:])
    return "\n".join(lines)
