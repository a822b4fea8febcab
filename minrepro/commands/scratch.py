"""The temporary folder of one command."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from minrepro.model.errors import UsageError

_PREFIX = "minrepro-scratch-"
_NETWORK_FILE_SYSTEMS = ("nfs", "nfs4", "lustre", "gpfs", "beegfs", "cifs", "ceph", "wekafs")
_NEEDED_BYTES = 32 << 20
_SETTLING_S = 2.0  # between making a folder and locking it


def _is_remote(folder: Path) -> bool:
    """Return whether the innermost mount that holds the folder is a network file system."""
    holding = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    if not holding:
        return False
    innermost = max(holding, key=lambda mount: (len(mount.mountpoint), mount.fstype))
    return innermost.fstype in _NETWORK_FILE_SYSTEMS


def _local_disk() -> Path:
    """Return a place for temporary files, on a local disk if there is one.

    The journal is memory-mapped and written at every op, which a network file system makes slow.
    """
    usual = Path(tempfile.gettempdir())
    for place in (usual, Path("/tmp"), Path("/dev/shm")):
        if os.access(place, os.W_OK) and not _is_remote(place):
            return place
    return usual


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock a folder, or raise BlockingIOError if another process has.

    The lock goes with its holder, however that ends.
    """
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise
        except OSError:  # a file system without locks
            pass
        yield
    finally:
        os.close(descriptor)


def _sweep(parent: Path) -> None:
    """Remove what killed runs left behind."""
    for folder in parent.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            status = folder.lstat()
            is_ours = status.st_uid == os.getuid()
            has_settled = status.st_mtime < time.time() - _SETTLING_S
            if is_ours and has_settled and not _is_remote(folder):
                with locked(folder):
                    shutil.rmtree(folder)


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    parent = _local_disk()
    _sweep(parent)
    if shutil.disk_usage(parent).free < _NEEDED_BYTES:
        raise UsageError(f"The disk of {parent} is full. Free some space, or set TMPDIR to another disk.")
    with (
        tempfile.TemporaryDirectory(prefix=_PREFIX, dir=parent, ignore_cleanup_errors=True) as name,
        locked(Path(name)),
    ):
        yield Path(name)
