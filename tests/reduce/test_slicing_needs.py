"""Which statements a slice keeps for its last one."""

import pytest

from minrepro.reduce.source.slicing.needs import Needs
from minrepro.reduce.source.tree import code, statements


@pytest.mark.parametrize(
    ("line", "is_kept"),
    [("log_sum.defvjp(f, g)", True), ("log_metrics(log_sum)", False), ("logger.info(log_sum)", False)],
)
def test_a_logarithm_is_not_taken_for_logging(line, is_kept):
    body = statements(f"def log_sum(x):\n    return x\ndef log_metrics(x):\n    pass\n{line}\nlog_sum(1)")
    kept = Needs(body, body[-1:], {}, is_wide=False).sliced()
    assert (line in map(code, kept)) == is_kept
