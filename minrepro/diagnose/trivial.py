"""The smallest program that uses a framework's convolution, and a way to run it in a chosen environment."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from minrepro.model.budget import Budget
from minrepro.model.script import Script
from minrepro.probe.layout import JOURNAL_VARIABLE, cuda_libraries
from minrepro.trials.cold import run_cold
from minrepro.trials.limits import IMPORT_TIMEOUT_S, available_memory
from minrepro.trials.outcome import Outcome

_BODIES = {
    "torch": "x = torch.ones(2, 8, 8, 8{device})\ntorch.nn.functional.conv2d(x, x).cpu()",
    "jax": 'x = jax.numpy.ones((2, 8, 8, 8))\njax.lax.conv(x, x[..., :3, :3], (1, 1), "SAME").block_until_ready()',
    "tensorflow": 'x = tensorflow.ones([3, 3, 8, 8])\ntensorflow.nn.conv2d(x, x, 1, "SAME").numpy()',
}


def trivial_script(frameworks: Sequence[str], on_gpu: bool, env: Mapping[str, str] | None = None) -> Script:
    """Uses each framework in turn, since one may take the memory that the next one needs."""
    device = ', device="cuda"' if on_gpu else ""
    imports = "\n".join(f"import {name}" for name in frameworks)
    bodies = "\n".join(_BODIES[name].format(device=device) for name in frameworks)
    return Script(frameworks[-1], f"{imports}\n\n{bodies}\n", dict(env or {}))


@dataclass(frozen=True)
class Probed:
    outcome: Outcome
    libraries: tuple[str, ...]  # the CUDA libraries that the process was seen to map


def run_watched(
    argv: Sequence[str],
    folder: Path,
    changes: Mapping[str, str | None],
    budget: Budget,
    timeout: float,
) -> Probed:
    """In the user's own environment, with `changes` to it. None removes a variable."""
    env = {
        name: value for name, value in {**os.environ, JOURNAL_VARIABLE: None, **changes}.items() if value is not None
    }
    seen: dict[str, None] = {}

    def look(pid: int) -> None:
        seen.update(dict.fromkeys(cuda_libraries(str(pid))))

    with tempfile.NamedTemporaryFile(prefix="minrepro-") as log:
        outcome = run_cold(argv, folder, Path(log.name), env, timeout, available_memory(), budget, look)
    return Probed(outcome, tuple(seen))


def run_trivial(python: str, script: Script, changes: Mapping[str, str | None], budget: Budget) -> Probed:
    with tempfile.TemporaryDirectory(prefix="minrepro-") as folder:
        Path(folder, "repro.py").write_text(script.source)
        return run_watched([python, "repro.py"], Path(folder), {**script.env, **changes}, budget, IMPORT_TIMEOUT_S)
