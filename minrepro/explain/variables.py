"""Whether a failure is the doing of an environment variable alone, and who set it."""

from __future__ import annotations

import enum
import os

from minrepro.engine.oracle import Oracle
from minrepro.explain import earned
from minrepro.explain.earned import Earned
from minrepro.frameworks.base import Framework
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Cause


class _Owner(enum.Enum):
    """Who set a variable. The value is how a sentence names them."""

    RECORDED_RUN = "the recorded run's"
    SHELL = "your shell's"
    SCRIPT = "the script's own"


def _owner(name: str, recording: Recording) -> _Owner:
    if "recorded" in recording.environment:
        return _Owner.RECORDED_RUN
    is_inherited = name in os.environ and os.environ[name] == recording.env.get(name)
    return _Owner.SHELL if is_inherited else _Owner.SCRIPT


def variables_at_fault(
    program: Program, recording: Recording, framework: Framework, oracle: Oracle[Program]
) -> Earned[Cause] | None:
    """Name the variables of the result, if a trivial program fails the same way with them and passes without."""
    if not program.env or not oracle.symptom.ends_run:
        return None
    with_them = framework.trivial_program(program.on_gpu, program.env)
    without = framework.trivial_program(program.on_gpu, {})
    failing = oracle.observation(with_them)
    if not failing.same:
        return None
    passing = oracle.observation(without)
    if not passing.passed:
        return None
    owners = {name: _owner(name, recording) for name in program.env}
    settings = " and ".join(f"{owners[name].value} setting {name}={value}" for name, value in program.env.items())
    text = f"The cause is {settings}: a trivial program fails the same way with it, and passes without."
    is_set_by_script = _Owner.SCRIPT in owners.values()
    return earned.cause(Cause("usage" if is_set_by_script else "environment", text), [failing, passing])
