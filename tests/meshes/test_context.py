"""PyTorch's context parallelism. Its ring attention has no kernel for CPUs, so this runs on the emulator alone."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor.experimental import context_parallel
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import zeroshard
from tests.meshes.layouts import adamw, mesh_of
from tests.meshes.test_training import rounds
from tests.reference import full

WIDTH, LENGTH = 8, 128


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return x + self.project(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


def trains(settings):
    mesh = mesh_of(dp=2, cp=2)
    torch.manual_seed(0)
    model = nn.Sequential(*(Attention() for _ in range(4))).to("emu")
    plain = copy.deepcopy(model)
    optimizers = adamw(model.parameters()), adamw(plain.parameters())
    zeroshard.shard(model, optimizers[0], mesh=mesh["dp", "cp"]._flatten(), units=Attention, **settings)
    for _ in range(4):
        before, whole = rounds(), torch.randn(2, LENGTH, WIDTH).to("emu")
        plain(whole).square().mean().backward()
        x = whole[mesh["dp"].get_local_rank(), None].clone()
        with (
            sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION),
            context_parallel(mesh["cp"], buffers=[x], buffer_seq_dims=[1]),
        ):
            assert x.shape == (1, LENGTH // 2, WIDTH)
            model(x).square().mean().backward()
        norms = [nn.utils.clip_grad_norm_(each.parameters(), 0.5) for each in (model, plain)]
        torch.testing.assert_close(*norms)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    steady = rounds() - before
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False, rtol=2e-4, atol=2e-5)
    return steady


@pytest.mark.parametrize(
    "settings",
    [
        {"stage": 3},
        full({"stage": 1}),
        full({"stage": 2, "memory": {"cpu_offloading": True}}),
        full({"stage": 3, "activation_checkpointing": True}),
    ],
    ids=str,
)
def test_it_trains_as_one_process_within_the_bound_on_rounds(ranks, settings):
    assert max(ranks(4, "emu").run(trains, settings)) <= 8
