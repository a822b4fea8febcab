"""Reads the stacks of a traced process, and what they say that it is waiting for."""

from __future__ import annotations

import contextlib
import enum
import itertools
import linecache
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from minrepro.capture.process import DUMPED_FRAME, Process
from minrepro.probe import layout
from minrepro.probe.locations import PROBE, format_line

_ANSWER_S, _POLL_S = 2.0, 0.05
_LIBRARY = re.compile(r".*/(?:site|dist)-packages/|.*/lib(?:64)?/python3\.\d+t?/|(?=<frozen )")
_PREPARING = re.compile(
    r"^(torch/(_dynamo|_inductor|_functorch/_aot_autograd|utils/cpp_extension)|triton|jax/_src/(compiler|distributed))"
    r".* in \w*(compile|build|autotun|codegen|initialize|load)"
    r"|^torch/distributed/.* in (init_process_group|\w*rendezvous\w*)$"
)
_IN_FRAMEWORK = re.compile(r"(torch|jax|tensorflow)/")
_IN_LOCK = re.compile(r"(threading|queue)\.py|multiprocessing/|concurrent/futures/")
_LOCKING_LINE = re.compile(r"\.(acquire|wait)\(|^\s*with .*lock", re.IGNORECASE)


class Wait(enum.Enum):
    """What a thread that makes no progress is doing."""

    PREPARES = enum.auto()  # it compiles, or waits for the job's other processes to start
    IN_FRAMEWORK = enum.auto()
    FOR_THE_JOB = enum.auto()  # on a lock, a queue or a pipe, which only another part of the job can release
    MAY_END = enum.auto()  # anything else, such as a sleep, a download or plain work


@dataclass(frozen=True)
class Frame:
    """One line of a stack dump."""

    file: str
    line: int
    function: str

    @property
    def is_users(self) -> bool:
        return not _LIBRARY.match(self.file) and self.file != "<string>"  # multiprocessing starts its children so

    @property
    def location(self) -> str:
        library = _LIBRARY.match(self.file)
        return f"{self.file[library.end() :]}:{self.line}" if library else format_line((self.file, self.line)) or ""

    def __str__(self) -> str:
        return f"{self.location} in {self.function}"


Stack = Sequence[Frame]  # outermost first


def _stack(dump: str) -> Stack:
    frames = (Frame(file, int(line), name) for file, line, name in reversed(DUMPED_FRAME.findall(dump)))
    # The probe calls on from copies of the caller's frame.
    return [frame for frame, _ in itertools.groupby(frame for frame in frames if not frame.file.startswith(PROBE))]


def stacks_of(processes: Sequence[Process]) -> dict[int, list[Stack]]:
    """Return the stacks of each process that answers, by its id. The main thread's comes first."""
    files = {process.pid: path for process in processes if (path := process.folder / layout.STACKS).exists()}
    for pid, path in files.items():
        path.write_bytes(b"")
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, layout.STACK_SIGNAL)
    deadline = time.monotonic() + _ANSWER_S
    while time.monotonic() < deadline and not all(path.stat().st_size for path in files.values()):
        time.sleep(_POLL_S)
    time.sleep(_POLL_S)  # a dump is many small writes
    dumps = {pid: path.read_text(errors="replace").split("\n\n")[::-1] for pid, path in files.items()}
    return {pid: stacks for pid, threads in dumps.items() if (stacks := list(filter(None, map(_stack, threads))))}


def wait_of(stack: Stack) -> Wait:
    if any(_PREPARING.search(str(frame)) for frame in stack):
        return Wait.PREPARES
    innermost = stack[-1]
    if _IN_FRAMEWORK.match(innermost.location) and not innermost.is_users and "utils/data/" not in innermost.file:
        is_sleeping = "sleep(" in linecache.getline(innermost.file, innermost.line)
        return Wait.MAY_END if is_sleeping or "serialization" in innermost.file else Wait.IN_FRAMEWORK
    waiter = stack[-2] if innermost.location.startswith("selectors.py") and len(stack) > 1 else innermost
    is_locked = _IN_LOCK.match(waiter.location) or _LOCKING_LINE.search(linecache.getline(waiter.file, waiter.line))
    return Wait.FOR_THE_JOB if is_locked else Wait.MAY_END
