"""No file that is meant for sharing holds the user's data, by whichever route that entered the framework."""

import re
import textwrap
import zipfile
from pathlib import Path

import pytest
from helpers import FIXTURES, minrepro, run_source

from minrepro.github.gists import draft_of

# Each number is planted by one route only, so that a failure names its route.
START = """
import itertools, numpy as np
routes = itertools.count(710)
def planted(): base = next(routes) * 100; return [base + 3 + 7 * i for i in range(8)]
def floats(): return [number + 0.5 for number in planted()]
"""
SCRIPTS = {
    "torch": """
        import torch
        table, one_hot = torch.zeros(80_000, 2), torch.zeros(8, 80_000)
        for make in (torch.tensor, torch.as_tensor, torch.asarray, torch.LongTensor, table.new_tensor, table.new):
            make(planted()) + 1
        torch.tensor(data=[tuple(floats())]), torch.tensor([[np.int64(n)] for n in planted()]), torch.from_numpy(np.array(planted()))
        [torch.tensor(number) for number in planted()], torch.sparse_coo_tensor([planted()], floats(), (80_000,))
        table[planted()], table[planted(), 0], one_hot[:, planted()], table[np.array(planted())], one_hot[0, tuple(planted())]
        table[planted()] = 1
        for row, token in enumerate(planted()):
            one_hot[row, token] = 1
        for row, token in enumerate(planted()):
            one_hot[row][token].add_(1)
        torch.stack([table[token] for token in planted()]), [torch.full((1,), number) for number in floats()]
        decoded = torch.zeros(1)
        for token in planted():
            decoded = torch.nn.functional.pad(decoded, (0, 1), value=token)
        torch._assert_async(torch.ones(1), str(planted()))
        indices, tokens = planted(), planted()
        torch.compile(lambda t: t[indices] + torch.tensor(tokens)[:, None], backend="eager")(table)
        tokens = planted()
        torch.compile(lambda t: torch.stack([t[token] for token in tokens]), backend="eager")(table)
        torch.tensor([floats()]) @ table[planted()].T
    """,
    "jax": """
        import jax, jax.numpy as jnp
        table = jnp.zeros((80_000, 2))
        jnp.array(planted()) + jnp.asarray(floats()), table[np.array(planted())], table[planted(), 0]
        [table[token] for token in planted()]
        @jax.jit
        def step(table):
            total = table[jnp.array(planted())].sum() + (jnp.array(floats()) * np.array(floats())).sum()
            total += jnp.stack([table[token] for token in planted()]).sum() + jnp.stack(floats()).sum()
            for token, value in zip(planted(), floats()):
                table = table.at[token, 0].set(value)
            return total + table.sum() + jnp.array([total, *floats()]).sum()
        step(table)
        jnp.array([floats()], order="F")
    """,
    "tensorflow": """
        import tensorflow as tf
        table = tf.zeros((80_000, 2))
        tf.constant(planted()) + planted(), tf.gather(table, planted()), tf.one_hot(planted(), 3), [table[t] for t in planted()]
        @tf.function(autograph=False)
        def step(table):
            total = tf.gather(table, planted()) * tf.constant(floats())[:, None] + tf.stack([table[t] for t in planted()])
            total += tf.cast(tf.convert_to_tensor(np.array(planted())), tf.float32)[:, None]
            return tf.reshape(total, [2, 8]) + tf.stack([total[0, 0], *floats()])[1:]
        step(table), tf.print(planted(), table[0])
        tf.matmul([floats()], table)
    """,
}


def shared_texts(script, folder, condition=True):
    done = minrepro("run", script, cwd=folder, condition=condition)
    assert done.report["verdict"] == "reproduced", done.stderr
    minrepro("trace", script, out="crash.minrepro", cwd=folder)
    with zipfile.ZipFile(folder / "crash.minrepro") as recording:
        assert recording.namelist() == ["recording.json"]
        return [recording.read("recording.json").decode(), *(path.read_text() for path in done.out.iterdir())]


@pytest.mark.parametrize(
    "framework", ["torch", *(pytest.param(n, marks=pytest.mark.slow) for n in ("jax", "tensorflow"))]
)
def test_planted_values_are_in_no_shareable_file(framework, tmp_path):
    (tmp_path / "train.py").write_text(START + textwrap.dedent(SCRIPTS[framework]))
    text = "\n".join(shared_texts("train.py", tmp_path, condition=framework == "torch"))
    # An offset into the table is twice its index.
    numbers = {int(found) for found in re.findall(r"(?<![\d.])(?:7[1-4]|14\d)\d{3}(?!\d)", text)}
    numbers = {number if number < 80_000 else number // 2 for number in numbers}
    by_route = {
        route: sorted(n for n in numbers if n // 100 == route and n % 100 % 7 == 3) for route in range(710, 750)
    }
    # Of a loop that takes one number at a time, the last stays: it cannot be told from a setting.
    leaks = {route: found for route, found in by_route.items() if set(found) - {route * 100 + 52}}
    assert leaks == {}
    if framework != "tensorflow":  # whose start is slow, and whose shared recordings other tests reduce
        assert minrepro("reduce", "crash.minrepro", out="again", cwd=tmp_path).report["verdict"] == "reproduced"


MARKED = """
import os, numpy as np
VALUES, TEXT = np.float32([184467.25, -99123.5, 71234.75]), "Okafor has zymosis"
PLACES = "/srv/wardseven/scans.csv on gpu-17.hospital.example 10.42.7.19 with k8Zq2Lm0xPw"
os.environ["SITE"] = PLACES
"""
MARKS = r"18446|9912|7123|7805|9123|83\.12|Okafor|zymosis|wardseven|hospital|10\.42\.|k8Zq2"
SCALARS = {
    "torch": """
        import torch
        x = torch.zeros(4)
        x[0], x[1], x[2] = 184467.25, 83.125, 78051120
        y = (torch.full((2, 4), 91234.5) * x).clamp(max=71234.75).masked_fill(x == 78051120, -99123.5)
        torch.compile(lambda t: t * 184467.25 + 78051120, backend="eager")(y)
        torch._assert_async(torch.ones(1), TEXT)
        values = torch.tensor(VALUES)
    """,
    "jax": """
        import jax, jax.numpy as jnp
        def scalars(x):
            jax.debug.print(TEXT + " {}", x[0])
            return jnp.where(x == 78051120, 83.125, x.at[0].set(184467.25)) * jnp.full(3, 91234.5)
        values = jnp.array(VALUES)
        jax.jit(scalars)(values), scalars(values)
    """,
    "tensorflow": """
        import tensorflow as tf
        def scalars(x):
            tf.print(TEXT, tf.strings.regex_replace(PLACES, TEXT, PLACES))
            return tf.where(x == 78051120, 83.125, x + 184467.25) * tf.fill([3], 91234.5)
        values = tf.constant(VALUES)
        tf.function(scalars, autograph=False)(values), scalars(values)
    """,
}
# Each ending, and whether a script can show it without the user's data.
ENDINGS = {
    "torch: values": ("torch.distributions.Normal(torch.zeros(3), values, validate_args=True)", False),
    "torch: an index": ("values[78051120]", True),
    "torch: plain Python": ("raise OSError(f'{TEXT} {PLACES} {values}')", False),
    "jax: a shape": ("jax.jit(lambda x: scalars(x) @ jnp.ones(2))(values)", True),
    "jax: a callback": (
        "def check(v): raise ValueError(f'{TEXT} {PLACES} {v}')\n"
        "jax.jit(lambda x: jax.pure_callback(check, x, x))(values).block_until_ready()",
        False,
    ),
    "tensorflow: a cell": ("tf.strings.to_number([TEXT])", False),
    "tensorflow: a path": ("tf.io.read_file(PLACES)", False),
    "tensorflow: values": ("tf.function(lambda x: [tf.debugging.assert_positive(x, TEXT), x][1])(values)", False),
}


def marks_in(path):
    text = zipfile.Path(path, "recording.json").read_text() if path.suffix == ".minrepro" else path.read_text()
    text = re.sub(r'"(time|seconds|sequence|peak_bytes)": ?[\d.e-]+', "", text)
    return re.findall(rf".{{0,60}}(?:{MARKS}).{{0,20}}", text)


@pytest.mark.parametrize(
    "name", [n if n in ("torch: values", "jax: a shape") else pytest.param(n, marks=pytest.mark.slow) for n in ENDINGS]
)
def test_marked_scalars_strings_paths_and_messages_are_in_no_shareable_file(name, tmp_path):
    ending, is_reproducible = ENDINGS[name]
    (tmp_path / "train.py").write_text(MARKED + textwrap.dedent(SCALARS[name.partition(":")[0]]) + ending)
    # The marks are part of its code. All frameworks share the code that words a condition.
    done = minrepro("run", "--no-source", "train.py", cwd=tmp_path, condition=name.startswith("torch"))
    assert re.search(MARKS, done.stdout + done.stderr) and "failure" in done.report
    recorded = minrepro("trace", "train.py", out="crash.minrepro", cwd=tmp_path).out
    for path in filter(Path.exists, [*done.out.iterdir(), recorded]):
        assert marks_in(path) == [], path.name
    if is_reproducible:
        assert done.report["verdict"] == "reproduced"
        assert minrepro("reduce", recorded, out="again", cwd=tmp_path).report["verdict"] == "reproduced"


READ_FROM_FILES = {
    "values": "values = torch.tensor(row['values'])\ntorch.distributions.Normal(values, values, validate_args=True)",
    "a scalar": "scale = row['values'][1]\ntorch.distributions.Normal(0.0, scale, validate_args=True)",
    "a column": "column = row['column']\ntorch.distributions.Poisson(1.0, True).log_prob(torch.tensor(column)[2:6])",
    "a text": "text = row['text']\ntorch.nn.Conv1d(1, 1, 1, padding_mode=text)",
}


@pytest.mark.parametrize(
    "name", [n if n == "a text" else pytest.param(n, marks=pytest.mark.slow) for n in READ_FROM_FILES]
)
def test_a_slice_brings_nothing_from_the_users_files_into_a_shareable_file(name, tmp_path):
    (tmp_path / "row.json").write_text(
        '{"values": [184467.25, -99123.5], "text": "Okafor", "column": [7123, 7805, 9123, -1, 9912, 3]}'
    )
    done = run_source(tmp_path, f"import json, torch\nrow = json.load(open('row.json'))\n{READ_FROM_FILES[name]}")
    assert re.search(MARKS, done.stderr) and done.report["route"] == "source"
    for path in done.out.iterdir():
        assert marks_in(path) == [], path.name


@pytest.mark.parametrize(
    "call",
    [
        "torch.full((2,), 71234.75, dtype=torch.half)",
        pytest.param("torch._assert_async(torch.zeros(1), 'no record of Okafor')", marks=pytest.mark.slow),
    ],
)
def test_a_script_that_needs_a_value_says_so_before_it_is_published(call, tmp_path):
    done = run_source(tmp_path, f"import torch\n{call}")
    assert "holds values from your run" in done.notes()
    assert "holds values from your run" in draft_of(done.out).remark


@pytest.mark.slow
def test_a_tokenised_sentence_is_in_no_shareable_file(tmp_path):
    for text in shared_texts(FIXTURES / "harmless" / "private_tokens.py", tmp_path):
        assert "private sentence" not in text and not re.search(r"112\W+114\W+105", text)
