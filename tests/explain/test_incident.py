"""What is said of the user's own run, and the lines that get around a failure."""

import textwrap
from dataclasses import replace

import pytest
from helpers import python, recording_of, run_source

from minrepro.explain.incident import incident_of
from minrepro.frameworks import framework_named, replay
from minrepro.report.summary import incident_lines


def incident(folder, source):
    (folder / "train.py").write_text(textwrap.dedent(source))
    recording = recording_of("train.py", cwd=folder)
    return incident_of(recording, recording.failure, framework_named(recording.framework))


def test_an_index_is_named_with_its_layer_and_step_but_not_in_the_issue(tmp_path):
    source = """
        import torch
        model = torch.nn.ModuleDict({"text": torch.nn.Sequential(torch.nn.Embedding(50, 4))})
        for step in range(9):
            model["text"](torch.tensor([1, 47 + step * 2])).sum().backward()
    """
    found = incident(tmp_path, source)
    assert (found.location, found.module, found.step, found.value, found.limit) == ("train.py:5", "text.0", 2, 51, 50)
    assert "weight is text.0.weight" in found.origins
    assert "51" not in "".join(incident_lines(found, with_values=False))


def test_a_backward_pass_that_fails_is_not_counted_as_finished(tmp_path):
    source = """
        import torch
        x = torch.ones(3, requires_grad=True)
        for step in range(3):
            y = x.sigmoid()
            y.mul_(2) if step == 2 else None
            y.sum().backward()
    """
    found = incident(tmp_path, source)
    assert (found.step, found.is_in_backward) == (2, True)


def test_a_new_dtype_is_told_beside_a_new_size(tmp_path):
    source = """
        import torch
        layer = torch.nn.Linear(4, 2)
        for x in torch.ones(8, 4), torch.ones(5, 4, dtype=torch.float64):
            x[0] = 3
            layer(x)
    """
    found = incident(tmp_path, source)
    assert found.changed == ("rows was 8, and is now 5", "input was float32[8, 4], and is now float64[5, 4]")
    assert "input got its dtype float64 from ones at train.py:4" in found.origins


@pytest.mark.slow
def test_the_first_workaround_can_be_pasted(tmp_path):
    source = """
        import torch
        x = torch.randn(4, 6, 9, 9, dtype=torch.bfloat16)
        out = torch.nn.functional.avg_pool3d(x, 2)
    """
    done = run_source(tmp_path, source)
    code = done.report["workarounds"][0]["code"]
    fixed = textwrap.dedent(source).replace("out = torch.nn.functional.avg_pool3d(x, 2)", code)
    assert python("-c", fixed, cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_no_lines_are_offered_that_only_avoid_a_first_derivative(tmp_path):
    source = """
        import torch
        q = torch.randn(4, 2, 8, 8, requires_grad=True)
        out = torch.nn.functional.scaled_dot_product_attention(q, q, q)
        torch.autograd.grad(out.sum(), q, create_graph=True)[0].sum().backward()
    """
    ways = run_source(tmp_path, source).report["workarounds"]
    assert ways and not any(way["code"] for way in ways)


def test_a_forward_call_whose_error_surfaced_in_the_backward_pass_is_not_placed_there(tmp_path):
    (tmp_path / "train.py").write_text(
        "import torch\nx = torch.ones(3, requires_grad=True)\ny = x.cos().sigmoid()\ny.mul_(2).sum().backward()"
    )
    recording = recording_of("train.py", cwd=tmp_path)
    forward = replay.link([event for event in recording.events if event.call.name == "cos"], recording)
    found = incident_of(recording, replace(recording.failure, op="cos"), framework_named("torch"), forward, forward)
    assert found.call.startswith("torch.Tensor.cos(") and not found.is_in_backward


@pytest.mark.parametrize(("widths", "has_passed"), [([3], False), ([2, 3], True)])
def test_a_line_that_calls_a_library_has_passed_only_in_an_earlier_step(tmp_path, widths, has_passed):
    (library := tmp_path / "site-packages").mkdir()
    (library / "losses.py").write_text("def loss(x, y):\n    return (x * x * y).sum()\n")
    source = f"""
        import sys, torch
        sys.path.append("site-packages")
        import losses
        for width in {widths}:
            losses.loss(torch.ones(2, requires_grad=True), torch.ones(width)).backward()
    """
    assert bool(incident(tmp_path, source).changed) == has_passed
