"""--nan follows the data: it stops where such a value matters, and names where that value began."""

import textwrap

import pytest
from helpers import FIXTURES, minrepro, python, recording_of, run_source, skip_without

from minrepro.frameworks import framework_named
from minrepro.symptoms import symptom_of


def traced(folder, source):
    """The recording, or None, and the line that `# here` marks."""
    source = textwrap.dedent(source).lstrip()
    skip_without(next(name for name in ("tensorflow", "torch", "jax") if name in source))
    (folder / "train.py").write_text(source)
    marked = next((number for number, line in enumerate(source.splitlines(), 1) if "# here" in line), None)
    return recording_of("train.py", cwd=folder, nan=True), f"train.py:{marked}"


def origin(recording):
    """The op or the kind of source, and its line."""
    if source := recording.details.source:
        return source.kind, source.location
    call = framework_named(recording.framework).calls_of(recording.event(recording.culprit), recording)[0]
    return call.name.strip("_"), call.location or recording.failure.location


LONG_TORCH = """
    import numpy as np, torch
    model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(40):
        late = step == 30
        x = torch.from_numpy(np.random.rand(8, 4).astype("float32") + {data}){at_data}
        loss = {loss}{at_loss}
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
LONG_JAX = """
    import functools, jax, jax.numpy as jnp, numpy as np
    @functools.partial(jax.jit, donate_argnums=0)
    def update(w, x):
        loss, gradient = jax.value_and_grad(lambda w: {loss})(w){at_loss}
        return w - 1e-3 * gradient, loss
    w = jnp.ones(4)
    for step in range(40):
        late = step == 30
        w, loss = update(w, np.full(4, {data}, "float32")){at_data}
"""


def long_run(template, data, loss, marked):
    marks = {f"at_{name}": "  # here" if name == marked else "" for name in ("data", "loss")}
    return template.format(data=data, loss=loss, **marks)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (long_run(LONG_TORCH, 0, "(model(x).square().mean() - 1e9 * late).log()", "loss"), "log"),
        (long_run(LONG_TORCH, 0, "(model(x).square().mean() * (not late)).sqrt()", "loss"), "div"),
        (long_run(LONG_TORCH, "(np.nan if late else 0)", "model(x).square().mean()", "data"), "data"),
        (long_run(LONG_JAX, "-1 if late else 1", "jnp.log(w @ x)", "loss"), "log"),
        (long_run(LONG_JAX, "np.nan if late else 1", "jnp.log(w @ x)", "data"), "data"),
    ],
    ids=["torch loss", "torch gradient", "torch data", "jax loss", "jax data"],
)
def test_a_late_step_is_looked_at_again(tmp_path, source, expected):
    recording, line = traced(tmp_path, source)
    op, location = origin(recording)
    assert op == expected and recording.scene.turns[-1].turn == 31
    assert location == line or recording.failure.phase == "backward"
    assert recording.framework != "torch" or recording.scene.step == 30


@pytest.mark.parametrize("bad_turn", [5, 73], ids=["watched closely", "replayed"])
def test_the_turn_is_that_of_the_spoilt_gradient_and_not_of_the_update(tmp_path, bad_turn):
    source = f"""
        import torch
        weight = torch.nn.Parameter(torch.ones(4))
        optimizer = torch.optim.SGD([weight], 1e-3)
        for turn in range(1, 90):
            (weight.square().sum() * (turn != {bad_turn})).sqrt().backward()
            if turn % 3 == 0:
                optimizer.step()
                optimizer.zero_grad()
    """
    scene = traced(tmp_path, source)[0].scene
    assert (scene.turns[-1].turn, scene.step) == (bad_turn, bad_turn - 1)


FOUND = {
    "through float8": ("div", """
        import torch
        x = torch.zeros(2)
        scaled = x / x.amax()  # here
        print(scaled.to(torch.float8_e4m3fn).float() * 2)
    """),
    "only in the gradient, through an ignored target": ("div", """
        import torch
        w = torch.ones(2, 2, requires_grad=True)
        logits = w * (torch.tensor([[1.0], [0.0]]) / torch.tensor([[1.0], [0.0]]))  # here
        torch.nn.functional.cross_entropy(logits, torch.tensor([0, -100])).backward()
    """),
    "unwritten": ("unwritten", """
        import torch
        torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
        buffer = torch.empty(4)  # here
        buffer[:3] = 1
        torch.save({"sum": buffer.sum()}, "state.pt")
    """),
    "refused by an op": ("log", """
        import torch
        logits = torch.tensor([-1.0, 2.0]).log()  # here
        torch.distributions.Categorical(logits=logits)
    """),
    "the script's own check": ("sqrt", """
        import jax.numpy as jnp
        x = jnp.sqrt(jnp.arange(3.0) - 1)  # here
        if jnp.isnan(x * 2).any():
            raise ValueError("bad")
    """),
    "keras, printed": ("Log", """
        import keras, tensorflow as tf
        x = keras.layers.Dense(2, kernel_initializer="ones")(-tf.ones((1, 2)))
        cleaned = tf.where(x > 0, tf.sqrt(x), 0.0)
        print(tf.math.log(x + cleaned))  # here
    """),
    "keras data": ("data", """
        import keras, numpy as np, tensorflow
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        model.fit(np.array([[1.0], [np.nan]]), np.ones(2), verbose=0)  # here
    """),
}  # fmt: skip


@pytest.mark.parametrize("name", FOUND)
def test_the_line_where_it_began(tmp_path, name):
    expected, source = FOUND[name]
    recording, line = traced(tmp_path, source)
    assert origin(recording) == (expected, line)


@pytest.mark.parametrize("module", ["torch", "jax.numpy"])
def test_a_cleaned_value_is_no_failure_and_hides_no_other(tmp_path, module):
    source = f"""
        import {module} as lib
        x = lib.arange(2.0)
        if lib.isnan(x / x).any():
            print(lib.nan_to_num(x / x).sum().item())
        dict()["rate"]
    """
    skip_without(module.partition(".")[0])
    assert run_source(tmp_path, source, "--nan", "--no-source").report["failure"]["type"] == "KeyError"


def test_data_needs_no_script_and_divergence_is_said(tmp_path):
    done = run_source(tmp_path, long_run(LONG_TORCH, "np.nan", "model(x).sum()", "data"), "--nan")
    assert (done.status, done.report["trials"], done.report["cause"]["kind"]) == (1, 0, "usage")
    assert done.report["incident"]["origins"] == ["it came in with the data, or as a constant, at train.py:7"]
    recording, _ = traced(tmp_path, long_run(LONG_JAX, 30, "(w @ x) ** 2", "loss"))
    assert recording.details.losses[-1] > 1e30 > 1e5 > recording.details.losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax", "keras"])
def test_healthy_training_is_no_failure_and_gives_the_same_numbers(tmp_path, framework):
    skip_without(framework)
    script = FIXTURES / "healthy" / f"{framework}_styles.py"
    done = minrepro("run", "--nan", script, cwd=tmp_path)
    assert done.report["verdict"] == "no-failure", done.stdout
    assert done.stdout.startswith(python(script, cwd=tmp_path).stdout)


def test_output_that_an_op_leaves_unwritten_is_named(tmp_path):
    source = "import os, torch\nos.environ['STALE_MEMORY'] = '1'\nprint(torch.ones(4).flip(0))"
    done = run_source(tmp_path, source, "--nan", env={"PYTHONPATH": str(FIXTURES / "lazy_kernel")})
    assert "fills new memory with NaN" in done.code and "flip" in done.code
    assert done.report["cause"]["kind"] == "library" and "unwritten" in done.report["cause"]["text"]


GRADIENT_STEP = """
    import jax, jax.numpy as jnp
    def loss(w):
        return {}
    print(jax.jit(jax.value_and_grad(loss))(jnp.eye(2)))
"""


@pytest.mark.parametrize(
    ("loss", "call", "is_of_gradient"),
    [
        ("jnp.where(w > 0, jnp.log(w), 0).sum()", "log", True),
        ("sum(jnp.arccos(w * scale).sum() for scale in (0.5, 1))", "acos", True),
        ("jax.lax.scan(lambda total, row: (total + jnp.sqrt(row).sum(), None), 0.0, w)[0]", "sqrt", True),
        ("jnp.linalg.eigh(w)[1].sum()", "eigh", True),
        ("jnp.log(w - 1).sum()", "log", False),
    ],
)
def test_a_spoilt_gradient_leads_to_the_forward_call(tmp_path, loss, call, is_of_gradient):
    recording, _ = traced(tmp_path, GRADIENT_STEP.format(loss))
    first = next(symptom_of(recording.failure).guesses(recording, framework_named("jax"))).program
    assert ([each.name for each in first.calls], first.ends_in_gradient) == ([call], is_of_gradient)
    assert first.calls[0].location == "train.py:3"


def test_the_script_differentiates_the_result_that_is_at_fault_and_keeps_its_matrix_square(reduce_op):
    skip_without("jax")
    code = reduce_op(GRADIENT_STEP.format("jnp.linalg.eigh(w)[1].sum()"), nan=True).code
    assert "jnp.linalg.eigh(x)[1]" in code and "(2, 2)" in code


def test_a_late_step_is_followed_into_a_backward_of_the_users_own(tmp_path):
    function = """
    class Damped(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        @staticmethod
        def backward(ctx, gradient):
            return gradient / torch.tensor(float(not late))
"""
    source = long_run(LONG_TORCH, 0, "Damped.apply(model(x)).mean()", "loss").replace(
        "\n    model", f"{function}    model"
    )
    recording, _ = traced(tmp_path, source)
    assert recording.details.source is None and recording.scene.turns[-1].turn == 31


@pytest.mark.parametrize("module", ["torch", "jax.numpy"])
def test_the_op_that_makes_a_nan_of_an_infinity_is_named_too(tmp_path, module):
    source = f"""
        import {module} as lib
        p = lib.arange(2.0)
        logarithm = lib.log(p)
        print(p * logarithm)  # here
    """
    recording, line = traced(tmp_path, source)
    assert (origin(recording), recording.details.nan_from) == (("log", "train.py:3"), f"mul at {line}")


@pytest.mark.parametrize(
    ("imports", "density", "formula"),
    [
        ("import jax.numpy as lib, jax.scipy.stats as stats", "stats.chi2.logpdf(x, 2)", "jax.scipy.stats.chi2.logpdf"),
        ("import torch as lib", "lib.distributions.Gumbel(100.0, 1.0).entropy() * x.log()", None),
        ("import torch as lib", "x * lib.distributions.Gumbel(100.0, 1.0).log_prob(x)", "torch.distributions.gumbel."),
    ],
)
def test_an_op_inside_a_density_is_not_taken_for_the_users_own(tmp_path, imports, density, formula):
    recording, _ = traced(tmp_path, f"{imports}\nx = lib.arange(2.0)\nprint(0 * {density})")
    assert recording.formula.startswith(formula) if formula else recording.formula is None


def test_the_first_call_of_a_primitive_outside_jit_is_looked_into(tmp_path):
    source = """
        import jax, jax.scipy.stats
        x = jax.numpy.arange(2.0)
        jax.scipy.stats.chi2.logpdf(x + 1, 2)
        print(jax.lax.sqrt(x - 1))  # here
    """
    recording, line = traced(tmp_path, source)
    assert (origin(recording), recording.formula) == (("sqrt", line), None)


@pytest.mark.parametrize(
    ("source", "kept"),
    [
        ("import torch\nprint(torch.linspace(-0.1, 1, 8).log())", "-0.1"),
        ("import jax.numpy as jnp\nprint(jnp.log1p(jnp.linspace(-2, 0, 2)))", "-2"),
        ("import torch\nprint(torch.func.vmap(lambda row: row.sum().log())(2 - torch.arange(6.0).view(3, 2)))", "-1"),
    ],
    ids=["torch", "jax", "one example of a vmap"],
)
def test_a_nan_does_not_shrink_to_an_infinity(reduce_op, source, kept):
    skip_without("torch" if "torch" in source else "jax")
    reduced = reduce_op(source, nan=True)
    assert reduced.error == "AssertionError: the result has a NaN" and kept in reduced.code


@pytest.mark.parametrize(
    "source",
    [
        "w = torch.zeros(2, requires_grad=True)\n(w.abs() ** 0.7).sum().backward()",
        "print(torch.func.grad(lambda w: (w.abs() ** 0.7).sum())(torch.zeros(2)))",
    ],
    ids=["backward", "torch.func"],
)
def test_the_script_differentiates_an_operator_of_the_users(reduce_op, source):
    skip_without("torch")
    reduced = reduce_op(f"import torch\n{source}", nan=True)
    assert reduced.error == "AssertionError: a gradient is not finite" and "** 0.7" in reduced.code


def test_a_nan_that_float64_cures_does_not_shrink_to_one_that_it_does_not(tmp_path):
    skip_without("torch")
    source = "import torch\nw = torch.tensor([3.0, 1e-30, 2.0], requires_grad=True)\nw.pow(-2).sum().backward()"
    done = run_source(tmp_path, source, "--nan")
    assert "zeros" not in done.code and done.report["control"]["change"] == "in float64"
