"""What a failure needs, and what avoids it."""

from helpers import recording_of, run_source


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
