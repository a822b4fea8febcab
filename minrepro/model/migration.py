"""Brings what an earlier release has stored into today's form, before it is decoded.

Nothing else in minrepro knows what earlier releases wrote. A field that was only added needs nothing here, since it has
a default.
"""

from __future__ import annotations

from typing import Any

from minrepro.model.details import tagged


def _recording(content: dict[str, Any]) -> dict[str, Any]:
    details = tagged(content["failure"]["kind"], dict(content.get("details", {})))
    graphs = content.get("graphs", {})
    if content["framework"] == "torch":  # 247db32 kept only the back end of a compiled graph
        graphs = {key: {"options": {"backend": graph.get("backend")}, **graph} for key, graph in dict(graphs).items()}
    return {**content, "details": details, "graphs": graphs}


def _guess(content: dict[str, Any]) -> dict[str, Any]:
    """247db32 said only in the description that values were guessed."""
    return {"has_guessed_values": "guessed" in content["description"], **content}


_BY_CLASS = {"Recording": _recording, "Guess": _guess}


def migrated(kind: Any, content: Any) -> Any:
    """Return the JSON of a stored object of this class. Damaged JSON stays as it is: the decoder names the fault."""
    migrate = _BY_CLASS.get(kind.__name__)
    try:
        return migrate(content) if migrate else content
    except (AttributeError, LookupError, TypeError, ValueError):
        return content
