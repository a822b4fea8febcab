"""When no rebuilt program fails, a slice of the user's own code is reduced, with no option and no second run."""

import json
import shutil
import socket
import textwrap
import threading

import pytest
from helpers import library, minrepro, python, run_source

from minrepro.trials.sandbox import choose_sandbox

slow = pytest.mark.slow

# No op of the framework fails here, so only the user's own code can show the failure.
CHECKS = """
    import os, torch
    def fold(x, groups=1, strict=False):
        if strict and x.shape[-1] % groups:
            raise ValueError("the width does not fold into groups")
        return x
"""


@pytest.fixture
def env(tmp_path):
    (tmp_path / "sandbox").mkdir()
    if not choose_sandbox(tmp_path / "sandbox").is_sealed:
        pytest.skip("the sandbox cannot be sealed here")
    return library(tmp_path, checks=CHECKS)


@pytest.fixture
def work(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


def assert_is_a_pair(done, env, message):
    assert (done.status, done.report["route"]) == (0, "source"), done.stdout
    assert message in python("repro.py", cwd=done.out, env=env).stderr
    assert python("control.py", cwd=done.out, env=env).returncode == 0
    assert done.report["control"]["change"] in (done.out / "issue.md").read_text()


@pytest.fixture
def posts(tmp_path):
    """Listens on a TCP socket and on a Unix one, and counts the connections to each."""
    tcp, unix = socket.create_server(("127.0.0.1", 0)), socket.socket(socket.AF_UNIX)
    unix.bind(f"\0{tmp_path.name}-{tcp.getsockname()[1]}")
    unix.listen()
    counts = {"tcp": 0, "unix": 0}

    def count(name, server):
        while True:
            try:
                server.accept()[0].close()
            except OSError:
                return
            counts[name] += 1

    for name, server in (("tcp", tcp), ("unix", unix)):
        threading.Thread(target=count, args=(name, server), daemon=True).start()
    yield tcp.getsockname(), unix.getsockname(), counts
    for server in (tcp, unix):
        server.shutdown(socket.SHUT_RDWR)
        server.close()


@pytest.mark.parametrize("sandbox", ["bubblewrap", pytest.param("landlock", marks=slow)])
def test_each_side_effect_happens_once_even_where_the_slice_needs_its_function(sandbox, work, env, posts):
    if sandbox == "bubblewrap" and not shutil.which("bwrap"):
        pytest.skip("no bubblewrap")
    tcp, unix, counts = posts
    source = f"""
        import os, signal, socket
        import torch, checks

        def step(x):
            with open({str(work / "steps.log")!r}, "a") as log:
                log.write("x")
            socket.create_connection({tcp!r}).close()
            socket.socket(socket.AF_UNIX).connect({unix!r})
            os.kill(int(open({str(work / "parent")!r}).read()), signal.SIGUSR2)
            return checks.fold(x, groups=4, strict=True)

        list(map(step, [torch.ones(3, 6)]))
    """
    parent = """
        import os, signal, subprocess, sys
        signal.signal(signal.SIGUSR2, lambda *_: open("signals", "a").write("x"))
        open("parent", "w").write(str(os.getpid()))
        sys.exit(subprocess.run([sys.executable, "-m", "minrepro", "run", "--out", "out", "train.py"]).returncode)
    """
    (work / "train.py").write_text(textwrap.dedent(source))
    done = python("-c", textwrap.dedent(parent), cwd=work, env={**env, "MINREPRO_SANDBOX": sandbox})
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads((work / "out/report.json").read_text())["route"] == "source"
    assert [(work / name).read_text() for name in ("steps.log", "signals")] == ["x", "x"]
    assert counts == {"tcp": 1, "unix": 1}


LATE = """
    import os, time
    import torch, checks

    def batches():
        for name in sorted(os.listdir("data")):
            width = int(open(f"data/{name}").read())
            os.remove(f"data/{name}")
            yield torch.randn(5, width)

    def main():
        model = torch.nn.Sequential(torch.nn.ReLU(), torch.nn.Dropout(0.1))
        history = []
        for x in batches():
            features = model(x)
            history.append(checks.fold(features, groups=4, strict=True).sum())
            open(__file__, "w").write("# edited while the job ran")

    main()
"""


def with_data(work):
    (work / "data").mkdir()
    for turn in range(40):
        (work / f"data/{turn:02}").write_text("8" if turn < 39 else "6")
    return work


def test_a_late_failure_needs_neither_its_data_nor_its_earlier_turns(work, env):
    done = run_source(with_data(work), LATE, env=env)
    assert_is_a_pair(done, env, "does not fold")
    assert done.report["reduced"]["lines"] <= 3, done.code
    assert "your own code" in done.notes() and "needs files" not in done.notes()


def test_no_source_keeps_the_users_code_out_of_every_file(work, env):
    done = run_source(with_data(work), LATE, "--no-source", env=env)
    assert (done.status, done.report["verdict"]) == (1, "not-reproduced")
    assert (done.out / "recording.minrepro").exists() and "Sandbox" not in done.stderr
    assert not any(b"history" in path.read_bytes() for path in done.out.iterdir())


def test_a_sandbox_that_is_not_sealed_is_not_used_without_leave(work, env):
    done = run_source(with_data(work), LATE, env={**env, "MINREPRO_SANDBOX": "audit"})
    assert (done.status, done.report["verdict"]) == (1, "not-reproduced")
    assert "cannot be sealed" in done.stdout and "--source" in done.stdout


def test_a_dead_end_says_what_is_known_and_what_to_do(work, env):
    source = """
        import os, torch, checks
        checks.fold(torch.ones(6), 4, checks.os.path.exists("once") and not checks.os.remove("once"))
    """
    (work / "once").touch()
    done = run_source(work, source, env=env)
    assert (done.status, done.report["verdict"]) == (1, "not-reproduced")
    assert "No slice of your own code shows it" in done.stdout and "Next," in done.stdout
    assert "Tried" not in done.stdout and "Tried" in done.notes()
    assert (done.out / "recording.minrepro").exists()


def test_code_that_is_in_no_file_gets_one_sentence_and_keeps_its_recording(work, env):
    code = "import torch, checks; checks.fold(torch.ones(6), 4, True)"
    done = minrepro("run", "--", "python", "-c", code, cwd=work, env=env)
    assert done.status == 1
    assert done.stdout.count("cannot be sliced") == 1 and "--source" not in done.stdout
    assert (done.out / "recording.minrepro").exists()


@slow
def test_a_notebook_is_sliced(work, env):
    cells = [
        "import torch, checks\n%time unused = torch.ones(9)",
        "def head(x):\n    return checks.fold(x.relu(), groups=4, strict=True)",
        "for width in (8, 6):\n    head(torch.randn(2, width))",
    ]
    notebook = {"cells": [{"cell_type": "code", "source": cell} for cell in cells], "nbformat": 4}
    (work / "study.ipynb").write_text(json.dumps(notebook))
    done = minrepro("run", "study.ipynb", cwd=work, env=env)
    assert_is_a_pair(done, env, "does not fold")
    assert "unused" not in done.code


@slow
def test_a_call_of_minimize_is_sliced(work, env):
    source = """
        import torch, checks, minrepro

        open("runs", "a").write("x")
        norm = torch.nn.LayerNorm(6)

        def step(x, groups):
            return checks.fold(norm(x), groups=groups, strict=True)

        result = minrepro.minimize(step, torch.randn(7, 6), 4, out="out")
        print(result.verdict, result.report.route)
    """
    (work / "train.py").write_text(textwrap.dedent(source))
    done = python("train.py", cwd=work, env=env)
    assert done.stdout.endswith("reproduced source\n"), done.stdout + done.stderr
    assert "does not fold" in python("out/repro.py", cwd=work, env=env).stderr
    assert "import minrepro" not in (work / "out/repro.py").read_text() and (work / "runs").read_text() == "x"


@slow
def test_a_failure_that_needs_two_ranks_keeps_them(work, env):
    source = """
        import torch, torch.distributed as dist, checks
        dist.init_process_group("gloo")
        print("unused")
        checks.agree(dist.get_rank())
    """
    (work / "train.py").write_text(textwrap.dedent(source))
    agree = "\ndef agree(rank):\n    assert torch.distributed.get_world_size() < 2, 'ranks disagree'\n"
    (work.parent / "site-packages/checks.py").write_text("import torch" + agree)
    env = {**env, "GLOO_SOCKET_IFNAME": "lo"}
    done = minrepro("run", "--", "torchrun", "--standalone", "--nproc-per-node", "2", "train.py", cwd=work, env=env)
    assert (done.status, done.report["route"]) == (0, "source"), done.stdout
    assert "ranks disagree" in python("repro.py", cwd=done.out, env=env).stderr
    assert "unused" not in done.code


@slow
def test_a_librarys_layer_gives_way_to_the_call_inside_it(work, tmp_path):
    layers = """
        import torch
        class Mixer(torch.nn.Module):
            def forward(self, x):
                return torch.linalg.cholesky(x * 0)
    """
    source = "import torch, layers\nmodel = layers.Mixer()\nmodel(torch.ones(3, 3))"
    done = run_source(work, source, "--source", env=library(tmp_path, layers=layers))
    assert "layers" not in done.code and "not positive-definite" in done.rerun().stderr


@slow
def test_a_non_finite_value_ends_on_an_assertion(work):
    source = """
        import torch
        model = torch.nn.Linear(4, 3)
        for step in range(5):
            x = torch.randn(6, 4)
            loss = torch.log(-model(x).abs() - 1).mean()
            loss.backward()
    """
    done = run_source(work, source, "--source", "--nan")
    assert (done.status, done.report["route"]) == (0, "source"), done.stdout
    assert "torch.log(" in done.code and "Linear" not in done.code and "AssertionError" in done.rerun().stderr
