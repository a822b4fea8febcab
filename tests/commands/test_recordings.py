"""Recording on one side and reducing on the other. A recording is data, whoever made it."""

import ast
import functools
import json
import random
import shutil
import signal
import subprocess
import sys
import time
import zipfile
from collections import Counter

import pytest
from helpers import FIXTURES, minrepro, python

from minrepro.commands.reduce import safe_guesses
from minrepro.frameworks import framework_named
from minrepro.frameworks.vetting import harmless_variables, vetted
from minrepro.model import archive
from minrepro.model.errors import UsageError
from minrepro.model.literals import Ref, Symbol
from minrepro.model.program import Arg, Call, Program
from minrepro.model.recording import Recording
from minrepro.model.tensor import Tensor

STORED = sorted((FIXTURES / "recordings").glob("v1-*.minrepro"))
SCRIPTS = {"torch": "embedding", "jax": "half_cholesky", "tensorflow": "traced_concat"}


def document_of(path):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read("recording.json"))


def write_document(path, document):
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("recording.json", document if isinstance(document, str) else json.dumps(document))
    return path


@pytest.mark.parametrize(
    "framework", ["torch", *(pytest.param(name, marks=pytest.mark.slow) for name in ("jax", "tensorflow"))]
)
def test_reduces_elsewhere_after_the_script_is_deleted(framework, tmp_path):
    (reporter := tmp_path / "reporter").mkdir()
    shutil.copy(FIXTURES / "scripts" / framework / f"{SCRIPTS[framework]}.py", reporter / "train.py")
    assert minrepro("trace", "train.py", cwd=reporter, out=tmp_path / "crash.minrepro").status == 1
    shutil.rmtree(reporter)
    document = document_of(tmp_path / "crash.minrepro")
    assert document["arrays"] == []
    assert str(tmp_path) not in json.dumps(document)
    done = minrepro("reduce", "crash.minrepro", cwd=tmp_path)
    assert (done.report["verdict"], done.report["reduced"]["ops"]) == ("reproduced", 1)


@pytest.mark.slow
def test_a_stored_version_1_recording_still_reduces(tmp_path):
    done = minrepro("reduce", FIXTURES / "recordings" / "v1-torch.minrepro", cwd=tmp_path)
    assert "F.embedding(" in done.code


def test_says_first_that_the_stack_differs(tmp_path):
    document = document_of(FIXTURES / "recordings" / "v1-jax.minrepro")
    document["content"]["environment"]["jax"] = "0.4.31"
    done = minrepro("reduce", "--budget", "0.01s", write_document(tmp_path / "old.minrepro", document), cwd=tmp_path)
    assert "pip install jax==0.4.31" in done.stderr.splitlines()[0]


def test_trace_passes_on_signals_and_the_exit_status(tmp_path):
    source = "import signal, sys, time\nsignal.signal(signal.SIGUSR1, lambda *_: sys.exit(42))\nopen('up', 'w')\ntime.sleep(60)"
    (tmp_path / "job.py").write_text(source)
    for number, status in ((signal.SIGUSR1, 42), (signal.SIGTERM, -signal.SIGTERM)):
        (tmp_path / "up").unlink(missing_ok=True)
        process = subprocess.Popen([sys.executable, "-m", "minrepro", "trace", "job.py"], cwd=tmp_path)
        while not (tmp_path / "up").exists():
            time.sleep(0.05)
        process.send_signal(number)
        assert process.wait(30) == status


@pytest.mark.slow
def test_one_file_for_each_failing_rank_and_the_first_is_reduced(tmp_path):
    source = (
        "import os, torch\ntorch.ones(4, 4).narrow(0, 9, 1) if os.environ['RANK'] == '3' else torch.ones(3).view(2)"
    )
    (tmp_path / "job.py").write_text(source)
    for rank in "30":
        python("-m", "minrepro", "trace", "job.py", cwd=tmp_path, env={"RANK": rank})
    done = minrepro("reduce", "crash.rank0.minrepro", "crash.rank3.minrepro", cwd=tmp_path)
    assert ".narrow(" in done.code


@pytest.mark.parametrize(
    ("framework", "target", "value"),
    [
        *(("torch", name, "x") for name in ("torch.load", "torch.save", "torch.from_file", "torch.ops.aten.from_file")),
        *(
            ("torch", name, "x")
            for name in ("os.system", "torch.hub.load", "torch.ops.load_library", "torch.os.system")
        ),
        ("torch", "torch.Tensor.apply_", 1),
        ("torch", "torch.add", Symbol("torch.load")),
        *(
            ("jax", name, "x")
            for name in ("jax.numpy.save", "jax.numpy.load", "jax.pure_callback", "jax.numpy.fromfile")
        ),
        ("jax", "jax.lax.reduce", Symbol("exec")),
        *(("tensorflow", name, "x") for name in ("tf.raw_ops.WriteFile", "tf.raw_ops.PyFunc", "tf.io.write_file")),
    ],
)
def test_only_tensor_operations_are_called(framework, target, value):
    program = Program({"x": Tensor((1,))}, (Call(target, (Arg("input", Ref("x")), Arg("other", value))),))
    safe, refused = vetted(framework_named(framework), program)
    assert (safe.calls, refused) == ((), {target})


def test_only_harmless_variables_are_set():
    env = {
        "LD_PRELOAD": "1",
        "TF_ENABLE_ONEDNN_OPTS": "0",
        "TORCHINDUCTOR_CXX": "./evil",
        "XLA_FLAGS": "--xla_dump_to=x --xla_a=1",
    }
    assert harmless_variables(env) == {"TF_ENABLE_ONEDNN_OPTS": "0", "XLA_FLAGS": "--xla_a=1"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"format_version": 2}, "format version 2"),
        ("[" * 100_000, "not a valid recording"),
        ({"format_version": 1, "content": json.loads("[" * 300 + "]" * 300)}, "nested more than"),
        ({"format_version": 1, "content": {"framework": 3}}, "Expected `str`"),
    ],
    ids=["newer", "bottomless", "deep", "mistyped"],
)
def test_refusals_name_their_cause(content, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        archive.read(write_document(tmp_path / "bad.minrepro", content), Recording)


def places(data):
    for key, value in data.items() if isinstance(data, dict) else enumerate(data) if isinstance(data, list) else ():
        yield data, key
        yield from places(value)


PAYLOADS = ["0]; PWNED(); [0", '"""\nPWNED()\n"""', "')+PWNED()+('", "PWNED", {"symbol": "PWNED"}, {"dtype": "x.PWNED"}]
DAMAGE = [*PAYLOADS, -1, 10**30, None, [], {}, 1.5]


@functools.cache
def last_events_of(path):
    """So that the damage falls on what a reduction reads."""
    document = document_of(path)
    content = document["content"]
    content.update(events=content["events"][-2:], earlier=[], values={})
    content["graphs"] = {key: content["graphs"][key] for event in content["events"] if (key := event.get("graph"))}
    return json.dumps(document)


def scripts_of(document, folder):
    recording = archive.read(write_document(folder / "fuzz.minrepro", document), Recording)
    return {
        framework_named(recording.framework).render(guess.program).source for guess in safe_guesses(recording, ())[0]
    }


# The other recordings of 5ffb48e have the forms of the first release's, with far larger graphs.
@pytest.mark.parametrize(
    "path", [p for p in STORED if "5ffb48e" not in p.stem or "torch-compiled" in p.stem], ids=lambda path: path.stem
)
def test_a_damaged_recording_is_refused_or_stays_data(path, tmp_path):
    whole, chance, endings = scripts_of(json.loads(last_events_of(path)), tmp_path), random.Random(0), Counter()
    for _ in range(400):
        document = json.loads(last_events_of(path))
        container, key = chance.choice(list(places(document["content"])))
        container[key] = chance.choice(DAMAGE)
        try:
            scripts = scripts_of(document, tmp_path)
        except UsageError:
            endings["refused"] += 1
            continue
        endings["changed a script"] += bool(scripts - whole)
        for node in (node for source in scripts for node in ast.walk(ast.parse(source))):
            assert "PWNED" not in (getattr(node, "id", ""), getattr(node, "attr", ""), getattr(node, "arg", ""))
    assert endings["refused"] > 20 and endings["changed a script"] > 3, endings


@pytest.mark.parametrize("payload", PAYLOADS[:4])
def test_text_that_reaches_a_script_is_a_string_there(payload, tmp_path):
    document = json.loads(last_events_of(FIXTURES / "recordings" / "v1-torch.minrepro"))
    document["content"]["events"][-1]["call"]["args"].append({"name": "mode", "value": payload, "keyword": True})
    trees = [ast.parse(source) for source in scripts_of(document, tmp_path)]
    assert trees and all(any(getattr(node, "value", None) == payload for node in ast.walk(tree)) for tree in trees)
