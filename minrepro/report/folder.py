"""The output folder. Files are replaced atomically, so whatever is there at any moment is whole."""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import shutil
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

from minrepro.model import archive, codec
from minrepro.model.errors import UsageError
from minrepro.model.recording import Recording
from minrepro.model.redaction import Redactor
from minrepro.model.report import Report
from minrepro.model.script import Script
from minrepro.model.threads import Threads
from minrepro.probe.layout import SCRIPT_NAME
from minrepro.report.destination import Destination, check_writable
from minrepro.report.header import without_docstring
from minrepro.report.issue import issue_text

DEFAULT_PARENT = Path("minrepro-out")
SCRIPT, ISSUE, REPORT = SCRIPT_NAME, "issue.md", "report.json"
REPLY, CONTROL, RECORDING = "reply.md", "control.py", "recording.minrepro"
# Not for sharing: these may hold the run's values. They are removed when the reduction ends by itself.
_RESUME = ".resume"
RESUME_RECORDING, RESUME_BEST = f"{_RESUME}/recording.minrepro", f"{_RESUME}/best.minrepro"
RESUME_SOURCE = f"{_RESUME}/source.minrepro"


def _new_folder(label: str) -> Path:
    stem = f"{re.sub(r'[^A-Za-z0-9_-]+', '-', label)}-{time.strftime('%Y%m%d-%H%M%S')}"
    for number in itertools.count(1):
        path = DEFAULT_PARENT / (stem if number == 1 else f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path


def _advice(path: Path) -> str:
    resume = f" To go on with the run in it: minrepro reduce {path}" if (path / _RESUME).exists() else ""
    return f"Name a new folder with --out.{resume}"


class OutputFolder:
    """Writes the files of one result, and redacts all but the script, which was redacted before it ran."""

    def __init__(self, path: Path, made: list[Path], redactor: Redactor, notify: Callable[[str], None]) -> None:
        self.redactor = redactor
        self._destination = Destination(path, notify)
        self._made = made
        self._data_files: dict[str, str] = {}
        self._saving: Future[None] | None = None

    @property
    def path(self) -> Path:
        return self._destination.path

    @staticmethod
    def claim(requested: Path | None, label: str, redactor: Redactor, notify: Callable[[str], None]) -> OutputFolder:
        """Make or check the folder before the long run, so that one that cannot be used costs nothing."""
        top = requested or DEFAULT_PARENT
        made = [] if top.exists() else [top]
        try:
            top.mkdir(parents=True, exist_ok=True)
            path = requested or _new_folder(label)
            if any(path.iterdir()):
                raise UsageError(f"{path} is not empty. {_advice(path)}")
            check_writable(path)
        except OSError as error:
            raise UsageError(f"Cannot use {top} as the output folder: {error.strerror}.") from error
        return OutputFolder(path, made if requested else [path, *made], redactor, notify)

    def save_for_resuming(self, name: str, content: object, redacts: bool = True) -> None:
        def write_into(folder: Path) -> None:
            (folder / _RESUME).mkdir(mode=0o700, exist_ok=True)
            archive.write(folder / name, content, self.redactor.json if redacts else lambda data: data)

        self._destination.write(write_into, name)

    def save_recording(self, recording: Recording, threads: Threads) -> None:
        """Save beside the first trials. No other file is written before it, so a folder that has any can be resumed."""
        self._finish_saving()
        self._saving = threads.start(self.save_for_resuming, RESUME_RECORDING, recording)

    def _finish_saving(self) -> None:
        if self._saving is not None:
            self._saving.result()

    def write(self, name: str, text: str) -> None:
        self._write_as_is(name, self.redactor.output(text))

    def _write_as_is(self, name: str, text: str) -> None:
        def write_into(folder: Path) -> None:
            draft = folder / f".{name}.tmp"
            try:
                draft.write_bytes(text.encode(errors="replace"))
            except OSError:
                draft.unlink(missing_ok=True)
                raise
            draft.replace(folder / name)

        self._finish_saving()
        self._destination.write(write_into, name)

    def _remove(self, names: Iterable[str]) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self.path / name).unlink()

    def _write_script(self, script: Script) -> None:
        digests = {name: data.digest for name, data in script.files.items()}
        for name, data in script.files.items():
            if digests[name] != self._data_files.get(name):
                self._destination.write(replace(script, files={name: data}).write_files, name)
        self._write_as_is(SCRIPT, script.source)
        self._remove(self._data_files.keys() - digests.keys())
        self._data_files = digests

    def write_draft(self, script: Script) -> None:
        """Write the best script so far. What an earlier run said about another script is taken back first."""
        self._remove([REPORT, ISSUE, CONTROL])
        self._write_script(script)

    def write_control(self, script: Script) -> None:
        """Write the control as it ran. It reads the data files of the script."""
        self._write_as_is(CONTROL, script.source)

    def write_recording(self, recording: Recording) -> None:
        """Write a recording that is fit to be shared."""
        self._destination.write(lambda folder: archive.write(folder / RECORDING, recording, self.redactor.json))

    def write_result(self, report: Report, script: Script | None, recording: Recording | None) -> Report:
        """Write the three files, and return the report as written. The script comes from `engine.deliver`, as it is."""
        # Before anything escapes or clips the text, after which a secret would no longer be recognised.
        report = codec.decode(Report, self.redactor.json(codec.encode(report)))
        code = None
        if script is not None:
            code = without_docstring(script.source)
            lines = sum(bool(line.strip()) and not line.startswith("#") for line in code.splitlines())
            report = replace(report, reduced=replace(report.reduced, lines=lines))
            self._write_script(script)
        self._write_as_is(ISSUE, self.redactor.text(issue_text(report, code, recording)))  # it quotes the script
        self._write_as_is(REPORT, json.dumps(codec.encode(report), indent=2) + "\n")
        return report

    @property
    def resumable_path(self) -> Path | None:
        """Return the folder's path, if `minrepro reduce` could go on from it."""
        self._finish_saving()
        return self.path if any((self.path / name).exists() for name in (RESUME_RECORDING, RESUME_SOURCE)) else None

    def forget_how_to_resume(self) -> None:
        shutil.rmtree(self.path / _RESUME, ignore_errors=True)

    def close(self) -> None:
        """Take back the folders that we made, if nothing came of the run."""
        for path in self._made:
            with contextlib.suppress(OSError):
                path.rmdir()
