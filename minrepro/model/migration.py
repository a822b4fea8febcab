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


def _renamed(data: Any, names: dict[str, Any]) -> Any:
    """Return JSON with other references in place of these."""
    if isinstance(data, list):
        return [_renamed(item, names) for item in data]
    if not isinstance(data, dict):
        return data
    return names.get(data["ref"], data) if "ref" in data else {k: _renamed(v, names) for k, v in data.items()}


def _with_recomputation(calls: list[Any]) -> list[Any]:
    """5ffb48e gave a checkpoint its second operands through calls of `iter` and `next`. Now it has a second body."""
    lists = {call["results"][0]["name"]: call["args"][0]["value"] for call in calls if call["target"] == "iter"}
    taken = {c["results"][0]["name"]: lists[c["args"][0]["value"]["ref"]] for c in calls if c["target"] == "next"}
    if not taken:
        return calls
    first, second = ({name: versions[turn] for name, versions in taken.items()} for turn in (0, 1))
    plain = [call for call in calls if call["target"] not in ("iter", "next")]
    inside = [call for call in plain if call["regions"]]
    again = [{**call, "results": [], "regions": [{**call["regions"][0], "body": 1}]} for call in inside]
    after = [call for call in plain if not call["regions"]]
    return [*_renamed(inside, first), *_renamed(again, second), *after]


def _with_unused_weight(program: dict[str, Any]) -> dict[str, Any]:
    """5ffb48e had a flag for a weight of DDP's that no call uses. Now that is an input, which the region names."""
    regions = (region for call in program["calls"] for region in call["regions"])
    flags = [option for region in regions for option in region["options"] if option["name"] == "spare_weight"]
    if not flags:
        return program
    for flag in flags:
        flag.update(name="weights", value=[{"ref": "unused"}])
    device = max(tensor["device"] for tensor in program["inputs"].values())  # "cuda", if any is there
    return {
        **program,
        "inputs": {**program["inputs"], "unused": {"shape": [1], "device": device, "requires_grad": True}},
    }


def _guess(content: dict[str, Any]) -> dict[str, Any]:
    """247db32 said only in the description that values were guessed."""
    program = _with_unused_weight({**content["program"], "calls": _with_recomputation(content["program"]["calls"])})
    return {"has_guessed_values": "guessed" in content["description"], **content, "program": program}


_BY_CLASS = {"Recording": _recording, "Guess": _guess}


def migrated(kind: Any, content: Any) -> Any:
    """Return the JSON of a stored object of this class. Damaged JSON stays as it is: the decoder names the fault."""
    migrate = _BY_CLASS.get(kind.__name__)
    try:
        return migrate(content) if migrate else content
    except (AttributeError, LookupError, TypeError, ValueError):
        return content
