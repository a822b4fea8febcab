"""What only a GPU can show, beside the GPU cases in test_cases.py. Some fill the card or measure it: run them alone."""

import contextlib
import os
import subprocess
import sys

import pytest
from helpers import FIXTURES, minrepro, needs_gpu, run_source

from minrepro.capture.blame import find_blames, make_recording
from minrepro.capture.command import Command
from minrepro.capture.launch import Job
from minrepro.capture.signals import Forwarder
from minrepro.machine.gpus import all_gpus, with_uuid
from minrepro.model.budget import Budget
from minrepro.model.threads import Threads

pytestmark = needs_gpu
HEALTHY = {
    "torch": "import torch\ntorch.nn.Conv2d(8, 8, 3).cuda()(torch.ones(4, 8, 16, 16, device='cuda')).sum().item()",
    "jax": "import jax\nx = jax.numpy.ones((4, 8, 16, 16))\nprint(jax.lax.conv(x, x[..., :3, :3], (1, 1), 'SAME').sum())",
}
NEIGHBOUR = """
import select, sys, torch
def step():
    x = torch.ones(8, 8, 64, 64, device="cuda")
    torch.nn.functional.conv2d(x, x[..., :3, :3]).sum().item()
    torch.empty(2**27, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0]
print(least := step(), flush=True)
while not select.select([sys.stdin], [], [], 0.005)[0]:
    least = min(least, step())
print(least)
"""
# Each error comes from something that no recording holds.
UNREPRODUCIBLE = {
    "torch": """
        import torch
        class Odd(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                if function is torch.conv2d:
                    raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")
                return super().__torch_function__(function, types, args, kwargs)
        x = torch.ones(4, 4, 8, 8, device="cuda")
        torch.conv2d(x.as_subclass(Odd), x)
    """,
    "jax": """
        import os
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
        import jax
        def fail(x):
            raise RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR")
        jax.jit(lambda x: jax.pure_callback(fail, jax.ShapeDtypeStruct((3,), "float32"), x * 2))(jax.numpy.ones(3)).block_until_ready()
    """,
}
FILL = "import torch\nheld = torch.empty(torch.cuda.mem_get_info()[0] - {} * 2**20, dtype=torch.uint8, device='cuda')\n"


@pytest.mark.parametrize("mode", [["--nan"], ["--compare", "cpu"]], ids=["nan", "compare"])
@pytest.mark.parametrize("model", ["resnet", "transformer"])
def test_healthy_mixed_precision_is_no_failure(model, mode, tmp_path):
    pytest.importorskip("timm" if model == "resnet" else "torch")
    done = minrepro("run", *mode, FIXTURES / "healthy" / "gpu_mixed_precision.py", model, cwd=tmp_path)
    assert done.report["verdict"] == "no-failure"
    assert "tracer met" not in done.stderr


def test_a_device_side_assert_is_traced_to_its_op(tmp_path):
    source = """
        import torch
        net = torch.nn.Linear(16, 10).cuda()
        for step in range(9):
            labels = torch.randint(10, (32,), device="cuda") + 10 * (step == 5)
            torch.nn.functional.cross_entropy(net(torch.randn(32, 16, device="cuda")), labels).backward()
        torch.cuda.synchronize()
    """
    done = run_source(tmp_path, source)
    assert "cross_entropy" in done.code
    assert done.report["cause"]["kind"] == "usage" and "guessed values" in done.report["cause"]["text"]


@contextlib.contextmanager
def neighbour():
    """Another job, which allocates and convolves all the time. At its end it prints the least that was ever free."""
    with subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        seen = {"free": int(job.stdout.readline())}
        yield seen
        seen["least"] = int(job.communicate(b"\n")[0] or -1)
    assert job.returncode == 0


@pytest.mark.parametrize("framework", UNREPRODUCIBLE)
def test_a_failure_that_does_not_reproduce_leaves_a_neighbour_unharmed(framework, tmp_path):
    with neighbour() as seen:
        done = run_source(tmp_path, UNREPRODUCIBLE[framework], "--no-source")
    print(seen)
    assert done.report["verdict"] == "not-reproduced"
    assert seen["free"] - seen["least"] < seen["free"] / 10 + (2 << 30)


def test_out_of_memory_beside_a_neighbour_is_reproduced_under_a_limit(tmp_path):
    source = """
        import torch
        torch.cuda.set_per_process_memory_fraction(2**30 / torch.cuda.mem_get_info()[1])
        x = torch.ones(30_000, device="cuda")
        torch.outer(x, x)
    """
    with neighbour() as seen:
        done = run_source(tmp_path, source)
    assert done.report["verdict"] == "reproduced"
    assert "set_per_process_memory_fraction" in done.code and "ballast" not in done.code
    assert seen["free"] - seen["least"] < seen["free"] / 10 + (2 << 30)


def test_no_more_processes_than_jobs_have_the_device_open(tmp_path):
    source = "import torch\ntorch.ones(4, device='cuda')[torch.tensor([9], device='cuda')].sum().item()"
    with neighbour() as seen:
        done = run_source(tmp_path, source, "--jobs", "2")
    print(seen)
    assert done.report["verdict"] == "reproduced"
    assert seen["free"] - seen["least"] < (2 << 30) + (256 << 20)


def test_the_card_is_recorded_by_its_uuid(tmp_path):
    for name, source in {
        "torch": "torch.ones(3, device='cuda:0').view(2)",
        "jax": "jax.numpy.ones(3).reshape(2)",
    }.items():
        (tmp_path / "job.py").write_text(f"import {name}\n{source}")
        with contextlib.closing(Threads()) as threads:
            command = Command((sys.executable, str(tmp_path / "job.py")))
            run = Job(command, tmp_path / name, {}, threads, print, Forwarder(Budget())).watch()
        recording = make_recording(find_blames(run)[0], run)
        assert with_uuid(recording.gpu_uuid, all_gpus()) and recording.peak_bytes > 0


def test_memory_pressure_becomes_a_ballast(tmp_path):
    model = "import torch\nnet, x = torch.nn.Linear(64, 64).cuda(), torch.ones(8, 64, device='cuda')\n"
    done = run_source(tmp_path, model + FILL.format(16) + "net(x)")
    assert done.report["verdict"] == "reproduced"
    assert "ballast = " in done.code and "linear" in done.code
    assert "free device memory" in done.notes("needs")


@pytest.mark.parametrize("framework", HEALTHY)
def test_an_empty_library_that_shadows_cudnn(framework, tmp_path):
    subprocess.run(["cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "libcudnn_graph.so.9"], check=True)
    path = ":".join(filter(None, (str(tmp_path), os.environ.get("LD_LIBRARY_PATH"))))
    env = {"LD_LIBRARY_PATH": path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = run_source(tmp_path, HEALTHY[framework], env=env)
    assert done.report["verdict"] == "environment"
    assert "libcudnn_graph.so.9" in done.notes()
    assert "LD_LIBRARY_PATH" in done.notes("workarounds")


def test_a_card_that_another_process_has_filled(tmp_path):
    command = [sys.executable, "-c", FILL.format(100) + "print(flush=True)\ninput()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        done = run_source(tmp_path, HEALTHY["torch"])
        holder.kill()
    assert "Other processes hold" in done.notes()
