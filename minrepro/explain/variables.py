"""Whether a failure is the doing of an environment variable alone, and who set it."""

from __future__ import annotations

import os

from minrepro.engine.oracle import Oracle
from minrepro.frameworks.base import Framework
from minrepro.model.program import Program
from minrepro.model.recording import Recording
from minrepro.model.report import Note


def _setting(name: str, value: str, recording: Recording) -> str:
    if "recorded" in recording.environment:
        return f"the recorded run's setting {name}={value}"
    is_inherited = name in os.environ and os.environ[name] == recording.env.get(name)
    return f"your shell's setting {name}={value}" if is_inherited else f"the script's own setting {name}={value}"


def variables_at_fault(
    program: Program, recording: Recording, framework: Framework, oracle: Oracle[Program]
) -> tuple[Note, ...]:
    """Name the variables of the result, if a trivial program fails the same way with them and passes without."""
    if not program.env or not oracle.symptom.ends_run:
        return ()
    with_them, without = (framework.trivial_program(program.on_gpu, env) for env in (program.env, {}))
    if not oracle.observation(with_them).same or not oracle.observation(without).passed:
        return ()
    settings = " and ".join(_setting(name, value, recording) for name, value in program.env.items())
    return (
        Note(f"The cause is {settings}: a trivial program fails the same way with it, and passes without.", "cause"),
    )
