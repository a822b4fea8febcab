"""The gate that lets a sentence through only with its runs."""

from pathlib import Path

import pytest

import minrepro
from minrepro.engine.oracle import Observation
from minrepro.explain import earned
from minrepro.explain.workarounds import Tried, avoidances
from minrepro.model.report import Avoidance, Cause, Condition, Note
from minrepro.model.variant import Variant

SAME = Observation(same=True, passed=False, summary="RuntimeError: boom")
PASSED = Observation(same=False, passed=True, summary="passes")
REFUSED = Observation(same=False, passed=False, summary="ValueError: no")
CUT_OFF = Observation(same=False, passed=False, summary="timed out", is_known=False)


def test_only_the_gate_makes_an_earned_statement():
    sources = Path(minrepro.__file__).parent.rglob("*.py")
    assert [path.name for path in sources if "Earned(" in path.read_text()] == ["earned.py"]


@pytest.mark.parametrize(
    ("kind", "runs", "breaks_a_rule", "printed"),
    [
        ("library", [SAME, PASSED], False, "library"),
        ("library", [SAME, REFUSED, CUT_OFF], False, "unknown"),
        ("unsupported", [SAME], False, "unknown"),
        ("usage", [SAME, REFUSED], False, "usage"),
        ("usage", [SAME], True, "usage"),
        ("usage", [SAME, CUT_OFF], False, "unknown"),
    ],
)
def test_nobody_is_blamed_without_evidence(kind, runs, breaks_a_rule, printed):
    assert earned.cause(Cause(kind, "because"), runs, breaks_a_rule).statement.kind == printed


def test_a_run_that_was_cut_off_supports_nothing():
    assert earned.need("float16", PASSED) and not earned.need("float16", CUT_OFF) and not earned.need("float16", SAME)
    assert earned.workaround(Avoidance("pad"), [PASSED]) and not earned.workaround(Avoidance("pad"), [PASSED, CUT_OFF])
    assert earned.remark(Note("seen"), [REFUSED]) and not earned.remark(Note("seen"), [CUT_OFF])


def test_a_condition_needs_both_sides_and_no_miss():
    found = Condition("batch >= 8", "", tested=16, agreed=16, calls=40)
    assert earned.condition(found, [SAME, PASSED]) and not earned.condition(found, [SAME, REFUSED])
    assert not earned.condition(Condition("batch >= 8", "", tested=16, agreed=15, calls=40), [SAME, PASSED])


def test_a_twin_with_a_wrong_result_is_not_offered_as_one_that_was_not_compared():
    twin = Tried(Variant(name="in float32", advice="use float32"), PASSED, PASSED)
    assert len(avoidances({}, [twin])) == 1
    assert avoidances({"in float32": None}, [twin]) == ()
