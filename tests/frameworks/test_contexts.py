"""What stands around the user's calls is rebuilt from the recording, and the script calls what the user called."""

import textwrap
from dataclasses import replace

import pytest
from helpers import FIXTURES, recording_of, skip_without

from minrepro.commands.reduce import safe_guesses
from minrepro.commands.sharing import shareable
from minrepro.explain.incident import incident_of
from minrepro.frameworks import framework_named

STRUCTURE = FIXTURES / "scripts/structure"
slow = pytest.mark.slow
MESH = """
import jax
jax.config.update("jax_num_cpu_devices", 2)
import jax.numpy as jnp
mesh = jax.make_mesh((1, 2), ("data", "stage"), axis_types=(jax.sharding.AxisType.Auto,) * 2)
"""
# Each has a script, and the parts of what it is reduced to.
CONTEXTS = {
    "torch: a selective checkpoint under autocast": (
        STRUCTURE / "selective_checkpoint.py",
        ['with torch.autocast("cpu"):', "create_selective_checkpoint_contexts(["],
    ),
    "torch: a recomputation that takes another branch": (
        """
        import torch, torch.utils.checkpoint
        turns = iter([True, False])
        block = lambda x: x.sin().exp() if next(turns) else x + 1
        torch.utils.checkpoint.checkpoint(block, torch.ones(3, requires_grad=True), use_reentrant=False).sum().backward()
        """,
        ["runs.pop(0)()"],
    ),
    "torch: an export that fixes an open size": (
        """
        import torch
        class Model(torch.nn.Module):
            def forward(self, x):
                batch, length, _ = x.shape
                return x.view(batch * length, 4).relu().view(batch, length, 4) + torch.ones(12, 4)
        sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=512)}
        torch.export.export(Model(), (torch.ones(3, 12, 4),), dynamic_shapes=[sizes])
        """,
        ["torch.add(", "dynamic_shapes=({0: n},"],
    ),
    "torch: an optimizer's own check": (
        """
        import torch
        table = torch.nn.Embedding(30, 8, sparse=True)
        table(torch.arange(5)).sum().backward()
        torch.optim.Adam(table.parameters(), lr=3e-4).step()
        """,
        [".to_sparse()", "torch.optim.Adam([w])"],
    ),
    "torch: a DTensor of two ranks": (
        """
        import torch, torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        weight = distribute_tensor(torch.ones(8, 6), dist.init_device_mesh("cpu", (2,)), [Shard(0)])
        torch.zeros(8, 6).lerp_(weight * 2, 0.01)
        """,
        ["DTensor.from_local(", "world_size=1", ".lerp_("],
    ),
    "jax: a branch in a custom rule": (STRUCTURE / "custom_jvp_cond.py", ["jax.custom_jvp(", "lax.cond(y", "jax.vmap("]),
    "jax: a collective without a gradient": (
        MESH + """
local = lambda x: jax.lax.psum(jnp.exp(x - jax.lax.pmax(x, "stage")).sum(), "stage")
jax.jit(jax.grad(jax.shard_map(local, mesh=mesh, in_specs=jax.P("stage"), out_specs=jax.P())))(jnp.ones(6))
""",
        ['lax.pmax(x, "stage"), mesh=mesh'],
    ),
    "jax: a collective in nested shard_maps": (
        MESH + """
ring = lambda x: jax.lax.ppermute(jnp.tanh(x), "stage", [(0, 1), (1, 1)])
inner = jax.shard_map(ring, in_specs=jax.P("stage"), out_specs=jax.P("stage"), axis_names={"stage"})
jax.jit(jax.shard_map(inner, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), axis_names={"data"}))(jnp.ones(6))
""",
        ["lax.ppermute(", "mesh=mesh"],
    ),
    "jax: a public function that fails while it is traced": (
        "import jax, jax.numpy as jnp\njax.jit(jax.nn.log_softmax)(jnp.ones((2, 8)), where=jnp.ones((2, 5), bool))",
        ["jax.nn.log_softmax(x, where=y)"],
    ),
    "jax: a public function that fails when it is compiled": (
        "import jax, jax.numpy as jnp\njax.jit(lambda x: jnp.linalg.slogdet(x @ x.T))(jnp.ones((5, 6), jnp.bfloat16))",
        ["jnp.linalg.slogdet(x)"],
    ),
    "jax: a Pallas kernel that comes with JAX": (
        """
        import jax, jax.numpy as jnp
        from jax.experimental.pallas.ops.gpu.attention import mha
        cpu_only = jax.jit(jax.grad(lambda q: mha(q * 2, q, q, None, causal=True).sum()), backend="cpu")
        cpu_only(jnp.ones((2, 128, 2, 16)))
        """,
        ["import mha", "mha(x, x, x, None)"],
    ),
    "tensorflow: a tape around a compiled loop": (
        """
        import tensorflow as tf
        w = tf.Variable(tf.ones([4, 4]))
        @tf.function(jit_compile=True)
        def unroll(h):
            return tf.while_loop(lambda _: True, lambda h: [tf.tanh(h @ w)], [h], maximum_iterations=5)[0]
        with tf.GradientTape():
            unroll(tf.ones([3, 4]))
        """,
        ["tf.GradientTape()", "tf.while_loop(", "jit_compile=True"],
    ),
    "tensorflow: a second gradient": (
        """
        import tensorflow as tf
        x = tf.Variable(tf.ones([2, 8, 8, 2]))
        with tf.GradientTape() as outer:
            with tf.GradientTape() as inner:
                y = tf.image.resize(tf.tanh(x), [12, 12], method="bicubic") ** 2
            penalty = inner.gradient(y, x)
        outer.gradient(penalty, x)
        """,
        ["ResizeBicubic(", "tape2.gradient("],
    ),
}  # fmt: skip
QUICK = ("torch: an optimizer's own check", "jax: a public function that fails while it is traced")


def recorded(source, folder, **options):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return recording_of("train.py", cwd=folder, **options)


def shared_scripts(recording):
    """The scripts that a maintainer's `reduce` would try, by their descriptions. The first of each stays."""
    guesses, refused = safe_guesses(shareable(recording, with_values=False, with_kernels=False), ())
    assert not refused
    framework = framework_named(recording.framework)
    return {guess.description: framework.render(guess.program).source for guess in reversed(guesses)}


@pytest.mark.parametrize("name", [name if name in QUICK else pytest.param(name, marks=slow) for name in CONTEXTS])
def test_the_script_keeps_what_the_failure_needs(name, reduce_op):
    skip_without(name.partition(":")[0])
    script, parts = CONTEXTS[name]
    reduced = reduce_op(script)
    assert all(part in reduced.code for part in parts), reduced.code
    assert reduced.size.ops <= 3


def test_an_optimizer_is_called_with_its_state_and_the_odd_tensor_is_named(tmp_path):
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Linear(4, 2))
        optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95))
        for dtype in (torch.float32, torch.float64):
            optimizer.zero_grad()
            model.to(dtype)(torch.ones(3, dtype=dtype)).sum().backward()
            optimizer.step()
    """
    recording, torch = recorded(source, tmp_path), framework_named("torch")
    script = shared_scripts(recording)["the optimizer's step, with its state"]
    assert "betas=(0.9, 0.95))" in script and '"exp_avg": state' in script and script.endswith("optimizer.step()\n")
    program = list(torch.error_guesses(recording, True))[1].program
    assert [each.text for each in torch.departures(program)] == ["the state has another dtype than its weight"]
    incident = incident_of(recording, replace(recording.failure, op="adamw"), torch, program, program)
    assert "state_exp_avg[0] has the dtype float32, and 0.weight has float64" in incident.origins
    assert incident.module is None


def test_a_late_error_is_searched_for_in_the_largest_calls_and_their_gradients(tmp_path):
    """The error is a real one's text, raised where a GPU would report it: in the gradient of an innocent call."""
    source = """
        import torch, torch.nn.functional as F
        def report(_):
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        hidden = torch.ones(4, 6, 8, requires_grad=True).tanh()
        hidden.register_hook(report)
        logits = F.linear(hidden, torch.ones(500, 8, requires_grad=True))
        F.cross_entropy(logits.transpose(1, 2), torch.zeros(4, 6, dtype=torch.int64)).backward()
    """
    script = shared_scripts(recorded(source, tmp_path))["a large recent op alone"]
    assert "F.cross_entropy(x, target).backward()" in script and "(4, 6, 500).transpose(1, 2)" in script


def test_a_custom_op_that_no_import_brings_is_not_called(tmp_path):
    source = """
        import torch
        @torch.library.custom_op("mine::double", mutates_args=())
        def double(x: torch.Tensor) -> torch.Tensor:
            return x * 2
        torch.ops.mine.double(torch.ones(3)) + torch.ones(4)
    """
    recording, torch = recorded(source, tmp_path), framework_named("torch")
    assert not any("mine" in torch.render(guess.program).source for guess in torch.error_guesses(recording, True))


def test_donation_is_kept_and_a_public_calls_numbers_are_not_shared(tmp_path):
    source = """
        import jax, jax.numpy as jnp
        step = lambda w, m: (jnp.where(w > 0, w, 73219.5), m.sum())
        jax.jit(step, donate_argnums=1)(jnp.ones((4, 3)), jnp.ones(5))
    """
    scripts = shared_scripts(recorded(source, tmp_path, match="donated buffers"))
    assert "donate_argnums=(1,)" in scripts["the whole computation, with its constants and shardings"]
    assert "jnp.where(" in scripts["the public calls, side by side"] and "73219" not in "".join(scripts.values())
