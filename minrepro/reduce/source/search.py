"""Chooses which edits to try, so that a script gets small in few trials. Each trial may compile for seconds.

Every proposal has a chance of keeping the failure, and a gain. A trial takes as many of the best as make its expected
gain grow. If it loses the failure, each of them becomes less likely by Bayes' rule, until it is tried alone. A round
runs several such trials side by side, and then merges those that kept the failure.
"""

from __future__ import annotations

import ast
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from minrepro.reduce.source import text
from minrepro.reduce.source.changes import on_cpu
from minrepro.reduce.source.derivatives import Linearity
from minrepro.reduce.source.groups import RANK_NAMES
from minrepro.reduce.source.observe import Seen
from minrepro.reduce.source.private_values import NEUTRAL_TEXT, private_texts
from minrepro.reduce.source.rules.proposal import SURE
from minrepro.reduce.source.subject import Key, Record, Source, SourceProblem
from minrepro.reduce.source.tree import Edit, Tree, code, last_name

_LEAST_JOINT_CHANCE = 0.3
_WORTH_OF_A_SECOND = 0.3  # a trial must be expected to gain this much for each second that it takes
_LEAST_WORTH = 0.05
_SECOND_CHANCE = 0.3  # of an edit that has failed, as a share of its first
_MUCH_SMALLER = 0.8
_LARGE_GAIN = 8  # about a short statement


@dataclass(frozen=True)
class _Option:
    """A proposal, with what is known of it."""

    key: Key
    edit: Edit
    chance: float
    gain: float
    touched: frozenset[ast.AST]  # the nodes that it replaces, and all inside them

    @property
    def worth(self) -> float:
        return self.chance * self.gain


def _outline(node: ast.AST | None) -> str:
    """Return a name for a node that outlasts edits inside it."""
    if isinstance(node, ast.Assign):
        return f"{code(node.targets[0])} ="
    if isinstance(node, ast.Expr):
        return _outline(node.value)
    return f"{type(node).__name__} {getattr(node, 'name', '') or last_name(node)}"


class _Round:
    """The options for one text."""

    def __init__(self, problem: SourceProblem) -> None:
        self._best = problem.best
        self._subject = problem.subject
        self._records = problem.subject.records
        self._size = text.size(self._best.text)
        self._tree, seen = problem.subject.observation(self._best)
        self._proposals = list(self._keyed_proposals(seen))

    def _keyed_proposals(self, seen: Seen) -> Iterator[tuple[Key, Edit, float]]:
        tree = self._tree
        linearity = Linearity(tree)
        counts: Counter[tuple[str, ...]] = Counter()
        for node in tree.nodes:
            offered = ((rule, each) for rule in self._subject.rules for each in rule(tree, node, seen))
            proposals = [(rule, each) for rule, each in offered if each.chance and each.edit]
            proposals = [(rule, each) for rule, each in proposals if linearity.is_kept_by(each.edit)]
            scope = tree.enclosing(node, ast.FunctionDef)
            place = (_outline(scope), _outline(tree.statement_of(node)), _outline(node)) if proposals else ()
            for rule, proposal in proposals:
                name = (rule.__name__, *place, proposal.label)
                counts[name] += 1
                yield (*name, str(counts[name])), proposal.edit, proposal.chance

    def candidate(self, edits: Sequence[Edit]) -> Source | None:
        """Return the script after these edits and without what only they needed, unless it can be seen to be broken."""
        merged = {node: new for edit in edits for node, new in edit.items()}
        try:
            edited = text.without_orphans(self._tree.edited(merged), self._tree.read_counts)
        except (SyntaxError, ValueError, AttributeError, IndexError, TypeError):  # the edit has left no valid tree
            return None
        complete = text.completed(edited, self._subject.may_lack)
        case = None if complete is None else replace(self._best, text=complete)
        return case if case is not None and self._subject.keeps_form(case) else None

    def _gain(self, edit: Edit) -> float:
        candidate = self.candidate([edit])
        return 0 if candidate is None else self._size - text.size(candidate.text)

    def _options(self, trusts_old_gains: bool) -> list[_Option]:
        """Return the options that may gain something, the best first."""
        options = []
        for key, edit, prior in self._proposals:
            record = self._records.setdefault(key, Record())
            if record.factor == 0:
                continue
            if record.measured_at != self._size and not (trusts_old_gains and record.measured_at):
                record.gain, record.measured_at = self._gain(edit), self._size
            touched = frozenset(part for node in edit for part in ast.walk(node) if hasattr(part, "lineno"))
            options.append(_Option(key, edit, min(prior * record.factor, SURE), record.gain, touched | edit.keys()))
        return sorted((option for option in options if option.worth >= _LEAST_WORTH), key=lambda each: -each.worth)

    def batches(self) -> list[list[_Option]]:
        """Return the options for each trial of a round. No two touch the same node, so that all can be merged.

        Measuring each gain anew takes as long as several trials, so that is done only when the old ones offer nothing.
        """
        return self._batches(self._options(trusts_old_gains=True)) or self._batches(self._options(False))

    def _batches(self, waiting: list[_Option]) -> list[list[_Option]]:
        taken: set[ast.AST] = set()
        batches: list[list[_Option]] = []
        while len(batches) < self._subject.trials_in_a_round and (batch := self._next_batch(waiting, taken)):
            batches.append(batch)
        return batches

    def _next_batch(self, waiting: list[_Option], taken: set[ast.AST]) -> list[_Option]:
        """Return options that are together worth a trial. One that is small and likely rides with larger ones."""
        batch: list[_Option] = []
        chance, gain = 1.0, 0.0
        for option in waiting:
            joint_chance = chance * option.chance
            if not taken.isdisjoint(option.touched) or (batch and joint_chance < _LEAST_JOINT_CHANCE):
                continue
            if joint_chance * (gain + option.gain) <= chance * gain:
                continue
            joint = self.candidate([each.edit for each in (*batch, option)])
            joint_gain = 0 if joint is None else self._size - text.size(joint.text)
            if not batch:
                record = self._records[option.key]
                record.gain, record.measured_at = joint_gain, self._size
            if joint_chance * joint_gain > chance * gain:
                batch.append(option)
                taken |= option.touched
                chance, gain = joint_chance, joint_gain
        return batch if chance * gain >= _WORTH_OF_A_SECOND * self._subject.trial_seconds else []

    def learn_from_loss(self, batch: Sequence[_Option]) -> None:
        """Lower the chances of edits that have lost the failure together."""
        joint = math.prod(option.chance for option in batch)
        for option in batch:
            record = self._records[option.key]
            chance = 1 - (1 - option.chance) / (1 - joint) if len(batch) > 1 else 0
            record.factor *= chance / option.chance
            record.lost_at = self._size

    def learn_from_success(self, batch: Sequence[_Option]) -> None:
        for option in batch:
            self._records[option.key].factor *= SURE / option.chance


def _play(round_: _Round, problem: SourceProblem) -> bool:
    """Try one round of batches, and accept what can be. Return whether there was any to try."""
    batches = round_.batches()
    candidates = [round_.candidate([option.edit for option in batch]) for batch in batches]
    kept = problem.survey(candidates)
    for position, batch in enumerate(batches):
        if position not in kept:
            round_.learn_from_loss(batch)
    if not kept:
        return bool(batches)
    merged = round_.candidate([option.edit for position in kept for option in batches[position]])
    kept.sort(key=lambda position: -sum(option.gain for option in batches[position]))
    if merged is not None:
        problem.subject.anticipate(merged)
    if problem.consider(merged):
        return True
    for position in kept:
        if problem.consider(candidates[position]):
            for later in kept[kept.index(position) + 1 :]:
                round_.learn_from_success(batches[later])
            break
        round_.learn_from_loss(batches[position])
    return True


def _give_second_chances(problem: SourceProblem) -> None:
    """An edit that has lost the failure may keep it in a much smaller script, and a large one in any smaller."""
    size = text.size(problem.best.text)
    for record in problem.subject.records.values():
        share = 1 if record.gain >= _LARGE_GAIN else _MUCH_SMALLER
        if record.factor < _SECOND_CHANCE and size < share * record.lost_at:
            record.factor = _SECOND_CHANCE


def _drop_launcher(problem: SourceProblem) -> None:
    """Run a script of several ranks as one process, once it no longer asks which rank it is."""
    best = problem.best
    if best.world_size and text.unbound_names(best.text).isdisjoint(RANK_NAMES):
        problem.consider(replace(best, world_size=0))


def edit_source(problem: SourceProblem) -> None:
    _give_second_chances(problem)
    while True:
        _drop_launcher(problem)
        before = problem.best
        problem.subject.prepare(before)
        round_ = _Round(problem)
        while problem.best is before:
            if not _play(round_, problem):
                return


def drop_allowances(problem: SourceProblem) -> None:
    """Require that the script ends by itself, and that it does without the user's working folder."""
    best = problem.best
    problem.subject.anticipate(best)
    ending, alone = replace(best, may_run_on=False), replace(best, reads_working_folder=False)
    problem.first([replace(ending, reads_working_folder=False), ending, alone])


def move_to_cpu(problem: SourceProblem) -> None:
    """A trial that opens no GPU is several times quicker, unless it must compile C++, and anyone can run the result."""
    tree = Tree(problem.best.text)
    if (edit := on_cpu(tree)) and not tree.read_counts["compile"]:
        problem.consider(replace(problem.best, text=tree.edited(edit)))


def drop_private_texts(problem: SourceProblem) -> None:
    """Put a neutral word in the place of each text that came from the user's run."""
    for private in private_texts(problem.best.text, problem.subject.in_code):
        tree = Tree(problem.best.text)
        edit: Edit = {each: repr(NEUTRAL_TEXT) for each in tree.find(ast.Constant) if each.value == private}
        problem.consider(replace(problem.best, text=tree.edited(edit)))


PASSES = (move_to_cpu, drop_allowances, edit_source, drop_private_texts)
