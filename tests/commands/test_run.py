"""How `minrepro run` treats the user's script, and bad input."""

import json
import venv

import pytest
from helpers import minrepro, python, run_source

SHOWS_ITS_WORLD = """
    import json, os, sys
    print(json.dumps([sys.argv, os.getcwd(), __name__, sys.path[0], sys.stdin.read(), os.environ.get("SHADOWED")]))
    print("on stderr", file=sys.stderr)
"""


def test_the_script_sees_what_it_would_without_us(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("import os; os.environ['SHADOWED'] = 'ran'")
    options = {"cwd": tmp_path, "input": "piped", "env": {"PYTHONPATH": str(tmp_path / "site")}}
    arguments = ["train.py", "--out", "a b", "--", "-m", "--help"]
    run_source(tmp_path, SHOWS_ITS_WORLD, out="first")
    done, plain = minrepro("run", *arguments, **options), python(*arguments, **options)
    assert json.loads(done.stdout.splitlines()[0]) == json.loads(plain.stdout)
    assert json.loads(plain.stdout)[-1] == "ran"
    assert "on stderr" in done.stderr
    assert (done.status, done.report["verdict"]) == (3, "no-failure")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.py"], "No such script: absent.py"),
        (["."], "is a folder"),
        (["-m", "absent_module"], "No such module: absent_module"),
        (["--", "absent-command"], "No such command"),
        (["--python", "absent-python", "train.py"], "no such interpreter"),
        ([], "Name a script"),
    ],
)
def test_bad_usage(arguments, message, tmp_path):
    (tmp_path / "train.py").touch()
    done = minrepro("run", *arguments, cwd=tmp_path)
    assert done.status == 2
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not done.out.exists()


def test_syntax_error(tmp_path):
    done = run_source(tmp_path, "def broken(:\n")
    assert done.status == 2
    assert "has a syntax error" in done.stderr


def test_no_framework_in_the_interpreter(tmp_path):
    venv.create(tmp_path / "bare")
    done = run_source(tmp_path, "import torch", "--python", tmp_path / "bare" / "bin" / "python")
    assert done.status == 2
    assert "torch is not installed in" in done.stderr


@pytest.mark.slow
def test_an_error_that_was_survived_is_not_blamed_for_a_plain_one(tmp_path):
    source = """
        import torch
        try:
            torch.ones(2) + torch.ones(3)
        except RuntimeError:
            pass
        {}["lr"]
    """
    done = run_source(tmp_path, source)
    assert (done.status, done.report["verdict"]) == (1, "not-reproduced")
    assert "plain Python error at train.py:7" in done.notes()
    assert not (done.out / "repro.py").exists()


@pytest.mark.slow
def test_an_error_that_is_logged_before_a_failing_exit(tmp_path):
    source = """
        import sys, torch
        try:
            torch.cat([torch.ones(7, 5)] * 9 + [torch.ones(7, 6)])
        except RuntimeError as error:
            sys.exit(f"giving up: {error}")
    """
    done = run_source(tmp_path, source)
    assert done.report["failure"]["op"] == "cat"
    assert done.report["reduced"]["elements"] == 3


def test_a_folder_with_files_is_left_alone(tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / "repro.py").write_text("mine")
    done = run_source(tmp_path, "open('ran', 'w')")
    assert done.status == 2
    assert (tmp_path / "out" / "repro.py").read_text() == "mine"
    assert not (tmp_path / "ran").exists()
