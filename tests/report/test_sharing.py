"""What is meant to be shared holds no secret, and no text in it can act."""

import ast
import json
import os
import socket
import zipfile

import pytest
from helpers import FIXTURES, minrepro, run_source

from minrepro.model.failure import Failure
from minrepro.model.redaction import Redactor
from minrepro.model.report import Note, Report, Verified
from minrepro.report.header import docstring
from minrepro.report.issue import issue_text

TOKENS = {"environment": "env_s3cr3t_4f9a17c2", "argument": "arg_s3cr3t_77b0d1e5", "nearby": "hf_" + "Zq" * 17}
SOURCE = f"""
import os, sys, torch
print("logging in with", os.environ["TRACKER_TOKEN"], sys.argv, file=sys.stderr)
try:
    torch.ones(5, 4).view(3)
except RuntimeError as error:
    error.args = (f"{{error}}\\nas {{os.environ['TRACKER_TOKEN']}} {{sys.argv}} {TOKENS["nearby"]} in {{os.path.expanduser('~')}}/runs",)
    raise
"""


@pytest.mark.slow
def test_a_planted_token_is_in_no_shareable_file(tmp_path):
    (folder := tmp_path / "mes modèles").mkdir()
    (folder / "entraîne.py").write_text(SOURCE)
    arguments = ("entraîne.py", "--api-key", TOKENS["argument"])
    options = {
        "cwd": folder,
        "env": {"TRACKER_TOKEN": TOKENS["environment"], "XLA_FLAGS": TOKENS["environment"], "LC_ALL": "C"},
    }
    done = minrepro("run", "--json", *arguments, **options)
    assert json.loads(done.stdout)["verdict"] == "reproduced"
    minrepro("trace", *arguments, out="crash.minrepro", **options)
    with zipfile.ZipFile(folder / "crash.minrepro") as recording:
        shared = [recording.read("recording.json").decode(), *(path.read_text() for path in done.out.iterdir())]
    assert len(shared) == 4
    for text in shared:
        for private in (*TOKENS.values(), str(tmp_path), os.path.expanduser("~") + "/"):
            assert private not in text


def test_redaction(monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "node17.cluster.example")
    monkeypatch.setenv("LOGNAME", "ada")
    text = "ada@node17: /gpfs/home/ada/x.py /opt/e/lib/site-packages/torch/a.py /scratch/ada/y https://u:pw@h/ adapter"
    expected = "<user>@<host>: ~/x.py .../site-packages/torch/a.py /scratch/<user>/y https://<redacted>@h/ adapter"
    assert Redactor().text(text) == expected


def test_the_secrets_that_an_error_quotes_are_in_no_shareable_file(tmp_path):
    env = {"USER": "labuser7", "LOGNAME": "labuser7", "MYSQL_PWD": "plantedvalue1234"}
    done = minrepro("run", FIXTURES / "harmless" / "secrets_in_error.py", cwd=tmp_path, env=env)
    text = "".join(path.read_text() for path in done.out.iterdir())
    assert "<hidden>" in text
    for private in ("labuser7", "plantedvalue", "cGxhbnRlZ", "ab01ab01"):
        assert private not in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('File "/mnt/lab x/src/net/ops.py", line 3, in f', 'File ".../ops.py", line 3, in f'),
        ('File "/opt/e/site-packages/torch/a.py", line 3', 'File ".../site-packages/torch/a.py", line 3'),
        ("/proj/secret/lib/ops.py:12: UserWarning: x", ".../ops.py:12: UserWarning: x"),
        ("(at /build/me/pytorch/aten/Conv.cpp:41.)", "(at .../Conv.cpp:41.)"),
        ("https://h/b?sv=2020&sig=abcdEFGH%2Fxyz&se=1", "https://h/b?sv=2020&sig=<redacted>&se=1"),
        ("{'Authorization': 'Token 0a1b2c3d'}", "{'Authorization': 'Token <redacted>'}"),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIEow\nIBAAK", "<redacted>"),
        (
            "see https://example.com/a/b/c.py for 3/4 of /mark/x",
            "see https://example.com/a/b/c.py for 3/4 of /<user>/x",
        ),
        ("redis://:hunter2pass@db file:///home/alice/x.npy", "redis://<redacted>@db file://~/x.npy"),
        ("{'password': 'S3cr!t#word'} pad_token: torch.float32", "{'password': '<redacted>'} pad_token: torch.float32"),
        ("mark the benchmark", "mark the benchmark"),
    ],
)
def test_redaction_of_printed_text(text, expected, monkeypatch):
    monkeypatch.setenv("LOGNAME", "mark")
    assert Redactor().output(text) == expected


def test_a_setting_with_a_name_like_a_secrets_stays(monkeypatch):
    for name, value in {
        "MAX_TOKENS": "16777216",
        "SORT_KEY": "attention",
        "TOKENIZER_NAME": "bert-base-uncased",
    }.items():
        monkeypatch.setenv(name, value)
    text = "attention(torch.ones(16777216, dtype=torch.bfloat16)) bert-base-uncased <|endoftext|>"
    assert Redactor(["--token-dtype", "bfloat16", "--eos-token", "<|endoftext|>"]).text(text) == text


def test_a_secret_that_the_script_itself_sets(tmp_path):
    source = "import os\nos.environ['WANDB_API_KEY'] = key = 'f00d' * 10\nraise ValueError(f'refused {key}')"
    assert run_source(tmp_path, source).report["failure"]["message"] == "<hidden>"


def test_the_working_folder_is_not_taken_for_a_password(monkeypatch):
    for name in ("PWD", "OLDPWD"):
        monkeypatch.setenv(name, "/srv/project/one")
    assert Redactor().text("/srv/project/one") == "/srv/project/one"


def test_an_error_message_stays_text():
    hostile = '"""\nimport os\n```\n\x1b[2J@everyone <img src=x> \\'
    report = Report(
        "reproduced", Failure("exception", "E", hostile + "x" * 200_000), "torch", findings=(Note(hostile),) * 999
    )
    assert len(ast.parse(docstring(report.failure.title, hostile, "")).body) == 1
    issue = issue_text(report, "pass", None)
    assert len(issue) <= 65_536
    assert "\x1b" not in issue
    assert "````\nE: " in issue
    assert "\\@everyone \\<img" in issue


def test_a_crash_is_quoted_from_the_reproducer_and_not_from_the_model():
    failure = Failure("signal", "SIGABRT", "Check failed: n <= 3 %conv = f32[16,48,3]")
    printed = "F0000 00:00:1.2 77 conv.cc:9] Check failed: n <= 3 %conv = f32[1,1,2]\n*** stack trace"
    report = Report("reproduced", failure, "jax", verified=Verified(3, 3, failure.title, printed))
    issue = issue_text(report, "pass", None)
    assert "f32[1,1,2]" in issue and "f32[16,48,3]" not in issue
