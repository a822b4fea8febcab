"""Finds a first case that shows the failure, among guesses that go from the smallest to the widest."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from minrepro.engine.oracle import Oracle
from minrepro.engine.overrun import on_heap_that_shows
from minrepro.model.errors import Stopped
from minrepro.model.guess import Guess
from minrepro.model.program import Program
from minrepro.reduce.subject import Subject
from minrepro.symptoms.overrun import as_overrun
from minrepro.trials.outcome import Isolation, Outcome

T = TypeVar("T")
_MAX_REPAIRS = 12
_LATE_ERROR_GUESSES = 3
_FLAKY_RUNS = 10


@dataclass(frozen=True)
class Found(Generic[T]):
    """A guess that has shown the failure."""

    guess: Guess[T]
    seconds: float  # of that trial
    is_flaky: bool = False


@dataclass(frozen=True)
class NotFound:
    """No guess showed the failure."""

    tried: dict[str, Outcome]  # how each ended, by its description
    spared_neighbours: bool = False  # some were not run, for the sake of others on the GPU
    widest: Outcome | None = None  # how the last guess ended, with nothing left out of it


def _distinct(guesses: Iterable[Guess[T]], oracle: Oracle[T]) -> Iterator[Guess[T]]:
    seen = set()
    for guess in guesses:
        fingerprint = oracle.subject.fingerprint(guess.program)
        if fingerprint not in seen:
            seen.add(fingerprint)
            yield guess


def _batches(guesses: Iterable[Guess[T]], first: int, width: int, subject: Subject[T]) -> Iterator[list[Guess[T]]]:
    """Yield the guesses that may run side by side: `first` of them, and then `width` at a time."""
    batch: list[Guess[T]] = []
    limit = first
    for guess in guesses:
        runs_alone = subject.is_large(guess.program) or subject.render(guess.program).runs_alone
        if batch and runs_alone:
            yield batch
            batch = []
        batch.append(guess)
        if runs_alone or len(batch) == limit:
            yield batch
            batch = []
            limit = width
    if batch:
        yield batch


def _try(guess: Guess[T], oracle: Oracle[T], is_over: threading.Event) -> tuple[Guess[T], Outcome, Outcome]:
    """Run a guess. What stops it before it reaches the failure is left out, and the rest is tried again.

    Return what ran last, how that ended, and how the guess had ended with nothing left out.
    """
    case = guess.program
    outcome = oracle.run(case, oracle.symptom.guess_isolation)
    outcome = unrepaired = on_heap_that_shows(oracle, case, outcome)
    for _ in range(_MAX_REPAIRS):
        if is_over.is_set() or oracle.shown(case, outcome):
            break
        repaired = oracle.subject.repaired(case, outcome)
        if repaired is None:
            break
        case = repaired
        outcome = oracle.run(case, Isolation.FORK)
    if case is not guess.program and not oracle.shown(case, outcome):
        guess = replace(guess, description=f"{guess.description}, less what could not run")
    return replace(guess, program=case), outcome, unrepaired


def _note_ending(tried: dict[str, Outcome], description: str, outcome: Outcome) -> None:
    """Keep how the first guess of each description ended, and an error that a pass would hide.

    Under another release of the framework, that error may be the failure itself, in new words.
    """
    first = tried.setdefault(description, outcome)
    if first.passed and outcome.failures:
        tried.setdefault(f"{description} (another guess)", outcome)


def _found(guess: Guess[T], oracle: Oracle[T], is_flaky: bool = False) -> Found[T]:
    """Set the time limit from a failing guess, and return it, cut down by the first shortcut that fails too."""
    seconds = oracle.calibrate(guess.program) or 0.0
    shorter = (case for case in oracle.subject.shortcuts(guess) if oracle.shows(case, Isolation.FORK))
    return Found(replace(guess, program=next(shorter, guess.program)), seconds, is_flaky)


def without_needless_variables(found: Found[Program], oracle: Oracle[Program]) -> Found[Program]:
    """Drop the environment variables of a case that fails without them.

    This is settled first, so that the processes of the gate can import beside the reduction. A crash that may depend
    on the heap keeps them for now, since one fork says little about it.
    """
    if as_overrun(oracle.symptom):
        return found
    bare = replace(found.guess.program, env={})
    with contextlib.suppress(Stopped):  # what has been found is still to be delivered
        if found.guess.program.env and not found.is_flaky and oracle.shows(bare, Isolation.FORK):
            return replace(found, guess=replace(found.guess, program=bare))
    return found


def find_failing(
    guesses: Iterable[Guess[T]],
    oracle: Oracle[T],
    is_needless: Callable[[], bool] = lambda: False,
    repeats: bool = True,
) -> Found[T] | NotFound:
    """Return the first guess that fails. `is_needless` is asked before each wider batch, and ends the search.

    With `repeats`, some guesses that have passed are run many times, in case the failure is flaky.
    """
    tried: dict[str, Outcome] = {}
    was_refused = False
    widest = None
    passing: dict[str, Guess[T]] = {}  # by the text that ran
    jobs = oracle.trials.runner.jobs
    is_over = threading.Event()
    # The first guess holds most failures, so it runs alone. A late error names the wrong op, and is seldom there.
    first_width = min(jobs, _LATE_ERROR_GUESSES) if oracle.symptom.failure.is_reported_late else 1
    with contextlib.ExitStack() as stack:
        stack.callback(is_over.set)  # the wider guesses of a batch may take long, and are not waited for
        for batch in _batches(_distinct(guesses, oracle), first_width, jobs, oracle.subject):
            started = [oracle.trials.threads.start(_try, guess, oracle, is_over) for guess in batch]
            for given, running in zip(batch, started):
                guess, outcome, unrepaired = running.result()
                if oracle.shown(guess.program, outcome):
                    is_over.set()
                    return _found(guess, oracle)
                _note_ending(tried, given.description, unrepaired)
                _note_ending(tried, guess.description, outcome)
                widest = unrepaired
                was_refused |= outcome.cut_off == "neighbours"
                if outcome.passed and outcome.seconds <= oracle.symptom.longest_repeated_seconds:
                    passing.setdefault(oracle.subject.render(guess.program).digest, guess)
            if is_needless():
                return NotFound(tried)
    repeated = min(oracle.symptom.repeated_guesses, oracle.subject.most_repeated_guesses) if repeats else 0
    for guess in itertools.islice(passing.values(), repeated):
        if oracle.failure_rate(guess.program, Isolation.FORK, _FLAKY_RUNS):
            return _found(guess, oracle, is_flaky=True)
    return NotFound(tried, was_refused, widest)
