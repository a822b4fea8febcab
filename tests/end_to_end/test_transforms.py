"""Failures that need a transform, a sharding or a constant are rebuilt from ops, with none of the user's code."""

import re
import textwrap

import pytest
from helpers import minrepro, python, recording_of, run_source

from minrepro.frameworks import framework_named
from minrepro.report.last_ops import last_ops

slow = pytest.mark.slow
TORCH = """
import torch, torch.nn.functional as F
from torch.func import grad, jvp, vmap
x, w = torch.randn(6, 5), torch.randn(5, 5)
"""
JAX = """
import jax, jax.numpy as jnp, numpy as np
x = jnp.ones((6, 5))
"""
# Each has the user's call, the transforms that its script must keep, outermost first, and the op.
NESTS = {
    "running statistics are not mapped": (
        TORCH + "grad(lambda x: vmap(lambda r: F.batch_norm(r.view(5, 1), w[0, :1], w[1, :1], training=True))(x).sum())(x)",
        ["vmap"],
        "batch_norm",
    ),
    "no forward rule": (TORCH + "vmap(lambda r: jvp(lambda r: torch.cdist(r[None] @ w, w), (r,), (r,)))(x)", ["jvp"], "cdist"),
    "a layer with weights": (
        TORCH + "cell = torch.nn.GRU(5, 3)\nvmap(grad(lambda r: cell(r.view(1, 1, 5))[0].sum()))(x)",
        ["vmap", "grad"],
        "GRU",
    ),
    "a callback": (
        JAX + "jax.jit(jax.vmap(jax.checkpoint(lambda r: jax.pure_callback(np.cos, r, r * 2))))(x)",
        ["vmap"],
        "pure_callback",
    ),
    "a second derivative": (
        JAX + "first = jax.grad(lambda a: jax.lax.igamma(a, x).sum())\njax.linearize(jax.jit(first), x)",
        ["linearize"],
        "igamma",
    ),
    "a custom gradient": (
        JAX + "f = jax.custom_vjp(jnp.floor)\nf.defvjp(lambda x: (f(x), None), lambda _, g: (g,))\n"
        "jax.vmap(lambda r: jax.jvp(lambda r: f(r * 2), (r,), (r,)))(x)",
        ["jvp"],
        "custom_vjp",
    ),
}  # fmt: skip
QUICK = ("running statistics are not mapped", "a callback")


@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=slow) for name in NESTS])
def test_only_the_transforms_that_the_failure_needs_stay(name, tmp_path):
    source, kept, op = NESTS[name]
    done = run_source(tmp_path, source, "--no-source")
    assert (done.report["verdict"], done.report["route"]) == ("reproduced", "program")
    assert re.findall(r"\.(vmap|grad|jvp|linearize|jit|checkpoint)\(", done.code) == kept
    assert op in done.code
    assert python("control.py", cwd=done.out).returncode == 0


SHARDED = """
    import jax
    jax.config.update("jax_num_cpu_devices", 4)
    import jax.numpy as jnp, numpy as np
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    cells = NamedSharding(Mesh(np.array(jax.devices()), ("cells",)), PartitionSpec("cells"))

    def energy(u):
        [back] = jax.linear_transpose(lambda v: jnp.roll(v, 1) + jnp.roll(v, -1), u)(u)
        return (back**2).sum()

    jax.jit(jax.grad(energy), out_shardings=cells)(jax.device_put(np.ones(4, np.float32), cells))
"""


@slow
def test_a_sharding_that_the_compiler_trips_over_comes_with_a_shared_recording(tmp_path):
    (tmp_path / "train.py").write_text(textwrap.dedent(SHARDED))
    recorded = minrepro("trace", "train.py", out="crash.minrepro", cwd=tmp_path).out
    if not recorded.exists():
        pytest.skip("this version does not show the bug")
    done = minrepro("reduce", recorded, cwd=tmp_path)
    assert done.report["verdict"] == "reproduced" and "out_shardings=sharding" in done.code


def test_a_constant_stays_one_and_an_issue_without_a_script_names_the_function(tmp_path):
    source = """
import jax, jax.numpy as jnp, numpy as np
table = np.ones((3, 4), np.float32)
def lookup(x):
    y = x @ table
    return jax.pure_callback(lambda _: 1 / 0, y, y)
jax.jit(lookup)(jnp.ones((2, 3))).block_until_ready()
"""
    (tmp_path / "train.py").write_text(source)
    recording, jax = recording_of("train.py", cwd=tmp_path), framework_named("jax")
    by_name = {guess.description: guess.program for guess in jax.error_guesses(recording, True)}
    script = jax.render(by_name["a likely op alone, on its constants"]).source
    assert re.search(
        r"y = jax.random.normal\(.*\(3, 4\)\).*jax.jit\(lambda x: lax.dot\(x, y.*\)\(x\)", script, re.DOTALL
    )
    assert re.search(r"jax.jit\(.*lookup.*\).*\n.*dot_general -> float32\[2, 4\]  # train.py:5", last_ops(recording))
