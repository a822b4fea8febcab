"""`minrepro check`: does a script still fail here, and there?"""

from __future__ import annotations

import ast
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from minrepro.machine.interpreter import Interpreter
from minrepro.machine.smoke_test import run_watched
from minrepro.model.budget import Budget
from minrepro.model.errors import UsageError
from minrepro.probe.layout import SCRIPT_NAME
from minrepro.report.header import title_in
from minrepro.symptoms import symptom_of, symptoms_titled
from minrepro.symptoms.base import Symptom
from minrepro.trials.environment import own_environment
from minrepro.trials.outcome import Outcome

_TIMEOUT_S = 600.0
Ending = Literal["passes", "same failure", "other failure"]


@dataclass(frozen=True)
class Row:
    """How the script ended in one interpreter."""

    python: str
    versions: str
    outcome: Ending
    error: str = ""


def _docstring(script: Path) -> str:
    try:
        return ast.get_docstring(ast.parse(script.read_bytes())) or ""
    except OSError as error:
        raise UsageError(f"Cannot read {script}: {error.strerror}.") from error
    except (SyntaxError, ValueError) as error:
        raise UsageError(f"{script} has a syntax error: {error}") from error


def _ending(outcome: Outcome, symptoms: Sequence[Symptom]) -> Ending:
    if any(symptom.shown_by(outcome) for symptom in symptoms):
        return "same failure"
    return "passes" if outcome.passed else "other failure"


def _cudnn_variables(folder: Path) -> dict[str, str]:
    """Return variables that also preload this cuDNN: a framework finds its own by a path that is built into it."""
    found = sorted([*folder.glob("libcudnn.so.[0-9]"), *folder.glob("lib/libcudnn.so.[0-9]")])
    if not found:
        raise UsageError(f"--cudnn: there is no libcudnn.so.N in {folder}.")
    first = {"LD_LIBRARY_PATH": str(found[-1].parent.resolve()), "LD_PRELOAD": str(found[-1].resolve())}
    return {name: ":".join(filter(None, (value, os.environ.get(name)))) for name, value in first.items()}


class Checker:
    """Runs one script. It expects what its docstring says, if minrepro wrote that, or else the first failure."""

    def __init__(self, script: Path) -> None:
        self.docstring = _docstring(script)
        self._path = str(script.resolve())
        title = title_in(self.docstring)
        self._expected = symptoms_titled(title) if title else []

    @property
    def knows_the_failure(self) -> bool:
        return bool(self._expected)

    def run(self, python: str, cudnn: Path | None, budget: Budget, is_isolated: bool = False) -> Row:
        """With `is_isolated`, no variable can put another copy of a package before the interpreter's own."""
        changes, path = _cudnn_variables(cudnn) if cudnn else {}, self._path
        interpreter = Interpreter.inspect(python)
        packages = {"Python": interpreter.version, **interpreter.frameworks}
        packages |= {} if cudnn else interpreter.matching(r"nvidia-cudnn-cu\d+")
        versions = ", ".join(f"{name} {version}" for name, version in packages.items())
        hangs_after = next(filter(None, (symptom.seconds_at_rest for symptom in self._expected)), None)
        argv, env = [python, *(["-E"] if is_isolated else []), path], {**own_environment(), **changes}
        watched = run_watched(argv, Path.cwd(), env, budget, _TIMEOUT_S, hangs_after)
        outcome = replace(watched.outcome, script_name=SCRIPT_NAME if path == str(Path.cwd() / SCRIPT_NAME) else path)
        if cudnn is not None:
            wanted = changes["LD_LIBRARY_PATH"].partition(":")[0]
            used = {str(Path(path).parent) for path in watched.libraries if "libcudnn" in Path(path).name}
            if used != {wanted}:
                return Row(python, versions, "other failure", f"cuDNN came from {', '.join(sorted(used)) or 'nowhere'}")
            versions += f", cuDNN loaded from {wanted}"
        self._expected = self._expected or [symptom_of(failure, "same script") for failure in outcome.failures[:1]]
        return Row(python, versions, _ending(outcome, self._expected), "" if outcome.passed else outcome.summary)


def check(script: Path, pythons: Sequence[str], cudnn: Path | None, budget: Budget) -> list[Row]:
    checker = Checker(script)
    return [checker.run(python, cudnn, budget) for python in pythons]


def exit_code(rows: Sequence[Row]) -> int:
    """Return the status that `git bisect run` expects."""
    endings = {row.outcome for row in rows}
    return 1 if "same failure" in endings else 125 if "other failure" in endings else 0
