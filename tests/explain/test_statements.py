"""What a failure needs, and what avoids it."""

from helpers import run_source


def test_a_usage_error_is_named_as_such_with_what_changed(tmp_path):
    source = """
        import torch
        norm = torch.nn.BatchNorm1d(6)
        for batch in torch.randn(9, 6).split(4):
            norm(batch).sum().backward()
    """
    done = run_source(tmp_path, source)
    assert done.report["cause"]["kind"] == "usage"
    assert "batch was 4, and is now 1" in done.stdout
    assert "torch.zeros(1, 1)" in done.code
    incident = done.report["incident"]
    assert (incident["location"], incident["module"], incident["step"]) == ("train.py:5", "BatchNorm1d", 2)
    assert incident["changed"] == ["batch was 4, and is now 1"] and "float32[1, 6]" in incident["call"]
    assert done.report["condition"]["expression"] in ("batch <= 1", "batch == 1") and not done.report["workarounds"]
    assert "not a framework bug" in (done.out / "issue.md").read_text()[:200]
