"""Turns the bytes of a user's file into text."""

from __future__ import annotations

import chardet

# With a legacy code page on offer, one broken byte in UTF-8 would change every other character outside ASCII.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
_SAMPLE_BYTES = 1 << 16
# Colours and progress bars are full of bytes that chardet takes for signs of a binary file.
_TERMINAL_CONTROLS = b"\a\b\x0e\x0f\x1b"
_CONTROLS_AS_SPACES = bytes.maketrans(_TERMINAL_CONTROLS, b" " * len(_TERMINAL_CONTROLS))


def text_of(content: bytes | bytearray) -> str | None:
    """Return the text, or None if the content is binary. A byte that is not valid becomes U+FFFD."""
    sample = content[:_SAMPLE_BYTES].translate(_CONTROLS_AS_SPACES)
    encoding = chardet.detect(sample, include_encodings=_ENCODINGS, no_match_encoding="utf-8")["encoding"]
    if encoding is None:
        return None
    return content.decode(encoding, errors="replace")
