"""What a failure needs, and what avoids it."""

import shutil

import pytest
from helpers import FIXTURES, minrepro


@pytest.mark.slow
def test_needs_and_workarounds_are_tested_statements(tmp_path):
    work = shutil.copytree(FIXTURES / "cases" / "cpu" / "torch_codec", tmp_path / "work")
    done = minrepro("run", "train.py", cwd=work)
    assert "batch ≥ 2 (1 " in done.notes("needs")
    assert "batch ≥ 2" in done.stdout
    assert "batch ≥ 2" in (done.out / "issue.md").read_text()
    assert "mkldnn.enabled = False only changes the error" in done.notes()
    assert done.report["workarounds"] == []
