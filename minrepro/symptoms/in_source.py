"""Assertions around the user's own code, for failures that raise nothing. The code ends on the value to be checked."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from minrepro.frameworks.checks import Checks
from minrepro.frameworks.writer import indented
from minrepro.reduce.source import text
from minrepro.reduce.source.tree import code


def _up_to_value(source: str) -> tuple[list[str], list[str], str]:
    """Return the lines of the imports, those of the work, and the expression at the end."""
    *statements, last = text.parse(source).body
    head, work = text.after_imports(code(ast.Module(statements, [])))
    return head, work, code(last)


def _whole(source: str, lines: Sequence[str]) -> str:
    joined = "\n".join(lines) + "\n"
    return text.completed(joined, frozenset(text.unbound_names(source) - text.USUAL_IMPORTS.keys())) or joined


def with_assertion(source: str, checks: Checks, test: str, message: str) -> str:
    """Return the script that asserts `test` of each array `x` in its value."""
    head, work, value = _up_to_value(source)
    assertion = f"assert all({test} for x in {checks.arrays_in.format('result')}), {message}"
    return _whole(source, [*head, *work, f"result = {value}", assertion])


def _as_function(source: str, checks: Checks, parameter: str = "") -> list[str]:
    """Return the script as a function that returns its arrays. Each call starts anew, so no state is carried over."""
    head, work, value = _up_to_value(source)
    body = [*checks.seeding, *work, f"result = {value}", f"return {checks.arrays_in.format('result')}"]
    return [*head, f"def run({parameter}):", *indented(body)]


def compared(source: str, checks: Checks, runs: Sequence[str], parameter: str, tolerance: str) -> str:
    """Return the script that asserts that two runs agree. The lines `runs` leave their arrays in `got` and `want`."""
    limit = f"{tolerance} * (1 + abs(np.nan_to_num(want)).max(initial=0))"
    assertion = f"np.testing.assert_allclose(got, want, rtol=0, atol={limit})"
    lines = [*_as_function(source, checks, parameter), *runs, "for got, want in zip(got, want):", f"    {assertion}"]
    return _whole(source, lines)


def timed(source: str, checks: Checks, switch: str, ending: Sequence[str]) -> str:
    """Return the script that leaves in `slow_s` and `fast_s` its times without and with a switch."""
    timing = "min(timeit.repeat(run, number=1))"
    lines = [
        "import timeit",
        *_as_function(source, checks),
        f"slow_s = {timing}",
        switch,
        f"fast_s = {timing}",
        *ending,
    ]
    return _whole(source, lines)
