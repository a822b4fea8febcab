"""Running minrepro as a user would."""

import ast
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path

import pytest

from minrepro.engine.trials import COULD_NOT, OWN_FAULT
from minrepro.explain.condition.infer import SKIP_VARIABLE
from minrepro.frameworks import framework_named
from minrepro.model import archive
from minrepro.model.recording import Recording
from minrepro.symptoms import symptom_of

FIXTURES = Path(__file__).parent.parent / "fixtures"
HAS_GPU = shutil.which("nvidia-smi") is not None and subprocess.run(["nvidia-smi"], capture_output=True).returncode == 0
needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="no GPU")]


def skip_without(package):
    """Unlike `pytest.importorskip`, this does not load the package into the process of the tests."""
    if find_spec(package) is None:
        pytest.skip(f"{package} is not installed")


def python(*arguments, cwd, env=None, **options):
    environment = {**os.environ, "PYTHONDONTWRITEBYTECODE": "1", **(env or {})}
    options.setdefault("input", "")
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, errors="replace", timeout=600, **options
    )


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    out: Path

    @property
    def report(self):
        assert (self.out / "report.json").exists(), self.stderr[-3000:]
        return json.loads((self.out / "report.json").read_text())

    @property
    def code(self):
        """repro.py without its docstring."""
        assert (self.out / "repro.py").exists(), self.stdout[-2000:] + self.stderr[-3000:]
        text = (self.out / "repro.py").read_text()
        return "\n".join(text.splitlines()[ast.parse(text).body[0].end_lineno :])

    def notes(self, name="findings"):
        return "\n".join(note["text"] for note in self.report[name])

    def rerun(self):
        return python("-I", "repro.py", cwd=self.out)


def minrepro(command, *arguments, cwd, out="out", env=None, condition=False, **options):
    """The search for a condition takes hundreds of trials, so a test asks for it."""
    env = {SKIP_VARIABLE: "" if condition else "1", **(env or {})}
    done = python("-m", "minrepro", command, "--out", out, *arguments, cwd=cwd, env=env, **options)
    assert OWN_FAULT not in done.stderr and COULD_NOT not in done.stderr, done.stderr[-3000:]
    return Finished(done.returncode, done.stdout, done.stderr, Path(cwd, out))


def run_source(folder, source, *options, **keywords):
    (folder / "train.py").write_text(textwrap.dedent(source))
    return minrepro("run", *options, "train.py", cwd=folder, **keywords)


def library(folder, **modules):
    """Installs modules that stand for another library's kernels. Returns the variables that make them importable."""
    (site := folder / "site-packages").mkdir()
    for name, source in modules.items():
        (site / f"{name}.py").write_text(textwrap.dedent(source))
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(site), os.environ.get("PYTHONPATH"))))}


def recording_of(*command, cwd, match=None, nan=False, **options):
    """The recording that `trace` writes, with values, or None if it writes none."""
    watch = ["--match", match] if match else ["--nan"] if nan else []
    done = minrepro("trace", "--with-values", *watch, *command, cwd=cwd, out="crash.minrepro", **options)
    written = sorted(Path(cwd).glob("crash*.minrepro"))
    if not written:
        assert "no recording was written" in done.stderr, done.stderr[-3000:]
        return None
    return min((archive.read(path, Recording) for path in written), key=lambda recording: recording.time)


def assert_that_every_guess_compiles(recording):
    framework, symptom = framework_named(recording.framework), symptom_of(recording.failure)
    variants = (recording, replace(recording, values={}))
    guesses = [guess for variant in variants for guess in symptom.guesses(variant, framework)]
    programs = [guess.program for guess in guesses if guess.program.calls]
    assert programs
    for program in programs:
        for observe in (False, True):
            compile(framework.render(program, symptom.check_lines, observe).source, "repro.py", "exec")


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
