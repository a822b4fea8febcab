import json

import pytest
import torch
from helpers import minrepro as command

import minrepro


def test_minimize_a_closure(tmp_path):
    layer = torch.nn.Linear(12, 5)
    result = minrepro.minimize(lambda x: layer(x.relu()), torch.ones(8, 11), out=tmp_path / "out")
    assert isinstance(result, minrepro.Result)
    assert (result.verdict, result.report.reduced.elements) == ("reproduced", 3)
    assert "```python" in result._repr_markdown_()
    assert result.source == (tmp_path / "out" / "repro.py").read_text()


def test_what_cannot_be_sent(tmp_path):
    with pytest.raises(minrepro.UsageError, match="cannot be sent"):
        minrepro.minimize(print, (item for item in ()), out=tmp_path / "out")


@pytest.mark.slow
def test_a_notebook(tmp_path):
    (tmp_path / "sizes.py").write_text("WIDTH = 7")
    cells = [
        {"cell_type": "markdown", "source": ["# Title"]},
        {"cell_type": "code", "source": ["%matplotlib inline\n", "!touch ran\n", "import sizes, torch"]},
        {"cell_type": "code", "source": "%%bash\ntouch ran"},
        {"cell_type": "code", "source": "%%time\ntorch.ones(3, sizes.WIDTH).topk(9)"},
    ]
    (tmp_path / "study.ipynb").write_text(json.dumps({"cells": cells, "nbformat": 4}))
    assert ".topk(" in command("run", "study.ipynb", cwd=tmp_path).code
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("options", "named"),
    [({"budget": "soon"}, "budget"), ({"jobs": "many"}, "jobs"), ({"budget": -1}, "budget"), ({"match": 3}, "match")],
)
def test_a_wrong_option_is_named(options, named):
    with pytest.raises(minrepro.UsageError, match=named):
        minrepro.minimize(print, **options)
