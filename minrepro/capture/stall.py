"""Decides whether a job that makes no framework call has hung.

Silence alone shows nothing: the job may be starting, compiling or waiting for its data. So once it has been silent for
the whole time, it has hung only if its stacks have stood still, and no part of it waits for something that may come by
itself.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from minrepro.capture.process import Process
from minrepro.capture.ranks import is_a_rank, rank_of, ranks_of
from minrepro.capture.stacks import Stack, Wait, stacks_of, wait_of
from minrepro.model.ranks import Rank, conflict
from minrepro.probe import layout
from minrepro.trials.activity import Activity, family_of

_LOOK_INTERVAL_S = 0.5
_SILENT_BEFORE_CTRL_C_S = 3.0
_CONFIRMING_LOOKS = 4  # a loop may be on the same line twice by chance


@dataclass(frozen=True)
class Stall:
    """A job that has hung, as it stood before it was stopped."""

    seconds: float
    ranks: tuple[Rank, ...]
    process: Process  # one of them


def _heads(journal: Path) -> dict[Path, bytes]:
    """Return how much has been written to each ring."""
    heads = {}
    for path in (*journal.glob(f"process-*/{layout.RING}"), *journal.glob(f"process-*/{layout.COLLECTIVES}")):
        with path.open("rb") as file:
            heads[path] = file.read(layout.RING_HEADER_BYTES)
    return heads


def _is_inside_a_call(process: Process) -> bool:
    """A graph that runs for the first time may be compiling."""
    records = process.records
    running = [e for e in records.events.values() if not e.finished and e.serial not in records.left]
    is_kernel = (
        bool(running) and running[-1].serial == max(records.events) and not running[-1].call.target.endswith(".apply")
    )
    return is_kernel and (running[-1].graph is None or running[-1].successes > 0)


def _main_wait(process: Process, stacks: Mapping[int, Sequence[Stack]]) -> Wait:
    wait = wait_of(stacks[process.pid][0]) if process.pid in stacks else Wait.MAY_END
    is_inside = rank_of(process).waits_in is not None or _is_inside_a_call(process)
    return Wait.IN_FRAMEWORK if is_inside and wait is not Wait.PREPARES else wait


def _hopes(process: Process, stacks: Mapping[int, Sequence[Stack]], is_idle: bool) -> Iterator[Stack]:
    """Yield the stacks that may yet move this process on."""
    wait, own = _main_wait(process, stacks), stacks.get(process.pid, [()])
    # A wait for a GPU spins, and so does a kernel that never ends. But a graph may be compiled by native code alone.
    has_graphs = any(
        event.graph and not event.successes and not event.finished for event in process.records.events.values()
    )
    if wait in (Wait.PREPARES, Wait.MAY_END) or (not is_idle and (wait is Wait.FOR_THE_JOB or has_graphs)):
        yield own[0]
    elif wait is Wait.FOR_THE_JOB:
        helpers = (stack for member in family_of(process.pid) for stack in stacks.get(member.pid, ()))
        yield from (
            stack for stack in helpers if wait_of(stack) in (Wait.PREPARES, Wait.MAY_END) and not _only_listens(stack)
        )


def _only_listens(stack: Stack) -> bool:
    return "resource_tracker" in stack[-1].file or "forkserver" in stack[-1].file


class StallWatch:
    """Follows the job of process `pid`. Without a `limit` it speaks only when the user stops the job."""

    def __init__(self, journal: Path, pid: int, limit: float | None, notify: Callable[[str], None]) -> None:
        self._journal = journal
        self._pid = pid
        self._limit = limit
        self._notify = notify
        self._activity = Activity(pid)
        self._heads: dict[Path, bytes] = {}
        self._looked_at = self._silent_since = self._judged_at = time.monotonic()
        self._stuck_at: dict[int, Stack] | None = None  # the main threads' stacks at the last look, if that had no hope
        self._told: set[str] = set()
        self._was_stopped = False

    def _living(self) -> list[Process]:
        alive = {process.pid for process in family_of(self._pid)}
        return [process for process in Process.all_in(self._journal) if process.pid in alive]

    @staticmethod
    def _workers(processes: Sequence[Process]) -> list[Process]:
        """Return those that do the job's work, and not their launcher or their loaders' helpers."""
        if ranks := list(filter(is_a_rank, processes)):
            # A rank that has yet to make its first collective is a child of the same launcher.
            parents = {process.parent for process in ranks}
            return [p for p in processes if p in ranks or (p.parent in parents and p.description["frameworks"])]
        busy = [process for process in processes if (process.folder / layout.RING).exists()]
        return [process for process in busy if process.parent not in {other.pid for other in busy}]

    def _stands_still(self, workers: Sequence[Process], stacks: Mapping[int, Sequence[Stack]]) -> bool:
        """Return whether the job is stuck where it was stuck at the last look, and remember this one.

        One look cannot tell a wait inside a framework from plain work there, such as a long import. It may also fall
        between a helper's answer and the moment that wakes the job.
        """
        before = self._stuck_at
        has_hope = any(True for process in workers for _ in _hopes(process, stacks, is_idle=True))
        places = {process.pid: stacks[process.pid][0] for process in workers if process.pid in stacks}
        self._stuck_at = None if has_hope else places
        return before is not None and before == self._stuck_at

    def _judge(self, limit: float, is_idle: bool) -> Stall | None:
        living = self._living()
        workers, stacks = self._workers(living), stacks_of(living)
        stands_still = self._stands_still(workers, stacks)
        seconds = time.monotonic() - self._silent_since
        if seconds < limit:
            return None
        hope = next((stack for process in workers for stack in _hopes(process, stacks, is_idle)), None)
        further_looks = (self._stands_still(workers, stacks_of(living)) for _ in range(_CONFIRMING_LOOKS))
        if workers and stands_still and hope is None and all(further_looks) and _heads(self._journal) == self._heads:
            return Stall(seconds, ranks_of(workers, stacks), workers[0])
        place = next((frame.location for frame in reversed(hope or ()) if frame.is_users), None)
        if place is not None and is_idle and place not in self._told:
            self._told.add(place)
            self._notify(
                f"No framework call for {limit:g} s, but the job waits at {place} for something that may still come."
            )
        return None

    def poll(self) -> Stall | None:
        now, limit = time.monotonic(), self._limit
        if now < self._looked_at + _LOOK_INTERVAL_S:
            return None
        self._looked_at = now
        if (heads := _heads(self._journal)) != self._heads:
            self._heads, self._silent_since = heads, now
        if limit is None or not heads:
            return None
        idle_seconds = self._activity.idle_seconds() if now > self._silent_since else 0.0
        if now < max(self._silent_since, self._judged_at) + limit / 2:
            return None
        self._judged_at = now
        return self._judge(limit, is_idle=idle_seconds >= limit / 2)

    def when_stopped(self) -> Stall | None:
        """Return the stall that the user has stopped, on the first call. Only the collectives still show it."""
        if self._was_stopped:
            return None
        self._was_stopped, seconds = True, time.monotonic() - self._silent_since
        members = list(filter(is_a_rank, Process.all_in(self._journal)))
        if seconds < _SILENT_BEFORE_CTRL_C_S or not conflict(ranks_of(members)):
            return None
        alive = [process for process in members if process.is_alive]
        return Stall(seconds, ranks_of(members, stacks_of(alive)), members[0])
