"""`minrepro run --source`."""

import shutil
import sys
import textwrap

import pytest
from helpers import minrepro, python, run_source

from minrepro.capture.command import Command
from minrepro.commands.options import Options
from minrepro.commands.run import run_command
from minrepro.model.budget import Budget
from minrepro.model.progress import Progress
from minrepro.reduce.source.modules import standalone


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))


def test_local_modules_become_one_file_that_does_the_same(tmp_path, monkeypatch):
    files = {
        "project/train.py": """
            from __future__ import annotations
            import sys
            import lib.sizes
            import lib.sizes as sizes
            from lib import scale as lib_scale, shapes
            from flat import *
            from os import path

            WIDTH = 1

            def scale(WIDTH):
                from lib.sizes import grow
                return grow(by=WIDTH)

            print(WIDTH, lib.sizes.WIDTH, scale(5), lib_scale(2), shapes.area(), getattr(sizes, "WIDTH"))
            print(depth(), max(1, 2), path.basename("a/b"), sys.argv[1:])
        """,
        "project/lib/__init__.py": "from .sizes import WIDTH\ndef scale(n): return n * WIDTH",
        "project/lib/sizes.py": """
            from __future__ import annotations
            WIDTH, max, path = 10, 3, "x"
            def grow(by):
                global WIDTH
                WIDTH = WIDTH * 1
                return dict(WIDTH=WIDTH + by)
            if __name__ == "__main__":
                raise SystemExit
        """,
        "project/lib/shapes.py": "from . import sizes\ndef area(): return sizes.WIDTH * sizes.max",
        "project/flat.py": "def depth(): return __name__",
    }
    write(tmp_path, files)
    monkeypatch.chdir(tmp_path / "project")
    (tmp_path / "one.py").write_text(standalone(tmp_path / "project/train.py", ["--lr", "3"], {}, {}))
    expected, got = python("train.py", "--lr", "3", cwd="."), python("-I", "one.py", cwd=tmp_path)
    assert expected.returncode == 0, expected.stderr
    assert got.stdout == expected.stdout, got.stderr


@pytest.mark.slow
def test_arguments_and_modules_are_folded_in_whatever_the_number_of_jobs(tmp_path):
    files = {
        "train.py": """
            import argparse
            from table import Table

            parser = argparse.ArgumentParser()
            parser.add_argument("--rows", type=int, default=100)
            args = parser.parse_args()
            table = Table(args.rows)
            for step in range(50):
                print(table.get(step))
        """,
        "table.py": """
            class Table:
                def __init__(self, rows):
                    self.cells = list(range(rows))

                def get(self, index):
                    return self.cells[index]
        """,
    }
    write(tmp_path, files)
    runs = [
        minrepro("run", "--source", "--jobs", n, "train.py", "--rows", 7, cwd=tmp_path, out=f"o{n}") for n in (1, 3)
    ]
    assert runs[0].report["verified"]["failed"] == 3
    assert runs[0].code == runs[1].code
    assert len(runs[0].code.splitlines()) == 1, runs[0].code
    assert "IndexError" in runs[0].rerun().stderr
    assert "your own code" in runs[0].notes()


def test_data_is_read_in_place_and_writes_that_are_in_the_way_go(tmp_path):
    write(tmp_path, {"project/data/config.json": "{" + " " * 100 + "broken"})
    source = f"""
        import json
        open({str(tmp_path / "runs.log")!r}, "a").write("run")
        json.load(open("data/config.json"))
    """
    done = run_source(tmp_path / "project", source, "--source")
    assert done.status == 0, done.stdout
    assert "needs files" in done.notes()
    assert (tmp_path / "runs.log").read_text() == "run"


def test_a_matched_line(tmp_path):
    source = """
        import warnings
        for step in range(5):
            if step == 3:
                warnings.warn("slow " + "path")
        raise KeyError
    """
    done = run_source(tmp_path, source, "--source", "--match", "slow path")
    assert done.status == 0, done.stdout
    again = done.rerun()
    assert again.returncode == 0
    assert "slow path" in again.stderr


def test_a_failure_that_does_not_come_back(tmp_path):
    source = f"""
        import os

        def has_run_before(mark={str(tmp_path / "mark")!r}):
            return os.path.exists(mark) or bool(os.mkdir(mark))

        1 / has_run_before()
    """
    done = run_source(tmp_path, source, "--source")
    assert (done.status, done.report["verdict"]) == (1, "not-reproduced")
    assert not (done.out / "repro.py").exists()


def test_the_budget_leaves_the_best_script_so_far(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path, {"train.py": "import time\n" + "print()\n" * 8 + "time.sleep(0.7) + 1"})
    command = Command.for_script("train.py", [], sys.executable)
    result = run_command(command, Options(out=tmp_path / "out", source=True), Progress(), Budget(2.5))
    assert result.report.stopped == "budget"
    assert result.verdict == "reproduced"
    assert "TypeError" in python("repro.py", cwd=result.folder).stderr


def test_a_stopped_reduction_goes_on_but_a_copy_of_its_folder_only_with_consent(tmp_path):
    source = "open('runs', 'a').write('x')\nprint(1)\nprint(2)\n[1, 2, 3][7]"
    assert "minrepro reduce out" in run_source(tmp_path, source, "--source", "--budget", "0.001s").stdout
    shutil.copytree(tmp_path / "out", tmp_path / "sent")
    refused = python("-m", "minrepro", "reduce", "sent", cwd=tmp_path)
    assert refused.returncode == 2 and "add --source" in refused.stderr
    for *options, folder in (["out"], ["--source", "sent"]):
        assert python("-m", "minrepro", "reduce", *options, folder, cwd=tmp_path).returncode == 0
        assert "print" not in (tmp_path / folder / "repro.py").read_text()
    assert (tmp_path / "runs").read_text() == "x"


@pytest.mark.unreliable  # one time in eight, it fails three runs in a row and passes for reliable
def test_a_failure_that_shows_in_one_run_of_two(tmp_path):
    write(tmp_path, {"site-packages/racy.py": "import os\ndef step():\n    assert os.urandom(1)[0] % 2, 'lost a race'"})
    source = (
        "import os, racy\nprint('warming up')\nfor _ in range(99 if os.getenv('MINREPRO_JOURNAL') else 1): racy.step()"
    )
    (tmp_path / "work").mkdir()
    done = run_source(tmp_path / "work", source, "--source", env={"PYTHONPATH": str(tmp_path / "site-packages")})
    assert done.report["verdict"] == "reproduced"
    assert "racy.step()" in done.code and "print" not in done.code


@pytest.mark.slow
def test_a_model_shrinks_to_the_layer_that_fails(tmp_path):
    source = """
        import torch
        from torch import nn

        class Net(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.body = nn.Sequential(nn.Linear(12, width), nn.ReLU(), nn.Linear(width, width))
                self.head = nn.Linear(width + 1, 4)

            def forward(self, x):
                return self.head(self.body(x))

        model = Net(32)
        for step in range(3):
            print(model(torch.randn(8, 12)).mean())
    """
    done = run_source(tmp_path, source, "--source")
    assert done.status == 0, done.stdout
    assert done.report["reduced"]["lines"] <= 4, done.code
    assert "Sequential" not in done.code
    assert "class" not in done.code
