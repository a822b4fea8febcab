"""Which error or warning a log is about."""

from __future__ import annotations

import re

from minrepro.logs.paste import Paste
from minrepro.model.failure import Failure
from minrepro.model.messages import fatal_line, headline, without_log_prefix

_EXCEPTION = re.compile(
    r'[\s"]{0,12}(?:E {1,9})?(?:\w{1,40}\.){0,8}((?:[A-Z]\w{0,60})?(?:Error|Exception))'
    r"(?: \(see above for traceback\))?:(?: |$)"
)
_ON_TOPIC = re.compile(r"cudnn|conv(?!er)|cuda|engine|algorithm|dnn library", re.IGNORECASE)
_ABORT = re.compile(r"Check failed|^F\d{4} |: F \S{1,200}:\d+\]")
_WARNING = re.compile(r"\[?[WE]\d{3,4} |[\d-]{10} [\d:.]{8,20}: [WE] |.{0,300}?\w{0,20}Warning: (?!CUDNN_STATUS)")
_ABOUT_CONVOLUTION = re.compile(r"conv(?!er)|algorithm|plan failed", re.IGNORECASE)
_CONSTANT_START = re.compile(r"[A-Za-z][A-Za-z_ ,'-]{11,120}")
_MESSAGE_LINES = 300
_MAX_CANDIDATES = 200


def _exceptions(paste: Paste) -> list[Failure]:
    """Return the exceptions of the log, the last first."""
    lines = paste.lines
    starts = {line: found for line in paste.distinct_lines if (found := _EXCEPTION.match(line))}
    places = [index for index, line in enumerate(lines) if line in starts][-_MAX_CANDIDATES:]
    failures = []
    for index in reversed(places):
        start = starts[lines[index]]
        message = "\n".join([lines[index][start.end() :], *lines[index + 1 : index + _MESSAGE_LINES]])
        failures.append(Failure("exception", start[1], headline(message)))
    return failures


def _signal(paste: Paste) -> Failure | None:
    if line := next((line for line in paste.distinct_lines if _ABORT.search(line)), None):
        return Failure("signal", "SIGABRT", headline(fatal_line(line)))
    return Failure("signal", "SIGSEGV", "") if "Segmentationfault" in paste.packed else None


def _warning(paste: Paste) -> Failure | None:
    """Its pattern is the words that it starts with, before any size or name."""
    for line in paste.distinct_lines:
        if _ABOUT_CONVOLUTION.search(line) and _WARNING.match(line):
            message = without_log_prefix(line).split("Warning: ", 1)[-1]
            if _ABOUT_CONVOLUTION.search(message) and (words := _CONSTANT_START.match(message)):
                return Failure("match", "", headline(message), pattern=re.escape(words[0].strip()))
    return None


def find_failure(paste: Paste) -> Failure | None:
    """A launcher's own exception follows the one that matters, so one about the GPU is preferred."""
    exceptions = _exceptions(paste)
    on_topic = next((failure for failure in exceptions if _ON_TOPIC.search(failure.message)), None)
    return on_topic or _signal(paste) or _warning(paste) or next(iter(exceptions), None)
