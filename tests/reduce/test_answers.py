"""Trials that were started ahead, and are no longer wanted."""

import threading
from collections import Counter

import pytest

from minrepro.model.budget import Budget, Revocable
from minrepro.model.errors import Stopped
from minrepro.reduce.answers import Answers


class SecondWaitsUntilStopped:
    width, patience, trial_count = 2, 0, 0

    def __init__(self):
        self.asked = Counter()
        self.second_began, self.second_ended = threading.Event(), threading.Event()

    def fails(self, case, budget):
        self.asked[case] += 1
        if case == "first":
            return self.second_began.wait(30)
        if self.asked[case] == 1:
            self.second_began.set()
            try:
                budget.sleep(30)
            finally:
                self.second_ended.set()
        return True


def test_a_revoked_trial_ends_and_is_run_again_if_it_is_asked_for(threads):
    judge = SecondWaitsUntilStopped()
    answers = Answers(judge, str, threads, Budget())
    assert answers.fails("first", ["second"])
    answers.revoke_running()
    assert judge.second_ended.wait(20)
    assert answers.fails("second", []) and judge.asked == {"first": 1, "second": 2}


def test_a_trial_in_a_warm_worker_ends_only_with_the_whole_budget():
    whole = Budget()
    budget = Revocable(whole)
    budget.commit()
    budget.revoke()
    budget.check()
    whole.interrupt()
    with pytest.raises(Stopped):
        budget.check()


class SecondNeedsTheWholeDevice:
    width, patience, trial_count = 2, 0, 0

    def __init__(self):
        self.ran = []
        self.second_was_tried = threading.Event()

    def fails(self, case, budget):
        if case == "first":
            return self.second_was_tried.wait(30)
        try:
            budget.give_way()
        finally:
            self.second_was_tried.set()
        self.ran.append(case)
        return True


def test_a_trial_that_would_hold_up_others_runs_only_once_it_is_asked_for(threads):
    judge = SecondNeedsTheWholeDevice()
    answers = Answers(judge, str, threads, Budget())
    assert answers.fails("first", ["second"]) and judge.ran == []
    assert answers.fails("second", []) and judge.ran == ["second"]
