"""Tells a wrong value from rounding, for --compare cpu and --compare eager. Arrays are torch's or numpy's, in float64.

A value is wrong only if its distance from a reference is large for the dtype, and also far larger than the noise:
what rounding alone does to that reference. The noise covers ties, thresholds and sums that cancel, where any correct
program may give another answer.

`_largest_wrong_error` is that rule. `judge_device` and `judge_compiled` measure the distances for it, each in the
norm on which its script asserts.
"""

from __future__ import annotations

import math
import time
from collections import Counter
from typing import Any, Callable, Hashable, Iterable, NamedTuple, Sequence

from .journal import Journal
from .protocol import Difference

# By the second, weights that started at zero no longer hide anything. Later ones see what training has changed.
_CHECKED_RUNS = frozenset(4**power for power in range(16))
_SPARE_SECONDS = 5.0  # for the runs between those, since a fault may need the values of one batch
_MOST_SHAPES = 8
MARGIN = 8
_FLOOR = 0.01  # of the largest value in the graph's results, below which one that should be zero is only noise


class Wrong(NamedTuple):
    """How a value is wrong, and the check that a script is to make."""

    fault: str
    check: dict[str, Any]


class Result(NamedTuple):
    """One array that a call returned on one device."""

    values: Any
    may_overflow: bool  # it was computed in a short dtype, so an infinity in it is no fault of the device


def tolerance_for(is_short: bool) -> float:
    """Return the relative error that never counts. Float32 leaves room for TF32."""
    return 0.1 if is_short else 0.01


def nudge_for(is_short: bool) -> float:
    """Return a relative change that is about one rounding of bfloat16, or of TF32."""
    return 4e-3 if is_short else 4e-4


def _largest_wrong_error(errors: Sequence[float], noises: Iterable[Sequence[float]], tolerance: float) -> float | None:
    """Return the largest error that rounding does not explain, if any. Each list of noises matches the errors."""
    limits = [max(tolerance, MARGIN * max(noise)) for noise in zip(*noises)]
    wrong = [error for error, limit in zip(errors, limits) if error > limit]
    return max(wrong, default=None)


def _finite(array: Any) -> Any:
    return abs(array) < math.inf


def _norms(array: Any) -> tuple[float, float]:
    """Return the largest magnitude, which shows a few wrong values, and the root mean square, which ignores them."""
    values = abs(array[_finite(array)])
    return (float(values.max()), float((values * values).mean()) ** 0.5) if len(values) else (0.0, 0.0)


def _distances(arrays: Sequence[Any], references: Sequence[Any]) -> list[float]:
    sizes = [_norms(reference) for reference in references]
    floor = _FLOOR * max((size[1] for size in sizes), default=0) + 1e-6
    pairs = (zip(_norms(array - reference), size) for array, reference, size in zip(arrays, references, sizes))
    return [error / (size + floor) for pair in pairs for error, size in pair]


def _spoilt(arrays: Sequence[Any], references: Sequence[Any]) -> bool:
    return any(bool((_finite(reference) & ~_finite(array)).any()) for array, reference in zip(arrays, references))


def agree(first: Sequence[Any], second: Sequence[Any], tolerance: float) -> bool:
    return max(_distances(first, second), default=0) <= tolerance and not _spoilt(first, second)


def judge_compiled(
    got: Sequence[Any],
    want: Sequence[Any],
    is_short: bool,
    precise: Callable[[], Sequence[Any] | None],
    nudged: Callable[[], Sequence[Any]],
    is_exact: bool = False,
) -> Wrong | None:
    """Return how the compiled values `got` are wrong, if they are. `want` holds the uncompiled ones.

    `precise` runs the graph in a wider dtype if it can, and `nudged` runs it uncompiled on inputs a little off. A graph
    `is_exact` if it has no floats, and then any difference counts.
    """
    if is_exact:
        differing = sum(int((ours != theirs).sum()) for ours, theirs in zip(got, want))
        fault = f"differs from the uncompiled one in {differing:,} integers"
        return Wrong(fault, {"kind": "close", "tolerance": 0.0}) if differing else None
    tolerance = tolerance_for(is_short)
    if agree(got, want, tolerance):
        return None
    reference, nearby = precise(), [nudged(), nudged()]
    exact = want if reference is None else reference
    if _spoilt(got, want) and _spoilt(got, exact) and not any(_spoilt(each, want) for each in nearby):
        return Wrong("is not finite, where the uncompiled one is", {"kind": "finite"})
    noises = [_distances(want, exact), *(_distances(each, want) for each in nearby)]
    error = _largest_wrong_error(_distances(got, exact), noises, tolerance)
    if error is None:
        return None
    check = {"kind": "precise" if is_short and reference is not None else "close", "tolerance": tolerance}
    return Wrong(f"differs from the uncompiled one by {error:.0%}", check)


def _norm(values: Any) -> float:
    return math.sqrt(float((values * values).sum()))


def _norm_distances(results: Sequence[Result], references: Sequence[Result]) -> list[float]:
    """Return the norm of each difference as a share of its reference's, over the elements that are finite in both."""
    distances = []
    for result, reference in zip(results, references):
        known = _finite(result.values) & _finite(reference.values)
        expected = reference.values[known]
        difference = result.values[known] - expected
        distances.append(_norm(difference) / (_norm(expected) + 1e-30))
    return distances


def _is_infinite_alone(result: Result, other: Result) -> bool:
    if result.may_overflow:
        return False
    is_infinite = abs(result.values) == math.inf
    return bool((is_infinite & _finite(other.values)).any())


def _infinities_differ(results: Sequence[Result], references: Sequence[Result]) -> bool:
    pairs = zip(results, references)
    return any(_is_infinite_alone(first, second) or _is_infinite_alone(second, first) for first, second in pairs)


def judge_device(
    got: Sequence[Result],
    want: Sequence[Result],
    is_short: bool,
    nudged: Callable[[], Sequence[Result]],
    narrowed: Callable[[], Sequence[Result]] | None = None,
    reference: str = "the CPU's",
) -> Wrong | None:
    """Return how the device's results `got` are wrong, if they are. `want` holds the CPU's.

    `nudged` runs the call on the CPU on inputs a little off. Where the CPU has used a wider dtype, `narrowed` rounds
    `want` to the device's: underflow wipes out a tiny result on any device.
    """
    tolerance = tolerance_for(is_short)
    errors = _norm_distances(got, want)
    infinities_differ = _infinities_differ(got, want)
    if max(errors, default=0) <= tolerance and not infinities_differ:
        return None
    nearby = nudged()
    if infinities_differ and not _infinities_differ(nearby, want):
        return Wrong("is infinite on one device and finite on the other", {"kind": "infinities"})
    noises = [_norm_distances(nearby, want)]
    if narrowed is not None:
        noises.append(_norm_distances(narrowed(), want))
    error = _largest_wrong_error(errors, noises, tolerance)
    if error is None:
        return None
    return Wrong(f"differs from {reference} by {error:.0%} of its norm", {"kind": "cpu", "tolerance": tolerance})


def _largest_difference(first: Any, other: Any) -> float | None:
    """Return it as a share of the largest value, or None if the arrays are the same. A NaN is the same as a NaN."""
    if first.shape != other.shape:
        return 1.0
    differs = (first != other) & ((first == first) | (other == other))
    if not differs.any():
        return None
    if not (_finite(first) & _finite(other))[differs].all():
        return 1.0
    return _norms(first - other)[0] / max(_norms(first)[0], _norms(other)[0])


def difference_among(first: Sequence[Any], later: Iterable[Sequence[Any]], is_short: bool) -> Difference | None:
    """Return how far the results of later runs of a call are from those of the first, if any bit differs."""
    shares = (_largest_difference(*pair) for results in later for pair in zip(first, results))
    largest = max((share for share in shares if share is not None), default=None)
    if largest is None:
        return None
    return Difference(difference=float(f"{largest:.1g}"), is_rounding=largest <= tolerance_for(is_short))


def scale_of(array: Any) -> float:
    """Return the size of its values, as a power of two, which discloses nothing else about them."""
    size = _norms(array)[1]
    return 2.0 ** round(math.log2(size)) if size else 1.0


class Schedule:
    """Says which runs of a graph are compared, and counts them for the report of a run that has no failure."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._runs: dict[Hashable, Counter[Hashable]] = {}
        self._spare_seconds = _SPARE_SECONDS
        self._spare_run_began: float | None = None

    def is_due(self, graph: Hashable, shapes: Hashable) -> bool:
        runs = self._runs.setdefault(graph, Counter())
        if shapes not in runs and len(runs) >= _MOST_SHAPES:
            return False
        runs[shapes] += 1
        is_checked = runs[shapes] in _CHECKED_RUNS
        is_spare = not is_checked and self._spare_seconds > 0
        self._spare_run_began = time.monotonic() if is_spare else None
        return is_checked or is_spare

    def count(self, obstacle: str | None, name: str = "") -> None:
        """Count a run that has been compared, or note what has kept it from that."""
        if self._spare_run_began is not None:
            self._spare_seconds -= time.monotonic() - self._spare_run_began
        if obstacle is not None:
            graph = f"the compiled function {name}" if name else "a compiled graph"
            self._journal.note_unexamined(f"{graph} was not compared, since {obstacle}")
            return
        self._journal.environment["compared"] = self._journal.environment.get("compared", 0) + 1
        self._journal.describe_process()
