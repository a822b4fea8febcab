"""The slices to try, from the one that leaves out most to the one that leaves out least."""

from __future__ import annotations

import ast
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from minrepro.probe.protocol import Fact, Trail
from minrepro.reduce.source import groups, text
from minrepro.reduce.source.slicing.flattening import (
    UNKNOWN,
    Driver,
    Flattener,
    drivers_of,
    failing_statement,
    has_loop,
)
from minrepro.reduce.source.slicing.marking import without_marks
from minrepro.reduce.source.slicing.needs import Needs
from minrepro.reduce.source.tree import Tree, code, first_name, last_name, statements

_SEVERAL_TURNS = 3
_RANK = re.compile(r"(.*[._])?rank")
_WORLD_SIZE = re.compile(r"(.*[._])?(world(_size)?|nprocs|n(um)?_?(procs|processes|gpus|replicas))", re.IGNORECASE)
_RESULT = "result"


@dataclass(frozen=True)
class Start:
    """A text that may show the failure. A stopped run stores these under their names."""

    description: str
    text: str
    world_size: int = 0  # with one, the text is what each of so many ranks runs


@dataclass(frozen=True)
class _Plan:
    description: str
    turns: int | None  # of each loop on the way to the failure; None for as many as are written
    data: Literal["plain", "alike", "own"]
    calls_model: bool = False  # in place of the trainer that called it


_ONE_TURN = _Plan("the failing turn, on plain tensors", 1, "plain")
_MODEL_ALONE = _Plan("the call of the model, on tensors like yours", 1, "alike", calls_model=True)
_ONE_TURN_ALIKE = _Plan("the failing turn, on tensors like yours", 1, "alike")
_SEVERAL = _Plan("several turns, on tensors like yours", _SEVERAL_TURNS, "alike")
_OWN_DATA = _Plan("several turns, on what your code makes", _SEVERAL_TURNS, "own")
_AS_WRITTEN = _Plan("the loops as they are written", None, "own")


def _facts(trail: Trail, drivers: Sequence[Driver]) -> dict[str, Fact]:
    """Return the facts of the drivers, as if they were one frame. An inner variable hides an outer one of its name."""
    facts = dict(trail["globals"])
    for driver in drivers:
        inside = list(ast.walk(driver.function)) if driver.function else []
        own = {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        own |= {node.arg for node in inside if isinstance(node, ast.arg)}
        facts = {key: fact for key, fact in facts.items() if re.sub(r"^len\(|[.)].*", "", key) not in own}
        facts.update(driver.frame["facts"])
    return facts


def _for_ranks(stand_ins: Mapping[str, str], world_size: int) -> dict[str, str]:
    """Return the stand-ins with the rank and the number of ranks that the slice will have."""
    changed = dict(stand_ins)
    for key, stand_in in stand_ins.items():
        if stand_in.isdigit() and _RANK.fullmatch(key):
            changed[key] = "rank" if world_size > 1 else "0"
        elif stand_in.isdigit() and _WORLD_SIZE.fullmatch(key):
            changed[key] = str(world_size)
    return changed


def _to_check(failing: ast.stmt, models: Sequence[str]) -> list[ast.stmt]:
    """Return the failing statement, and then an expression for all that it has computed."""
    value = getattr(failing, "value", None)
    if isinstance(failing, ast.Assign):
        return [failing, *statements(f"[{code(failing.targets[0])}]")]
    if not isinstance(value, ast.Call):
        return [failing]
    if last_name(value) not in ("backward", "step"):
        return statements(f"{_RESULT} = {code(value)}\n[{_RESULT}]")
    outermost = [model for model in models if first_name(ast.parse(model, mode="eval").body) == model]
    of_weight = "p.grad" if last_name(value) == "backward" else "p"
    parts = [f"[{of_weight} for p in {model}.parameters() if p.grad is not None]" for model in outermost]
    if last_name(value) == "backward" and isinstance(value.func, ast.Attribute):
        parts.insert(0, code(value.args[0]) if value.args else first_name(value.func))
    return [failing, *statements(f"[{', '.join(parts)}]")]


class Slicer:
    """Cuts slices from one marked text.

    `ranks` is the size of the job's process group, or 0. With `ends_on_value`, a slice ends on what is to be checked.
    """

    def __init__(self, marked: str, trail: Trail, ranks: int, ends_on_value: bool) -> None:
        self._marked = marked
        self._trail = trail
        self._ranks = ranks
        self._ends_on_value = ends_on_value
        tree = Tree(marked)
        self._drivers = drivers_of(tree, trail["frames"])
        self._looping = [number for number, driver in enumerate(self._drivers) if has_loop(tree, driver)]

    @property
    def stand_ins(self) -> dict[str, str]:
        """What each variable of the drivers was worth, for a statement that turns out not to run without its data."""
        return {key: fact["alike"] for key, fact in _facts(self._trail, self._drivers).items() if key.isidentifier()}

    def _depth(self, plan: _Plan) -> int:
        """Return how many drivers give way. Below a loop that is repeated, functions must run to their ends."""
        if plan.turns == 1 or not self._looping:
            return len(self._drivers)
        return (self._looping[0] if plan.turns is None else self._looping[-1]) + 1

    def _stand_ins(self, plan: _Plan, drivers: Sequence[Driver], body: list[ast.stmt]) -> dict[str, str]:
        facts = _facts(self._trail, drivers)
        if plan.data != "own":
            return {
                key: fact["plain" if plan.data == "plain" else "alike"]
                for key, fact in facts.items()
                if fact["is_faithful"]
            }
        supplied = (each for each in ast.walk(ast.Module(body, [])) if isinstance(each, ast.Assign))
        names = {
            name.id
            for each in supplied
            if code(each.value) == UNKNOWN or code(each.value).startswith("next(iter(")
            for name in ast.walk(each.targets[0])
            if isinstance(name, ast.Name)
        }
        settings = {key for key, fact in facts.items() if fact["alike"].startswith("SimpleNamespace(")}
        options = {key for key, fact in facts.items() if key.rpartition(".")[0] in settings and fact["is_faithful"]}
        return {key: fact["alike"] for key, fact in facts.items() if key in names | options}

    def _cut(self, plan: _Plan, world_size: int) -> str | None:
        tree = Tree(self._marked)
        drivers = drivers_of(tree, self._trail["frames"])[: self._depth(plan)]
        model_call = self._trail["model_call"]
        if plan.calls_model and model_call is None:
            return None
        if plan.calls_model:
            roots = statements(f"{_RESULT} = {model_call}")
        else:
            roots = [failing_statement(tree, drivers[-1].running)]
        if self._ends_on_value:
            roots = _to_check(roots[0], self._trail["models"])
        body = Flattener(tree, plan.turns).flattened(drivers, roots)
        if self._ends_on_value and roots[-1] not in body:
            body.append(copy.deepcopy(roots[-1]))
            roots = [*roots[:-1], body[-1]]
        stand_ins = self._stand_ins(plan, drivers, body)
        if world_size:
            stand_ins = _for_ranks(stand_ins, world_size)
        return code(ast.Module(Needs(body, roots, stand_ins, is_wide=plan.turns != 1).sliced(), []))

    def _start(self, plan: _Plan, world_size: int) -> Start | None:
        cut = self._cut(plan, world_size)
        if cut is not None and world_size > 1:
            cut = groups.as_one_of_many(cut, world_size)
        elif cut is not None:
            cut = groups.as_group_of_one(cut)
        if cut is None or UNKNOWN in cut:
            return None
        try:
            unknown = text.unbound_names(cut) - text.USUAL_IMPORTS.keys()
        except SyntaxError:
            return None
        complete = text.completed(text.canonical(cut), frozenset(unknown))
        description = plan.description + (f", on {world_size} ranks" if world_size > 1 else "")
        return None if complete is None else Start(description, complete, world_size if world_size > 1 else 0)

    def starts(self, may_run_long: bool, most_ranks: int) -> Iterator[Start]:
        """Yield the slices. With `may_run_long`, the last has the loops of the real run."""
        if not self._drivers:
            if may_run_long:
                yield Start(_AS_WRITTEN.description, groups.as_group_of_one(without_marks(self._marked)))
            return
        first = _ONE_TURN_ALIKE if self._ends_on_value else _ONE_TURN
        plans = [first, _MODEL_ALONE, _SEVERAL, _OWN_DATA, *([_AS_WRITTEN] if may_run_long else [])]
        sizes = [min(self._ranks, 1)]
        if min(self._ranks, most_ranks) > 1 and not self._ends_on_value:
            sizes.append(min(self._ranks, most_ranks))
        for plan in plans:
            yield from filter(None, (self._start(plan, size) for size in sizes))
