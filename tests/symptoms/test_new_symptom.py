"""A new kind of failure is one file."""

import sys

from helpers import python

from minrepro import symptoms
from minrepro.commands.investigate import Investigation
from minrepro.commands.options import Options
from minrepro.commands.session import open_session
from minrepro.model.budget import Budget
from minrepro.model.failure import Failure
from minrepro.model.literals import Ref
from minrepro.model.program import Arg, Call
from minrepro.model.progress import Progress
from minrepro.model.recording import Event, Operand, Recording
from minrepro.model.tensor import Tensor

TOY = """
from minrepro.symptoms.own_check import OwnCheck

class TooLarge(OwnCheck):
    kind = "too-large"
    fault = "is too large"
    own_message = "too large"

    def check_lines(self, writer):
        return writer.checked_lines(lambda value: f'assert ({value} ** 2).sum() < 9, "too large"')
"""


def test_a_symptom_in_one_file_is_reduced_verified_and_reported(tmp_path, monkeypatch):
    (tmp_path / "too_large.py").write_text(TOY)
    monkeypatch.setattr(symptoms, "__path__", [*symptoms.__path__, str(tmp_path)])
    call = Call("torch.cos", (Arg("input", Ref("0")),))
    event = Event(1, call, (Operand(1, 0, Tensor((16, 30))),), finished=False)
    recording = Recording("torch", Failure("too-large", "", "cos is too large"), 1, (event,))

    with open_session(Options(out=tmp_path / "out"), Progress(), Budget(), "toy") as session:
        result = Investigation(session, recording, sys.executable).run()

    assert (result.verdict, result.report.reduced.elements) == ("reproduced", 9)
    assert result.source.startswith('"""AssertionError: the result of cos is too large\n')
    assert "(8 passes)" in result.report.needs[0].text
    assert python("repro.py", cwd=result.folder).stderr.endswith("AssertionError: too large\n")
