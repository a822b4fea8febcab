"""minrepro stops no job on a guess, runs none of its code twice, and loses nothing that it or the job has written."""

import os
import subprocess
import sys
import textwrap

import pytest
from helpers import minrepro, python, recording_of, run_source, wait_until

slow = pytest.mark.slow
FAILS = "import torch\ntorch.ones(4).view(3)\n"
WAITS_THEN_SAVES = """
import os, time
def save():
    while not os.path.exists("go"):
        time.sleep(0.1)
    open("saved", "w").write("weights")
"""


def write(folder, source):
    (folder / "train.py").write_text(textwrap.dedent(source))


@pytest.mark.parametrize(
    "keeps_alive",
    [
        "import atexit; atexit.register(save)",
        pytest.param("import threading; threading.Thread(target=save).start()", marks=slow),
    ],
)
def test_a_failed_job_that_lingers_is_reduced_and_waited_for(keeps_alive, tmp_path):
    write(tmp_path, f"{WAITS_THEN_SAVES}{keeps_alive}\n{FAILS}")
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-m", "minrepro", "run", "--out", "out", "train.py"]
        process = subprocess.Popen(command, cwd=tmp_path, stdout=log, stderr=log)
    try:
        wait_until(lambda: "is still running" in (tmp_path / "log").read_text())
        assert "view" in (tmp_path / "out" / "repro.py").read_text()
        assert process.poll() is None
    finally:
        (tmp_path / "go").touch()
    assert process.wait(60) == 0
    assert (tmp_path / "saved").read_text() == "weights"


@slow
def test_hang_ends_a_failed_job_that_lingers(tmp_path):
    done = run_source(tmp_path, f"{WAITS_THEN_SAVES}import atexit; atexit.register(save)\n{FAILS}", "--hang", "3s")
    assert (done.report["verdict"], done.report["failure"]["kind"]) == ("reproduced", "exception")


@slow
def test_a_trainer_outlives_the_error_of_its_helper(tmp_path):
    source = """
        import atexit, subprocess, sys, time, torch
        if sys.argv[1:]:
            atexit.register(time.sleep, 13)
            torch.ones(4).view(3)
        subprocess.run([sys.executable, __file__, "evaluate"])
        open("saved", "w").write("weights")
    """
    done = run_source(tmp_path, source)
    assert (done.status, (tmp_path / "saved").read_text()) == (3, "weights")


STOPPED = {
    "torch --nan": ("import torch", "torch.tensor([1.5 - step]).log().item()", ["--nan"]),
    "--match": (
        "import sys, torch",
        "print('too slow' if step > 1 else '', file=sys.stderr); torch.ones(step + 1)",
        ["--match", "too slow"],
    ),
    "jax --nan": (
        "import jax\nupdate = jax.jit(lambda w, x: w + jax.numpy.log(x), donate_argnums=0)\nstate = jax.numpy.ones(2)",
        "state = update(state, 1.5 - step)",
        ["--nan"],
    ),
    "tensorflow --nan": (
        "import tensorflow as tf",
        "x = tf.Variable(1.5 - step); tape = tf.GradientTape(); y = tape.__enter__() and tf.math.log(x); tape.gradient(y, x)",
        ["--nan"],
    ),
}


@pytest.mark.parametrize("name", [n if n.startswith(("torch", "--")) else pytest.param(n, marks=slow) for n in STOPPED])
def test_a_script_that_is_stopped_closes_its_files_and_saves(name, tmp_path):
    start, step, options = STOPPED[name]
    source = f"""state = 1\n{start}
log = open("loss.csv", "w")
try:
    for step in range(500):
        log.write("row\\n")
        try:
            {step}
        except Exception:
            pass
finally:
    open("last.txt", "w").write(str(state + 1))
"""
    write(tmp_path, source)
    done = minrepro("trace", *options, "train.py", cwd=tmp_path, out="crash.minrepro")
    assert done.out.exists(), done.stderr
    assert (tmp_path / "loss.csv").read_text().count("row\n") in range(3, 9)
    assert (tmp_path / "last.txt").read_text()


@pytest.mark.parametrize("kind", ["function", "module"])
def test_a_failing_torchscript_call_has_its_effects_once(kind, tmp_path):
    source = f"""
        import torch
        def step(seen: torch.Tensor, x: torch.Tensor):
            print("called")
            seen.add_(1)
            return (x + torch.rand(1)) @ x
        class Net(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.register_buffer("calls", torch.zeros(1))
            def forward(self, seen: torch.Tensor, x: torch.Tensor):
                self.calls += 1
                return step(seen, x)
        scripted, seen = torch.jit.script({"step" if kind == "function" else "Net()"}), torch.zeros(1)
        torch.manual_seed(0)
        try:
            scripted(seen, torch.ones(2, 3))
        finally:
            print(seen, getattr(scripted, "calls", None), torch.rand(1))
    """
    write(tmp_path, source)
    plain, done = python("train.py", cwd=tmp_path), minrepro("run", "train.py", cwd=tmp_path)
    assert done.stdout.startswith(plain.stdout) and done.stdout.count("called") == 1
    assert done.report["verdict"] == "reproduced"


@slow
def test_tensorflows_nan_check_keeps_seeded_results_and_python_effects(tmp_path):
    source = """
        import tensorflow as tf
        tf.random.set_seed(1)
        weight, traced = tf.Variable([1.0, 2.0]), []
        @tf.function
        def step(scale):
            traced.append(1)
            weight.assign_add(tf.random.normal([2]) * scale)
            return tf.reduce_sum(tf.nn.dropout(weight, 0.3))
        print([float(step(tf.constant(0.1))) for _ in range(5)], len(traced))
    """
    write(tmp_path, source)
    assert minrepro("trace", "--nan", "train.py", cwd=tmp_path).stdout == python("train.py", cwd=tmp_path).stdout != ""


@pytest.mark.parametrize("set_by", ["shell", pytest.param("script", marks=slow)])
def test_trials_write_nothing_into_the_jobs_dump_folders(set_by, tmp_path):
    dumps = tmp_path / "dumps"
    variables = {"XLA_FLAGS": f"--xla_dump_to={dumps}/xla", "JAX_DUMP_IR_TO": f"{dumps}/ir"}
    source = f"""
        import atexit, os, pathlib
        os.environ.update({variables if set_by == "script" else {}})
        listing = lambda: sorted((str(p), p.stat().st_mtime_ns) for p in pathlib.Path("dumps").rglob("*"))
        atexit.register(lambda: open("listing", "w").write(repr(listing())))
        import jax.numpy as jnp
        (jnp.ones((2, 3)) + 1) @ jnp.ones((2, 3))
    """
    done = run_source(tmp_path, source, env=variables if set_by == "shell" else {})
    now = sorted((str(path.relative_to(tmp_path)), path.stat().st_mtime_ns) for path in dumps.rglob("*"))
    assert done.status == 0 and len(now) > 2
    assert repr(now) == (tmp_path / "listing").read_text()


WALKS_THE_PATCHES = """
    import json, os, pickle, sys, types
    import {framework}
    {more}
    def is_ours(value):
        return isinstance(value, types.FunctionType) and "minrepro/probe" in value.__code__.co_filename
    modules = [module for name, module in list(sys.modules.items()) if "minrepro" not in name]
    owners = modules + [v for module in modules for v in list(getattr(module, "__dict__", {{}}).values()) if type(v) is type]
    patched = {{v for owner in owners for v in list(getattr(owner, "__dict__", {{}}).values()) if type(v) is types.FunctionType and is_ours(v)}}
    assert os.putenv in patched and len(patched) > 4, patched
    for function in patched:
        assert pickle.loads(pickle.dumps(function)) is function, function
    try:
        {fails}
    except Exception as error:
        assert not any("minrepro" in name for name in vars(error)), vars(error)
        assert b"minrepro" not in pickle.dumps(error)
        {dumps}
"""
PATCHES = {
    "torch": {
        "more": "class Double(torch.autograd.Function): forward = staticmethod(lambda ctx, x: 2 * x)\n"
        "    assert pickle.loads(pickle.dumps({'act': Double.apply}))['act'](torch.ones(1)) == 2",
        "fails": "torch.ones(4).view(3)",
        "dumps": "assert json.dumps(vars(error)) == '{}'",
    },
    "jax": {"more": "", "fails": "jax.numpy.ones((2, 3)) @ jax.numpy.ones((2, 3))", "dumps": "json.dumps(vars(error))"},
    "tensorflow": {"more": "", "fails": "tensorflow.reshape([1, 2], [3])", "dumps": ""},
}


@pytest.mark.parametrize("framework", ["torch", "jax", pytest.param("tensorflow", marks=slow)])
def test_patched_functions_pickle_by_name_and_errors_carry_nothing(framework, tmp_path):
    write(tmp_path, WALKS_THE_PATCHES.format(framework=framework, **PATCHES[framework]))
    done = minrepro("trace", "train.py", cwd=tmp_path)
    assert done.status == 0, done.stderr[-1500:]


def test_match_keeps_the_order_of_one_shared_stream_and_all_its_lines(tmp_path):
    source = """
        import subprocess, sys, torch
        for number in range(0, 40, 2):
            print(number, "needle on standard output", flush=True)
            print(number + 1, file=sys.stderr)
        subprocess.run("echo 40 > /dev/stderr", shell=True)
        print(41, file=sys.stderr)
        torch.ones(2) + 1
    """
    write(tmp_path, source)
    with (tmp_path / "log").open("w") as log:
        command = [sys.executable, "-m", "minrepro", "trace", "--match", "needle", "train.py"]
        assert subprocess.run(command, cwd=tmp_path, stdout=log, stderr=log).returncode == 0
    lines = (tmp_path / "log").read_text().splitlines()
    assert [line.split()[0] for line in lines[:42]] == list(map(str, range(42)))
    assert not list(tmp_path.glob("*.minrepro"))


def test_match_sees_a_line_after_a_child_has_opened_standard_error(tmp_path):
    source = """
        import subprocess, sys, torch
        print("x" * 500, file=sys.stderr)
        subprocess.run("echo hello > /dev/stderr", shell=True)
        torch.ones(2) + 1
        print("a needle", file=sys.stderr)
    """
    write(tmp_path, source)
    assert recording_of("train.py", cwd=tmp_path, match="needle").failure.kind == "match"


@pytest.mark.parametrize(("command", "out"), [("run", "runs/bug"), ("trace", "runs/crash.minrepro")])
@pytest.mark.parametrize("damage", ["", "open('runs', 'w')"], ids=["removed", "replaced by a file"])
def test_the_result_outlives_its_folder(command, out, damage, tmp_path):
    (tmp_path / "runs").mkdir()
    (spare := tmp_path / "temporary").mkdir()
    write(tmp_path, f"import shutil\nshutil.rmtree('runs')\n{damage}\n{FAILS}")
    done = minrepro(command, "train.py", cwd=tmp_path, out=out, env={"TMPDIR": str(spare)})
    [result] = (spare if damage else tmp_path / "runs").rglob("repro.py" if command == "run" else "crash.minrepro")
    assert done.stderr.count("Traceback") == 1
    assert not damage or str(result.parent) in done.stderr


@pytest.mark.parametrize("command", ["run", "trace"])
def test_a_folder_that_cannot_be_written_is_refused_before_the_job_starts(command, tmp_path):
    write(tmp_path, "open('started', 'w')")
    done = minrepro(command, "train.py", cwd=tmp_path, out=os.path.join("/proc", "result"))
    assert done.status == 2 and "Traceback" not in done.stderr
    assert not (tmp_path / "started").exists()
