"""What a failure needs, and what avoids it."""

import pytest
from helpers import recording_of, run_source

from minrepro.engine.oracle import Observation
from minrepro.explain.below.kernel import frontend_log_level
from minrepro.explain.needs import find_needs
from minrepro.frameworks import framework_named
from minrepro.frameworks.tensorflow.calls import COMPILED, FUNCTION
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program, Region
from minrepro.model.tensor import Tensor


def test_a_usage_error_is_named_as_such_with_what_changed(tmp_path):
    source = """
        import torch
        norm = torch.nn.BatchNorm1d(6)
        for batch in torch.randn(9, 6).split(4):
            norm(batch).sum().backward()
    """
    done = run_source(tmp_path, source, condition=True)
    assert done.report["cause"]["kind"] == "usage"
    assert "batch was 4, and is now 1" in done.stdout
    assert "torch.zeros(1, 1)" in done.code
    incident = done.report["incident"]
    assert (incident["location"], incident["module"], incident["step"]) == ("train.py:5", "BatchNorm1d", 2)
    assert incident["changed"] == ["batch was 4, and is now 1"] and "float32[1, 6]" in incident["call"]
    assert done.report["condition"]["expression"] == "batch == 1 and training" and not done.report["workarounds"]
    title, _, body = (done.out / "issue.md").read_text().partition("\n")
    assert title.startswith("# batch") and "probably a mistake in the calling code" in body[:200]


def test_a_complex_result_is_not_cast_to_a_real_type(tmp_path):
    done = run_source(tmp_path, "import torch\ntorch.fft.rfft(torch.ones(4, 16).bfloat16())")
    assert done.report["workarounds"][0]["code"].endswith("out = torch.fft.rfft(x.float())")


def test_an_error_in_a_fallback_is_the_failure_unless_the_handler_gives_up(tmp_path):
    source = "import torch\ntry:\n    torch.ones(2) + torch.ones(3)\nexcept RuntimeError:\n    fallback()\n"
    assert run_source(tmp_path, source, "--no-source").report["failure"]["type"] == "NameError"
    (tmp_path / "train.py").write_text(source + "    raise\n")
    assert recording_of("train.py", cwd=tmp_path).failure.type == "RuntimeError"


def test_only_the_change_that_matters_is_named(tmp_path):
    source = """
        import torch
        for batch, width in (8, 9), (5, 2):
            torch.nn.functional.conv1d(torch.ones(batch, 2, width), torch.ones(4, 2, 3))
    """
    assert run_source(tmp_path, source).report["incident"]["changed"] == ["length was 9, and is now 2"]


def one_call(*regions):
    return Program({"x": Tensor((1,))}, (Call("tf.raw_ops.Sin", (Arg("x", Ref("x")),), regions=regions),))


@pytest.mark.parametrize(
    ("region", "words"), [(FUNCTION, "tf.function"), (COMPILED, "tf.function with jit_compile=True")]
)
def test_a_function_that_xla_compiles_is_told_from_a_plain_one(threads, region, words):
    def trial(program):
        return Observation(same=bool(program.regions), passed=not program.regions, summary="")

    (need,) = find_needs(one_call(region), framework_named("tensorflow"), trial, threads)
    assert need.statement.text == f"{words} (the same without it passes)"


def test_cudnn_logs_no_tensors_while_a_graph_is_captured():
    assert [frontend_log_level(program) for program in (one_call(), one_call(Region("cuda_graph")))] == ["1", "10"]


@pytest.mark.parametrize(
    ("fails", "words"),
    [(lambda size: size >= 8, "≥ 8 (7 passes)"), (lambda size: size % 8 == 0, "of 8, not 7 or 9 (each passes)")],
)
def test_a_size_is_a_lower_bound_only_if_larger_ones_fail(threads, fails, words):
    def trial(program):
        same = fails(program.inputs["x"].elements)
        return Observation(same=same, passed=not same, summary="")

    call = one_call().with_inputs({"x": Tensor((8,))})
    (need,) = find_needs(call, framework_named("tensorflow"), trial, threads)
    assert need.statement.text.endswith(words)
