"""Passes over what surrounds the calls: flags, environment variables and the ballast."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TypeVar

from minrepro.model.program import Program
from minrepro.reduce.program.rules import ProgramProblem

T = TypeVar("T")
_BALLAST_STEP = 16 << 20


def _fewer(mapping: Mapping[str, T]) -> Iterator[dict[str, T]]:
    yield {}
    for dropped in mapping:
        yield {name: value for name, value in mapping.items() if name != dropped}


def reset_settings(problem: ProgramProblem) -> None:
    problem.each(lambda program: (replace(program, settings=fewer) for fewer in _fewer(program.settings)))


def _fewer_variables(program: Program) -> Iterator[Program]:
    yield from (replace(program, env=fewer) for fewer in _fewer(program.env))
    for name, value in program.env.items():
        flags = value.split()
        for index in range(len(flags) if len(flags) > 1 else 0):
            yield replace(program, env={**program.env, name: " ".join(flags[:index] + flags[index + 1 :])})


def drop_variables(problem: ProgramProblem) -> None:
    """Drop variables and flags one by one. This comes last, since each new environment costs an import."""
    problem.each(_fewer_variables)


def shrink_ballast(problem: ProgramProblem) -> None:
    """Leave more and more memory free, until the failure goes."""
    free = problem.best.free_bytes
    if free is None or problem.consider(replace(problem.best, free_bytes=None)):
        return
    step = max(free, _BALLAST_STEP)
    while problem.consider(replace(problem.best, free_bytes=free + step)) and free < 1 << 40:
        free, step = free + step, step * 2
    while (step := step // 2 >> 20 << 20) >= max(_BALLAST_STEP, free // 16):
        if problem.consider(replace(problem.best, free_bytes=free + step)):
            free += step
