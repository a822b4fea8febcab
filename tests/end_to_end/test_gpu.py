"""What only a GPU can show, beside the GPU cases in test_cases.py. Two of these fill the card: run them alone."""

import os
import subprocess
import sys

import pytest
from helpers import FIXTURES, minrepro, needs_gpu, run_source

pytestmark = needs_gpu
HEALTHY = {
    "torch": "import torch\ntorch.nn.Conv2d(8, 8, 3).cuda()(torch.ones(4, 8, 16, 16, device='cuda')).sum().item()",
    "jax": "import jax\nx = jax.numpy.ones((4, 8, 16, 16))\nprint(jax.lax.conv(x, x[..., :3, :3], (1, 1), 'SAME').sum())",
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
