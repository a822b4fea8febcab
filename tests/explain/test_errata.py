"""Which engines are blocked for a slow convolution. cuDNN is not here, so its times are given."""

from minrepro.explain.below import errata
from minrepro.explain.pasted import Measured

PASSES = ("ConvFwd", "ConvBwdData", "ConvBwdFilter")


class Timed(errata._Search):
    """Each pass has engines 0, 1 and 2, of which the first that is not blocked runs."""

    def __init__(self, seconds):
        self._is_slow, self._needed = True, frozenset()
        self.seconds, self.tried = seconds, []

    def attempt(self, blocked):
        self.tried.append(blocked)
        used = frozenset(next((name, n) for n in range(3) if (name, n) not in blocked) for name in PASSES)
        seconds = sum(self.seconds.get(engine, 1) for engine in used)
        return errata._Attempt(blocked, used, Measured(seconds, [1.0], "float32", None))


def test_two_slow_engines_are_both_blocked():
    search = Timed({("ConvBwdData", 0): 20, ("ConvBwdFilter", 0): 30})
    assert search.best(search.attempt(frozenset())).blocked == {("ConvBwdData", 0), ("ConvBwdFilter", 0)}


def test_an_engine_whose_successor_is_slower_is_blocked_only_once():
    search = Timed({("ConvBwdData", 0): 100, ("ConvBwdData", 1): 500})
    assert search.best(search.attempt(frozenset())) is None
    assert sum(("ConvBwdData", 0) in blocked for blocked in search.tried) == 1
