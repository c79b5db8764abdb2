import pytest
import torch
from torch import nn

from tests import emulator
from tests.budget.runs import SETUP, assert_same_bits, trains
from tests.logs import warnings_logged
from tests.memory.measure import device_growth, drop_old_models
from tests.models import WIDTH, Block, Net, loss_of
from tests.reference import compare, full, run

OFFLOADED = {"activation_offloading": True}


@pytest.mark.parametrize(
    ("settings", "spared"),
    [
        ({"stage": 2}, {"memory": OFFLOADED}),
        full({"stage": 3}, {"memory": OFFLOADED, "recomputed_blocks": 4}),
        full({"stage": 3, "precision": "bf16"}, {"memory": {"activation_offloading": 0.5}}),
        full({"stage": 3, "reshard_after_forward": False}, {"memory": OFFLOADED}),
        full({"stage": 3}, {"kept_units": 3, "prefetch_units": 2}),
    ],
    ids=str,
)
def test_sparing_activations_changes_no_bit(ranks, settings, spared):
    assert_same_bits(run(ranks, trains, SETUP | settings, **spared), run(ranks, trains, SETUP | settings))


class Attention(nn.Module):
    """It saves several views of one tensor, a mask that all blocks share, and an input that comes by keyword."""

    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)

    def forward(self, mask, *, x):
        q, k, v = self.qkv(x).chunk(3, dim=-1)
        return x + ((q @ k.T) * mask).softmax(-1) @ v


class Attentive(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.blocks = nn.ModuleList(Attention() for _ in range(depth))

    def forward(self, x):
        mask = torch.ones(len(x), len(x), device=x.device).tril()
        for block in self.blocks:
            x = block(mask, x=x).tanh()
        return x


def goes_backward_twice(job):
    model, optimizer = job.prepare(Attentive(4))
    with torch.autocast("emu", torch.bfloat16):
        loss = model(job.data(40, 16)[5:11]).square().mean() + model(job.data(3, 16)).mean()
    job.backward(loss, retain_graph=True)
    job.backward(loss)
    optimizer.step()
    return model


@pytest.mark.parametrize("settings", [{"stage": 3}, full({"stage": 2, "activation_checkpointing": True})], ids=str)
def test_views_two_passes_and_a_retained_graph_give_the_references_gradients(ranks, settings):
    compare(ranks, goes_backward_twice, SETUP | {"optimizer": "sgd"}, memory=OFFLOADED, **settings)


def peak_at_depth(job, depth):
    with device_growth() as memory:
        model, optimizer = job.prepare(Attentive(depth), units=[Attention])
        for _ in range(2):
            model(job.data(128, 16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return memory.peak


@pytest.mark.parametrize("recomputed", [False, True])
def test_with_everything_offloaded_the_peak_does_not_grow_with_the_depth(ranks, recomputed):
    settings = {"stage": 3, "activation_checkpointing": recomputed, "memory": OFFLOADED | {"cpu_offloading": True}}
    assert run(ranks, peak_at_depth, SETUP, 14, **settings) == run(ranks, peak_at_depth, SETUP, 7, **settings)


def timed_pass(job):
    model, _ = job.prepare(Net(depth=8, width=64))
    batch = job.data(8, 64)
    model(batch).sum().backward()
    with emulator.set_rate("token_scale", 1e5), emulator.set_rate("copy_bandwidth", 5e11):
        torch.accelerator.synchronize()
        emulator.reset()
        start = emulator.clock()
        model(batch).sum().backward()
        waits = len(emulator.syncs())
        torch.accelerator.synchronize()
        return emulator.clock() - start, waits, emulator.counters()["bytes_to_host"]


def test_the_copies_run_beside_the_kernels_and_leave_the_weights_alone(ranks):
    ((kept, *_), _), ((offloaded, waits, sent), _) = (
        run(ranks, timed_pass, SETUP, memory={"activation_offloading": switch}) for switch in (False, True)
    )
    assert offloaded < 1.05 * kept and not waits
    assert sent == 8 * 4 * 7 * (64 + 2 + 64 + 127)  # what seven blocks save. The loop holds the batch anyway


class Overwrites(Block):
    def forward(self, x):
        return super().forward(x).exp().mul_(2)


def overwrites_a_saved_tensor(job):
    model = Net()
    model.blocks[0] = Overwrites()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss_of(job.prepare(model)[0], job).backward()
    del model
    drop_old_models()  # while activations are on their way back, which must not race with what follows
    torch.ones(4, WIDTH, device="emu")


def test_a_write_to_an_offloaded_tensor_is_still_an_error(ranks):
    run(ranks, overwrites_a_saved_tensor, SETUP | {"ranks": 1}, memory=OFFLOADED)


def warnings_of(job):
    with warnings_logged() as lines:
        loss_of(job.prepare(Net())[0], job).backward()
    return lines


def test_settings_that_cannot_apply_say_so(ranks):
    lines, _ = run(ranks, warnings_of, {"ranks": 2}, kept_units=2, memory=OFFLOADED | {"step_on_device": True})
    assert [line.split()[0] for line in lines] == [
        "memory.activation_offloading",
        "memory.step_on_device",
        "kept_units",
    ]
