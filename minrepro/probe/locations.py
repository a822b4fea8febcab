"""Telling the user's code from installed libraries."""

from __future__ import annotations

import functools
import os
import re
import sysconfig
from types import FrameType, TracebackType

PROBE = os.path.dirname(os.path.abspath(__file__))
_OWN = (sysconfig.get_paths()["stdlib"], PROBE)
_OF_INDUCTOR = re.compile(r"/[a-z2-7]{2}/c[a-z2-7]{51}\.py$")  # it names each file in its cache by a hash


def is_generated_by_inductor(filename: str) -> bool:
    return _OF_INDUCTOR.search(filename) is not None


@functools.lru_cache(maxsize=4096)
def installed_package(filename: str) -> str | None:
    """Return the library that a file belongs to, or that has generated it."""
    if is_generated_by_inductor(filename):
        return "torch"
    parts = filename.split(os.sep)
    for index in range(len(parts) - 2, -1, -1):
        if parts[index] in ("site-packages", "dist-packages"):
            return os.path.splitext(parts[index + 1])[0]
    return None


@functools.lru_cache(maxsize=4096)
def is_users(filename: str) -> bool:
    return filename == "<string>" or not (filename.startswith(("<", *_OWN)) or installed_package(filename))


def user_line(frame: FrameType | None) -> tuple[str, int] | None:
    while frame is not None:
        if is_users(frame.f_code.co_filename):
            return frame.f_code.co_filename, frame.f_lineno
        frame = frame.f_back
    return None


def frames_of(traceback: TracebackType | None) -> list[tuple[FrameType, int]]:
    frames = []
    while traceback is not None:
        frames.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    return frames


def format_line(line: tuple[str, int] | None) -> str | None:
    """Return the line relative to the working directory, or with a bare file name, which shows no home folder."""
    if line is None:
        return None
    try:
        relative = os.path.relpath(line[0])
    except OSError:
        relative = ".."
    return f"{os.path.basename(line[0]) if relative.startswith('..') else relative}:{line[1]}"
