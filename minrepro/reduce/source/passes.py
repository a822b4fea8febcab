"""The passes over the user's source, in order: first those that make later trials cheaper."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import libcst as cst

from minrepro.reduce.source.deletions import drop_clauses, drop_items, drop_statements, never_ran, take_subexpressions
from minrepro.reduce.source.edits import SourceProblem, sweep, tree_of, try_edits
from minrepro.reduce.source.inlining import flatten_classes, hoist_blocks, inline_functions, inline_variables
from minrepro.reduce.source.numbers import lower_equal_numbers, lower_numbers
from minrepro.reduce.source.tree import EditRule


def _sweeping(rule: EditRule) -> Callable[[SourceProblem], None]:
    def run_pass(problem: SourceProblem) -> None:
        sweep(problem, rule)

    run_pass.__name__ = rule.__name__
    return run_pass


def require_ending(problem: SourceProblem) -> None:
    problem.consider(replace(problem.best, may_run_on=False))


def drop_working_folder(problem: SourceProblem) -> None:
    problem.consider(replace(problem.best, reads_working_folder=False))


def drop_what_never_ran(problem: SourceProblem) -> None:
    """Drop all of it, or else all that is outside functions that never ran: a compiler may have read those."""
    tree = tree_of(problem.best.text)
    ran = problem.subject.observer(problem.best).lines(tree)
    idle = never_ran(tree, ran) if ran else []
    functions = {node: tree.enclosing(node, cst.FunctionDef) for node in idle}
    plain = [node for node, outer in functions.items() if not outer or not ran.isdisjoint(tree.lines[outer.body])]
    try_edits(problem, enumerate(dict.fromkeys(nodes) for nodes in (idle, plain) if nodes))


def pin_batches(problem: SourceProblem) -> None:
    sweep(problem, problem.subject.stand_ins(problem.best).pin_batches)


def use_observed_values(problem: SourceProblem) -> None:
    stand_ins = problem.subject.stand_ins(problem.best)
    sweep(problem, stand_ins.fold_settings)
    sweep(problem, stand_ins.replace)


def flatten(problem: SourceProblem) -> None:
    """Each of these makes room for the others, so they take turns until none finds anything."""
    before = None
    while before != problem.best:
        before = problem.best
        for rule in (inline_functions, flatten_classes, hoist_blocks):
            sweep(problem, rule)


PASSES: tuple[Callable[[SourceProblem], None], ...] = (
    require_ending,
    drop_working_folder,
    drop_what_never_ran,
    pin_batches,
    _sweeping(hoist_blocks),
    require_ending,
    use_observed_values,
    _sweeping(drop_statements),
    flatten,
    *map(
        _sweeping, (take_subexpressions, lower_equal_numbers, drop_clauses, drop_items, inline_variables, lower_numbers)
    ),
)
