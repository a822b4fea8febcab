"""Telling the user's code from installed libraries."""

from __future__ import annotations

import functools
import os
import re
import sys
import sysconfig
from pathlib import Path
from types import FrameType, TracebackType

PROBE = os.path.dirname(os.path.abspath(__file__))
_OWN = (sysconfig.get_paths()["stdlib"], PROBE)
_OF_AUTOGRAPH = "__autograph_generated_file"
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


def _main_file() -> str:
    return os.path.abspath(getattr(sys.modules.get("__main__"), "__file__", None) or "main")


def _is_inside(path: str, folder: str) -> bool:
    return (path + os.sep).startswith(folder.rstrip(os.sep) + os.sep)


def _repository_of(folder: str) -> str:
    return next((str(each) for each in (Path(folder), *Path(folder).parents) if (each / ".git").exists()), folder)


def search_path_of(filename: str) -> str | None:
    """Return the folder on PYTHONPATH through which a file was found, unless the script lies in that folder too."""
    folders = (os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each)
    holding = (each for each in folders if _is_inside(filename, each) and not _is_inside(_main_file(), each))
    return max(holding, key=len, default=None)


@functools.lru_cache(maxsize=4096)
def is_own(filename: str) -> bool:
    """Return whether a line of this file is one to show the user as theirs.

    A folder on PYTHONPATH holds a library if packages were installed into it, or if it lies outside their project.
    """
    folder = search_path_of(filename)
    if folder is None or not is_users(filename):
        return is_users(filename) and _OF_AUTOGRAPH not in filename
    projects = map(_repository_of, (os.path.abspath(""), os.path.dirname(_main_file())))
    return any(_is_inside(folder, project) for project in projects) and not any(Path(folder).glob("*.dist-info"))


def user_line(frame: FrameType | None) -> tuple[str, int] | None:
    while frame is not None:
        if is_own(frame.f_code.co_filename):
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
