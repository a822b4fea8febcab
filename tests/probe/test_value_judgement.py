"""What counts as a wrong value."""

import numpy as np

from minrepro.probe.arrays import mismatch_finding


def test_a_wrong_result_counts_and_rounding_does_not():
    x = np.random.default_rng(0).standard_normal((32, 32)).astype(np.float32)

    def finding(got):
        return mismatch_finding("dot", [x], got, x @ x, lambda values: values[0] @ values[0])

    assert finding((x.astype(np.float16) @ x.astype(np.float16)).astype(np.float32)) is None
    assert finding(x @ x.T)[1] == {"kind": "cpu", "tolerance": 0.02}


def test_a_sum_that_cancels_is_sensitive_on_any_device():
    x = np.array([1000.0, -1000.0, 1e-3], np.float32)
    assert mismatch_finding("sum", [x], np.float32(2e-3), x.sum(), lambda values: values[0].sum()) is None


def test_integers_must_agree_unless_they_overflow():
    x = np.array([3, 100], np.int8)

    def finding(got):
        return mismatch_finding("mul", [x], np.array(got, np.int8), x * x, lambda values: values[0] * values[0])

    assert finding([9, 127]) is None
    assert finding([8, 16])[1] == {"kind": "cpu", "tolerance": 0.0}


def test_a_finite_value_where_the_cpu_has_an_infinity_counts():
    x, want = np.ones(2, np.float32), np.array([1, np.inf], np.float32)
    assert mismatch_finding("loss", [x], x, want, lambda _: want)[1] == {"kind": "infinities"}
