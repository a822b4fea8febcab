"""Runs a Program in one interpreter, or under one value of a variable, and brings its values back."""

from __future__ import annotations

import tempfile
import threading
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from minrepro.engine.trials import FULL_RUN_S, Trials
from minrepro.frameworks.base import Framework
from minrepro.frameworks.spelling import quoted
from minrepro.frameworks.writer import Writer
from minrepro.model.program import Program
from minrepro.model.script import Script
from minrepro.symptoms.two_sides import Evaluated
from minrepro.trials.outcome import Isolation

_MOST_REMEMBERED_BYTES = 512 << 20
_ONLY_WAITS = ("synchronize", "wait")  # settings


def _bytes_of(evaluated: Evaluated) -> int:
    return sum(array.nbytes for array in evaluated.arrays or ())


class TrialSide:
    """A side whose runs are trials. `variables` are set in each Program, or with None taken out of it."""

    def __init__(
        self, words: str, trials: Trials, framework: Framework, scratch: Path, variables: Mapping[str, str | None]
    ) -> None:
        self.words = words
        self._trials = trials
        self._framework = framework
        self._scratch = scratch
        self._variables = variables
        self._budget = trials.budget.untimed()  # the script that is delivered needs its values, even after the deadline
        self._known: dict[str, Evaluated] = {}
        self._lock = threading.Lock()

    def applied(self, program: Program) -> Program:
        env = {**program.env, **self._variables}
        return replace(program, env={name: value for name, value in env.items() if value is not None})

    def without_variables(self) -> TrialSide:
        """Return the side that runs each Program as it is."""
        return TrialSide(self.words, self._trials, self._framework, self._scratch, {})

    def _script(self, program: Program, nudge: float = 0.0, draws_with_numpy: bool = True) -> Script:
        def saving(writer: Writer) -> list[str]:
            writer.draws_with_numpy, writer.nudge = draws_with_numpy, nudge
            work, values = writer.value_lines()
            arrays = ", ".join(f"as_array({value})" for value in values)
            return [*work, self._framework.checks.defines_as_array, f"np.savez(results_path, {arrays})"]

        settings = {name: value for name, value in program.settings.items() if name not in _ONLY_WAITS}
        return self._framework.render(replace(self.applied(program), settings=settings), saving)

    def _run(self, script: Script) -> Evaluated:
        with tempfile.TemporaryDirectory(dir=self._scratch) as folder:
            path = Path(folder, "results.npz")
            source = f"results_path = {quoted(str(path))}\n{script.source}"
            outcome = self._trials.run(replace(script, source=source), Isolation.WARM, FULL_RUN_S, self._budget)
            if not outcome.passed:
                return Evaluated(None, outcome.summary)
            with np.load(path) as file:
                return Evaluated(tuple(file.values()) or None, "it gives no tensor")

    def evaluate(self, program: Program, nudge: float = 0.0, draws_with_numpy: bool = True) -> Evaluated:
        script = self._script(program, nudge, draws_with_numpy)
        evaluated = self._known.get(script.digest) or self._run(script)
        self._remember(script.digest, evaluated)
        return evaluated

    def evaluate_again(self, program: Program) -> Evaluated:
        return self._run(self._script(program))

    def _remember(self, digest: str, evaluated: Evaluated) -> None:
        with self._lock:
            held = sum(map(_bytes_of, self._known.values()))
            while held > _MOST_REMEMBERED_BYTES:
                held -= _bytes_of(self._known.pop(next(iter(self._known))))
            self._known[digest] = evaluated
