"""What the probe writes is read whole, or refused aloud."""

import json

import pytest

from minrepro.capture.events import read_records, whole_lines
from minrepro.capture.process import Process
from minrepro.model.errors import ProtocolError
from minrepro.probe.journal import Journal, Template

CALL = {
    "framework": "torch",
    "phase": "forward",
    "target": "torch.add",
    "args": [{"name": "input", "value": {"ref": "0"}}, {"name": "other", "value": {"float": 0}}],
    "operands": [{"shape": [2], "dtype": "float32"}],
}


def line(template, head=b'["c",1,0,0,-1,-1,[7],[0.5]]'):
    return head + b"\t" + json.dumps(template).encode()


def test_what_a_journal_writes_is_read_back(tmp_path):
    journal, template = Journal(str(tmp_path), {}), Template(CALL)
    journal.end(journal.begin(template, [7], [float("-inf")]), template)
    journal.raised(journal.begin(template, [7], [1.0]), ValueError("no"))
    (process,) = Process.all_in(tmp_path)
    first, second = process.records.events.values()
    assert (first.call.get("other"), first.finished, second.finished) == (float("-inf"), True, False)
    assert [(error.serial, error.message) for error in process.records.errors] == [(2, "no")]


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        (line({**CALL, "oprands": []}), "oprands"),
        (line({**CALL, "operands": [{"shape": [2], "dtype": "float32", "stride": [1]}]}), "stride"),
        (line({key: value for key, value in CALL.items() if key != "target"}), "target"),
        (line({**CALL, "replayable": "yes"}), "replayable"),
        (line(CALL, b'["x",1]'), "'x'"),
        (line(CALL)[:-9], "sent"),
    ],
    ids=["misspelt", "misspelt inside", "missing", "mistyped", "unknown kind", "torn in the middle"],
)
def test_a_wrong_line_is_an_error_that_names_the_fault(wrong, named):
    with pytest.raises(ProtocolError, match=named):
        read_records(whole_lines(wrong + b"\n" + line(CALL) + b"\n"))


def test_a_torn_last_line_is_forgiven():
    assert len(read_records(whole_lines(line(CALL) + b"\n" + line(CALL)[:40])).events) == 1


def test_a_call_that_no_script_could_spell_is_kept_but_not_replayed():
    (event,) = read_records([line({**CALL, "target": "torch.<lambda>"})]).events.values()
    assert not event.replayable
