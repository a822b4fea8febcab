"""Notebooks run as they do in Jupyter, but install nothing."""

import json
import shutil

import pytest
from helpers import FIXTURES, minrepro

from minrepro.probe.installs import without_installs


def write_notebook(path, *cells):
    cells = [cell if isinstance(cell, dict) else {"cell_type": "code", "source": cell} for cell in cells]
    path.write_text(json.dumps({"cells": cells, "nbformat": 4}))


@pytest.mark.parametrize("name", sorted(path.name for path in (FIXTURES / "notebooks").iterdir()))
def test_an_ordinary_notebook_reaches_its_last_cell(name, tmp_path):
    (tmp_path / "notes").mkdir()
    shutil.copy(FIXTURES / "notebooks" / name, tmp_path / "notes")
    done = minrepro("run", f"notes/{name}", cwd=tmp_path)
    assert done.report["failure"]["message"] == "<hidden> end" and ": café end" in done.stderr
    assert done.report["failure"]["location"].startswith(f"{name}#cell")
    assert ("skipped a package install: pip install torch numpy" in done.stderr) == ("pip" in name)
    assert (repr("a\n% comment\n!b\n") in done.stdout) == ("percent" in name)
    assert (tmp_path / "notes" / "sub").exists() == ("folder" in name)


@pytest.mark.slow
def test_magics_and_shell_escapes_run(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 7")
    write_notebook(
        tmp_path / "study.ipynb",
        {"cell_type": "markdown", "source": ["# Title"]},
        "import sizes, sys\ndef make(name):\n    !touch {name} && {sys.executable} -m pip install absent && touch after\nmake('first')",
        "%pip install absent\n%conda install absent\nfiles = !ls\nassert 'after' in files",
        "%%bash\npip install absent\ntouch second",
        {"cell_type": "code", "source": "1 / 0", "metadata": {"tags": ["raises-exception"]}},
        "import asyncio, torch\n%autosave 60\ntask = asyncio.create_task(asyncio.sleep(0))",
        "await task",
        "%%time\ntorch.ones(3, sizes.WIDTH).topk(9)",
        "open('too far', 'w')",
    )
    done = minrepro("run", "study.ipynb", cwd=tmp_path)
    assert ".topk(" in done.code
    assert done.stderr.count("skipped a package install") == 4
    assert [(tmp_path / name).exists() for name in ("first", "second", "too far")] == [True, True, False]


def test_a_syntax_error_or_another_language_is_one_message(tmp_path):
    write_notebook(tmp_path / "a.ipynb", "x = (")
    (tmp_path / "b.ipynb").write_text(json.dumps({"cells": [], "metadata": {"kernelspec": {"language": "R"}}}))
    for name, cause in (("a.ipynb", "syntax error"), ("b.ipynb", "notebook for R")):
        done = minrepro("run", name, cwd=tmp_path)
        assert done.status == 2 and cause in done.stderr.splitlines()[-1]


@pytest.mark.slow
def test_the_source_of_a_notebook_is_reduced(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 7")
    cells = ("%matplotlib inline\nimport os, sizes\n%env KEY=b", "from __future__ import annotations\nunused = 1")
    write_notebook(tmp_path / "study.ipynb", *cells, "%%time\n{'a': sizes.WIDTH}[os.environ['KEY']]")
    done = minrepro("run", "--source", "study.ipynb", cwd=tmp_path)
    assert done.report["verdict"] == "reproduced" and "unused" not in done.code


@pytest.mark.parametrize(
    ("command", "kept"),
    [
        ("git clone x && cd x && pip install -e '.[a;b]' 2>&1 | tail", "git clone x && cd x && true | tail"),
        ("sudo apt-get -qq update; ls", "true ; ls"),
        ("A=1 /opt/env/bin/python3.11 -m pip -q install a \\\n b\nls", "true \nls"),
        ("uv pip install --system a", "true "),
        ("if x; then conda install a; fi", "if x; then true ; fi"),
        ("pip install a  # it's needed\nls 'b'", "true # it's needed\nls 'b'"),
        ("if ! timeout 20 python -u -m pip --cache-dir /c install a; then", "if ! true ; then"),
        *((same, same) for same in ('echo "hint (pip install a)"', "cat > f <<EOF\npip install a\nEOF")),
        *((same, same) for same in ("pip list", "echo pip install a", "python train.py install", "git add .")),
    ],
)
def test_only_the_installs_of_a_command_are_skipped(command, kept):
    assert without_installs(command)[0] == kept
