"""`minrepro check`: where else does a script fail?"""

import json
import subprocess
import sys
import venv

import pytest
from helpers import python, run_source


@pytest.mark.slow
def test_check_tells_two_environments_apart(tmp_path):
    done = run_source(tmp_path, "import torch\ntorch.ones(3, 4) @ torch.ones(5, 6)")
    venv.create(tmp_path / "bare")
    script, bare = done.out / "repro.py", tmp_path / "bare" / "bin" / "python"
    both = python(
        "-m", "minrepro", "check", "--json", script, "--python", sys.executable, "--python", bare, cwd=tmp_path
    )
    assert [row["outcome"] for row in json.loads(both.stdout)] == ["same failure", "other failure"]
    assert both.returncode == 1
    assert python("-m", "minrepro", "check", script, "--python", bare, cwd=tmp_path).returncode == 125
    script.write_text(script.read_text().rpartition("\nx = ")[0])
    assert python("-m", "minrepro", "check", script, cwd=tmp_path).returncode == 0


def test_check_confirms_which_cudnn_was_loaded(tmp_path):
    subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "libcudnn.so.9"], check=True)
    (tmp_path / "fine.py").write_text("import time\ntime.sleep(0.3)")
    done = python("-m", "minrepro", "check", "--json", "--cudnn", tmp_path, "fine.py", cwd=tmp_path)
    assert f"cuDNN loaded from {tmp_path}" in json.loads(done.stdout)[0]["versions"]
