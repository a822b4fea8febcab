"""What a log says about why the run failed. Each rule compares facts of the text, and quotes only numbers from it."""

from __future__ import annotations

from minrepro.logs.diagnosis import installation, known, run
from minrepro.logs.diagnosis.base import Certainty, Diagnosis, Evidence

# A first cause comes before what it may lead to.
_RULES = (
    known.version_bugs,
    run.kernel_assertions,
    installation.architecture,
    installation.generation,
    installation.cudnn_versions,
    installation.cudnn_wheels,
    installation.libraries,
    installation.toolkit,
    installation.driver,
    run.hardware,
    run.memory,
    run.collectives,
    run.late_error,
    run.attention_back_ends,
    run.missing_kernel,
    run.handles,
    run.refused_call,
    run.plain_error,
    known.harmless_warnings,
)


def diagnose(evidence: Evidence) -> tuple[Diagnosis, ...]:
    """Return the surest first. Once the cause is known, the guesses about its echo are dropped."""
    found = sorted((each for rule in _RULES for each in rule(evidence)), key=lambda each: each.certainty)
    has_cause = any(each.certainty is Certainty.CAUSE for each in found)
    return tuple(dict.fromkeys(each for each in found if not (has_cause and each.certainty is Certainty.GUESS)))
