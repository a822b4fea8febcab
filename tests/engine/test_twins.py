"""A reduction stays on the bug that it began with."""

from fakes import Sizes, oracle_on, size_in, wrapping

from minrepro.engine.find import find_failing
from minrepro.engine.minimize import minimize
from minrepro.model.guess import Guess

ELSEWHERE = 1000  # added to a size, it stands for the same case on another back end


class WithTwin(Sizes):
    def twins(self, case):
        return {"elsewhere": lambda size: size + ELSEWHERE}


def minimized(fails_elsewhere, threads, subject=None):
    def behave(size, *_):
        return fails_elsewhere(size - ELSEWHERE) if size >= ELSEWHERE else size >= 2

    oracle = oracle_on(behave, threads, subject=subject or WithTwin())
    result = minimize(find_failing([Guess("all of it", 20)], oracle), oracle, wrapping(), lambda size: None)
    assert result.delivered.holds
    twins = [size_in(script) - ELSEWHERE for script, _ in oracle.trials.runner.ran if size_in(script) >= ELSEWHERE]
    return result.case, twins


def test_a_twin_that_does_not_object_costs_one_trial(threads):
    assert minimized(lambda size: False, threads) == (2, [2])


def test_nonsense_that_raises_the_same_text_is_given_up(threads):
    assert minimized(lambda size: size < 9, threads)[0] == 9


def test_a_twin_that_the_original_fails_too_has_no_vote(threads):
    assert minimized(lambda size: True, threads) == (2, [2, 20])


def test_a_twin_that_only_a_small_case_can_afford_overrules_another(threads):
    class AlsoOnTheCpu(WithTwin):
        def twins(self, case):
            return {"on the CPU": lambda size: 0, **super().twins(case)} if case < 10 else super().twins(case)

    assert minimized(lambda size: size < 9, threads, AlsoOnTheCpu())[0] == 2
