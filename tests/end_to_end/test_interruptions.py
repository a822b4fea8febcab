"""However a run is stopped, its work is on disk and none of its processes stay."""

import json
import os
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
from helpers import Finished, python, run_source, wait_until

SOURCE = """
import torch
open("runs", "a").write("x")
x = torch.ones(8, 16, requires_grad=True)
y = x.exp()
y.mul_(2)
for _ in range(60):
    y = y.sin() + 1
y.sum().backward()
"""
MOMENTS = {"recorded": ".resume/recording.minrepro", "reducing": "repro.py"}


def processes_marked(mark):
    found = []
    for path in Path("/proc").glob("[0-9]*/environ"):
        try:
            found += [path.parent.name] if mark.encode() in path.read_bytes() else []
        except OSError:
            continue
    return found


STOPS = [
    pytest.param(number, moment, id=f"{number.name}-{moment}", marks=[] if is_quick else [pytest.mark.slow])
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)
    for moment in MOMENTS
    for is_quick in [(number, moment) == (signal.SIGKILL, "reducing")]
]


@pytest.mark.parametrize(("number", "moment"), STOPS)
def test_stop_and_resume(number, moment, tmp_path):
    (tmp_path / "train.py").write_text(SOURCE)
    (temporary := tmp_path / "temporary").mkdir()
    mark, out = uuid.uuid4().hex, tmp_path / "out"
    env = {"TEST_MARK": mark, "TMPDIR": str(temporary)}
    command = [sys.executable, "-m", "minrepro", "run", "--out", "out", "train.py"]
    process = subprocess.Popen(command, cwd=tmp_path, env={**os.environ, **env}, stderr=subprocess.DEVNULL)
    wait_until((out / MOMENTS[moment]).exists)
    process.send_signal(number)

    assert process.wait(30) == (-number if number == signal.SIGKILL else 130)
    wait_until(lambda: not processes_marked(mark), seconds=10)
    if number != signal.SIGKILL:
        assert json.loads((out / "report.json").read_text())["stopped"] == "interrupted"
    if moment == "reducing":
        assert "inplace operation" in python("repro.py", cwd=out).stderr

    for stale in temporary.glob("minrepro-*"):
        os.utime(stale, (0, 0))
    resumed = python("-m", "minrepro", "reduce", "out", cwd=tmp_path, env=env)
    assert Finished(resumed.returncode, resumed.stdout, resumed.stderr, out).report["reduced"]["ops"] == 3
    assert resumed.returncode == 0
    assert (tmp_path / "runs").read_text() == "x"
    assert not (out / ".resume").exists()
    assert not list(temporary.glob("minrepro-*"))


def test_a_budget_ends_with_an_honest_report(tmp_path):
    done = run_source(tmp_path, SOURCE, "--budget", "0.01s")
    assert (done.status, done.report["stopped"]) == (1, "budget")
    assert "minrepro reduce out" in done.stdout
