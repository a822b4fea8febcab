"""To its streams and its children, a job under minrepro is as it is alone."""

import os
import subprocess
import sys

import pytest
from helpers import FIXTURES, wait_until

HARMLESS = FIXTURES / "harmless"
each_command = pytest.mark.parametrize("command", ["run", "trace"])


def start(command, script, cwd, *options, **streams):
    argv = [sys.executable, "-m", "minrepro", command, *options, HARMLESS / script]
    return subprocess.Popen(argv, cwd=cwd, stdin=subprocess.DEVNULL, **streams)


@each_command
def test_a_child_that_outlives_the_script_can_still_write(command, tmp_path):
    with start(command, "background_child.py", tmp_path, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as job:
        assert b"uploading\n" in job.stderr.read()
    wait_until((tmp_path / "bg.done").exists, 10)


@pytest.mark.parametrize("target", ["pipe", "terminal"])
def test_output_and_errors_keep_their_order(target, tmp_path):
    reader, writer = os.pipe() if target == "pipe" else os.openpty()
    with start("trace", "output_order.py", tmp_path, stdout=writer, stderr=writer), open(reader) as output:
        os.close(writer)
        lines = [output.readline().strip() for _ in range(12)]
    assert lines == [f"{stream} {number}" for number in range(6) for stream in ("out", "err")]


@pytest.mark.parametrize(("command", "options"), [("run", []), ("trace", []), ("run", ["--match", "absent"])])
def test_a_closed_pipe_ends_the_script(command, options, tmp_path):
    with start(command, "closed_pipe.py", tmp_path, *options, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as job:
        job.stdout.readline()
        job.stdout.close()
        try:
            assert job.wait(60) != 0
        finally:
            job.kill()
