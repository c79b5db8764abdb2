from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from http import HTTPStatus
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import zeroshard
from tests.checkpoint.runs import same


def round_trip(path, extra):
    zeroshard.save(path, model := nn.Linear(1, 1), extra=extra)
    return zeroshard.load(path, model)


KEYS = st.none() | st.booleans() | st.integers() | st.text(st.characters()) | st.binary() | st.tuples(st.integers())
VALUES = st.recursive(
    KEYS | st.floats() | st.complex_numbers() | st.frozensets(KEYS) | st.sets(KEYS),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(KEYS | st.just("tensor"), inner),
    max_leaves=12,
)


def test_python_values_come_back_as_they_were(tmp_path):
    @settings(max_examples=50, derandomize=True, deadline=None, database=None)
    @given(VALUES)
    def check(extra):
        assert same(round_trip(tmp_path, extra), extra)

    check()


@pytest.mark.parametrize("blocking", [True, False])
def test_tensors_arrays_and_containers_come_back_as_they_were(tmp_path, blocking):
    dtypes = (torch.bool, torch.bfloat16, torch.complex128, torch.float8_e4m3fn, torch.int64)
    extra = [
        *(torch.arange(6).view(2, 3).to(dtype).T for dtype in dtypes),
        *(
            torch.tensor(2.5),
            torch.empty(0, 2),
            torch.ones(1).expand(3),
            torch.arange(9)[::4],
            torch.tensor([1j]).conj(),
        ),
        *(np.arange(6, dtype=">u2").reshape(2, 3).T, np.array(["a", "bc"]), np.empty((0, 2)), np.array(1.5)),
        *(np.float64(0.1), np.int32(3), np.bool_(True), np.random.default_rng(0).bit_generator.state),
        *(OrderedDict(b=1, a=2), Counter([3, 3]), deque([1], 4), range(2, 9, 3), Path("a/b")),
        *(torch.Size([2]), torch.float16, torch.device("cpu")),
    ]
    zeroshard.save(tmp_path, model := nn.Linear(1, 1), extra=extra, blocking=blocking)
    for back, value in zip(zeroshard.load(tmp_path, model), extra, strict=True):
        assert same(back, value), value


def test_subclasses_come_back_as_their_base(tmp_path):
    extra = [defaultdict(list, a=[1]), namedtuple("Pair", "a b")(1, 2), HTTPStatus.OK, nn.Parameter(torch.ones(1))]
    assert same(round_trip(tmp_path, extra), [{"a": [1]}, (1, 2), 200, torch.ones(1)])


@pytest.mark.parametrize(
    "make",
    [
        lambda o: lr_scheduler.OneCycleLR(o, 0.1, total_steps=9),
        lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1),
        lambda o: lr_scheduler.ReduceLROnPlateau(o),
        lambda o: lr_scheduler.SequentialLR(
            o, [lr_scheduler.LambdaLR(o, lambda _: 1), lr_scheduler.MultiStepLR(o, [3])], [2]
        ),
    ],
)
def test_a_schedulers_state_is_taken_as_it_comes(tmp_path, make):
    state = make(torch.optim.SGD(nn.Linear(1, 1).parameters(), momentum=0.9)).state_dict()
    assert same(round_trip(tmp_path, state), state)


def test_what_only_pickle_could_hold_is_refused_by_its_place(tmp_path):
    (cycle := []).append(cycle)
    for extra, message in [
        ({"a": [1, nn.ReLU()]}, r"extra\['a'\]\[1\] is a ReLU"),
        (np.array([{}]), "extra is a ndarray"),
        (torch.eye(2).to_sparse(), "extra is a Tensor"),
        (cycle, "nested more than 64 deep"),
    ]:
        with pytest.raises(zeroshard.CheckpointError, match=message):
            round_trip(tmp_path, extra)
    assert not list(tmp_path.iterdir())
