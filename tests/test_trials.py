"""No candidate can take the machine down."""

import contextlib
import sys

import pytest

from minrepro.frameworks import framework_named
from minrepro.model.budget import Budget
from minrepro.model.failure import Failure
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call, Program
from minrepro.model.script import Script
from minrepro.model.tensor import Tensor
from minrepro.trials import local
from minrepro.trials.outcome import Isolation
from minrepro.trials.spread import SpreadRunner
from minrepro.workflow.oracle import Lab
from minrepro.workflow.progress import Progress


@pytest.fixture(scope="module")
def runner(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local, "available_memory", lambda: 1 << 30)
        made = local.LocalRunner(sys.executable, tmp_path_factory.mktemp("scratch"), Budget(), jobs=1)
    with contextlib.closing(made):
        yield made


@pytest.mark.parametrize("isolation", list(Isolation))
def test_limits_and_crashes(runner, isolation):
    def run(source, timeout=60):
        return runner.run(Script("jax", source), isolation, timeout)

    assert run("while True: pass", timeout=0.3).cut_off == "time"
    assert run("import time; x = b'x' * (1 << 30); time.sleep(60)").cut_off == "memory"
    assert run("import os; os.abort()").summary == "SIGABRT"
    assert run("raise ValueError('no good')").summary == "ValueError: no good"
    assert run("print('still here')").output == "still here\n"


def test_only_a_warm_worker_keeps_state(runner):
    script = Script("jax", "import sys; print(hasattr(sys, 'seen')); sys.seen = 1")
    outputs = [
        runner.run(script, isolation, 60).output for isolation in (Isolation.FORK, Isolation.WARM, Isolation.FORK)
    ]
    assert outputs == ["False\n", "True\n", "False\n"]


def test_each_runner_sees_only_its_own_device(tmp_path):
    runner = SpreadRunner([local.LocalRunner(sys.executable, tmp_path, Budget(), 1, "GPU-b")], Budget())
    with contextlib.closing(runner):
        script = Script("jax", "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])")
        assert runner.run(script, Isolation.COLD, 60).output == "GPU-b\n"


def test_a_new_thread_leaves_thread_state_behind(runner):
    source = "import sys, threading\nlocal = vars(sys).setdefault('local', threading.local())\n"
    script = Script(
        "torch", source + "print(hasattr(local, 'plan'), 'before' in vars(sys)); local.plan = sys.before = 1"
    )
    outputs = [
        runner.run(script, isolation, 60).output for isolation in (Isolation.WARM, Isolation.THREAD, Isolation.WARM)
    ]
    assert outputs == ["False False\n", "False True\n", "True True\n"]


def test_a_spare_has_opened_its_device_and_an_exclusive_trial_runs_alone(tmp_path):
    opened = "from jax._src import xla_bridge; import os; print(xla_bridge.backends_are_initialized(), os.getpid())"
    with contextlib.closing(local.LocalRunner(sys.executable, tmp_path, Budget(), jobs=2)) as runner:
        runner.prepare("jax", {}, stock=1)
        was_open, pid = runner.run(Script("jax", opened), Isolation.FORK, 60).output.split()
        alone = Script("jax", f"{opened}; print(os.path.exists('/proc/{pid}'))", exclusive=True)
        is_open, _, other_lives = runner.run(alone, Isolation.FORK, 60).output.split()
    assert (was_open, is_open, other_lives) == ("True", "False", "False")


def test_a_stock_replaces_the_workers_that_die(tmp_path):
    opened = Script("jax", "from jax._src import xla_bridge; print(xla_bridge.backends_are_initialized())")
    with contextlib.closing(local.LocalRunner(sys.executable, tmp_path, Budget(), jobs=2)) as runner:
        runner.prepare("jax", {}, stock=2)
        for _ in range(3):
            assert runner.run(Script("jax", "import os; os.abort()"), Isolation.WARM, 60).summary == "SIGABRT"
        assert runner.run(opened, Isolation.WARM, 60).output == "True\n"
        assert 1 <= runner.ready <= 2


def test_a_stock_whose_device_does_not_open_gives_way_to_plain_forks(tmp_path):
    env = {"JAX_PLATFORMS": "absent"}
    with contextlib.closing(local.LocalRunner(sys.executable, tmp_path, Budget(), jobs=2)) as runner:
        runner.prepare("jax", env, stock=2)
        assert "absent" in runner.run(Script("jax", "import jax; jax.devices()", env), Isolation.WARM, 60).summary
        assert runner.ready == 2


def test_a_cold_run_with_a_head_start_ends_as_one_without(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "available_memory", lambda: 16 << 30)
    was_imported = "import sys; print('jax' in sys.modules)"
    forgets_import = Script("jax", "print(__name__)\njax.devices()")
    with contextlib.closing(local.LocalRunner(sys.executable, tmp_path, Budget(), jobs=2)) as runner:
        runner.expect_cold_runs("jax", 2, {})
        scripts = (Script("jax", was_imported, {"JAX_ENABLE_X64": "1"}), Script("jax", was_imported))
        assert [runner.run(script, Isolation.COLD, 60).output for script in scripts] == ["False\n", "True\n"]
        early, plain = (runner.run(forgets_import, Isolation.COLD, 60) for _ in range(2))
    assert (early.status, early.output) == (plain.status, plain.output)
    assert early.summary.startswith("NameError")


def test_a_head_start_loses_no_output_by_its_quick_exit(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "available_memory", lambda: 16 << 30)
    source = "import ctypes\nprint('from Python')\nctypes.CDLL(None).puts(b'from C')\n"
    with contextlib.closing(local.LocalRunner(sys.executable, tmp_path, Budget(), jobs=2)) as runner:
        runner.expect_cold_runs("json", 3, {})
        endings = [runner.run(Script("json", source + end), Isolation.COLD, 60) for end in ("", "1 / 0", "exit(7)")]
    assert [outcome.status for outcome in endings] == [0, 1, 7]
    assert all("from Python" in outcome.output and "from C" in outcome.output for outcome in endings)


def test_a_head_start_serves_only_scripts_with_its_variables(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "available_memory", lambda: 16 << 30)
    source = (
        "import os\nfrom jax._src import xla_bridge\nprint(xla_bridge.backends_are_initialized(), os.getenv('LOG'))"
    )
    scripts = [Script("jax", source, env) for env in ({"LOG": "other"}, {"LOG": "1"}, {})]
    with contextlib.closing(local.LocalRunner(sys.executable, tmp_path, Budget(), jobs=8)) as runner:
        runner.expect_cold_runs("jax", 1, {})
        runner.expect_cold_runs("jax", 1, {"LOG": "1"})
        runner.open_device_for_cold_runs()
        lines = [runner.run(script, Isolation.COLD, 60).output.splitlines()[-1] for script in scripts]
    assert lines == ["False None", "True 1", "True None"]


def test_a_cold_run_brings_back_the_files_that_it_wrote(tmp_path, monkeypatch):
    monkeypatch.setattr(local, "available_memory", lambda: 16 << 30)
    source = "from pathlib import Path\nPath('a.log').write_text('text')\nPath('empty.log').touch()\n1 / 0"
    script = Script("json", source, writes=("a.log", "empty.log", "absent.log"))
    with contextlib.closing(local.LocalRunner(sys.executable, tmp_path, Budget(), jobs=2)) as runner:
        runner.expect_cold_runs("json", 1, {})
        early, plain = (runner.run(script, Isolation.COLD, 60) for _ in range(2))
    assert early.written == plain.written == {"a.log": "text"}


def test_a_trial_that_was_started_early_is_not_run_again(tmp_path):
    pytest.importorskip("torch")
    program = Program({"x": Tensor((2, 3))}, (Call("torch.inverse", (Arg("input", Ref("x")),)),))
    with contextlib.closing(local.LocalRunner(sys.executable, tmp_path, Budget(), jobs=2)) as runner:
        lab = Lab(framework_named("torch"), runner, Failure("exception", "RuntimeError", ""), Progress())
        lab.anticipate(program)
        assert "square" in lab.recall(program, Isolation.WARM).summary
    assert lab.trials == 1
