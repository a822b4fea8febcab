"""Which candidates are named ahead. A case is a number here, and a pass asks about smaller ones."""

import itertools

from minrepro.reduce.foresight import Asking, Foresight, PassStart
from minrepro.reduce.problem import Question, Reply
from minrepro.reduce.subject import Subject


class Numbers(Subject):
    render = staticmethod(repr)

    def __init__(self, *passes):
        self.passes = passes

    def size(self, case):
        return (case,)

    def for_rehearsal(self):
        return self


def halve(problem):
    while problem.consider(problem.best // 2):
        pass


def lower_by_one(problem):
    problem.consider(problem.best - 1)


def bisect(problem):
    passing = 0
    while problem.best - passing > 1:
        middle = (passing + problem.best) // 2
        if problem.first([middle], odds=0.5) is None:
            passing = middle


def ahead_of(candidate, subject, start, count, known=None, before=(), odds=None):
    best = before[-1].best if before else start
    asking = Asking(Question([candidate], odds=odds), [(0, candidate)], tuple(before), best)
    foresight = Foresight(PassStart(0, start, subject), (known or {}).get)
    return list(itertools.islice(foresight.likely_candidates(asking, 0), count))


def test_the_next_pass_is_asked_about_and_so_is_what_follows_a_success():
    assert set(ahead_of(50, Numbers(halve, lower_by_one), 100, count=4)) == {50, 99, 25}


def test_a_bisection_is_looked_ahead_level_by_level():
    named = ahead_of(32, Numbers(bisect), 64, count=7, odds=0.5)
    assert (set(named[1:3]), set(named[3:])) == ({16, 48}, {8, 24, 40, 56})


def test_answers_that_are_known_are_followed():
    known = {32: True, 16: False}
    assert ahead_of(32, Numbers(bisect), 64, count=1, known=known, odds=0.5) == [24]


def test_the_replies_so_far_are_given_again():
    before = [Reply((), 64), Reply((0,), 48)]
    assert set(ahead_of(40, Numbers(bisect), 64, count=3, before=before, odds=0.5)) == {40, 36, 44}


def test_without_a_rehearsal_only_the_question_itself_is_known():
    assert ahead_of(50, None, 100, count=9) == [50]
