"""The state of one reduction."""

from __future__ import annotations

import contextlib
import copy
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from minrepro.model.budget import Budget
from minrepro.model.program import Program
from minrepro.reduce.interfaces import Oracle, Rules
from minrepro.reduce.order import size_key
from minrepro.reduce.verdicts import Policy, Verdicts

Pass = Callable[["Problem"], None]

_MAX_REHEARSED_CALLS = 8  # a long program has candidates enough in each pass
_REHEARSED_PER_JOB = 4


class Problem:
    """Holds the best Program, and accepts a candidate only if it is smaller and still fails.

    Passes are written as if trials ran one by one. Candidates that are likely to be asked about next are started
    early, but answers are used in the order of asking, so the result does not depend on the number of jobs.
    """

    def __init__(
        self,
        program: Program,
        oracle: Oracle,
        rules: Rules | None = None,
        budget: Budget | None = None,
        policy: Policy | None = None,
        on_improve: Callable[[Program], None] = lambda _: None,
    ) -> None:
        self.rules = rules or Rules()
        self.history = [program]  # every Program that was accepted, to go back to
        self.coming_passes: Sequence[Pass] = ()  # the one that runs, and those after it
        self.boundaries: frozenset[tuple[str, int]] = frozenset()  # dials, at sizes below which nothing failed
        self._oracle = oracle
        self._verdicts = Verdicts(oracle, policy or Policy(), budget or Budget())
        self._on_improve = on_improve
        self._key = size_key(program, self.rules)
        self._observed_at = 1  # the length of the history when result shapes were last right
        self._rehearsed: deque[Program] = deque()
        self._has_more_to_rehearse = True

    def __enter__(self) -> Problem:
        return self

    def __exit__(self, *_: object) -> None:
        self._verdicts.close()

    @property
    def best(self) -> Program:
        return self.history[-1]

    def _smaller(self, candidates: Iterable[Program | None]) -> Iterator[tuple[int, Program]]:
        numbered = enumerate(candidates)
        return ((n, c) for n, c in numbered if c is not None and size_key(c, self.rules) < self._key)

    def _failing(
        self, candidates: Iterable[Program | None], then: Iterable[Program | None] = ()
    ) -> Iterator[tuple[int, Program]]:
        remaining = itertools.tee(self._smaller(candidates), 1)[0]
        hinted = itertools.tee(self._smaller(then), 1)[0]
        for position, candidate in remaining:
            ahead = (program for _, program in itertools.chain(copy.copy(remaining), copy.copy(hinted)))
            if self._verdicts.fails(candidate, itertools.chain(ahead, self._of_coming_passes())):
                yield position, candidate

    def _of_coming_passes(self) -> Iterator[Program]:
        # On two cores, a trial that turns out useless has slowed the one that mattered.
        if self._oracle.width <= 2 or len(self.best.calls) > _MAX_REHEARSED_CALLS:
            return
        if not self._rehearsed and self._has_more_to_rehearse:
            wanted = _REHEARSED_PER_JOB * self._oracle.width
            self._rehearsed.extend(_Rehearsal(self, wanted).candidates())
            self._has_more_to_rehearse = len(self._rehearsed) == wanted
        while self._rehearsed:
            yield self._rehearsed.popleft()

    def consider(self, candidate: Program | None) -> bool:
        return self.first([candidate]) is not None

    def first(self, candidates: Iterable[Program | None], then: Iterable[Program | None] = ()) -> int | None:
        """Accept the first candidate that is smaller and fails, and return its position. `then` may come next."""
        for position, candidate in self._failing(candidates, then):
            if self._verdicts.confirms(candidate):
                self._accept(candidate)
                return position
        return None

    def survey(self, candidates: Iterable[Program | None]) -> list[int]:
        """The positions of those that are smaller and fail. None is accepted, so all can run at once."""
        return [position for position, _ in self._failing(candidates)]

    def each(self, propose: Callable[[Program], Iterable[Program | None]]) -> None:
        """Walk through the proposals for the best Program. After a success, go on from the same position."""
        position = 0
        while (found := self.first(itertools.islice(propose(self.best), position, None))) is not None:
            position += found

    def _accept(self, candidate: Program) -> None:
        self.history.append(candidate)
        self._key = size_key(candidate, self.rules)
        self._rehearsed.clear()
        self._has_more_to_rehearse = True
        self._on_improve(candidate)

    def refresh(self) -> None:
        """Bring the shapes of results up to date, before one of them is made an input."""
        if self._observed_at != len(self.history):
            self.history[-1] = self._oracle.observed(self.best)
            self._observed_at = len(self.history)


class _Enough(Exception):
    pass


class _Rehearsal(Problem):
    """Runs the coming passes as if no candidate failed, to learn what they will ask. It starts no trial."""

    def __init__(self, real: Problem, wanted: int) -> None:
        vars(self).update(vars(real))
        self._wanted = wanted
        self._asked: list[Program] = []

    def _failing(
        self, candidates: Iterable[Program | None], then: Iterable[Program | None] = ()
    ) -> Iterator[tuple[int, Program]]:
        for _, candidate in self._smaller(candidates):
            if not self._verdicts.is_started(candidate):
                self._asked.append(candidate)
            if len(self._asked) == self._wanted:
                raise _Enough
        return iter(())

    def refresh(self) -> None:
        """That would take a trial."""

    def candidates(self) -> list[Program]:
        with contextlib.suppress(_Enough):
            for run_pass in self.coming_passes:
                run_pass(self)
        return self._asked
