"""The same failing op, reached in every way that a training script may be started or run."""

import os
import sys
import textwrap
import venv
from pathlib import Path

import pytest
from helpers import minrepro, recording_of, run_source

PRELUDE = """
import torch
import torch.nn.functional as F

def fail(x=None):
    x = torch.ones(4, 3, 9) if x is None else x
    return F.pad(x, (12, 12), mode="reflect")
"""
INSIDE_THE_SCRIPT = {
    "spawn": """
        import torch.multiprocessing
        def work(rank):
            rank and fail()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """,
    "thread": """
        from concurrent.futures import ThreadPoolExecutor
        ThreadPoolExecutor().submit(fail).result()
    """,
    "loader_worker": """
        list(torch.utils.data.DataLoader(range(8), num_workers=1, collate_fn=lambda batch: fail()))
    """,
    "compile": """
        def step(x):
            x = x.sin()
            torch._dynamo.graph_break()
            return torch._dynamo.disable(fail)(x)
        torch.compile(step, backend="aot_eager")(torch.ones(4, 3, 9))
    """,
    "torchscript": """
        @torch.jit.script
        def step(x):
            return F.pad(x.relu(), (12, 12), mode="reflect")
        step(torch.ones(4, 3, 9))
    """,
    "custom_backward": """
        class Odd(torch.autograd.Function):
            forward = staticmethod(lambda ctx, x: x * 2)
            backward = staticmethod(lambda ctx, grad: fail(grad))
        Odd.apply(torch.ones(4, 3, 9, requires_grad=True)).sum().backward()
    """,
    "checkpoint": """
        from torch.utils.checkpoint import checkpoint
        calls = []
        def block(x):
            calls.append(x)
            return (fail(x) if len(calls) > 1 else x).exp()
        checkpoint(block, torch.ones(4, 3, 9, requires_grad=True), use_reentrant=True).sum().backward()
    """,
}


def assert_blames_the_pad(recording):
    culprit = recording.event(recording.culprit)
    assert "Padding size should be less" in recording.failure.message
    assert "pad" in culprit.call.name and culprit.operands[0].tensor.shape == (4, 3, 9)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.slow) if name in ("spawn", "compile", "checkpoint") else name
        for name in INSIDE_THE_SCRIPT
    ],
)
def test_inside_the_script(name, tmp_path):
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(INSIDE_THE_SCRIPT[name]))
    assert_blames_the_pad(recording_of("train.py", cwd=tmp_path))


def tool(name):
    path = Path(sys.executable).with_name(name)
    return path if path.exists() else pytest.skip(f"{name} is not installed")


@pytest.mark.parametrize(
    "launcher",
    [
        "module",
        "shell",
        "uv",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("console_script", "accelerate")),
    ],
)
def test_started_by(launcher, tmp_path):
    (tmp_path / "train.py").write_text(PRELUDE + "open('runs', 'a').write('x')\nfail()")
    (tmp_path / "entry").write_text(f"#!{sys.executable}\nimport sys\nsys.path.append('.')\nimport train")
    (tmp_path / "entry").chmod(0o755)
    arguments = {
        "module": lambda: ["-m", "train"],
        "console_script": lambda: ["--", "./entry"],
        "shell": lambda: ["--", "sh", "-c", f"cd . && {sys.executable} train.py || exit 7"],
        "accelerate": lambda: ["--", tool("accelerate"), "launch", "--cpu", "train.py"],
        "uv": lambda: ["--", tool("uv"), "run", "--offline", "--no-project", "--python", sys.executable, "train.py"],
    }[launcher]()
    assert_blames_the_pad(recording_of(*arguments, cwd=tmp_path))
    assert (tmp_path / "runs").read_text() == "x"  # the user's command ran exactly once


@pytest.mark.slow
def test_only_rank_one_fails_under_torchrun(tmp_path):
    source = """
        import torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(9, 9))
        sharded = distribute_tensor(torch.ones(8, 3, 9), init_device_mesh("cpu", (2,)), [Shard(0)]) * 2
        for step in range(5):
            y = model(sharded.to_local())
            (fail(y) if step == 2 and dist.get_rank() == 1 else y).sum().backward()
    """
    (tmp_path / "train.py").write_text(PRELUDE + textwrap.dedent(source))
    port = str(20000 + os.getpid() % 20000)
    command = [tool("torchrun"), "--nproc-per-node=2", "--master-addr=127.0.0.1", "--master-port", port, "train.py"]
    recording = recording_of("--", *command, cwd=tmp_path, env={"GLOO_SOCKET_IFNAME": "lo"})
    assert_blames_the_pad(recording)
    assert recording.rank == 1


@pytest.mark.slow
def test_an_interpreter_without_minrepro_and_a_library_of_its_own(tmp_path):
    import torch

    venv.create(tmp_path / "env")
    (site,) = (tmp_path / "env").glob("lib/*/site-packages")
    (site / "frameworks.pth").write_text(str(Path(torch.__file__).parent.parent))
    library = """
        import ctypes, torch
        class Fused(torch.autograd.Function):
            @staticmethod
            def forward(ctx, x, block):
                return ctypes.string_at(0) if x.shape[-1] > 2 * block else x * 2
    """
    (site / "fastkernels.py").write_text(textwrap.dedent(library))
    source = "import torch, fastkernels\nfastkernels.Fused.apply(torch.ones(6, 70).relu(), 16)"
    done = run_source(tmp_path, source, "--python", tmp_path / "env" / "bin" / "python")
    assert "import fastkernels" in done.code
    assert "fastkernels.Fused.apply(x" in done.code
    assert "report it to the maintainers of fastkernels" in done.notes()


def test_says_how_to_attach_when_it_could_not(tmp_path):
    done = minrepro("run", "--", sys.executable, "-I", "-c", "raise ValueError", cwd=tmp_path)
    assert done.status == 1
    assert "MINREPRO_JOURNAL=" in done.stdout
