"""What each release wrote, and the names that it made public, keep working."""

import json
import shutil
import zipfile

import pytest
from helpers import FIXTURES, Finished, python

from minrepro.commands.reduce import safe_guesses
from minrepro.frameworks import framework_named
from minrepro.frameworks.base import ProgramGuess
from minrepro.frameworks.vetting import vetted
from minrepro.model import archive, codec
from minrepro.model.budget import Budget
from minrepro.model.migration import migrated
from minrepro.model.recording import Recording
from minrepro.model.report import Report
from minrepro.trials.outcome import Isolation

FOLDERS = FIXTURES / "folders"
RECORDINGS = [*sorted(FIXTURES.glob("recordings/v1-*.minrepro")), *sorted(FOLDERS.glob("*/.resume/recording.minrepro"))]


def is_within(old, new):
    """Whether all that was stored is still there, under the same names."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


def stored(path):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read("recording.json"))["content"]


@pytest.mark.parametrize("path", RECORDINGS, ids=lambda path: str(path.relative_to(FIXTURES)))
def test_a_version_1_recording_opens_whole(path, tmp_path):
    recording = archive.read(path, Recording)
    archive.write(tmp_path / "again.minrepro", recording)
    assert is_within(stored(path), stored(tmp_path / "again.minrepro"))
    assert safe_guesses(recording, ())[0]


@pytest.mark.parametrize("name", ["v1-stopped", "v1-stopped-nan", "v1-5ffb48e-stopped"])
def test_the_best_program_of_a_version_1_folder_opens_whole(name, tmp_path):
    path = FOLDERS / name / ".resume/best.minrepro"
    archive.write(tmp_path / "again.minrepro", archive.read(path, ProgramGuess))
    assert is_within(stored(path), stored(tmp_path / "again.minrepro"))


@pytest.mark.parametrize(("name", "error"), [("checkpoint", "different metadata"), ("ddp", "finished reduction")])
def test_a_best_program_in_a_form_of_5ffb48e_still_fails(name, error, shared_runner):
    torch = framework_named("torch")
    stored = archive.read(FIXTURES / f"guesses/v1-5ffb48e-{name}.minrepro", ProgramGuess)
    program, refused = vetted(torch, stored.program)
    assert not refused
    assert error in shared_runner.run(torch.render(program), Isolation.FORK, 120, Budget()).summary


@pytest.mark.parametrize("path", sorted(FOLDERS.glob("*/report.json")), ids=lambda path: path.parent.name)
def test_a_version_1_report_opens_whole(path):
    old = json.loads(path.read_text())
    assert is_within(old, codec.encode(codec.decode(Report, old)))


@pytest.mark.parametrize(
    ("name", "error"),
    [
        ("v1-stopped", "inplace operation"),
        pytest.param("v1-stopped-nan", "is not finite", marks=pytest.mark.slow),
        pytest.param("v1-5ffb48e-stopped", "index out of range", marks=pytest.mark.slow),
    ],
)
def test_a_version_1_folder_is_resumed(name, error, tmp_path):
    out = shutil.copytree(FOLDERS / name, tmp_path / "out")
    resumed = python("-m", "minrepro", "reduce", "out", cwd=tmp_path)
    done = Finished(resumed.returncode, resumed.stdout, resumed.stderr, out)
    assert (done.status, done.report["verdict"]) == (0, "reproduced")
    assert done.report["reduced"]["ops"] <= 3 and error in done.report["verified"]["output"]


def test_what_only_the_first_release_stored_is_migrated():
    graph = {"backend": "aot_eager", "tensors": {}, "calls": []}
    old = {
        "framework": "torch",
        "failure": {"kind": "nan"},
        "details": {"check": {"kind": "finite"}},
        "graphs": {"1": graph},
    }
    new = migrated(Recording, old)
    assert new["graphs"]["1"]["options"] == {"backend": "aot_eager"} and new["details"]["type"] == "wrong-value"
    guess = {"description": "the op alone, on guessed values", "program": {"inputs": {}, "calls": []}}
    assert migrated(ProgramGuess, guess)["has_guessed_values"]
