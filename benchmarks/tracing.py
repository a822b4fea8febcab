"""What tracing costs: time per step, and how memory, disk and reduction time grow with the length of a run."""

from __future__ import annotations

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from subprocess import PIPE

_GROWTH_RUNS = 5
_DEPTH_TURNS = 100
_GPU_ROUNDS, _WARM_UP_ROUNDS = 9, 4
_GPU_TURNS = """
import sys, time
for _ in sys.stdin:
    started = time.perf_counter()
    for _ in range(10):
        step()
    wait()
    print((time.perf_counter() - started) / 10, flush=True)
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
    "Llama of 12 layers, batch 8, lengths from 256 to 1024": """
import random, torch, transformers
config = transformers.LlamaConfig(vocab_size=32000, hidden_size=1024, intermediate_size=2816, num_hidden_layers=12, num_attention_heads=16, use_cache=False)
model, lengths = transformers.LlamaForCausalLM(config).cuda(), random.Random(0)
optimizer, wait = torch.optim.AdamW(model.parameters(), 1e-5), torch.cuda.synchronize
torch.backends.cuda.enable_cudnn_sdp(False)  # it would build a plan for each length, and hide all else
def step():
    tokens = torch.randint(32000, (8, lengths.randint(256, 1024)), device="cuda")
    optimizer.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    optimizer.step()
""",
    "jitted Flax step": """
import os
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import flax.linen as nn, jax
model, x = nn.Sequential([layer for _ in range(12) for layer in (nn.Conv(256, (3, 3)), nn.relu)]), jax.numpy.ones((64, 48, 48, 256))
params = [model.init(jax.random.key(0), x)]
update = jax.jit(lambda p, x: jax.tree.map(lambda a, g: a - 1e-3 * g, p, jax.grad(lambda p: model.apply(p, x).mean())(p)))
wait = lambda: jax.block_until_ready(params)
def step():
    params[0] = update(params[0], x)
""",
}
_STACK = """
import itertools, os, pathlib, resource, sys, time, torch
model = torch.nn.Sequential(*[torch.nn.Linear(4, 4) for _ in range(int(sys.argv[1]))])
optimizer, steps = torch.optim.SGD(model.parameters(), 1e-3), itertools.count(1)
def step():
    optimizer.param_groups[0]["lr"] = 1e-3 / next(steps)
    optimizer.zero_grad()
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
"""
_LONG_RUN = """
for _ in range(int(sys.argv[2])):
    step()
disk = sum(path.stat().st_size for path in pathlib.Path(os.environ["MINREPRO_JOURNAL"]).rglob("*"))
print("figures", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, disk, time.time())
model(torch.ones(2, 5))
"""
_STEPS_ON_REQUEST = """
for _ in sys.stdin:
    started = time.perf_counter()
    for _ in range(5):
        step()
    print((time.perf_counter() - started) / 5, flush=True)
"""
_PREFIXES = {"plain": (), "traced": ("-m", "minrepro", "trace")}


def _output(folder: str, *arguments: object) -> str:
    return subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True).stdout


def overhead() -> None:
    """The processes of one step take short turns on the GPU, each with its own copy of the model."""
    prefixes = {**_PREFIXES, "--nan": ("-m", "minrepro", "trace", "--nan")}
    for name, source in _GPU_STEPS.items():
        seconds = _in_turns([[*prefix, "steps.py"] for prefix in prefixes.values()], source + _GPU_TURNS, _GPU_ROUNDS)
        plain, *others = (1000 * statistics.median(each[_WARM_UP_ROUNDS:]) for each in seconds)
        traced = (f"{ms:.1f} ms {mode} ({ms / plain - 1:+.1%})" for mode, ms in zip(list(prefixes)[1:], others))
        print(f"{name}: {plain:.1f} ms plain, {', '.join(traced)}", flush=True)


def _long_run(steps: int, layers: int) -> tuple[float, float, float]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "long.py").write_text(_STACK + _LONG_RUN)
        output = _output(folder, "-m", "minrepro", "run", "--out", "out", "long.py", layers, steps)
        memory, disk, failed = map(float, re.findall("figures (.*)", output)[0].split())
        verdict = json.loads(Path(folder, "out", "report.json").read_text())["verdict"]
    if verdict != "reproduced":
        sys.exit(f"{steps:,} steps of {layers} layers ended as {verdict}.")
    return memory, disk, time.time() - failed


def growth() -> None:
    sizes = ((10_000, 1), (100_000, 1), (100, 50), (100, 500))
    rounds = [[_long_run(*size) for size in sizes] for _ in range(_GROWTH_RUNS)]
    for (steps, layers), runs in zip(sizes, zip(*rounds)):
        memory, disk, seconds = map(statistics.median, zip(*runs))
        print(
            f"{steps:,} steps, {layers} layers: {memory / 1024:.0f} MiB memory, {disk / 2**20:.2f} MiB disk, "
            f"reproduced {seconds:.1f} s after the failure"
        )


def _take_turn(process: subprocess.Popen[str]) -> float:
    assert process.stdin and process.stdout
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def _in_turns(commands: list[list[str]], source: str, rounds: int) -> list[tuple[float, ...]]:
    """Return, for each command that runs `source` as steps.py, the seconds of a step in each of its turns."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "steps.py").write_text(source)
        started = (
            subprocess.Popen([sys.executable, *each], cwd=folder, stdin=PIPE, stdout=PIPE, text=True)
            for each in commands
        )
        processes = [stack.enter_context(process) for process in started]
        return list(zip(*([_take_turn(process) for process in processes] for _ in range(rounds))))


def depth() -> None:
    """A shared host's speed varies twofold within a minute, so the processes take short turns and see the same host."""
    sizes = [(mode, layers) for mode in _PREFIXES for layers in (50, 500)]
    commands = [[*_PREFIXES[mode], "steps.py", str(layers)] for mode, layers in sizes]
    seconds = _in_turns(commands, _STACK + _STEPS_ON_REQUEST, _DEPTH_TURNS)
    ms = {size: 1000 * statistics.mean(each) for size, each in zip(sizes, seconds)}
    for mode in _PREFIXES:
        shallow, deep = ms[mode, 50], ms[mode, 500]
        print(f"{mode}: {shallow:.1f} ms a step of 50 layers, {deep:.1f} ms of 500, {deep / shallow:.1f} times as long")


if __name__ == "__main__":
    benchmarks = {"overhead": overhead, "growth": growth, "depth": depth}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=benchmarks, help="`overhead` needs a GPU, timm and flax")
    benchmarks[parser.parse_args().what]()
