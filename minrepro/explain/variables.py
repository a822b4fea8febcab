"""Whether a failure is the doing of an environment variable alone, and who set it."""

from __future__ import annotations

import os

from minrepro.engine.oracle import Oracle
from minrepro.frameworks.base import Framework
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Cause

_OWN = "the script's own"


def _owner(name: str, recording: Recording) -> str:
    if "recorded" in recording.environment:
        return "the recorded run's"
    is_inherited = name in os.environ and os.environ[name] == recording.env.get(name)
    return "your shell's" if is_inherited else _OWN


def variables_at_fault(
    program: Program, recording: Recording, framework: Framework, oracle: Oracle[Program]
) -> Cause | None:
    """Name the variables of the result, if a trivial program fails the same way with them and passes without."""
    if not program.env or not oracle.symptom.ends_run:
        return None
    with_them, without = (framework.trivial_program(program.on_gpu, env) for env in (program.env, {}))
    if not oracle.observation(with_them).same or not oracle.observation(without).passed:
        return None
    owners = {name: _owner(name, recording) for name in program.env}
    settings = " and ".join(f"{owners[name]} setting {name}={value}" for name, value in program.env.items())
    text = f"The cause is {settings}: a trivial program fails the same way with it, and passes without."
    return Cause("usage" if _OWN in owners.values() else "environment", text)
