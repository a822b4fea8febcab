"""Each signal reaches the processes that it would have reached without minrepro, once."""

import contextlib
import os
import pty
import signal
import subprocess
import sys
import textwrap
import time

import psutil
import pytest
from helpers import wait_until

WAYS = {"python": [], "trace": ["-m", "minrepro", "trace"], "run": ["-m", "minrepro", "run", "--out", "out"]}
COUNTS_SIGNALS = """
    import os, signal, sys, time

    def count(who):
        def handler(number, frame):
            with open(f"{who}.txt", "a") as file:
                file.write(signal.Signals(number).name + "\\n")
        for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP"):
            signal.signal(getattr(signal, name), handler)

    count("main")
    if sys.argv[1] == "workers":
        import torch
        loader = torch.utils.data.DataLoader(range(99), num_workers=2, worker_init_fn=lambda n: count(f"worker{n}"))
        batches = iter(loader)
        next(batches), next(batches)
    open("ready", "w").close()
    while not os.path.exists("main.txt"):
        time.sleep(0.01)
    with open("checkpoint.txt", "w", buffering=1) as file:  # a slow save, in which a second signal would arrive
        for part in range(7):
            print(part, file=file)
            time.sleep(0.2)
    batches = None  # the workers must end now: at the exit they would be sent SIGTERM
"""


@contextlib.contextmanager
def started(way, folder, source, *arguments, options=()):
    """Starts a script as a shell would: in a group of its own, with a terminal. Yields the process and the terminal."""
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(textwrap.dedent(source))
    terminal, end = pty.openpty()
    command = [
        "env",
        "--default-signal=INT,HUP",
        "setsid",
        "--ctty",
        sys.executable,
        *WAYS[way],
        *options,
        "train.py",
        *arguments,
    ]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdin=end, stdout=log, stderr=log)
    try:
        wait_until((folder / "ready").exists)
        yield process, terminal
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        os.close(terminal)
        os.close(end)


def files_after(way, name, target, loader, folder):
    with started(way, folder, COUNTS_SIGNALS, loader) as (process, terminal):
        if (name, target) == ("SIGINT", "group"):
            os.write(terminal, b"\x03")
        else:
            (os.killpg if target == "group" else os.kill)(process.pid, getattr(signal, name))
        process.wait(60)
    return {path.name: path.read_text() for path in folder.glob("*.txt")}


QUICK = [("SIGINT", "group", "alone"), ("SIGUSR1", "group", "alone"), ("SIGTERM", "process", "workers")]
TABLE = [
    pytest.param(*row, marks=[] if row in QUICK else [pytest.mark.slow])
    for name in ("SIGINT", "SIGTERM", "SIGUSR1", "SIGHUP")
    for target in ("process", "group")
    for loader in ("alone", "workers")
    for row in [(name, target, loader)]
]


@pytest.mark.parametrize(("name", "target", "loader"), TABLE)
def test_files_and_handler_counts_are_those_of_plain_python(name, target, loader, tmp_path, threads):
    plain, traced, run = threads.map(lambda way: files_after(way, name, target, loader, tmp_path / way), list(WAYS))
    assert plain["main.txt"] == f"{name}\n" and plain["checkpoint.txt"].split() == list("0123456")
    assert ("worker0.txt" in plain) == ((target, loader) == ("group", "workers"))
    assert traced == run == plain


@pytest.mark.parametrize("way", ["trace", "run"])
def test_killing_minrepro_ends_the_script(way, tmp_path):
    source = "import os, time\nopen('pid', 'w').write(str(os.getpid()))\nopen('ready', 'w')\ntime.sleep(600)"
    with started(way, tmp_path, source) as (process, _):
        script = psutil.Process(int((tmp_path / "pid").read_text()))
        process.kill()

        def has_ended():
            with contextlib.suppress(psutil.NoSuchProcess):
                return script.status() == psutil.STATUS_ZOMBIE
            return True

        wait_until(has_ended, 20)


def test_what_a_handler_raises_reaches_the_script_wherever_it_interrupts(tmp_path):
    """Most of a loop of small ops is spent in the probe, which must not take the exception for a fault of its own."""
    source = """
        import signal, torch
        class Preempted(Exception): pass
        def preempt(*_): raise Preempted
        open("ready", "w")
        for handler, error in ((preempt, Preempted), (signal.default_int_handler, KeyboardInterrupt)):
            signal.signal(signal.SIGALRM, handler)
            for turn in range(150):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.002 + turn * 1e-5)
                    for step in range(3000):
                        (torch.ones(2 + step % 7) + 1).sum()
                    raise SystemExit("an exception was lost")
                except error:
                    pass
    """
    with started("trace", tmp_path, source) as (process, _):
        assert process.wait(120) == 0, (tmp_path / "log").read_text()


def test_an_error_that_the_users_own_signal_causes_is_no_failure(tmp_path):
    """torchrun ends like this."""
    source = """
        import signal, time
        from torch.distributed.elastic.multiprocessing.api import _terminate_process_handler
        signal.signal(signal.SIGINT, _terminate_process_handler)
        open("ready", "w")
        time.sleep(600)
    """
    with started("trace", tmp_path, source) as (process, terminal):
        os.write(terminal, b"\x03")
        process.wait(60)
    assert "SignalException" in (tmp_path / "log").read_text()
    assert not list(tmp_path.glob("*.minrepro"))


def test_a_second_ctrl_c_reaches_the_script_too(tmp_path):
    source = """
        import time
        try:
            open("ready", "w")
            time.sleep(600)
        except KeyboardInterrupt:
            open("saving", "w")
            time.sleep(600)
    """
    with started("run", tmp_path, source) as (process, terminal):
        os.write(terminal, b"\x03")
        wait_until((tmp_path / "saving").exists)
        time.sleep(2)
        assert process.poll() is None
        os.write(terminal, b"\x03")
        assert process.wait(60) == 130
