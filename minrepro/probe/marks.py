"""What the probe knows about an error, kept where the script does not see it.

An error is never kept alive: its traceback holds tensors that a script which recovers expects to be freed. A built-in
error takes no weak reference, and an attribute would show in `vars(error)` and in its pickle. So the mark rides on the
error's own dictionary of attributes, which gains no entry, and is freed with it.
"""

from __future__ import annotations

import os
from typing import Any, Callable, Dict

_ATTRIBUTES = vars(BaseException)["__dict__"]  # its setter works on a frozen class too


class Mark:
    """The notes on one error."""

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.serial: int | None = None  # of the innermost call that raised it
        self.on_freed: Callable[[int], None] | None = None
        self.deferred: dict[str, Any] = {}  # what is looked at only if the error turns out to matter

    def __del__(self) -> None:
        try:
            if self.on_freed is not None and self.serial is not None and self.pid == os.getpid():
                self.on_freed(self.serial)
        except Exception:  # late in the shutdown even this module's names are gone
            pass


class _Attributes(Dict[str, Any]):
    __slots__ = ("mark",)
    mark: Mark

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return dict, (dict(self),)  # a copy or a pickle is a plain dictionary


def mark_of(error: BaseException) -> Mark | None:
    attributes = _ATTRIBUTES.__get__(error)
    return attributes.mark if isinstance(attributes, _Attributes) else None


def put_mark(error: BaseException, mark: Mark) -> Mark:
    attributes = _Attributes(_ATTRIBUTES.__get__(error))
    attributes.mark = mark
    _ATTRIBUTES.__set__(error, attributes)
    return mark


def marked(error: BaseException) -> Mark:
    """Return the error's mark, which is made if it has none."""
    return mark_of(error) or put_mark(error, Mark())


def is_from_a_call(error: BaseException) -> bool:
    """Return whether the journal has recorded this error as that of a framework call."""
    mark = mark_of(error)
    return mark is not None and mark.serial is not None


def take_deferred(error: BaseException, name: str) -> Any:
    """Return what was put aside under this name, or None. It is returned once."""
    mark = mark_of(error)
    return mark.deferred.pop(name, None) if mark is not None else None
