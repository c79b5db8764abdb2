"""For tables of loops: in which setups each one runs, and the outcome of one that may be refused."""

import re

import pytest
import torch.distributed as dist

from tests import devices
from tests.reference import SETUPS, compare, run
from zeroshard import RankError, UnsupportedError

_TWO_RANKS = [setup for setup in SETUPS if setup.values[0]["ranks"] == 2]


def each_case(names, where=lambda setup: True):
    """Runs a test with each `case` in each `setup` that `where` accepts.

    `make test` takes one for each case, in turn: two of the highest stage, and then one of the others.
    """
    setups = [setup for setup in _TWO_RANKS if where(setup.values[0])]
    top = max(setup.values[0]["stage"] for setup in setups)
    highest = [setup for setup in setups if setup.values[0]["stage"] == top]
    cases = []
    for turn, name in enumerate(names):
        first = highest[turn % len(highest)]
        others = [setup for setup in setups if setup is not first]
        few = [first, others[(3 * turn + 1) % len(others)]]
        few = few if len(names) == 1 else [few[turn % 3 == 1]]
        cases += [
            pytest.param(name, *setup.values, id=f"{name}-{setup.id}", marks=[pytest.mark.full] * (setup not in few))
            for setup in setups
        ]
    return pytest.mark.parametrize(("case", "setup"), cases)


def right_or_refused(ranks, loop, setup, *args, naming, tolerance=2e-5, **settings):
    """Assert that the loop gives the reference's result, or ends on all ranks in a refusal that matches `naming`."""
    errors = run(ranks, _error_of, setup, loop, args, **settings)
    if not any(errors):
        compare(ranks, loop, setup, *args, tolerance=tolerance, **settings)
        return
    assert all(errors), f"Only some ranks heard of the refusal: {errors}"
    refusals = [text for refused, text in errors if refused]
    assert refusals and all(re.search(naming, text) for text in refusals), errors


def _error_of(job, loop, args):
    found = None
    try:
        loop(job, *args)
    except (UnsupportedError, RankError) as error:
        found = isinstance(error, UnsupportedError), str(error)
    dist.barrier(devices.host_group())
    return found
