"""Machine or op."""

import json
from pathlib import Path

import pytest
from helpers import HAS_GPU, python, run_source

from minrepro.machine.findings import Machine
from minrepro.machine.gpus import Gpu
from minrepro.machine.interpreter import Interpreter

CARD = Gpu("0", "GPU-1", "NVIDIA H100", "535.54", "9.0", 81559, 0, False, ())


@pytest.mark.slow
def test_jax_without_its_cuda_plugin(tmp_path):
    env = {"JAX_PLATFORMS": "cuda", "CUDA_VISIBLE_DEVICES": ""}
    done = run_source(tmp_path, "import jax.numpy as jnp\nprint(jnp.ones((4, 4)).sum())", env=env)
    assert (done.status, done.report["verdict"]) == (0, "environment")
    assert "jax.lax.conv" in done.code
    assert "unset JAX_PLATFORMS" in done.notes("workarounds")


@pytest.mark.slow
def test_a_device_that_the_script_itself_chose_is_not_the_machines_fault(tmp_path):
    source = "import os\nos.environ['JAX_PLATFORMS'] = 'gpus'\nimport jax.numpy as jnp\nprint(jnp.ones((4, 4)).sum())"
    done = run_source(tmp_path, source)
    assert "script's own setting JAX_PLATFORMS=gpus" in done.notes()
    assert "backend 'gpus'" in done.rerun().stderr


@pytest.mark.slow
def test_torch_without_a_device(tmp_path):
    done = run_source(tmp_path, "import torch\ntorch.nn.Linear(4, 4).cuda()", env={"CUDA_VISIBLE_DEVICES": ""})
    assert done.report["verdict"] == "environment"
    assert ("hides all" if HAS_GPU else "No NVIDIA GPU") in done.notes()


@pytest.mark.slow
def test_doctor_does_not_call_a_machine_without_a_gpu_broken(tmp_path):
    done = python("-m", "minrepro", "doctor", "--json", cwd=tmp_path)
    assert {checkup["status"] for checkup in json.loads(done.stdout)} == {"ok" if HAS_GPU else "no-gpu"}
    assert done.returncode == 0


def test_findings_come_from_files_and_metadata(tmp_path, monkeypatch):
    for path in (
        "site/nvidia/cudnn/lib/libcudnn.so.9",
        "site/nvidia/cudnn/lib/libcudnn_ops.so.9",
        "old/libcudnn_ops.so.9",
    ):
        Path(tmp_path, path).parent.mkdir(parents=True, exist_ok=True)
        Path(tmp_path, path).touch()
    packages = {"jax": "1", "jax-cuda13-plugin": "1", "nvidia-cudnn-cu12": "9.1", "nvidia-cudnn-cu13": "9.19"}
    monkeypatch.setenv("LD_LIBRARY_PATH", f"{tmp_path}/old:/usr/lib")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    interpreter = Interpreter("python", "3.12", packages, dict.fromkeys(packages, tmp_path / "site"))
    machine = Machine(interpreter, [CARD], ["jax"], [])
    text = "\n".join(note.text for note in machine.findings())
    for expected in (
        "old/libcudnn_ops.so.9 (0 bytes) on LD_LIBRARY_PATH shadows",
        "lacks libcudnn_graph",
        "both installed",
        "too old",
    ):
        assert expected in text
    assert machine.fixes()[0].line == "export LD_LIBRARY_PATH=/usr/lib"
