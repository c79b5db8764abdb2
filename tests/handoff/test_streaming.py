"""`stream_weights`, against `state_dict()`."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from tests.handoff.test_generation import EMU, in_use, peak_of
from tests.models import Net, TiedNet, train
from tests.reference import SETUPS, full, run, sampled


class Assorted(Net):
    """With a tie, buffers, an empty and a frozen integer parameter, extra state, and a hook that changes names."""

    def __init__(self):
        super().__init__()
        self.tied, self.statistics = TiedNet(), nn.BatchNorm1d(3)
        self.empty, self.codes = nn.Parameter(torch.empty(0, 2)), nn.Parameter(torch.arange(5), requires_grad=False)
        self.register_buffer("scratch", torch.ones(2), persistent=False)
        self.register_state_dict_post_hook(_rename)

    def get_extra_state(self):
        return {"note": 1}


def _rename(module, state, prefix, metadata):
    state[prefix + "renamed"] = state.pop(prefix + "stem.weight")


def streamed(job, readers, dtype):
    model, optimizer = job.prepare(Assorted())
    train(job, model, optimizer, 2)
    with torch.no_grad():
        model.head.bias[1] = 0.25
    state = {name: value.clone() if torch.is_tensor(value) else value for name, value in model.state_dict().items()}
    for _ in range(2 * (job.rank in readers)):
        entries = []
        for name, value in zeroshard.stream_weights(model, dtype):
            entries.append(name)
            if name == "_extra_state":
                assert value == state[name]
                continue
            expected = state[name].to(dtype) if dtype and value.is_floating_point() else state[name]
            assert type(value) is torch.Tensor and value.device == job.device and not value.requires_grad
            torch.testing.assert_close(value.cpu(), expected, rtol=0, atol=0)
            value.zero_()  # it is a copy, so the second round finds the same
        assert entries == list(state)
    dist.barrier()
    train(job, model, optimizer, 1)


@sampled(SETUPS, readers=[(0, 1, 2), (1,)])
def test_it_yields_the_state_dict_to_all_ranks_or_to_one(ranks, setup, readers):
    run(ranks, streamed, setup, readers, None)


@sampled(SETUPS, count=1, dtype=[None, torch.bfloat16, torch.float16])
def test_under_precision_it_yields_the_master_weights_in_any_dtype(ranks, setup, dtype):
    run(ranks, streamed, setup, (0,), dtype, precision="bf16")


def extra_memory(job, readers):
    model, _ = job.prepare(Net(8, 128))
    dist.barrier()  # the first may leave a tensor of its own behind
    before, unit = in_use(), sum(p.numel() for p in model.blocks[0].parameters()) * 4
    if job.rank in readers:
        peak, _ = peak_of(lambda: [name for name, _ in zeroshard.stream_weights(model)])
        assert unit / 4 < peak <= unit
    dist.barrier()
    assert in_use() == before


@pytest.mark.parametrize("readers", [(0, 1), (0,)], ids=["all_ranks", "one_alone"])
@pytest.mark.parametrize(
    "settings", [{}, full({"precision": "bf16"}), full({"stage": 1, "precision": "bf16"})], ids=str
)
def test_it_takes_no_more_memory_than_a_unit(ranks, readers, settings):
    run(ranks, extra_memory, EMU, readers, **settings)


def without_values(job):
    with torch.device("meta"):
        model = Net()
    job.shard(model, device=job.device)
    for call in (zeroshard.stream_weights, zeroshard.sleep):
        with pytest.raises(zeroshard.ZeroShardError, match="meta device"):
            call(model)


def test_a_model_that_has_no_values_yet_is_refused(ranks):
    run(ranks, without_values, {"ranks": 2, "stage": 3})


def test_mistakes_are_named_at_the_call():
    with pytest.raises(zeroshard.ConfigError, match="has not been through shard"):
        zeroshard.stream_weights(Net())
    with pytest.raises(zeroshard.ConfigError, match="floating-point"):
        zeroshard.stream_weights(Net(), "bf16")
