"""The `.minrepro` file: a zip of one JSON document and raw arrays. It may come from a stranger, so it is only data.

Members are read into memory by the names that the format gives them. Nothing is unpacked, and nothing is unpickled.
"""

from __future__ import annotations

import base64
import binascii
import contextlib
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from minrepro.model import codec
from minrepro.model.errors import UsageError
from minrepro.model.migration import migrated
from minrepro.model.tensor import Data
from minrepro.model.text import text_of

T = TypeVar("T")
FORMAT_VERSION = 1
MAX_JSON_BYTES = 256 << 20
MAX_ARRAY_BYTES = 4 << 30  # all arrays together; also bounds the file
MAX_NESTING = 200
TEXT_BEGIN, _TEXT_END = "-----BEGIN MINREPRO RECORDING-----", "-----END MINREPRO RECORDING-----"
_ZIP_START = b"PK"
_DOCUMENT = "recording.json"
_DTYPES = re.compile(r"bool|u?int(8|16|32|64)|float(16|32|64)|complex(64|128)")


def write(path: Path, content: object, clean: Callable[[Any], Any] = lambda data: data, is_text: bool = False) -> None:
    """Write the file atomically. `clean` sees the JSON before it is written."""
    arrays: list[Data] = []

    def store(data: Data) -> str:
        arrays.append(data)
        return str(len(arrays) - 1)

    encoded = clean(codec.encode(content, store))
    forms = [{"dtype": data.array.dtype.name, "shape": data.array.shape} for data in arrays]
    document = {"format_version": FORMAT_VERSION, "arrays": forms, "content": encoded}
    draft = path.with_name(f".{path.name}.tmp")
    try:
        with zipfile.ZipFile(draft, "w") as file:
            file.writestr(_DOCUMENT, json.dumps(document, separators=(",", ":")), zipfile.ZIP_DEFLATED, 3)
            for number, data in enumerate(arrays):
                file.writestr(f"arrays/{number}", data.array.tobytes())
        if is_text:
            draft.write_text(as_text(draft.read_bytes()))
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise


def as_text(content: bytes) -> str:
    """Return the file in a form that an issue or a gist can hold."""
    return f"{TEXT_BEGIN}\n{base64.encodebytes(content).decode()}{_TEXT_END}\n"


def _is_zip(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_ZIP_START)) == _ZIP_START


def content_of(path: Path) -> bytes:
    """Return the zip, from either form. Decoding skips the white space and the quotation marks of a paste."""
    content = path.read_bytes()
    if content.startswith(_ZIP_START):
        return content
    text = text_of(content)
    if text is None:
        raise zipfile.BadZipFile("it is neither a zip nor text")
    _, begin, rest = text.partition(TEXT_BEGIN)
    body, end, _ = rest.partition(_TEXT_END)
    if begin and not end:
        raise UsageError(f"{path} was cut off: the line {_TEXT_END} is missing.")
    return base64.b64decode(body.encode())


def _check_nesting(data: Any) -> None:
    level = [data]
    for _ in range(MAX_NESTING):
        containers = (item.values() if isinstance(item, dict) else item for item in level)
        level = [item for container in containers for item in container if isinstance(item, dict | list)]
    if level:
        raise ValueError(f"it is nested more than {MAX_NESTING} deep")


def _read(file: zipfile.ZipFile, kind: type[T], path: Path) -> T:
    if file.getinfo(_DOCUMENT).file_size > MAX_JSON_BYTES:
        raise ValueError(f"its JSON unpacks to more than {MAX_JSON_BYTES >> 20} MiB")
    if sum(member.file_size for member in file.infolist()) > MAX_ARRAY_BYTES:
        raise ValueError(f"it unpacks to more than {MAX_ARRAY_BYTES >> 30} GiB")
    document = json.loads(file.read(_DOCUMENT))
    if document["format_version"] != FORMAT_VERSION:
        version = str(document["format_version"])[:20]
        raise UsageError(f"{path} has format version {version}, and this minrepro reads {FORMAT_VERSION}. Upgrade it.")
    _check_nesting(document)
    loaded: dict[int, Data] = {}

    def load(name: str) -> Data:
        number = int(name)
        if number not in loaded:
            form, raw = document["arrays"][number], file.read(f"arrays/{number}")
            if (
                not _DTYPES.fullmatch(form["dtype"])
                or len(raw) != math.prod(form["shape"]) * np.dtype(form["dtype"]).itemsize
            ):
                raise ValueError(f"array {number} does not match its description")
            loaded[number] = Data(np.frombuffer(raw, form["dtype"]).reshape(form["shape"]))
        return loaded[number]

    return codec.decode(kind, migrated(kind, document["content"]), load)


def read(path: Path, kind: type[T]) -> T:
    try:
        with zipfile.ZipFile(path if _is_zip(path) else io.BytesIO(content_of(path))) as file:
            return _read(file, kind, path)
    except (zipfile.BadZipFile, EOFError, zlib.error, binascii.Error) as error:
        raise UsageError(f"{path} is not a recording, or was cut off. For a log, use `minrepro from-log`.") from error
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, RuntimeError, OverflowError) as error:
        raise UsageError(f"{path} is not a valid recording: {str(error)[:200]}") from error
