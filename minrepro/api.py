"""minrepro from Python."""

from __future__ import annotations

import os
import sys
import tempfile
import traceback
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle

from minrepro.capture.command import Caller, Command
from minrepro.commands.options import Options
from minrepro.commands.result import Result
from minrepro.commands.run import run_command
from minrepro.model.budget import Budget
from minrepro.model.errors import UsageError
from minrepro.model.progress import Progress
from minrepro.probe import trail
from minrepro.probe.protocol import Sources

_DRIVER = """\
import pickle, sys
sys.path[:0] = {path!r}
with open(sys.argv[1], "rb") as file:
    function, arguments = pickle.load(file)
function(*arguments)
"""


def _caller() -> Caller:
    """Describe the frames above the call of `minimize`, from which a slice of the user's code may have to start."""
    sources = trail.read_sources(Sources(texts={}, cells=[]))
    own = os.path.dirname(__file__) + os.sep  # in a checkout, our own modules look like a user's
    sources["texts"] = {name: text for name, text in sources["texts"].items() if not name.startswith(own)}
    return Caller(trail.describe(list(traceback.walk_stack(sys._getframe()))[::-1], sources), sources)


def minimize(fn: Callable[..., object], /, *args: object, **options: Any) -> Result:
    """Call `fn(*args)` in a fresh process, and reduce its failure to a minimal script.

    The options are those of `minrepro run`: `out`, `python`, `jobs`, `budget` (in seconds), `match`, `nan`,
    `compare`, `slow`, `hang` (in seconds), `sync`, `rerun`, `source`, `no_source`, `devices`, `fill_gpu` and `ray`.
    Raises `UsageError` on bad input.
    """
    chosen = Options.from_keywords(options)
    if not callable(fn):
        raise UsageError(f"minimize needs a function to call, and was given a {type(fn).__name__}.")
    python = chosen.local_python() or sys.executable
    try:
        payload = cloudpickle.dumps((fn, args))
    except Exception as error:
        raise UsageError(f"The function or its arguments cannot be sent to another process: {error}") from error
    with tempfile.TemporaryDirectory(prefix="minrepro-") as folder:
        driver, call = Path(folder, "minimize.py"), Path(folder, "call.pickle")
        path = [os.path.abspath(entry) for entry in sys.path] if python == sys.executable else [os.getcwd()]
        driver.write_text(_DRIVER.format(path=path), encoding="utf-8")
        call.write_bytes(payload)
        command = replace(Command.for_script(str(driver), [str(call)], python), caller=_caller())
        return run_command(command, chosen, Progress(), Budget(chosen.budget))
