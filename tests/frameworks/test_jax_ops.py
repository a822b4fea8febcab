"""JAX failures in ops that have no rule, and what is special to JAX."""

import pytest
from helpers import FIXTURES

slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "wanted", "unwanted", "elements", "error"),
    [
        pytest.param("half_cholesky", "jnp.linalg.cholesky(x)", "scan", 1, "dtype float16", marks=slow),
        pytest.param("eigenvectors", "jax.grad(lambda x: jnp.linalg.eig(x)", "jit", 1, "eigenvectors", marks=slow),
        ("skip_connection", "jnp.concatenate(", "jit", 3, "Cannot concatenate"),
        pytest.param(
            "while_gradient", "lax.while_loop(", "jit", 1, "Reverse-mode differentiation does not work", marks=slow
        ),
    ],
)
def test_reduces(name, wanted, unwanted, elements, error, reduce_op):
    reduced = reduce_op(FIXTURES / "scripts" / "jax" / f"{name}.py")
    assert wanted in reduced.code
    assert unwanted not in reduced.code
    assert "_src" not in reduced.code
    assert reduced.size.elements <= elements
    assert error in reduced.error


@slow
def test_keeps_only_the_option_that_matters(reduce_op):
    source = """
        import os
        os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=2"
        import jax, jax.numpy as jnp
        jax.config.update("jax_enable_x64", True)
        jax.config.update("jax_numpy_rank_promotion", "raise")
        jnp.hypot(jnp.ones((8, 5), "float32"), jnp.ones(5, "float32"))
    """
    reduced = reduce_op(source)
    assert 'jax.config.update("jax_numpy_rank_promotion", "raise")' in reduced.code
    assert "x64" not in reduced.code
    assert "XLA_FLAGS" not in reduced.code


@slow
def test_a_sharded_step_is_tried_on_one_device(reduce_op):
    source = """
        import jax, jax.numpy as jnp
        step = jax.pmap(lambda x: jnp.linalg.cholesky(jax.lax.psum(x, "i")), axis_name="i")
        step(jnp.ones((2, 6, 6), jnp.float16))
    """
    reduced = reduce_op(source, env={"XLA_FLAGS": "--xla_force_host_platform_device_count=2"})
    assert reduced.code.splitlines()[-1] == "jnp.linalg.cholesky(x)"


def test_a_missing_hook_is_named_and_the_run_goes_on(tmp_path):
    from minrepro.probe.jax.tracer import _hook
    from minrepro.probe.journal import Journal

    _hook(Journal(str(tmp_path), {}), "pjit", "gone_in_this_version", print)
    (log,) = tmp_path.glob("*/tracer.log")
    assert "has no pjit.gone_in_this_version" in log.read_text()
    assert log.read_text().startswith("jax 0.")


@slow
def test_nan_inside_a_compiled_step(reduce_op):
    source = """
        import jax, jax.numpy as jnp

        def loss(w, x):
            scores = jnp.where(jnp.tri(8, dtype=bool), x @ w, -jnp.inf)
            return jnp.sqrt(jax.nn.softmax(scores)).sum()

        w = jnp.eye(8)
        for _ in range(10**9):
            w = w - 0.1 * jax.jit(jax.grad(loss))(w, jnp.ones((8, 8)))
    """
    reduced = reduce_op(source, nan=True)
    assert (reduced.failure.op, reduced.error) == ("sqrt", "AssertionError: a gradient is not finite")


@pytest.mark.parametrize(
    "control",
    [
        "lax.scan(lambda c, x: (c - x, jnp.log(c * w)), w, jnp.arange(4.0), reverse=True)[1]",
        "lax.while_loop(lambda s: s[0] < w, lambda s: (s[0] + 0.25, jnp.log(s[1])), (0.0, 9.0))[1]",
        "lax.cond(w > 1, lambda: jnp.log(-w), lambda: w)",
    ],
    ids=["scan", "while", "cond"],
)
def test_nan_inside_a_loop_or_a_branch(control, reduce_op):
    source = f"import jax, jax.numpy as jnp\nfrom jax import lax\nprint(jax.jit(lambda w: {control})(4.0))"
    reduced = reduce_op(source, nan=True)
    assert (reduced.failure.op, reduced.size.ops) == ("log", 1)


def test_an_error_that_a_dependency_of_jax_raises(reduce_op):
    source = "import jax.numpy as jnp\njnp.einsum('bqh,bkh->bqk', jnp.ones((4, 6, 8)), jnp.ones((4, 6, 2)))"
    reduced = reduce_op(source)
    assert 'jnp.einsum("bqh,bkh->bqk", x, y)' in reduced.code
    assert reduced.size.elements <= 5


def test_a_scan_whose_carry_changes_its_type(reduce_op):
    source = "import jax, jax.numpy as jnp\njax.lax.scan(lambda c, x: (c + x, None), jnp.zeros(4, 'bfloat16'), jnp.ones((9, 4)))"
    reduced = reduce_op(source)
    assert "lax.scan(" in reduced.code and "must have equal types" in reduced.error


def test_an_equation_with_a_dataclass_among_its_parameters_is_rebuilt(reduce_op):
    if not hasattr(pytest.importorskip("jax").lax, "RaggedDotDimensionNumbers"):
        pytest.skip("this release has no such parameter")
    reduced = reduce_op("""
        import jax, jax.numpy as jnp
        n = 2**20
        routed = jax.jit(lambda x, w, sizes: jax.lax.ragged_dot(x, w, sizes).sum())
        print(routed(jnp.ones((n, 2)), jnp.ones((n, 2, 2)), jnp.ones(n, int)))
    """)
    assert "lax.RaggedDotDimensionNumbers(" in reduced.code and "RESOURCE_EXHAUSTED" in reduced.error
