"""Real faults of cuDNN whose text a nonsensical call would raise too."""

import re

import pytest
from helpers import FIXTURES, minrepro, needs_gpu

pytestmark = needs_gpu
COMPARE = ("--compare", "cpu")


@pytest.mark.parametrize(
    ("name", "options", "op", "causes", "forbidden"),
    [
        ("affine_grid", (), "cudnn_affine_grid_generator", ("library",), r", 0[,)]"),
        ("fused_convolution", (), "conv", ("library", "unsupported"), r", 0\)$"),
        ("float32_mask", COMPARE, "attention", ("library",), r"full\(.*-inf"),
        ("gru_penalty", (), "rnn", ("unsupported",), "conv"),
        ("saliency", (), "rnn", ("unsupported", "usage"), "linear"),
        ("impossible_alignment", COMPARE, "ctc", ("library",), r"\.npy"),
        ("scanned_int8", COMPARE, "conv", ("library",), "scan"),
    ],
)
def test_the_script_is_a_valid_call_of_the_failing_op(name, options, op, causes, forbidden, tmp_path):
    done = minrepro("run", *options, FIXTURES / "scripts" / "gpu" / f"{name}.py", cwd=tmp_path)
    if done.report["verdict"] == "no-failure":
        pytest.skip("this machine does not show the bug")
    assert done.report["verdict"] == "reproduced"
    assert (done.report["failure"]["op"], done.report["cause"]["kind"]) in [(op, cause) for cause in causes]
    assert not re.search(forbidden, done.code, re.MULTILINE)
