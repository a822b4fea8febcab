"""Tracing never changes the run."""

import pytest
from helpers import FIXTURES, minrepro, python, run_source


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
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


def test_much_output_that_is_not_utf_8(tmp_path):
    source = r"""
        import os, torch
        for _ in range(64):
            os.write(2, b"\xff\xfe" * 32_000 + b"\n")
        torch.ones(4).view(3)
    """
    assert run_source(tmp_path, source).status == 0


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
