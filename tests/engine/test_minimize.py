"""What the engine believes, and what it does when a trial has misled it."""

import threading

import pytest
from fakes import FAILS, PASSES, Sizes, oracle_on, raising, size_in, wrapping

from minrepro.engine.find import Found, NotFound, find_failing
from minrepro.engine.minimize import minimize
from minrepro.model.budget import Budget
from minrepro.model.failure import Failure
from minrepro.model.guess import Guess
from minrepro.trials.outcome import Isolation, Outcome


class Clock(Budget):
    """A budget that runs out when a test says so."""

    def run_out(self):
        self._deadline = 0


def minimized(oracle, start=20, save=lambda size: None):
    return minimize(find_failing([Guess("all of it", start)], oracle), oracle, wrapping(), save)


def fresh_runs(oracle):
    return [script for script, isolation in oracle.trials.runner.ran if isolation is Isolation.COLD]


def test_a_sound_worker_costs_one_look_at_the_gate(threads):
    oracle, saved = oracle_on(lambda size, *_: size >= 7, threads), []
    result = minimized(oracle, save=saved.append)
    assert (result.case, result.delivered.holds, saved[-1]) == (7, True, 7)
    assert fresh_runs(oracle) == [result.delivered.script] * 3
    [count] = result.passes
    assert (count.name, count.trials, count.successes) == ("count_down", 14, 13)


def test_goes_back_when_warm_workers_mislead(threads):
    result = minimized(
        oracle_on(lambda size, isolation, _: size >= (2 if isolation is Isolation.WARM else 11), threads)
    )
    assert (result.case, result.delivered.holds) == (11, True)
    assert result.oracle.evidence.isolation is Isolation.FORK
    assert len(fresh_runs(result.oracle)) == 6  # of the case that did not hold, and of the result


def test_asks_fresh_processes_when_forks_mislead_too(threads):
    result = minimized(
        oracle_on(lambda size, isolation, _: size >= (11 if isolation is Isolation.COLD else 2), threads)
    )
    assert (result.case, result.delivered.holds) == (11, True)


def test_a_reliable_script_is_preferred_to_a_smaller_flaky_one(threads):
    result = minimized(oracle_on(lambda size, _, nth: size >= 12 or (size >= 3 and nth % 3 == 1), threads))
    assert (result.case, result.delivered.verified.rate) == (12, 1)


def test_a_failure_that_only_forks_show_is_not_verified(threads):
    oracle = oracle_on(lambda size, isolation, _: isolation is not Isolation.COLD, threads)
    result = minimized(oracle)
    assert (result.delivered.holds, result.delivered.verified.failed) == (False, 0)


@pytest.mark.parametrize("first_failing_run", [1, 3], ids=["lucky at first", "unlucky at first"])
def test_a_flaky_failure_is_reduced_by_repeating_trials(first_failing_run, threads):
    result = minimized(oracle_on(lambda size, _, nth: size >= 5 and nth % 4 == first_failing_run, threads))
    assert (result.case, result.delivered.holds) == (5, True)
    assert 0 < result.delivered.verified.rate < 1
    assert "may pass on some runs" in result.delivered.script.source


def test_a_crash_in_a_warm_worker_is_confirmed_in_forks(threads):
    def behave(size, isolation, _):
        return Outcome(-6, "Check failed: n < 9") if size >= 9 or isolation is Isolation.WARM else False

    oracle = oracle_on(behave, threads, failure=Failure("signal", "SIGABRT", "Check failed: n < 9"))
    assert minimized(oracle).case == 9
    assert len(fresh_runs(oracle)) == 3


def test_the_best_case_is_verified_after_the_budget_has_run_out(threads):
    budget = Clock()
    oracle = oracle_on(lambda *_: True, threads, budget)
    result = minimized(oracle, save=lambda size: size == 15 and budget.run_out())
    assert (result.case, result.stopped, result.delivered.holds) == (15, "budget", True)


def test_the_first_case_is_shipped_if_the_best_does_not_hold_in_time(threads):
    budget = Clock()
    oracle = oracle_on(lambda size, isolation, _: size == 20 or isolation is Isolation.WARM, threads, budget)
    result = minimized(oracle, save=lambda size: size == 15 and budget.run_out())
    assert (result.case, result.stopped, result.delivered.holds) == (20, "budget", True)


def test_the_first_case_is_verified_early_and_time_is_kept_for_the_last(threads):
    budget, verified_early, reserves = Budget(0.2), threading.Event(), []

    def behave(size, isolation, _):
        if isolation is Isolation.WARM:
            reserves.append(budget.reserve)
            return verified_early.wait(30)
        if isolation is Isolation.COLD and size == 20:
            verified_early.set()
        return True

    oracle = oracle_on(behave, threads, budget)
    budget.start()
    result = minimize(Found(Guess("all of it", 20), 0.0), oracle, wrapping(), lambda size: None)
    assert size_in(fresh_runs(oracle)[0]) == 20 and result.delivered.holds
    assert all(reserve > 0 for reserve in reserves) and budget.reserve == 0


def test_an_interruption_verifies_nothing(threads):
    budget = Budget()
    oracle = oracle_on(lambda *_: True, threads, budget)
    result = minimized(oracle, save=lambda size: size == 15 and budget.interrupt())
    assert (result.case, result.stopped, result.delivered, fresh_runs(oracle)) == (15, "interrupted", None, [])


def test_the_first_guess_that_fails_is_found_and_the_rest_are_named(threads):
    oracle = oracle_on(lambda size, *_: {1: raising("ValueError: no"), 3: FAILS}.get(size, False), threads)
    guesses = [Guess(f"guess {size}", size) for size in (1, 2, 3, 4)]
    assert find_failing(guesses, oracle).guess.program == 3
    tried = {"guess 1": raising("ValueError: no"), "guess 2": PASSES}
    assert find_failing(guesses[:2], oracle) == NotFound(tried, widest=PASSES)


def test_a_guess_is_repaired_until_it_reaches_the_failure(threads):
    class Repairable(Sizes):
        def repaired(self, case, outcome):
            return case - 1 if "in the way" in outcome.summary else None

    oracle = oracle_on(
        lambda size, *_: raising("OSError: in the way") if size > 6 else True, threads, subject=Repairable()
    )
    assert find_failing([Guess("all of it", 9)], oracle).guess.program == 6


def test_no_pass_hides_the_error_of_a_guess(threads):
    class Repairable(Sizes):
        def repaired(self, case, outcome):
            return 0 if case == 9 else None

    reworded = raising("TypeError: the same fault in new words")
    oracle = oracle_on(lambda size, *_: reworded if size > 1 else False, threads, subject=Repairable())
    guesses = [Guess("an op", 1), Guess("an op", 2), Guess("all of it", 9)]
    assert find_failing(guesses, oracle).tried == {
        "an op": PASSES,
        "an op (another guess)": reworded,
        "all of it": reworded,
        "all of it, less what could not run": PASSES,
    }


def test_a_fault_in_a_pass_costs_only_the_rest_of_the_reduction(threads):
    def halve_and_break(problem):
        problem.consider(problem.best // 2)
        raise KeyError("a bug")

    subject = Sizes()
    subject.passes = (halve_and_break,)
    result = minimized(oracle_on(lambda size, *_: size >= 7, threads, subject=subject))
    assert (result.case, result.delivered.holds) == (10, True)
