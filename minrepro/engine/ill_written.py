"""Recognises a trial that has died in the lines which minrepro wrote around the calls. That is a bug of ours."""

from __future__ import annotations

import re

from minrepro.frameworks.base import Framework
from minrepro.model.program import Program
from minrepro.trials.outcome import Outcome

_OF_THE_TEXT = re.compile(r"NameError: name '|UnboundLocalError|SyntaxError|IndentationError")
_OF_A_DTYPE = re.compile(r"TypeError|not implemented for|dtype")
_ASSIGNMENT = re.compile(r"^ {4}(\w+ = .*)$", re.MULTILINE)  # as a traceback quotes it


def is_ill_written(case: Program, outcome: Outcome, framework: Framework) -> bool:
    """Return whether the script names what it has not defined, or cannot make one of its own inputs."""
    if not outcome.failures or any(map(framework.holds_users_code, case.calls)):
        return False
    failure = outcome.failures[0]
    if _OF_THE_TEXT.match(failure.title):
        return failure.location is not None
    if not _OF_A_DTYPE.search(failure.title):
        return False
    return not set(_ASSIGNMENT.findall(outcome.output)).isdisjoint(framework.writer(case).input_lines())
