"""The program of the witness. It starts with the signals of interest blocked, and runs without site-packages."""

import contextlib
import os
import signal
import sys


def _take_pending_signals() -> list[int]:
    pending = signal.sigpending()
    return [int(signal.sigwait([number])) for number in pending]


def _with_descendants(pids: list[int]) -> list[int]:
    children: dict[int, list[int]] = {}
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as file:
            parent = int(file.read().rpartition(b")")[2].split()[1])
            children.setdefault(parent, []).append(int(name))
    found = list(pids)
    for pid in found:
        found += children.pop(pid, [])
    return found


def main() -> None:
    guarded: list[int] = []
    guards_families = False
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin:
            request, *pids = line.split()
            if request in ("guard", "guard-families"):
                guarded = [int(pid) for pid in pids]
                guards_families = request == "guard-families"
            else:
                print(*_take_pending_signals(), flush=True)
    # minrepro kills the witness when the job has ended. So the end of the input means that minrepro was killed.
    for pid in _with_descendants(guarded) if guards_families else guarded:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)


if __name__ == "__main__":
    main()
