"""Passes that shrink sizes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace

from minrepro.model.program import Program
from minrepro.model.size_parameters import SizeParameters, Sizes
from minrepro.reduce.program.rules import ProgramProblem, Rules
from minrepro.reduce.program.search import Search
from minrepro.reduce.program.slots import GROUPINGS, slot_parameters


def _in_step(program: Program, rules: Rules, indices: list[int]) -> Iterator[SizeParameters]:
    """Two calls of one op are left only where one trips over the other, and then they must keep the same sizes."""

    def turned(parameters: SizeParameters, sizes: Sizes) -> Program | None:
        changed = parameters.build(sizes)
        for index in indices[1:]:
            twins = (
                (d for d in rules.size_parameters(changed, index) if d.sizes.keys() == sizes.keys()) if changed else ()
            )
            twin = next(iter(twins), None)
            changed = twin.build(sizes) if twin else None
        return changed

    for parameters in rules.size_parameters(program, indices[0]):
        if all(
            any(other.sizes == parameters.sizes for other in rules.size_parameters(program, index))
            for index in indices[1:]
        ):
            yield replace(parameters, build=functools.partial(turned, parameters))


def all_size_parameters(program: Program, rules: Rules) -> Iterator[SizeParameters]:
    """Yield the parameters of the op rules, then the generic ones unless a rule covers the whole program."""
    by_target: dict[str, list[int]] = {}
    for index, call in enumerate(program.calls):
        if not call.sink:
            by_target.setdefault(call.target, []).append(index)
    ruled = [parameters for indices in by_target.values() for parameters in _in_step(program, rules, indices)]
    yield from ruled
    if not ruled or len(by_target) > 1 or not ruled[0].is_complete:
        yield from (slot_parameters(program, grouping) for grouping in GROUPINGS)


def searches(problem: ProgramProblem) -> Iterator[Search]:
    """Each is made from the Program that is best when its turn comes."""
    for position in itertools.count():
        parameters = next(
            itertools.islice(all_size_parameters(problem.best, problem.subject.rules), position, None), None
        )
        if parameters is None:
            return
        yield Search(problem, parameters)


def cap_axes(problem: ProgramProblem) -> None:
    """Take one bold step, early, since every later trial is faster on small tensors."""
    next(searches(problem)).cap()


def halve_axes(problem: ProgramProblem) -> None:
    """Halve the largest size that can be halved. A time has no exact boundary, and even sizes keep a call typical."""
    next(searches(problem)).halve()


def shrink_axes(problem: ProgramProblem) -> None:
    for search in searches(problem):
        search.run()
