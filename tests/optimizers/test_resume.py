"""Any optimizer's state survives `state_dict()` and a checkpoint."""

import io

import pytest
import torch

import zeroshard
from tests.optimizers.packages import QUICK_PACKAGED
from tests.optimizers.runs import COARSE, HANDWRITTEN, each_optimizer, snapshot, start, train
from tests.reference import compare, full, run


def assert_same(actual, expected):
    """Dtypes may differ, since PyTorch's `load_state_dict` casts state to its parameter's."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_dtype=False)


def through_a_file(job, name):
    model, optimizer = start(job, name)
    train(job, model, optimizer, range(3))
    torch.save((model.state_dict(), optimizer.state_dict()), file := io.BytesIO())
    train(job, model, optimizer, range(3, 6))
    never_stopped = snapshot(model, optimizer)

    model, optimizer = start(job, name)
    weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    train(job, model, optimizer, range(3, 6))
    assert_same(snapshot(model, optimizer), never_stopped)
    return never_stopped


@each_optimizer(offset=1, every=3)
def test_loading_a_state_dict_equals_never_stopping(ranks, name, setup):
    compare(ranks, through_a_file, setup, name)


def saving(job, name, path):
    model, optimizer = start(job, name)
    train(job, model, optimizer, range(3), alike=True)
    zeroshard.save(path, model, optimizer)
    saved = snapshot(model, optimizer)
    train(job, model, optimizer, range(3, 6), alike=True)
    return saved, snapshot(model, optimizer)


def resuming(job, name, path):
    torch.manual_seed(1234)
    model, optimizer = start(job, name)
    zeroshard.load(path, model, optimizer)
    loaded = snapshot(model, optimizer)
    train(job, model, optimizer, range(3, 6), alike=True)
    return loaded, snapshot(model, optimizer)


@each_optimizer(offset=3, every=3)
def test_resuming_from_a_checkpoint_equals_never_stopping(ranks, name, setup, tmp_path):
    expected = run(ranks, saving, setup, name, tmp_path / "checkpoint")
    assert_same(run(ranks, resuming, setup, name, tmp_path / "checkpoint"), expected)


@each_optimizer(
    [name for name in HANDWRITTEN if name != "forwarding"] + ["bnb-adamw-8bit", "prodigy"], offset=2, every=3
)
def test_a_checkpoint_resumes_on_another_number_of_ranks_at_another_stage(ranks, name, setup, tmp_path):
    saved, never_stopped = run(ranks, saving, setup, name, tmp_path / "checkpoint")[0]
    other = {**setup, "ranks": 5 - setup["ranks"], "stage": setup["stage"] % 3 + 1}
    for loaded, resumed in run(ranks, resuming, other, name, tmp_path / "checkpoint"):
        assert_same(loaded, saved)
        if name in COARSE:  # the mean of three equal gradients may differ from them in the last bit
            torch.testing.assert_close(resumed["model"], never_stopped["model"], rtol=0, atol=3e-4)
        else:
            torch.testing.assert_close(resumed, never_stopped, rtol=2e-4, atol=2e-5)


def with_master_weights(job, name, late, path):
    """What `precision` gives when every rank steps all master weights is the measure."""
    torch.manual_seed(0)
    train(job, *(whole := start(job, name, optimizer_scope="model")), range(6))
    torch.manual_seed(0)
    train(job, *(first := start(job, name, late=late)), range(3))
    zeroshard.save(path, *first)
    zeroshard.load(path, *(second := start(job, name, late=late)))
    for each in (first, second):
        train(job, *each, range(3, 6))
    assert_same(snapshot(*second), snapshot(*first))
    torch.testing.assert_close(snapshot(*second), snapshot(*whole), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("name", "late", "stage", "device"),
    [
        ("lookahead", True, 3, "emu"),
        full("lamb-with-clip", False, 2, "emu"),
        full("bf16-momentum", False, 1, "cpu"),
        full("schedulefree-wrapper", False, 2, "cpu"),
        *(full(name, late, 3 - late, "cpu") for name in QUICK_PACKAGED for late in (False, True)),
    ],
)
def test_any_optimizer_trains_and_resumes_with_precision_and_offload(ranks, name, late, stage, device, tmp_path):
    memory = {"cpu_offloading": True} if device == "emu" else {"offload_dir": str(tmp_path / "offload")}
    setup = {"ranks": 2, "stage": stage, "device": device, "precision": "bf16", "memory": memory}
    run(ranks, with_master_weights, setup, name, late, tmp_path / "checkpoint")
