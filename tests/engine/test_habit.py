"""Predicting the next units, in one process."""

from itertools import islice

from hypothesis import given, settings
from hypothesis import strategies as st

from zeroshard._engine.runtime.habit import Habit


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.sampled_from("abcd"), min_size=1, max_size=40))
def test_any_order_is_known_the_second_time_however_often_it_repeats_units(units):
    habit = Habit()
    for unit in units:
        habit.arrive(unit, True)
    habit.end()
    for unit, following in zip(units, [*units[1:], None], strict=True):
        assert not habit.arrive(unit, True)
        assert next(habit.ahead(), None) == following


def test_passes_without_gradients_have_an_order_of_their_own():
    habit = Habit()
    for units, recording in (("abcba", True), ("abc", False)):
        for unit in units:
            habit.arrive(unit, recording)
        habit.end()
    habit.arrive("a", True)
    assert "".join(islice(habit.ahead(), 9)) == "bcba"
