"""Notices a job that has failed but does not exit, because an exit hook, a thread or a child keeps it alive."""

from __future__ import annotations

import time
from collections.abc import Sequence
from pathlib import Path

from minrepro.capture.process import Process
from minrepro.capture.ranks import is_a_rank
from minrepro.probe import layout
from minrepro.trials.activity import family_of

_USUAL_EXIT_S = 8.0  # an interpreter with a framework in it takes seconds to exit on a busy machine


def _is_long_ago(moment: float) -> bool:
    return time.time() > moment + _USUAL_EXIT_S


def _is_main(process: Process, living: Sequence[Process]) -> bool:
    """Return whether the job cannot succeed without this process: it is a rank, or all the others descend from it."""
    family = {member.pid for member in family_of(process.pid)}
    return is_a_rank(process) or all(other.pid in family for other in living)


def outlived_failure(journal: Path, pid: int) -> str | None:
    """Return in words how the job of process `pid` has failed, if it should have exited by now."""
    stop = journal / layout.STOP
    if stop.exists() and _is_long_ago(stop.stat().st_mtime):
        return "was told to stop"
    alive = {member.pid for member in family_of(pid)}
    living = [process for process in Process.all_in(journal) if process.pid in alive]
    for process in living:
        ending = process.ending
        if ending is None or ending["evidence"] != "uncaught" or not _is_long_ago(ending["time"]):
            continue
        error = ending["chain"][0]["type"]
        if error != "KeyboardInterrupt" and _is_main(process, living):
            return f"raised {error}"
    return None
