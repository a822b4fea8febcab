"""Runs a script as its recipient will: in a new interpreter with nothing of ours in it."""

from __future__ import annotations

import contextlib
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from minrepro.model.budget import Budget
from minrepro.model.script import Script
from minrepro.probe import layout
from minrepro.trials.limits import kill_group, read_output, supervise
from minrepro.trials.outcome import Outcome

_LOOK_INTERVAL_S = 0.005
# The script gets a namespace of its own, so it must still import all that it uses.
_IMPORT_AND_WAIT = (
    "import os, sys, {framework}; sys.stdin.read(); path = os.path.abspath('repro.py'); "
    "exec(compile(open(path, encoding='utf-8').read(), path, 'exec'), dict(__name__='__main__', __file__=path))"
)
_WAITING_FRAME = re.compile(r'^  File "<string>", line 1,? in <module>\n(    .*\n)*', re.MULTILINE)


class _Process:
    def __init__(self, argv: Sequence[str], folder: Path, log: Path, env: Mapping[str, str]) -> None:
        self._folder = folder
        self._log = log
        self._started = time.monotonic()
        limited = [sys.executable, "-S", "-E", layout.MAIN, "lifetime", str(os.getpid()), *argv]
        with log.open("ab") as file:
            self._process = subprocess.Popen(
                limited, cwd=folder, env=env, stdin=subprocess.PIPE, stdout=file, stderr=file, start_new_session=True
            )

    def finish(self, timeout: float, memory: int, budget: Budget, look: Callable[[int], None] | None = None) -> Outcome:
        """Ends its standard input, and waits."""
        process = self._process

        def finished(seconds: float) -> bool:
            if look is not None:
                look(process.pid)
                seconds = _LOOK_INTERVAL_S
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(seconds)
            return process.returncode is not None

        try:
            self._end_input()
            cut_off = supervise(process.pid, finished, self._log, timeout, memory, budget)
        finally:
            self.close()
        output = read_output(self._log).replace(f"{self._folder}/repro.py", "repro.py")
        return Outcome(process.returncode, output, time.monotonic() - self._started, cut_off)

    def _end_input(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()

    def close(self) -> None:
        kill_group(self._process.pid)
        self._process.wait()
        self._end_input()


def run_cold(
    argv: Sequence[str],
    folder: Path,
    log: Path,
    env: Mapping[str, str],
    timeout: float,
    memory: int,
    budget: Budget,
    look: Callable[[int], None] | None = None,
) -> Outcome:
    return _Process(argv, folder, log, env).finish(timeout, memory, budget, look)


class HeadStart:
    """A new interpreter that imports the framework before its one script is known. Most of a cold run is that."""

    def __init__(self, python: str, framework: str, scratch: Path, env: Mapping[str, str]) -> None:
        self._framework = framework
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        argv = [python, "-c", _IMPORT_AND_WAIT.format(framework=framework)]
        self._process = _Process(argv, self._folder, self._folder / "output.log", env)

    def suits(self, script: Script) -> bool:
        """Not one that sets variables before its imports."""
        return script.framework == self._framework and not script.env

    def run(self, script: Script, timeout: float, memory: int, budget: Budget) -> Outcome:
        script.write_files(self._folder)
        (self._folder / "repro.py").write_text(script.source, encoding="utf-8")
        outcome = self._process.finish(timeout, memory, budget)
        return replace(outcome, output=_WAITING_FRAME.sub("", outcome.output))

    def close(self) -> None:
        self._process.close()
