"""Tracing never changes the run."""

import re

import pytest
from helpers import FIXTURES, minrepro, python, run_source

slow = pytest.mark.slow


@pytest.mark.parametrize(
    "framework", ["torch", pytest.param("jax", marks=slow), pytest.param("tensorflow", marks=slow)]
)
def test_a_healthy_script_prints_and_exits_the_same(framework, tmp_path):
    script = FIXTURES / "healthy" / f"{framework}_features.py"
    plain, traced = python(script, cwd=tmp_path), minrepro("trace", script, cwd=tmp_path)
    assert plain.returncode == 5, plain.stderr
    assert (traced.status, traced.stdout) == (5, plain.stdout), traced.stderr
    assert "tracer met a problem" not in traced.stderr


def test_a_fault_in_the_tracer_is_logged_and_the_script_goes_on(tmp_path):
    source = """
        import sys, torch
        sys.modules["_minrepro_probe.torch.recorder"].bind = None
        print("sum", torch.ones(3).sum().item())
    """
    done = run_source(tmp_path, source)
    assert "sum 3.0" in done.stdout
    assert "The tracer met a problem" in done.stderr
    assert done.status == 3


@slow
def test_much_output_that_is_not_utf_8(tmp_path):
    source = r"""
        import os, torch
        for _ in range(64):
            os.write(2, b"\xff\xfe" * 32_000 + b"\n")
        torch.ones(4).view(3)
    """
    assert run_source(tmp_path, source).status == 0


@slow
def test_a_live_tensor_gives_the_garbage_collector_little_more_to_walk(tmp_path):
    """Objects that outlive a call set off full collections, which make a deep model's step slower for each op."""
    script = tmp_path / "train.py"
    script.write_text(
        "import gc, torch\n"
        "x = torch.ones(2)\n"
        "gc.collect()\n"
        "before = len(gc.get_objects())\n"
        "kept = [x.sin() for _ in range(2000)]\n"
        "gc.collect()\n"
        "print((len(gc.get_objects()) - before) / len(kept))\n"
    )
    plain, traced = python(script, cwd=tmp_path), minrepro("trace", script, cwd=tmp_path)
    assert float(traced.stdout) - float(plain.stdout) < 3


@pytest.mark.parametrize(
    "name",
    [
        "encoder_fast_path",
        "warning_filter",
        *(pytest.param(n, marks=slow) for n in ("compiled_unflatten", "builds_bert")),
    ],
)
def test_a_script_that_notices_modes_prints_the_same(name, tmp_path):
    script = FIXTURES / "harmless" / f"{name}.py"
    plain, traced = python(script, cwd=tmp_path), minrepro("trace", script, cwd=tmp_path)
    assert (traced.status, traced.stdout) == (plain.returncode, plain.stdout)
    assert traced.stderr.partition("minrepro: ")[0] == plain.stderr


def test_a_warning_from_a_backward_hook_comes_from_the_scripts_line(tmp_path):
    source = "import torch\nnet = torch.nn.Linear(2, 2)\nnet.register_full_backward_hook(lambda *_: None)\n"
    (tmp_path / "train.py").write_text(source + "for _ in range(40):\n    net(torch.ones(2)).sum().backward()")
    plain, traced = python("train.py", cwd=tmp_path), minrepro("trace", "train.py", cwd=tmp_path)
    assert traced.stderr.partition("minrepro: ")[0] == plain.stderr != ""


@slow
def test_a_backward_pass_takes_no_more_memory(tmp_path):
    script = FIXTURES / "harmless" / "backward_peak.py"
    plain, traced = (
        done.stdout.splitlines() for done in (python(script, cwd=tmp_path), minrepro("trace", script, cwd=tmp_path))
    )
    assert traced[1] == plain[1]
    kilobytes = [int(re.search(r"\d+", lines[0])[0]) for lines in (plain, traced)]
    assert kilobytes[1] - kilobytes[0] < 50_000  # a copy of the gradient would take 195,000


@pytest.mark.parametrize(
    "source",
    [
        "import torch\ntorch.nn.Linear(3, 3)(torch.ones(2))",
        pytest.param(
            "import torch\nx = torch.ones(2, requires_grad=True).exp()\nx.mul_(2).sum().backward()", marks=slow
        ),
        "import jax\njax.jit(lambda x: x @ x)(jax.numpy.ones((2, 3)))",
        pytest.param("import tensorflow as tf\ntf.matmul(tf.ones((2, 3)), tf.ones((2, 3)))", marks=slow),
        pytest.param("import tensorflow as tf\ntf.function(lambda x: x @ x)(tf.ones((2, 3)))", marks=slow),
        pytest.param(
            "import tensorflow as tf\ntf.function(lambda x: tf.gather(x, tf.argmax(x)[None] + 9))(tf.ones(3))",
            marks=slow,
        ),
    ],
)
def test_a_traceback_has_no_frame_of_ours(source, tmp_path):
    (tmp_path / "train.py").write_text(source)
    plain, traced = python("train.py", cwd=tmp_path), minrepro("trace", "train.py", cwd=tmp_path)
    frames = [re.findall(r'File "((?!/tmp/__autograph).*)", line (\d+)', done.stderr) for done in (plain, traced)]
    assert frames[0] == frames[1] != []


@slow
@pytest.mark.parametrize("how", ["eager", "compiled"])
def test_real_models_compute_warn_and_allocate_the_same(how, tmp_path):
    script = FIXTURES / "healthy" / "transformers_zoo.py"
    plain, traced = python(script, how, cwd=tmp_path), minrepro("trace", script, how, cwd=tmp_path)
    assert plain.returncode == 0 and len(plain.stdout.splitlines()) >= 8, plain.stderr
    assert traced.stdout.splitlines() == plain.stdout.splitlines(), traced.stderr
    assert "tracer met a problem" not in traced.stderr
