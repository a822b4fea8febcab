"""The JSON form of the model's dataclasses. msgspec does the work, and is taught literals and arrays here."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from minrepro.model import literals
from minrepro.model.tensor import Data

T = TypeVar("T")


def _no_data(_: Any) -> Any:
    raise ValueError("arrays are not allowed here")


def encode(value: Any, store: Callable[[Data], str] = _no_data) -> Any:
    """Return `value` as dicts, sequences and scalars. `store` puts an array aside and names it."""
    return msgspec.to_builtins(value, enc_hook=lambda v: store(v) if isinstance(v, Data) else literals.to_json(v))


def decode(kind: type[T], data: Any, load: Callable[[str], Data] = _no_data) -> T:
    """Check `data` against `kind`, or raise ValueError. Unknown keys are ignored: a later release may add some."""

    def decode_custom(wanted: type, item: Any) -> Any:
        if wanted is Data:
            return item if isinstance(item, Data) else load(msgspec.convert(item, str))
        return literals.from_json(item)

    try:
        return msgspec.convert(data, kind, dec_hook=decode_custom)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
