"""What tracing costs: time per step, and how memory, disk and reduction time grow with the length of a run."""

from __future__ import annotations

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

_GROWTH_RUNS = 5  # the time of a step varies twofold between runs on a shared host
_TIMER = """
import statistics, time
def seconds():
    started = time.perf_counter()
    for _ in range(10):
        step()
    wait()
    return (time.perf_counter() - started) / 10
print("ms", 1000 * statistics.median([seconds() for _ in range(9)][2:]))
"""
_GPU_STEPS = {
    "ResNet-50, batch 64": """
import timm, torch
model, x = timm.create_model("resnet50").cuda(), torch.randn(64, 3, 224, 224, device="cuda")
labels, optimizer = torch.zeros(64, dtype=torch.long, device="cuda"), torch.optim.SGD(model.parameters(), 0.01, 0.9)
wait = torch.cuda.synchronize
def step():
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(x), labels).backward()
    optimizer.step()
""",
    "jitted Flax step": """
import flax.linen as nn, jax
model, x = nn.Sequential([layer for _ in range(12) for layer in (nn.Conv(256, (3, 3)), nn.relu)]), jax.numpy.ones((64, 48, 48, 256))
params = [model.init(jax.random.key(0), x)]
update = jax.jit(lambda p, x: jax.tree.map(lambda a, g: a - 1e-3 * g, p, jax.grad(lambda p: model.apply(p, x).mean())(p)))
wait = lambda: jax.block_until_ready(params)
def step():
    params[0] = update(params[0], x)
""",
}
_LONG_RUN = """
import os, pathlib, resource, sys, time, torch
steps, layers = map(int, sys.argv[1:])
model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(layers)])
optimizer, started = torch.optim.SGD(model.parameters(), 1e-3), time.perf_counter()
for step in range(steps):
    optimizer.param_groups[0]["lr"] = 1e-3 / (step + 1)
    optimizer.zero_grad()
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
disk = sum(path.stat().st_size for path in pathlib.Path(os.environ["MINREPRO_JOURNAL"]).rglob("*"))
print("figures", (time.perf_counter() - started) / steps, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, disk, time.time())
model(torch.ones(2, 5))
"""


def _output(folder: str, *arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True).stdout


def overhead() -> None:
    for name, source in _GPU_STEPS.items():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "step.py").write_text(source + _TIMER)
            plain, traced = (
                float(_output(folder, *prefix, "step.py").split()[-1]) for prefix in ((), ("-m", "minrepro", "trace"))
            )
        print(f"{name}: {plain:.1f} ms plain, {traced:.1f} ms traced, {traced / plain - 1:+.1%}", flush=True)


def _long_run(steps: int, layers: int) -> tuple[float, float, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "long.py").write_text(_LONG_RUN)
        output = _output(folder, "-m", "minrepro", "run", "--out", "out", "long.py", steps, layers)
        per_step, memory, disk, failed = map(float, re.findall("figures (.*)", output)[0].split())
        verdict = json.loads(Path(folder, "out", "report.json").read_text())["verdict"]
    if verdict != "reproduced":
        sys.exit(f"{steps:,} steps of {layers} layers ended as {verdict}.")
    return per_step, memory, disk, time.time() - failed


def growth() -> None:
    for steps, layers in ((10_000, 1), (100_000, 1), (100, 50), (100, 500)):
        runs = [_long_run(steps, layers) for _ in range(_GROWTH_RUNS)]
        per_step, memory, disk, seconds = map(statistics.median, zip(*runs))
        print(
            f"{steps:,} steps, {layers} layers: {per_step * 1000:.2f} ms a step, {memory / 1024:.0f} MiB memory, "
            f"{disk / 2**20:.2f} MiB disk, reproduced {seconds:.1f} s after the failure",
            flush=True,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["overhead", "growth"], help="`overhead` needs a GPU, timm and flax")
    {"overhead": overhead, "growth": growth}[parser.parse_args().what]()
