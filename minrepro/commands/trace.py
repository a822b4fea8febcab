"""`minrepro trace`: record a failure in a file that can be sent."""

from __future__ import annotations

import contextlib
import itertools
import re
from dataclasses import replace
from pathlib import Path

from minrepro.capture.blame import find_blames, make_recording
from minrepro.capture.command import Command
from minrepro.capture.launch import launch
from minrepro.capture.notebook import as_script
from minrepro.commands.options import Options
from minrepro.commands.scratch import scratch_folder
from minrepro.frameworks.vetting import harmless_variables
from minrepro.model import archive
from minrepro.model.errors import UsageError
from minrepro.model.progress import Progress
from minrepro.model.recording import Recording
from minrepro.model.redaction import Redactor
from minrepro.model.threads import Threads

_QUOTED_SOURCE = re.compile(r'^\s+File ".*\n(?:\s{4}.*\n)*', re.MULTILINE)


def _shareable(recording: Recording, with_values: bool) -> Recording:
    failure = replace(recording.failure, message=_QUOTED_SOURCE.sub("", recording.failure.message))
    values = recording.values if with_values else {}
    return replace(
        recording, failure=failure, values=values, libraries=(), device_env={}, env=harmless_variables(recording.env)
    )


def _free_name(out: Path, rank: int | None) -> Path:
    stem = out.stem if rank is None else f"{out.stem}.rank{rank}"
    names = (out.with_name(f"{stem}{f'-{n}' if n > 1 else ''}{out.suffix}") for n in itertools.count(1))
    return next(name for name in names if not name.exists())


def trace(command: Command, out: Path, options: Options, with_values: bool, progress: Progress) -> int:
    """Run the command once, and return the command's own status, negative for a signal."""
    if out.exists():
        raise UsageError(f"{out} exists already. Name another file with --out.")
    if not out.parent.is_dir():
        raise UsageError(f"Cannot write {out}: there is no folder {out.parent}.")
    with scratch_folder() as scratch, contextlib.closing(Threads()) as threads:
        probe_options = options.for_probe()
        probe_options["values"] = with_values
        run = launch(as_script(command, scratch), scratch / "journal", probe_options, threads, progress.notice)
        recordings = [made for blame in find_blames(run, options.match) if (made := make_recording(blame, run))]
    # A worker's error is quoted by its parent, which makes the same recording a second time.
    for recording in {recording.rank: recording for recording in reversed(recordings)}.values():
        path = _free_name(out, recording.rank)
        try:
            archive.write(path, _shareable(recording, with_values), Redactor(command.argv).json)
            progress.notice(f"Recorded {recording.failure.title[:100]!r} in {path} ({path.stat().st_size:,} bytes).")
        except UsageError as error:  # the job's own status matters more than ours
            progress.notice(str(error))
    if not recordings:
        progress.notice("No framework op failed, so no recording was written.")
    return run.status
