"""Which error ended the run. One that the script handled is blamed only on evidence."""

import json
import signal
import subprocess
import sys
import textwrap

import pytest
from helpers import FIXTURES, minrepro, recording_of, run_source, wait_until

from minrepro.explain import notes

VERDICTS = FIXTURES / "scripts" / "verdicts"
START = "import logging, os, sys, traceback, torch\ndef fail(): torch.ones(4).view(3)\n"
GIVING_UP = {
    "exit in the handler": "try: fail()\nexcept RuntimeError: [torch.ones(n) for n in range(9)]; sys.exit(1)",
    "SystemExit in the handler": "try: fail()\nexcept RuntimeError: [torch.ones(n) for n in range(9)]; raise SystemExit(1)",
    "os._exit in the handler": "try: fail()\nexcept RuntimeError: [torch.ones(n) for n in range(9)]; os._exit(1)",
    "logged to a file, then many steps": """
        logging.basicConfig(filename="train.log")
        try: fail()
        except RuntimeError: logging.exception("training failed")
        for _ in range(9): torch.ones(2, requires_grad=True).sum().backward()
        sys.exit(1)
    """,
    "printed on standard output": """
        try: fail()
        except RuntimeError: print(traceback.format_exc())
        [torch.ones(n) for n in range(9)]
        sys.exit(1)
    """,
    "its last words, after another error was logged": """
        try: torch.ones(2) @ torch.ones(3)
        except RuntimeError: logging.exception("no fast path")
        try: fail()
        except RuntimeError as error: message = str(error)
        sys.exit(f"fatal: {message}")
    """,
    "its last words": """
        try: fail()
        except RuntimeError as error: print("fatal:", error, file=sys.stderr)
        sys.exit(1)
    """,
}
GOING_ON = {
    "mentioned": """
        try: fail()
        except RuntimeError as error: print("no fast path:", error, file=sys.stderr)
        sys.exit("dataset not found")
    """,
    "kept in a variable": "try: fail()\nexcept RuntimeError as error: kept = error\nraise SystemExit(2)",
    "another error is logged last": """
        try: fail()
        except RuntimeError: logging.exception("no fast path")
        try: open("absent.csv")
        except OSError: logging.exception("no data")
        sys.exit(1)
    """,
}
TESTS = """
    import unittest, torch
    class Model(unittest.TestCase):
        def test_a(self):
            with self.assertRaises(RuntimeError): torch.ones(2) @ torch.ones(3)
        @unittest.expectedFailure
        def test_b(self): torch.ones(2) + torch.ones(3)
        def test_c(self): torch.ones(4).view(3)
        def test_d(self): torch.ones(4).narrow(0, 9, 1)
        def test_e(self):
            for _ in range(9): torch.ones(2, requires_grad=True).sum().backward()
"""


def recorded(source, folder):
    (folder / "train.py").write_text(START + textwrap.dedent(source))
    return recording_of("train.py", cwd=folder)


@pytest.mark.parametrize("name", GIVING_UP)
def test_a_script_that_gave_up_on_an_error(name, tmp_path):
    recording = recorded(GIVING_UP[name], tmp_path)
    assert "is invalid for input" in recording.failure.message
    assert bool(notes.about_recording(recording)) == name.startswith(("logged", "printed"))


@pytest.mark.parametrize("name", GOING_ON)
def test_a_script_that_went_on_after_an_error(name, tmp_path):
    assert recorded(GOING_ON[name], tmp_path) is None


@pytest.mark.parametrize(
    ("name", "reason"), [("handled_then_exit", "dataset not found"), ("expected_in_a_test", "2 != 3")]
)
def test_a_handled_error_is_not_reproduced(name, reason, tmp_path):
    done = minrepro("run", VERDICTS / f"{name}.py", cwd=tmp_path)
    assert (done.status, done.report["verdict"]) == (1, "not-reproduced")
    assert reason in done.report["failure"]["message"]
    assert not (done.out / "repro.py").exists()


@pytest.mark.slow
def test_an_error_that_was_logged_before_a_checkpoint_is_reproduced(tmp_path):
    done = minrepro("run", VERDICTS / "logged_then_saved.py", cwd=tmp_path)
    assert done.report["verdict"] == "reproduced"
    assert "F.linear(" in done.code


@pytest.mark.parametrize("runner", ["unittest", "pytest"])
def test_the_first_failing_test_is_the_failure(runner, tmp_path):
    (tmp_path / "test_model.py").write_text(textwrap.dedent(TESTS))
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert "is invalid for input" in recording_of("-m", runner, "test_model.py", cwd=tmp_path, env=env).failure.message


def started(script, folder):
    with (folder / "stderr").open("w") as log:
        command = [sys.executable, "-m", "minrepro", "run", "--out", "out", script]
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)


def test_a_stop_after_a_logged_traceback_keeps_the_error(tmp_path):
    handler = "except RuntimeError: logging.exception('failed'); open('up', 'w'); __import__('time').sleep(60)"
    (tmp_path / "train.py").write_text(f"{START}try: fail()\n{handler}")
    process = started("train.py", tmp_path)
    wait_until((tmp_path / "up").exists)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 130
    assert "is invalid for input" in json.loads((tmp_path / "out" / "report.json").read_text())["failure"]["message"]


def test_an_interrupted_run_does_not_say_that_nothing_failed(tmp_path):
    (tmp_path / "train.py").write_text("import time\nopen('up', 'w')\ntime.sleep(60)")
    process = started("train.py", tmp_path)
    wait_until((tmp_path / "up").exists)
    process.send_signal(signal.SIGTERM)
    assert process.wait(60) == 130
    for path in (tmp_path / "stderr", *(tmp_path / "out").iterdir()):
        assert "no failure" not in path.read_text().lower().replace("-", " ")


def test_a_real_time_signal_is_named(tmp_path):
    done = run_source(tmp_path, "import os, signal\nos.kill(os.getpid(), signal.SIGRTMIN + 3)")
    assert (done.status, done.report["failure"]["type"]) == (1, "SIGRTMIN+3")
