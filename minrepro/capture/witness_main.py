"""The program of the witness. It starts with the signals of interest blocked, and runs without site-packages."""

import contextlib
import os
import signal
import sys


def _take_pending_signals() -> list[int]:
    pending = signal.sigpending()
    return [int(signal.sigwait([number])) for number in pending]


def main() -> None:
    guarded: list[int] = []
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            request, *pids = line.split()
            if request == "guard":
                guarded = [int(pid) for pid in pids]
            else:
                print(*_take_pending_signals(), flush=True)
    # minrepro kills the witness when the job has ended. So the end of the input means that minrepro was killed.
    for pid in guarded:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
