"""What counts as a wrong value."""

from unittest.mock import MagicMock

import numpy as np
import pytest

from minrepro.probe.arrays import mismatch_finding
from minrepro.probe.verdicts import judge_compiled


def test_a_wrong_result_counts_and_rounding_does_not():
    x = np.random.default_rng(0).standard_normal((32, 32)).astype(np.float32)

    def finding(got):
        return mismatch_finding("dot", [x], got, x @ x, lambda values: values[0] @ values[0])

    assert finding((x.astype(np.float16) @ x.astype(np.float16)).astype(np.float32)) is None
    assert finding(x @ x.T)[1] == {"kind": "cpu", "tolerance": 0.01}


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


@pytest.mark.parametrize(
    ("dtype", "error", "counts"),
    [(np.float32, 0.005, False), (np.float32, 0.015, True), (np.float16, 0.05, False), (np.float16, 0.15, True)],
)
def test_both_comparisons_draw_the_same_line(dtype, error, counts):
    want = np.linspace(1, 2, 64)
    got = want * (1 + error)
    x = want.astype(dtype)
    on_device = mismatch_finding("copy", [x], got.astype(dtype), x, lambda values: values[0])
    compiled = judge_compiled([got], [want], dtype is np.float16, lambda: [want], lambda: [want])
    assert (on_device is not None, compiled is not None) == (counts, counts)


def torch_checks(function, operands, got):
    """Return the checks that PyTorch's comparison sends if a device gives `got`."""
    from minrepro.probe.torch.calls import ThreadState
    from minrepro.probe.torch.compare import CpuComparison
    from minrepro.probe.torch.recorder import Callee

    recorder, callee = MagicMock(), Callee("torch.op")
    comparison = CpuComparison(recorder, ThreadState(), device="cpu")
    state = comparison.before(callee, operands, {}, aten=False)
    comparison.after(state, 1, callee, (function, operands, {}), got, aten=False)
    return [call.kwargs["check"] for call in recorder.journal.stop_run.call_args_list]


def test_a_short_dtype_may_round_underflow_and_overflow_in_torch():
    torch = pytest.importorskip("torch")
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    for operand in (x.bfloat16(), x.half(), (x * 1e-5).half(), (x * 100).half()):
        assert torch_checks(torch.mm, [operand, operand], operand @ operand) == []


def test_a_wrong_result_counts_in_torch_however_small_its_values():
    torch = pytest.importorskip("torch")
    x = 1e-6 * torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    assert torch_checks(torch.mm, [x, x], x @ x.T) == [{"kind": "cpu", "tolerance": 0.01}]
    zero = torch.zeros(())
    assert torch_checks(torch.log, [zero], zero) == [{"kind": "infinities"}]
