"""A small process beside the job, which tells a signal for the whole job from one for minrepro alone.

A signal does not say whom else it was sent to. The witness shares the job's process group and control group, and has
the job's words on its command line. So a terminal, a scheduler or `pkill` that reaches the job reaches the witness too,
and `kill` with minrepro's process id does not. It also ends the job if minrepro is killed.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence
from pathlib import Path

_PROGRAM = Path(__file__).with_name("witness_main.py")
_ANSWER_TIMEOUT_S = 2.0


class Witness:
    """Starts `witness_main.py`, and asks it questions."""

    def __init__(self, job_words: Sequence[str], signals: Collection[int]) -> None:
        # Neither path may hold the word "minrepro", or `pkill -f minrepro` would pass for a signal to the job.
        python = os.path.realpath(sys.executable)
        with _PROGRAM.open("rb") as program:
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)  # inherited, so no early signal can end it
            try:
                self._process = subprocess.Popen(
                    [python, "-I", "-S", f"/dev/fd/{program.fileno()}", *job_words],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    bufsize=0,
                    pass_fds=[program.fileno()],
                )
            finally:
                signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _say(self, line: str) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(f"{line}\n".encode())

    def guard(self, pids: Collection[int], with_descendants: bool) -> None:
        """Name the processes that are to be killed if minrepro is."""
        self._say(" ".join(["guard-families" if with_descendants else "guard", *map(str, pids)]))

    def new_signals(self) -> set[int]:
        """Return the signals that have reached the witness since the last call."""
        answers = self._process.stdout
        assert answers is not None
        self._say("signals")
        if not select.select([answers], [], [], _ANSWER_TIMEOUT_S)[0]:
            return set()
        return {int(number) for number in answers.read(4096).split()}

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
