"""The time that a command may still take, and the way to stop it."""

from __future__ import annotations

import math
import time
from typing import Literal

from minrepro.model.errors import Stopped

StopReason = Literal["interrupted", "budget"]
_LOOK_S = 0.05


class Budget:
    """Says whether work must stop. Long waits poll `check`, so a signal handler only has to call `interrupt`."""

    def __init__(self, seconds: float = math.inf, parent: Budget | None = None) -> None:
        self.seconds = seconds
        self.reserve = 0.0  # seconds at the end that are kept for work which runs `untimed`
        self._parent = parent
        self._deadline = math.inf
        self._interrupted = False

    def start(self) -> None:
        self._deadline, self.reserve = time.monotonic() + self.seconds, 0.0

    def untimed(self) -> Budget:
        """Return a budget that has no deadline. It is interrupted with this one, and can be interrupted alone."""
        return Budget(parent=self)

    def interrupt(self) -> None:
        self._interrupted = True

    def give_way(self) -> None:
        """Stop the work if nobody waits for it yet. This is called before it would hold up other work."""

    def commit(self) -> None:
        """Say that the work has reached a point where it costs less to finish than to drop."""

    @property
    def is_interrupted(self) -> bool:
        return self._interrupted or (self._parent is not None and self._parent.is_interrupted)

    @property
    def stopped(self) -> StopReason | None:
        if self.is_interrupted:
            return "interrupted"
        return "budget" if time.monotonic() >= self._deadline - self.reserve else None

    @property
    def remaining(self) -> float:
        return max(self._deadline - time.monotonic(), 0)

    def check(self) -> None:
        if self.stopped:
            raise Stopped(self.stopped)

    def sleep(self, seconds: float) -> None:
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0:
            self.check()
            time.sleep(min(left, _LOOK_S))


class Revocable(Budget):
    """The budget of a trial that may turn out to be needless. Otherwise it ends when its parent does."""

    def __init__(self, parent: Budget) -> None:
        super().__init__(parent=parent)
        self._whole = parent
        self._is_revoked = self._is_committed = False
        self.is_awaited = False

    def give_way(self) -> None:
        if not self.is_awaited:
            raise Stopped("interrupted")

    def revoke(self) -> None:
        self._is_revoked = True

    def commit(self) -> None:
        self._is_committed = True

    @property
    def stopped(self) -> StopReason | None:
        return "interrupted" if self._is_revoked and not self._is_committed else self._whole.stopped
