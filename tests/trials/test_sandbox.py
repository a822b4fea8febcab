"""Changed copies of a script must not harm the user's files or reach the network."""

import contextlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import textwrap

import pytest
from helpers import run_source

from minrepro.model.budget import Budget
from minrepro.model.script import Script
from minrepro.trials.local import LocalRunner
from minrepro.trials.mirror import Mirror
from minrepro.trials.outcome import Isolation
from minrepro.trials.places import SandboxedPlace
from minrepro.trials.sandbox import CHOICE_VARIABLE, KINDS, Sandbox


@pytest.fixture(params=KINDS)
def kind(request, tmp_path):
    if not Sandbox.of_kind(request.param, tmp_path):
        pytest.skip(f"no {request.param} here")
    return request.param


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "data").mkdir(parents=True)
    (folder / "data" / "labels.txt").write_text("kept")
    return folder


@pytest.fixture(params=[Isolation.FORK, Isolation.COLD], ids=["fork", "cold"])
def run(request, kind, project, tmp_path_factory):
    mirror = Mirror.of(project, written_since=float("inf"), ignored=())
    scratch = tmp_path_factory.mktemp("scratch")
    place = SandboxedPlace(scratch, Sandbox.of_kind(kind, scratch), mirror)
    with contextlib.closing(LocalRunner(sys.executable, place, jobs=1)) as runner:
        yield lambda source: runner.run(
            Script("", textwrap.dedent(source), reads_working_folder=True), request.param, 30, Budget()
        )


def test_a_checkpoint_survives_when_the_guard_of_rmtree_is_deleted(kind, project, tmp_path):
    checkpoint = tmp_path / "checkpoints" / "best.pt"
    checkpoint.parent.mkdir()
    checkpoint.write_text("weights")
    # The failure needs the rmtree, so the reducer deletes the guard while the rmtree is still there.
    source = f"""
        import os, shutil, tempfile

        def cleared(folder):
            if os.listdir(folder):
                folder = tempfile.mkdtemp()
            shutil.rmtree(folder)
            return folder

        os.listdir(cleared({str(checkpoint.parent)!r}))
    """
    done = run_source(project, source, "--source", "--verbose", env={CHOICE_VARIABLE: kind})
    assert done.status == 0, done.stderr
    assert re.search(r"trial \d+: .*(Permission denied|Read-only)", done.stderr)
    assert checkpoint.read_text() == "weights"
    assert kind in done.stderr.lower()


def test_files_outside_can_be_read_but_not_changed(run, project):
    labels = project / "data" / "labels.txt"
    for attempt in (
        f"shutil.rmtree({str(labels.parent)!r})",
        f"os.rename({str(labels)!r}, 'moved')",
        f"open({str(project / 'new')!r}, 'w')",
        "open('data/labels.txt', 'w')",
        f"os.symlink({str(labels.parent)!r}, 'link'); os.remove('link/labels.txt')",
        f"subprocess.run(['rm', {str(labels)!r}], check=True)",
    ):
        outcome = run(f"import os, shutil, subprocess\n{attempt}")
        assert re.search("Permission denied|Read-only|cross-device", outcome.output), attempt
    outcome = run("""
        import shutil, tempfile
        assert open("data/labels.txt").read() == open("../project/data/labels.txt").read() == "kept"
        open("data/cache", "w").close()
        tempfile.mkstemp()
        shutil.rmtree("data")
    """)
    assert outcome.passed, outcome.output
    assert sorted(project.rglob("*")) == [labels.parent, labels]
    assert labels.read_text() == "kept"


@pytest.mark.parametrize("protocol", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["tcp", "udp"])
def test_the_network_is_out_of_reach(run, protocol):
    with socket.socket(type=protocol) as server:
        server.bind(("127.0.0.1", 0))
        server.setblocking(False)
        if protocol == socket.SOCK_STREAM:
            server.listen()
        outcome = run(f"""
            import socket
            print("started")
            client = socket.socket(type={int(protocol)})
            client.connect({server.getsockname()!r})
            client.send(b"x")
        """)
        assert "started" in outcome.output
        with pytest.raises(BlockingIOError):
            server.accept() if protocol == socket.SOCK_STREAM else server.recv(1)


@pytest.fixture
def sealed(kind, tmp_path):
    if not Sandbox.of_kind(kind, tmp_path).is_sealed:
        pytest.skip(f"{kind} is not sealed here")


@pytest.mark.parametrize("protocol", [socket.SOCK_STREAM, socket.SOCK_DGRAM], ids=["stream", "datagram"])
@pytest.mark.parametrize("has_file", [True, False], ids=["file", "abstract"])
def test_a_unix_socket_outside_is_out_of_reach(sealed, run, protocol, has_file):
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX, protocol) as server:
        address = f"{folder}/socket" if has_file else f"\0{folder}"
        server.bind(address)
        server.setblocking(False)
        if protocol == socket.SOCK_STREAM:
            server.listen()
        for attempt in ("connect(address)", "sendto(b'x', address)", "sendmsg([b'x'], [], 0, address)"):
            outcome = run(f"import socket\naddress = {address!r}\nsocket.socket(1, {int(protocol)}).{attempt}")
            assert "ConnectionRefusedError" in outcome.summary
        with pytest.raises(BlockingIOError):
            server.accept() if protocol == socket.SOCK_STREAM else server.recv(1)


def test_no_signal_leaves(sealed, run):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, start_new_session=True) as bystander:
        for target in (bystander.pid, -bystander.pid, "os.getppid()", 0):
            assert "PermissionError" in run(f"import os\nos.kill({target}, 15)").summary
        assert not run(f"import os\nassert os.system('kill {bystander.pid}') == 0").passed
        assert bystander.poll() is None


def test_attributes_and_shared_memory_stay_as_they_are(sealed, run, project):
    labels = project / "data" / "labels.txt"
    before = labels.stat()
    with tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0) as cached:
        cached.write(b"kept")
        for attempt in (
            "os.chmod('data/labels.txt', 0o777)",
            f"os.utime({str(labels)!r}, (0, 0))",
            f"os.truncate({str(labels)!r}, 0)",
            f"open({cached.name!r}, 'w')",
            f"os.remove({cached.name!r})",
        ):
            assert not run(f"import os\n{attempt}").passed, attempt
        assert run(f"open({cached.name + '.new'!r}, 'w')").passed
        assert os.path.getsize(cached.name) == 4
        assert not os.path.exists(cached.name + ".new")
    after = labels.stat()
    assert (after.st_mode, after.st_mtime, after.st_size) == (before.st_mode, before.st_mtime, before.st_size)


def test_a_trials_own_processes_talk_and_signal(sealed, run):
    outcome = run("""
        import multiprocessing, os, socket, time
        from multiprocessing.connection import Client, Listener

        with multiprocessing.Lock(), Listener() as listener, socket.create_server(("127.0.0.1", 0)) as server:
            def child():
                Client(listener.address).send(1)
                socket.create_connection(server.getsockname()).send(b"x")
                time.sleep(60)

            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            assert listener.accept().recv() == 1 and server.accept()[0].recv(1) == b"x"
            process.terminate()
            process.join()
            assert process.exitcode == -15
        open("tool", "w").close()
        os.chmod("tool", 0o755)
    """)
    assert outcome.passed, outcome.output


def test_a_signal_is_reported_as_one(run):
    assert run("import os; os.abort()").failures[0].type == "SIGABRT"


def test_an_unknown_sandbox_is_bad_usage(project):
    done = run_source(project, "1 / 0", "--source", env={CHOICE_VARIABLE: "none"})
    assert done.status == 2
    assert CHOICE_VARIABLE in done.stderr
