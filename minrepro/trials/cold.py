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
# The script gets a namespace of its own, so it must still import all that it uses. Once its traceback is printed, the
# second that the framework takes to shut down would tell nothing.
_IMPORT_AND_WAIT = """\
import atexit, os, sys, {framework}
@atexit.register
def end_after_traceback():
    if hasattr(sys, "last_value"):
        import ctypes
        sys.stdout.flush(), sys.stderr.flush(), ctypes.CDLL(None).fflush(None)
        os._exit(1)
for statement in sys.stdin:
    exec(statement)
path = os.path.abspath("repro.py")
exec(compile(open(path, encoding="utf-8").read(), path, "exec"), dict(__name__="__main__", __file__=path))
"""
# These make the device's context, and allocate nothing.
_OPEN_DEVICE = {"torch": "torch.cuda.synchronize()", "jax": "jax.devices()"}
_WAITING_FRAME = re.compile(r'^  File "<string>", line \d+,? in <module>\n(    .*\n)*', re.MULTILINE)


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

    def send(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # `finish` tells how it died
            os.write(self._process.stdin.fileno(), f"{line}\n".encode())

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


def with_written_files(outcome: Outcome, script: Script, folder: Path) -> Outcome:
    texts = {name: read_output(folder / name) for name in script.writes if (folder / name).is_file()}
    return replace(outcome, written={name: text for name, text in texts.items() if text})


class HeadStart:
    """A new interpreter that imports the framework before its one script is known. Most of a cold run is that."""

    def __init__(
        self, python: str, framework: str, scratch: Path, env: Mapping[str, str], script_env: Mapping[str, str]
    ) -> None:
        self._framework = framework
        self._script_env = dict(script_env)
        self._folder = Path(tempfile.mkdtemp(dir=scratch))
        argv = [python, "-c", _IMPORT_AND_WAIT.format(framework=framework)]
        self._process = _Process(argv, self._folder, self._folder / "output.log", {**env, **script_env})
        self.holds_device = False

    def open_device(self) -> None:
        """Returns at once."""
        if not self.holds_device and self._framework in _OPEN_DEVICE:
            self.holds_device = True
            self._process.send(_OPEN_DEVICE[self._framework])

    def suits(self, framework: str, script_env: Mapping[str, str]) -> bool:
        """The variables must be the same, since the import or the opening of the device may have read them."""
        return (framework, script_env) == (self._framework, self._script_env)

    def run(self, script: Script, timeout: float, memory: int, budget: Budget) -> Outcome:
        script.write_files(self._folder)
        (self._folder / "repro.py").write_text(script.source, encoding="utf-8")
        outcome = with_written_files(self._process.finish(timeout, memory, budget), script, self._folder)
        return replace(outcome, output=_WAITING_FRAME.sub("", outcome.output))

    def close(self) -> None:
        self._process.close()
