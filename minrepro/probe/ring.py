"""A fixed-size log in a memory-mapped file. The kernel keeps what was written however the process dies."""

from __future__ import annotations

import mmap
import os
import struct
import threading

from .layout import RING_HEADER_BYTES

_HEAD = struct.Struct("<Q")


class Ring:
    """Writes lines, over the oldest once it is full. The header counts the bytes of the whole lines."""

    def __init__(self, path: str, capacity: int) -> None:
        size = RING_HEADER_BYTES + capacity
        with open(path, "w+b") as file:
            # A sparse file would turn a full disk into a SIGBUS in the user's script.
            os.posix_fallocate(file.fileno(), 0, size)
            self._memory = mmap.mmap(file.fileno(), size)
        self._capacity = capacity
        self._written = 0
        self._lock = threading.RLock()

    def write(self, line: bytes) -> None:
        size, capacity, memory = len(line), self._capacity, self._memory
        if size > capacity // 4:
            return
        with self._lock:
            start = RING_HEADER_BYTES + self._written % capacity
            room = RING_HEADER_BYTES + capacity - start
            if size <= room:
                memory[start : start + size] = line
            else:
                memory[start:] = line[:room]
                memory[RING_HEADER_BYTES : RING_HEADER_BYTES + size - room] = line[room:]
            self._written += size
            _HEAD.pack_into(memory, 0, self._written)

    def copy_to(self, path: str) -> None:
        with self._lock, open(path, "wb") as file:
            file.write(self._memory[: RING_HEADER_BYTES + self._written])


def read_lines(path: str) -> list[bytes]:
    """Return the whole lines still in a ring, oldest first. Its process may still be writing."""
    with open(path, "rb") as file:
        header, body = file.read(RING_HEADER_BYTES), file.read()
        header_after = os.pread(file.fileno(), RING_HEADER_BYTES, 0)
    if len(header) < RING_HEADER_BYTES:
        return []
    (written,), (written_after,) = _HEAD.unpack(header), _HEAD.unpack(header_after)
    head = written % len(body) if written > len(body) else 0
    lines = (body[head:] + body[:head])[:written]
    if written_after <= len(body):
        return lines.splitlines()
    # The oldest bytes are cut, and a line that the header does not count yet may lie over them.
    overwritten = written_after - max(written, len(body))
    return lines[overwritten:].splitlines()[2:]
