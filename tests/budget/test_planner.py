from dataclasses import replace

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from zeroshard import Config
from zeroshard._budget import planner
from zeroshard._budget.footprint import Habits, footprint_of
from zeroshard._budget.options import Options
from zeroshard._engine.state.policy import Policy, offloads
from zeroshard._plan import Entry, Kind
from zeroshard._plan.layout import cut_equally

QUICK = settings(derandomize=True, deadline=None, max_examples=25, database=None)
UNITS = st.lists(st.tuples(st.integers(1, 10**9), st.booleans()), min_size=1, max_size=6)
BYTES = st.lists(st.integers(0, 10**9), min_size=5, max_size=5).map(lambda values: np.array(values, float))


def layouts_of(units):
    kind = Kind(torch.bfloat16, torch.float32, torch.float32, True, "element")
    return [cut_equally("", replace(kind, trainable=trained), [Entry(("p",), (size,))], 4) for size, trained in units]


def options_for(layouts):
    return Options(Config(memory_budget=1, stage=3, memory={"step_on_device": True}), layouts, 3)


@QUICK
@given(UNITS)
def test_each_rung_is_a_setting_that_offloads_one_more_part(units):
    options = options_for(layouts := layouts_of(units))
    configs = [options.settings(options.frugal._replace(rung=rung)) for rung in range(len(options.ladder))]
    flags = [np.array(offloads(layouts, Policy.of(config))) for config in configs]
    trained = np.array([trained for _, trained in units])
    assert [int(each[:, 0].sum() + each[trained, 1].sum()) for each in flags] == list(
        range(len(units) + trained.sum() + 1)
    )


@QUICK
@given(UNITS, st.tuples(*[BYTES] * 5), st.floats(1, 20))
def test_the_choice_fits_is_no_slower_than_the_frugal_one_and_spares_nothing_given_room(units, measured, ratio):
    options = options_for(layouts := layouts_of(units))
    footprint, profile = footprint_of(layouts, 0, options, Habits()), planner.Profile(*measured)
    budget = ratio * planner.peak(footprint, profile, options.frugal)
    choice = planner.fastest(footprint, profile, budget)
    assert planner.peak(footprint, profile, choice) <= budget
    assert planner.cost(footprint, profile, choice) <= planner.cost(footprint, profile, options.frugal)
    roomy = planner.fastest(footprint, profile, 1e15)
    assert (roomy.rung, roomy.recomputed, roomy.offloaded, roomy.kept) == (0, 0, 0, len(units))
