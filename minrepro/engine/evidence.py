"""How much it takes to believe that a candidate fails."""

from __future__ import annotations

import math
from dataclasses import dataclass

from minrepro.trials.outcome import Isolation

_MISS_CHANCE = 0.03  # of passing over a candidate that is as flaky as the original
_MAX_RUNS = 40


@dataclass(frozen=True)
class Evidence:
    """The runs that a candidate must fail to be accepted.

    By default that is one trial in a warm worker. The engine asks for more once less has misled it.
    """

    isolation: Isolation = Isolation.WARM
    runs: int = 1  # a candidate fails if it does so in any of this many
    fork_runs: int = 0  # forks that it must then fail too, where a warm worker may be spoilt
    cold_runs: int = 0  # fresh processes that it must then fail too, where forks have proved misleading
    checks_twin: bool = False  # its twin must then pass, where a reduction has slid into another bug

    @staticmethod
    def for_flaky(rate: float) -> Evidence:
        """Return enough forks to see a failure that shows in this share of runs."""
        runs = math.ceil(math.log(_MISS_CHANCE) / math.log(1 - rate))
        return Evidence(Isolation.FORK, min(runs, _MAX_RUNS))
