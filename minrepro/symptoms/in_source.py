"""Assertions around the user's own code, for failures that raise nothing. The code ends on the value to be checked."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from minrepro.frameworks.checks import Checks
from minrepro.frameworks.spelling import indented
from minrepro.reduce.source import text
from minrepro.reduce.source.tree import code

ONLY_FINITE = "finite"  # in place of a tolerance, where one run has a NaN and the other does not


def _keep_result(body: list[ast.stmt]) -> None:
    """Change a block so that it leaves in `result` what its last statement computes, also inside a loop."""
    last = body[-1]
    if isinstance(last, ast.For | ast.While | ast.With):
        _keep_result(last.body)
    elif isinstance(last, ast.Expr | ast.Assign):
        body[-1:] = text.parse(f"result = {code(last)}").body
    elif isinstance(last, ast.AugAssign | ast.AnnAssign):
        body += text.parse(f"result = {code(last.target)}").body
    else:
        body += text.parse("result = ()").body


def _with_result(source: str) -> tuple[list[str], list[str]]:
    """Return the lines of the imports, and those of the work, which leave the value to be checked in `result`."""
    module = text.parse(source)
    _keep_result(module.body)
    return text.after_imports(code(module))


def _whole(source: str, lines: Sequence[str]) -> str:
    joined = "\n".join(lines) + "\n"
    return text.completed(joined, frozenset(text.unbound_names(source) - text.USUAL_IMPORTS.keys())) or joined


def with_assertion(source: str, checks: Checks, test: str, message: str) -> str:
    """Return the script that asserts `test` of each array `x` in its value."""
    head, work = _with_result(source)
    assertion = f"assert all({test} for x in {checks.arrays_in.format('result')}), {message}"
    return _whole(source, [*head, *work, assertion])


def _as_function(source: str, checks: Checks, parameter: str = "") -> list[str]:
    """Return the script as a function that returns its arrays. Each call starts anew, so no state is carried over."""
    head, work = _with_result(source)
    body = [*checks.seeding, *work, f"return {checks.arrays_in.format('result')}"]
    return [*head, f"def run({parameter}):", *indented(body)]


def compared(source: str, checks: Checks, runs: Sequence[str], parameter: str, tolerance: str) -> str:
    """Return the script that asserts that two runs agree. The lines `runs` leave their arrays in `got` and `want`."""
    if tolerance == ONLY_FINITE:
        assertion = "np.testing.assert_allclose(np.isfinite(got), np.isfinite(want))"
    else:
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
