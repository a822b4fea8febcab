"""The report leads to the line where the trouble came in, and counts steps as the user does."""

import os
import textwrap

import pytest
from helpers import minrepro, recording_of, skip_without

from minrepro.explain.incident import incident_of
from minrepro.frameworks import framework_named
from minrepro.model import archive
from minrepro.model.recording import Recording
from minrepro.report.summary import incident_lines
from minrepro.symptoms import symptom_of


def incident(folder, source, **options):
    """The incident as it is told of the first guess. In the source, `# here` marks the line of the origin."""
    source = textwrap.dedent(source).lstrip()
    (folder / "train.py").write_text(source)
    recording = recording_of("train.py", cwd=folder, **options)
    framework = framework_named(recording.framework)
    first = next((guess.program for guess in symptom_of(recording.failure).guesses(recording, framework)), None)
    marked = next((number for number, line in enumerate(source.splitlines(), 1) if "# here" in line), None)
    return incident_of(recording, recording.failure, framework, first, first), f"train.py:{marked}"


DTYPES = {
    "torch": """
        import torch
        x = torch.ones(2, 4, dtype=torch.bfloat16)
        for step in range(5, 50, 5):
            h = x + x.float().tanh() if step == 15 else x  # here
            h = torch.cat([h, h]).relu()
            torch.nn.Linear(4, 3).bfloat16()(h)
    """,
    "jax": """
        import jax, jax.numpy as jnp
        def loss(w, x, widens):
            h = x + jnp.tanh(x.astype("float32")) if widens else x  # here
            for _ in range(2):
                h = jnp.concatenate([h, h]) * 2
            return jax.lax.conv(h, w, (1,), "SAME").sum()
        step = jax.jit(jax.grad(loss), static_argnums=2)
        for i, batch in enumerate(jnp.ones((9, 2, 1, 4), "bfloat16"), 1):
            step(jnp.ones((1, 1, 3), "bfloat16"), batch, i == 3)
    """,
    "tensorflow": """
        import keras, tensorflow as tf
        layer = keras.layers.Dense(4, dtype="bfloat16")
        for step in range(4):
            x = layer(tf.ones((2, 4)))
            h = tf.nn.relu(tf.cast(x, "float32")) if step == 2 else x  # here
            tf.add_n([h * 2, x, x])
    """,
}


@pytest.mark.parametrize("framework", DTYPES)
def test_a_dtype_is_followed_to_its_cast(tmp_path, framework):
    skip_without(framework)
    found, line = incident(tmp_path, DTYPES[framework])
    assert "got its dtype float32 from" in found.origins[0] and found.origins[0].endswith(line)
    assert found.iteration == 3


SIZES = {
    "torch": """
        import torch
        x = torch.ones(8, 3, 6, 6)
        h = x.flatten(1)  # here
        torch.nn.Linear(75, 2)(torch.relu(h) * 2)
    """,
    "jax": """
        import jax, jax.numpy as jnp
        @jax.jit
        def forward(x, w):
            h = x.reshape(8, -1)  # here
            return (jax.nn.relu(h) * 2) @ w
        forward(jnp.ones((8, 3, 6, 6)), jnp.ones((75, 2)))
    """,
    "tensorflow": """
        import keras, numpy as np, tensorflow as tf
        class Head(keras.Model):
            def call(self, x):
                h = tf.reshape(x, (8, -1))  # here
                return tf.matmul(tf.nn.relu(h) * 2, tf.ones((75, 2)))
        tf.function(Head().call)(tf.ones((8, 3, 6, 6)))
    """,
}


@pytest.mark.parametrize("framework", SIZES)
def test_a_size_is_followed_to_its_reshape(tmp_path, framework):
    skip_without(framework)
    found, line = incident(tmp_path, SIZES[framework])
    assert "got its size 108 from" in found.origins[0] and found.origins[0].endswith(line)


def test_an_op_that_only_hands_a_size_on_is_not_blamed_for_it(tmp_path):
    skip_without("jax")
    source = """
        import jax, jax.numpy as jnp
        @jax.jit
        def forward(x, y):
            h = jnp.tanh(x)  # here
            return h + y
        forward(jnp.ones((4, 3)), jnp.ones((32, 3)))
    """
    found, line = incident(tmp_path, source)
    assert found.origins[0].endswith(f"got its size 4 from an input of tanh at {line}")
    assert found.origins[1].endswith("had its size 32 before any recorded op")


def test_a_keras_failure_is_counted_in_epochs_and_batches(tmp_path):
    skip_without("tensorflow")
    source = """
        import keras, numpy as np
        model = keras.Sequential([keras.layers.Dense(3)])
        model.compile("sgd", "sparse_categorical_crossentropy", jit_compile=False)
        model.fit(np.ones((8, 2)), np.array([0, 1, 2, 0, 1, 7, 2, 0]), batch_size=2, shuffle=False, verbose=0)
    """
    found, _ = incident(tmp_path, source)
    assert found.iteration == 3 and "in epoch 1, in batch 3" in incident_lines(found)[0]


def test_an_index_is_followed_to_where_it_was_computed(tmp_path):
    source = """
        import torch
        labels = torch.arange(4)
        labels[3] = 4  # here
        for epoch in range(2):
            for i, x in enumerate(torch.ones(3, 4, 4)):
                torch.nn.functional.cross_entropy(x, labels.clone().flip(0).view(-1) if epoch else labels * 0)
    """
    found, line = incident(tmp_path, source)
    assert found.origins == (f"target got its values from __setitem__ at {line}",)
    assert "in turn 2 of the loop at train.py:4, in turn 1 of the loop at train.py:5" in incident_lines(found)[0]


def test_a_loop_without_a_counter_says_what_was_counted(tmp_path):
    source = """
        import torch
        w = torch.ones(2, requires_grad=True)
        for x in torch.ones(2), torch.ones(2), torch.ones(3):
            (w * x).sum().backward()
    """
    found, _ = incident(tmp_path, source)
    assert found.iteration is None and incident_lines(found)[0] == "train.py:4, after 2 backward passes"


def test_an_optimizers_write_is_named(tmp_path):
    (tmp_path / "train.py").write_text(
        textwrap.dedent("""\
        import torch
        critic = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(critic.parameters(), 0.1, foreach=True)
        score = critic(torch.ones(2, requires_grad=True)).sum()
        score.backward(retain_graph=True)
        optimizer.step()
        score.backward()
    """)
    )
    recording = recording_of("train.py", cwd=tmp_path)
    framework = framework_named("torch")
    guesses = symptom_of(recording.failure).guesses(recording, framework)
    first = next(each.program for each in guesses if any(map(framework.writes_in_place, each.program.calls)))
    found = incident_of(recording, recording.failure, framework, first, first)
    assert found.origins[0] == "after this call, _foreach_add_ at train.py:6 wrote in place to weight and bias"


def test_a_loaders_error_names_the_sample(tmp_path):
    source = """
        import torch
        images = [torch.ones(1 if i == 13 else 3, 4) for i in range(16)]
        for batch in torch.utils.data.DataLoader(torch.utils.data.Subset(images, range(4, 16)), 4, num_workers=1):
            pass
    """
    found, _ = incident(tmp_path, source)
    assert found.origins == ("sample 13 has the shape (1, 4), where others in its batch have (3, 4)",)


def test_a_library_on_the_search_path_is_named_beside_the_users_line(tmp_path):
    (libraries := tmp_path / "libraries").mkdir()
    (libraries / "blocks.py").write_text("def mix(a, b):\n    return a + b\n")
    (project := tmp_path / "project").mkdir()
    path = os.pathsep.join(filter(None, (str(libraries), os.environ.get("PYTHONPATH"))))
    source = "import blocks, torch\nblocks.mix(torch.ones(2), torch.ones(3))"
    found, _ = incident(project, source, env={"PYTHONPATH": path})
    assert incident_lines(found)[0] == "train.py:2 (through blocks.py:2)"


def test_another_layer_on_the_same_line_is_no_earlier_state_of_this_one(tmp_path):
    skip_without("torch")
    source = """
        import torch
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Linear(6, 2))
        model(torch.ones(3, 4))
    """
    found, _ = incident(tmp_path, source)
    assert found.module == "1" and found.changed == ()


def test_a_tensor_that_a_checkpoint_has_recomputed_is_not_said_to_be_older_than_the_recording(tmp_path):
    skip_without("torch")
    source = """
        import torch
        from torch.utils.checkpoint import checkpoint
        cache = []
        def block(x):
            cache.append(x.exp())
            return (torch.cat(cache) + torch.ones(3)).exp()
        checkpoint(block, torch.ones(3, requires_grad=True), use_reentrant=False).sum().backward()
    """
    found, _ = incident(tmp_path, source)
    assert found.location == "train.py:6" and not any("before any recorded op" in line for line in found.origins)


def test_a_nan_in_a_rule_of_jax_is_said_to_be_in_the_gradient(tmp_path):
    skip_without("jax")
    (tmp_path / "train.py").write_text(
        "import jax, jax.numpy as jnp\n"
        "print(jax.jit(jax.grad(lambda p: jnp.where(p > 0, jnp.log(p), 0).sum()))(jnp.zeros(2)))"
    )
    traced = minrepro("trace", "--nan", "train.py", cwd=tmp_path, out="nan.minrepro")
    recording = archive.read(traced.out, Recording)
    found = incident_of(recording, recording.failure, framework_named("jax"))
    assert any("a part of the gradient" in line for line in found.origins), found


def test_a_gradient_whose_forward_call_is_not_known_has_the_line_of_its_backward_pass(tmp_path):
    skip_without("torch")
    source = """
        import torch
        lengths = torch.tensor([2, 3])
        rows = torch.nested.narrow(torch.ones(2, 3, 2, requires_grad=True), 1, 0, lengths, layout=torch.jagged)
        rows.contiguous().values().sum().backward()  # here
    """
    found, line = incident(tmp_path, source)
    assert found.location == line
