"""A signal handler of the script's runs wherever the main thread happens to be, in the probe's own code too."""

from __future__ import annotations

import sys
from types import FrameType

from .locations import PROBE, frames_of


def _is_handler(frame: FrameType) -> bool:
    """Return whether the frame was handed the frame that it interrupted, as only a signal handler is."""
    if frame.f_code.co_filename.startswith(PROBE):
        return False
    values = list(frame.f_locals.values())
    values += [item for value in values if type(value) is tuple for item in value[:3]]  # `*args`
    return any(isinstance(value, FrameType) and value is frame.f_back for value in values)


def pass_on_handlers_error() -> None:
    """Raise the current exception again if a signal handler raised it. It is meant for the script, and is no fault."""
    _, error, traceback = sys.exc_info()
    if error is not None and any(_is_handler(frame) for frame, _ in frames_of(traceback)):
        raise error
