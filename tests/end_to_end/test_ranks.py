"""Jobs of several ranks, and jobs that hang. All of it runs over gloo on the CPU."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from helpers import FIXTURES, minrepro, python, run_source, wait_until

pytest.importorskip("torch")
slow = pytest.mark.slow
HANG = ("--hang", "2s")


@pytest.fixture
def work(tmp_path):
    shutil.copy(FIXTURES / "scripts/ranks/jobs.py", tmp_path)
    return tmp_path


def processes_in(folder):
    """Return the live processes that work under a folder. Trials do too, since it is their temporary folder."""
    found = psutil.process_iter(["cwd", "status"])
    return [p for p in found if (p.info["cwd"] or "").startswith(str(folder)) and p.info["status"] != "zombie"]


def started(work, *arguments):
    with (work / "log").open("w") as log:
        command, env = [sys.executable, "-m", "minrepro", *arguments], {**os.environ, "TMPDIR": str(work)}
        return subprocess.Popen(command, cwd=work, env=env, stdout=log, stderr=log, start_new_session=True)


def test_a_hang_of_four_ranks_is_told_and_shrunk_to_two(work):
    done = minrepro("run", *HANG, "jobs.py", "skipped_reduction", "4", cwd=work, env={"TMPDIR": str(work)})
    report = done.report
    assert (report["verdict"], report["failure"]["kind"], report["cause"]["kind"]) == ("reproduced", "hang", "usage")
    assert (
        "ranks 0, 1, 3: all_reduce(float32[3]) at jobs.py:19; rank 2: barrier() at jobs.py:20"
        in report["cause"]["text"]
    )
    assert [(rank["rank"], rank["location"]) for rank in report["incident"]["ranks"]][1:3] == [
        (1, "jobs.py:19"),
        (2, "jobs.py:20"),
    ]
    assert all("in skipped_reduction" in " ".join(rank["stack"]) for rank in report["incident"]["ranks"])
    assert "world_size=2" in done.code and "all_reduce" in done.code and "barrier" in done.code
    assert not processes_in(work)


@slow
@pytest.mark.parametrize(
    ("job", "options", "code", "cause"),
    [
        ("both_receive", HANG, "dist.recv(x, src=0)", "Each rank waits for a call"),
        ("groups_in_turn", HANG, "dist.new_group([0, 1])", "Each rank waits for a call"),
        ("evaluation_on_one_rank", HANG, "BatchNorm1d", "broadcast of the buffers at jobs.py:40"),
        ("other_models", (), "ParameterList", "first disagree at collective 1 "),
        ("short_list", (), "world_size=1", ""),
        ("bits_of_floats", (), "ReduceOp.BOR", ""),
        ("timed_out", (), "timeout=", "rank 0: barrier() at jobs.py:54"),
    ],
)
def test_reproduces(job, options, code, cause, work):
    done = minrepro("run", *options, "jobs.py", job, "2", cwd=work)
    assert done.report["verdict"] == "reproduced", done.stdout
    assert code in done.code and cause in done.report["cause"]["text"], done.stdout


@slow
def test_a_healthy_job_that_starts_and_loads_slowly_is_no_hang(work):
    done = minrepro("run", *HANG, "jobs.py", "healthy", "2", cwd=work)
    assert (done.status, done.report["verdict"]) == (3, "no-failure"), done.stdout


def test_long_work_in_the_frameworks_own_python_is_no_hang(tmp_path):
    source = """
        import time, torch
        torch.ones(1)
        graph = torch.fx.Graph()
        for _ in range(3000):
            graph.call_function(torch.neg, (1,))
        deadline = time.monotonic() + 4
        while time.monotonic() < deadline:
            graph.python_code("self")
    """
    assert run_source(tmp_path, source, *HANG).report["verdict"] == "no-failure"


def test_asking_for_the_stacks_does_not_end_a_job_that_is_shutting_down(tmp_path):
    source = """
        import ctypes, torch
        torch.ones(1)
        libc = ctypes.CDLL(None)
        libc.__cxa_atexit(libc.usleep, 1_500_000, None), libc.__cxa_atexit(libc.usleep, 1_500_000, None)
    """
    assert run_source(tmp_path, source, *HANG).report["verdict"] == "no-failure"


@slow
def test_a_slow_loader_worker_is_no_hang(tmp_path):
    source = """
        import time, torch
        class Slow(torch.utils.data.Dataset):
            def __len__(self): return 2
            def __getitem__(self, index): return time.sleep(4) or index
        torch.ones(1)
        print(sum(torch.utils.data.DataLoader(Slow(), num_workers=1)))
    """
    done = run_source(tmp_path, source, *HANG)
    assert done.report["verdict"] == "no-failure" and "train.py:5 for something that may still come" in done.stderr


@slow
def test_a_deadlock_of_one_process_is_stopped_and_its_line_is_named(tmp_path):
    done = run_source(tmp_path, "import queue, torch\ntorch.ones(2).sum()\nqueue.Queue().get()\n", *HANG)
    [rank] = done.report["incident"]["ranks"]
    assert (done.report["verdict"], rank["location"]) == ("not-reproduced", "train.py:3")
    assert rank["last_calls"][-1] == "sum(float32[2]) at train.py:2"


@slow
def test_a_hang_is_traced_reduced_and_checked(work):
    traced = minrepro("trace", *HANG, "jobs.py", "skipped_reduction", "2", cwd=work, out="job.minrepro")
    assert traced.status != 0
    done = minrepro("reduce", *work.glob("job*.minrepro"), cwd=work)
    assert done.report["verdict"] == "reproduced"
    assert python("-m", "minrepro", "check", "repro.py", cwd=done.out, env={"TMPDIR": str(work)}).returncode == 1
    assert not processes_in(work)


@slow
def test_ctrl_c_on_a_stuck_job_gives_the_account_without_the_option(work):
    process = started(work, "run", "--out", "out", "jobs.py", "skipped_reduction", "2")
    wait_until((work / "pid-1").exists)
    time.sleep(7)
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait(60) == 130
    report = json.loads((work / "out/report.json").read_text())
    assert "rank 0: barrier() at jobs.py:20; rank 1: all_reduce(float32[3]) at jobs.py:19" in report["cause"]["text"]
    assert not processes_in(work)
    assert python("-m", "minrepro", "reduce", "out", cwd=work).returncode == 0


@slow
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGTERM], ids=lambda stop: stop.name)
@pytest.mark.parametrize("moment", ["job", "looking for", "verifying"])
def test_no_process_is_left_however_minrepro_is_stopped(stop, moment, work):
    limit = "60s" if moment == "job" else "2s"
    process = started(work, "run", "--out", "out", "--hang", limit, "jobs.py", "skipped_reduction", "2")
    wait_until(lambda: (work / "pid-1").exists() and (moment == "job" or moment in (work / "log").read_text()))
    # A rank that has opened its port is past the rendezvous.
    wait_until(lambda: any(each.net_connections("tcp") for each in processes_in(work) if each.is_running()))
    process.send_signal(stop)
    process.wait(60)
    wait_until(lambda: not processes_in(work), seconds=15)
