"""A respelt path is the same path, and names no one."""

import os
from pathlib import Path

import pytest

from minrepro.model.redaction import Redactor
from minrepro.reduce.source.paths import portable


@pytest.mark.parametrize(
    ("expression", "value"),
    [
        ("'/home/ada/data/a.pt'", "/home/ada/data/a.pt"),
        ("'/home/ada'", "/home/ada"),
        ("['--data=/home/ada/{x}', 3]", ["--data=/home/ada/{x}", 3]),
        ("f'/home/ada/{1 + 1:>3}.pt'", "/home/ada/  2.pt"),
        ("'/scratch/ada/run/a.pt'", "./a.pt"),
    ],
)
def test_respelling(expression, value, monkeypatch):
    monkeypatch.setitem(os.environ, "HOME", "/home/ada")
    monkeypatch.setitem(os.environ, "LOGNAME", "ada")
    redactor, scope = Redactor(), {}
    text = portable(f"x = {expression}\n", Path("/scratch/ada/run"), lambda text: redactor.text(text) != text)
    exec(text, scope)
    assert scope["x"] == value
    assert "ada" not in text
