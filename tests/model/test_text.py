"""Files as users save them."""

import gzip

import pytest

from minrepro.model import archive
from minrepro.model.text import text_of

ERROR = "RuntimeError: cuDNN error: CUDNN_STATUS_NOT_SUPPORTED\n"
LOG = f"41%|████ | “café”\n{ERROR}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_unicode_is_read_exactly(encoding):
    assert text_of(LOG.encode(encoding)) == LOG


def test_a_broken_byte_spoils_only_itself():
    assert text_of(LOG.encode() + b"\xff\n") == f"{LOG}\ufffd\n"
    assert text_of(f"café\n{ERROR}".encode("cp1252")) == f"caf\ufffd\n{ERROR}"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le"])
def test_a_progress_bar_that_rubs_itself_out_is_text(encoding):
    bar = "\x1b[1m 1/9\x1b[0m [==>......] - ETA: 3s"
    log = (bar + "\b" * len(bar)) * 20 + ERROR
    assert text_of(log.encode(encoding)) == log


def test_a_packed_log_is_no_text():
    steps = "".join(f"step {step}\n" for step in range(100))
    assert text_of(gzip.compress((steps + LOG).encode(), mtime=0)) is None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_recording_is_read_among_other_characters(encoding, tmp_path):
    content = b"PK" + bytes(range(256))
    paste = "Voilà:\n" + archive.as_text(content).replace("\n", "\xa0\r\n")
    (tmp_path / "crash.txt").write_bytes(paste.encode(encoding))
    assert archive.content_of(tmp_path / "crash.txt") == content
