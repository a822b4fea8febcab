"""--compare eager in JAX looks at the whole step, and says so where it cannot."""

import itertools
import textwrap
from unittest.mock import Mock

import pytest
from helpers import recording_of, run_source, skip_without

from minrepro.frameworks import framework_named
from minrepro.probe.verdicts import Schedule

EAGER = ("--compare", "eager", "--no-source")
FOUR_DEVICES = {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"}


@pytest.fixture(autouse=True)
def _jax():
    skip_without("jax")


def test_a_sharded_step_with_a_constant_result_is_compared(tmp_path):
    source = """
        import jax, jax.numpy as jnp, numpy as np
        mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), "x"), jax.sharding.PartitionSpec("x")
        rows = jax.sharding.NamedSharding(mesh, spec)
        total = jax.shard_map(lambda x: x + jax.lax.psum(x, "x"), mesh=mesh, in_specs=spec, out_specs=spec)
        step = jax.jit(lambda x: (3, total(jax.lax.with_sharding_constraint(jnp.roll(x, 1), rows)), x.sum()))
        step(jax.device_put(np.arange(8.0), rows))
    """
    done = run_source(tmp_path, source, *EAGER, env=FOUR_DEVICES)
    assert done.report["verdict"] == "no-failure" and "agreed in 1 run" in done.notes(), done.stdout


def test_integers_that_are_off_by_one_count(tmp_path):
    source = """
        import jax, jax.numpy as jnp
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        shift = Primitive("shift")
        shift.def_impl(lambda x: x)
        shift.def_abstract_eval(lambda x: x)
        mlir.register_lowering(shift, mlir.lower_fun(lambda x: x + 1, multiple_results=False))
        jax.jit(lambda x: shift.bind(x) * 1000 + 10**6)(jnp.arange(4))
    """
    assert "in 4 integers" in run_source(tmp_path, source, *EAGER).report["failure"]["message"]


def test_a_graph_that_cannot_be_run_again_makes_the_verdict_inconclusive(tmp_path):
    source = """
        import jax, numpy as np
        @jax.jit
        def step(x):
            return jax.pure_callback(np.sin, x, x) * 2
        step(np.ones(3, "float32"))
    """
    done = run_source(tmp_path, source, *EAGER)
    assert (done.status, done.report["verdict"]) == (1, "inconclusive")
    assert "step" in done.notes() and "calls back into Python" in done.notes()


def test_every_run_is_compared_for_some_seconds_and_then_ever_fewer(monkeypatch):
    clock = itertools.count()  # each comparison takes a second
    monkeypatch.setattr("minrepro.probe.verdicts.time", Mock(monotonic=lambda: next(clock)))
    schedule = Schedule(Mock(environment={}))
    compared = []
    for run in range(1, 300):
        if schedule.is_due("graph", "shapes"):
            schedule.count(None)
            compared.append(run)
    assert compared == [1, 2, 3, 4, 5, 6, 7, 16, 64, 256]


def test_a_fault_behind_a_loop_is_recorded_without_it_and_on_its_result(tmp_path):
    source = """
        import jax, jax.numpy as jnp
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        flip = Primitive("flip")
        flip.def_impl(lambda x: x)
        flip.def_abstract_eval(lambda x: x)
        mlir.register_lowering(flip, mlir.lower_fun(lambda x: -x, multiple_results=False))
        @jax.jit
        def step(x):
            x = jax.lax.fori_loop(0, 3, lambda _, x: x * 100, x)
            return jnp.cbrt(flip.bind(x))
        step(jnp.arange(4.0))
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    recording = recording_of("--compare", "eager", "train.py", cwd=tmp_path)
    calls = framework_named("jax").calls_of(recording.event(recording.culprit), recording)
    assert not any(call.regions for call in calls)
    assert (calls[-1].name, calls[-1].location) == ("cbrt", "train.py:12")
    assert [0, 1e6, 2e6, 3e6] in [data.array.tolist() for data in recording.values.values()]


def test_a_python_number_among_the_arguments_is_kept_with_the_arrays(tmp_path):
    source = """
        import jax, jax.numpy as jnp
        from jax.extend.core import Primitive
        from jax.interpreters import mlir
        flip = Primitive("flip")
        flip.def_impl(lambda x: x)
        flip.def_abstract_eval(lambda x: x)
        mlir.register_lowering(flip, mlir.lower_fun(lambda x: -x, multiple_results=False))
        step = jax.jit(lambda x, turn: jnp.where(turn == 5, flip.bind(x), x))
        for turn in range(8):
            step(jnp.arange(4.0), turn)
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(source))
    recording = recording_of("--compare", "eager", "train.py", cwd=tmp_path)
    assert 5 in [data.array.tolist() for data in recording.values.values()]
