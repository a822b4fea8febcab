"""--slow, --compare eager and out of memory, beyond the fixture cases."""

import re

import pytest
from helpers import FIXTURES, minrepro, needs_gpu, python, run_source, skip_without

import minrepro as api
from minrepro.commands.reduce import safe_guesses
from minrepro.frameworks import framework_named
from minrepro.model import archive
from minrepro.model.recording import Recording
from minrepro.symptoms import symptom_of

slow = pytest.mark.slow
EAGER = ("--compare", "eager")
# Inductor takes this for attention, whose softmax is over the other axis.
MISFUSED = """
    import torch
    def attend(q, k, v):
        return torch.nn.functional.dropout((q @ k.transpose(-2, -1) / 2.0).softmax(-2) @ v, 0.5)
    q, k, v = torch.randn(3, 1, 1, 4, 4, requires_grad=True)
    torch.compile(attend)(q, k, v).sum().backward()
"""
# XLA clamps a float that an integer type cannot hold, and TensorFlow's own kernel wraps it.
SATURATED = """
    import tensorflow as tf
    scale = tf.Variable(900.0)
    @tf.function(jit_compile=True)
    def quantise(x):
        return tf.cast(tf.cast(tf.tanh(x) * scale, tf.uint8), tf.float32) + 1
    quantise(tf.random.normal([8, 16], seed=1))
"""


@slow
def test_sound_compiled_models_are_no_failure_and_train_the_same(tmp_path):
    pytest.importorskip("torch")
    script = FIXTURES / "healthy/compiled_models.py"
    done = minrepro("run", *EAGER, script, "vae", "gpt", "experts", "convolutional", cwd=tmp_path)
    assert done.report["verdict"] == "no-failure"
    assert int(re.search(r"agreed in (\d+) runs of a graph", done.stdout)[1]) >= 8
    assert done.stdout.startswith(python(script, "vae", cwd=tmp_path).stdout)  # it draws random numbers in its graph


@slow
def test_a_sound_jax_step_in_bfloat16_is_no_failure(tmp_path):
    skip_without("jax")
    source = """
        import jax, jax.numpy as jnp
        def loss(w, x, key):
            h = jax.nn.gelu(x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16))
            h = jnp.where(jax.random.bernoulli(key, 0.9, h.shape), h / 0.9, 0)
            h = (h - h.mean(0)) / (h.std(0) + 1e-3)
            return jax.nn.log_softmax(h)[:, 0].mean(), (h * 3.3).argmax(-1)
        key = jax.random.key(0)
        jax.jit(jax.grad(loss, has_aux=True))(jax.random.normal(key, (64, 64)), jax.random.normal(key, (512, 64)), key)
    """
    done = run_source(tmp_path, source, *EAGER)
    assert done.report["verdict"] == "no-failure" and "could not be run again" not in done.stdout


def traced_wrong_graph(source, folder):
    (folder / "train.py").write_text("if True:" + source)
    recorded = minrepro("trace", *EAGER, "--with-values", "train.py", cwd=folder, out="wrong.minrepro").out
    if not recorded.exists():
        pytest.skip("this version does not show the bug")
    return recorded


@slow
def test_a_wrong_graph_is_traced_reduced_and_checked(tmp_path):
    skip_without("tensorflow")
    done = minrepro("reduce", traced_wrong_graph(SATURATED, tmp_path), "--budget", "100s", cwd=tmp_path)
    assert done.report["verdict"] == "reproduced" and "uint8" in done.code, done.stdout
    assert python("-m", "minrepro", "check", "repro.py", cwd=done.out).returncode == 1


@slow
def test_a_wrong_graph_of_inductors_comes_with_a_shared_recording(tmp_path):
    """The case torch_wrong_slots reduces this bug."""
    recording = archive.read(traced_wrong_graph(MISFUSED, tmp_path), Recording)
    [first, *_], refused = safe_guesses(recording, ())
    script = framework_named("torch").render(first.program, symptom_of(recording.failure).check_lines).source
    assert not refused and "softmax" in script
    assert "AssertionError" in python("-c", script, cwd=tmp_path).stderr


@slow
def test_a_tuned_loop_is_no_failure_and_its_costliest_call_is_named(tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch
        model = torch.nn.Linear(1024, 1024)
        while True:
            model(torch.ones(512, 1024)).sum().backward()
    """
    done = run_source(tmp_path, source, "--slow")
    assert (done.status, done.report["verdict"]) == (3, "no-failure")
    assert "linear at train.py:5 takes about" in done.notes() and "in the backward pass" in done.notes()


@slow
def test_a_recurrent_layer_is_timed_in_each_spelling(tmp_path):
    pytest.importorskip("torch")
    source = """
        import torch
        torch.set_num_threads(1)  # on a busy machine, the wait for a second one would be most of the time
        layer = torch.nn.LSTM(128, 256).half()
        with torch.no_grad():
            for _ in range(8):
                layer(torch.ones(40, 16, 128).half())
    """
    done = run_source(tmp_path, source, "--slow")
    assert "in float32" in done.stdout and "Could not time" not in done.stdout


def half_products():
    import torch

    for _ in range(3):
        torch.ones(300, 200).half() @ torch.ones(200, 300).half()


@slow
def test_a_slow_call_without_training_is_found_from_python_and_checked(tmp_path):
    pytest.importorskip("torch")
    if python(FIXTURES / "cases/cpu/torch_slow_codebook/best.py", cwd=tmp_path).returncode == 0:
        pytest.skip("this processor has a fast float16 product")
    function = type(half_products)(half_products.__code__, {"__name__": "__main__"})  # so that it is sent by value
    result = api.minimize(function, slow=True, out=tmp_path / "out")
    assert result.verdict == "reproduced" and ".float()" in result.report.workarounds[0].code
    assert python("-m", "minrepro", "check", "repro.py", cwd=result.folder).returncode == 1


@pytest.mark.parametrize("_", [pytest.param(None, marks=needs_gpu, id="gpu")])
def test_a_tuned_resnet_is_no_failure(_, tmp_path):
    pytest.importorskip("timm")
    source = """
        import timm, torch
        torch.backends.cudnn.benchmark = True
        model = timm.create_model("resnet50").to("cuda", memory_format=torch.channels_last)
        optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
        images = torch.randn(128, 3, 224, 224, device="cuda").to(memory_format=torch.channels_last)
        for _ in range(20):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(images).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    """
    done = run_source(tmp_path, source, "--slow")
    assert done.report["verdict"] == "no-failure" and "Could not time" not in done.notes(), done.stdout


@slow
def test_a_leak_is_named_although_no_script_shows_it(tmp_path):
    pytest.importorskip("torch")
    source = """
        import resource, psutil, torch
        torch.set_num_threads(1)
        layer, seen = torch.nn.Linear(16, 2048), []
        limit = psutil.Process().memory_info().vms + (600 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        while True:
            seen.append(layer(torch.ones(2048, 16)))
            seen[-1].sum().backward()
    """
    done = run_source(tmp_path, source)
    assert done.report["cause"]["kind"] == "resources" and "asked for 16.0 MiB" in done.report["cause"]["text"]
    assert "tensors (from linear at train.py:8)" in done.notes() and "as in a leak" in done.notes()


@slow
def test_memory_that_a_scan_keeps_for_the_gradient_is_traced_to_the_line_in_its_body(tmp_path):
    pytest.importorskip("jax")
    source = """
        import jax, jax.numpy as jnp
        def turn(h, _):
            weights = jnp.exp(h @ h.T)
            return weights @ h, None
        jax.jit(jax.grad(lambda h: jax.lax.scan(turn, h, None, length=50_000)[0].sum()))(jnp.ones((4096, 2))).item(0)
    """
    done = run_source(tmp_path, source)
    assert done.report["verdict"] == "reproduced" and "length=50000" in done.code
    assert "float32[50000, 4096, 4096]" in done.notes() and "train.py:4" in done.notes()


@slow
def test_an_input_that_a_graph_writes_wrongly_is_compared_too(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(
        "import torch\n"
        "def forgets_writes(graph, _):\n"
        "    return lambda x: graph(x.clone())\n"
        "@torch.compile(backend=forgets_writes)\n"
        "def shift(cache):\n"
        "    cache[1:] = cache[:-1].clone()\n"
        "    return cache.sum()\n"
        "shift(torch.arange(4.0))\n"
    )
    traced = minrepro("trace", *EAGER, "train.py", cwd=tmp_path, out="wrong.minrepro")
    recording, framework = archive.read(traced.out, Recording), framework_named("torch")
    symptom = symptom_of(recording.failure)
    assert recording.failure.kind == "miscompiled"
    source = framework.render(next(symptom.guesses(recording, framework)).program, symptom.check_lines).source
    assert "return (x.sum(), x)" in source
