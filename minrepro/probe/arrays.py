"""Judging values on the host, for the frameworks that bring numpy with them."""

from __future__ import annotations

from typing import Any, Callable, Sequence

import numpy as np

_SENSITIVITY_MARGIN = 8


def is_float(value: Any) -> bool:
    return isinstance(value, float) or str(getattr(getattr(value, "dtype", ""), "name", "")).startswith(
        ("float", "bfloat")
    )


def level(value: Any) -> int:
    """Return 0 if all is finite, 1 with an infinity, and 2 with a NaN."""
    array = np.asarray(value).astype(np.float64) if is_float(value) and np.size(value) else np.zeros(())
    return 0 if np.isfinite(array).all() else 1 + int(np.isnan(array).any())


def non_finite_finding(op: str, made: int, given: int) -> tuple[str, dict[str, Any]]:
    """Return the message and the check, from the levels of an op's results and operands."""
    message = f"{op} gives {'NaN' if made == 2 else 'an infinity'}{'' if given else ' on finite inputs'}"
    return message, {"kind": "not-nan" if given else "finite"}


def _distance(got: Any, want: Any) -> float:
    a, b = np.asarray(got).astype(np.float64), np.asarray(want).astype(np.float64)
    known = np.isfinite(a) & np.isfinite(b)
    return float(np.linalg.norm(a[known] - b[known]) / (np.linalg.norm(b[known]) + 1e-30))


def _integer_finding(
    op: str, operands: Sequence[Any], got: Any, want: Any, exactly: Callable[[Sequence[Any]], Any]
) -> tuple[str, dict[str, Any]] | None:
    """Integers are not rounded. But what overflows may wrap or saturate, so only what fits the dtype is compared."""
    got, want = np.asarray(got), np.asarray(want)
    wrong = got != want
    if wrong.any():
        wrong &= np.asarray(exactly([np.asarray(value).astype(np.float32) for value in operands])) == want
    message = f"The result of {op} differs from the CPU's in {wrong.sum()} of {wrong.size} elements"
    return (message, {"kind": "cpu", "tolerance": 0.0}) if wrong.any() else None


def _has_other_infinities(got: Any, want: Any) -> bool:
    a, b = np.asarray(got), np.asarray(want)
    return bool(((np.isinf(a) & np.isfinite(b)) | (np.isfinite(a) & np.isinf(b))).any())


def mismatch_finding(
    op: str, operands: Sequence[Any], got: Any, want: Any, on_cpu: Callable[[Sequence[Any]], Any]
) -> tuple[str, dict[str, Any]] | None:
    """A difference counts if it is large for the dtype, and far larger than what rounding the operands does."""
    if not is_float(got):
        return _integer_finding(op, operands, got, want, on_cpu)
    is_short = any(is_float(value) and np.asarray(value).itemsize < 4 for value in (*operands, got))
    tolerance, error = 0.1 if is_short else 0.02, _distance(got, want)
    # The reference has the same dtype here, so in a short one it may overflow where the device does not.
    has_other_infinities = not is_short and _has_other_infinities(got, want)
    if error <= tolerance and not has_other_infinities:
        return None
    noise = np.random.default_rng(0)
    rounded = [
        (a * (1 + tolerance / 20 * noise.standard_normal(a.shape))).astype(a.dtype) if is_float(a) else a
        for a in map(np.asarray, operands)
    ]
    nearby = on_cpu(rounded)
    if has_other_infinities and not _has_other_infinities(nearby, want):
        return f"The result of {op} is infinite on one device and finite on the other", {"kind": "infinities"}
    if error <= max(tolerance, _SENSITIVITY_MARGIN * _distance(nearby, want)):
        return None
    message = f"The result of {op} differs from the CPU's by {error:.0%} of its norm"
    return message, {"kind": "cpu", "tolerance": tolerance}
