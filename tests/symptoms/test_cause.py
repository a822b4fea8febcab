"""Library bug or usage error."""

import pytest

from minrepro.model.failure import Failure
from minrepro.symptoms import symptom_of
from minrepro.symptoms.base import Opinions


@pytest.mark.parametrize(
    ("message", "opinions", "words"),
    [
        ("cuDNN error", Opinions(True, True, True, None), "library bug"),
        ("cuDNN error", Opinions(True, True, False, False), "usage error"),
        ("cuDNN error", Opinions(True, True, False, True), "accepts the call at its original size"),
        ("index 7 is out of bounds for dimension 0", Opinions(True, True, None, None), "usage error"),
        ("INTERNAL ASSERT FAILED: n must be even", Opinions(True, True, None, None), "accepts the forward call"),
    ],
)
def test_cause(message, opinions, words):
    (note,) = symptom_of(Failure("exception", "RuntimeError", message)).cause(opinions)
    assert words in note.text
