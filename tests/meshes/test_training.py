"""Each layout gives the numbers of one unsharded process."""

import copy
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

import zeroshard
from tests import devices
from tests.meshes.layouts import Pair, batch, lay_out, mesh_of, rank_in, whole
from tests.reference import full, sampled
from zeroshard._engine.attach import contexts

SETUPS = [{"stage": stage, "device": device} for stage in (1, 2, 3) for device in ("cpu", "emu")]
SETUPS.append({"stage": 3, "transport": "network", "device": "cpu"})
LAYOUTS = ["tensor", "sequence", "experts", "uneven-experts", "wide-experts", "experts+replicas", "replicas"]
FEATURES = {
    "precision": {"precision": "bf16"},
    "offload": {"memory": {"cpu_offloading": True}},
    "recomputation": {"activation_checkpointing": True},
    "kept": {"reshard_after_forward": False},
}


def run(ranks, setup, function, *args, size=4, **more):
    settings = {**setup, **more}
    return ranks(size, settings.pop("device")).run(function, settings, *args)


def trains(settings, layout):
    pair = Pair(layout, settings)
    pair.train()
    pair.check()


@sampled(SETUPS, count=1, layout=LAYOUTS)
def test_a_layout_trains_as_one_process(ranks, layout, setup):
    run(ranks, setup, trains, layout)


@sampled(SETUPS, count=1, layout=["sequence", "experts"], feature=list(FEATURES))
def test_features_compose_with_it(ranks, layout, feature, setup):
    run(ranks, setup, trains, layout, **FEATURES[feature])


@pytest.mark.parametrize(
    ("layout", "stage", "device"),
    [
        full("experts+tensor", 3, "cpu"),
        full("experts+tensor", 2, "emu"),
        full("tensor+replicas", 3, "emu"),
        full("experts", 1, "cpu"),
    ],
)
def test_eight_ranks(ranks, layout, stage, device):
    run(ranks, {"stage": stage, "device": device}, trains, layout, size=8)


def scales_its_loss(settings, layout):
    pair, scaler = Pair(layout, settings), torch.amp.GradScaler(devices.current().type, init_scale=16.0)
    split = next(p for p in pair.model.parameters() if isinstance(p, DTensor))
    for step in range(3):
        overflows = step == 1 and dist.get_rank() == 3  # in one rank's box alone
        hook = split.register_hook(lambda gradient, factor=math.inf if overflows else 1: gradient * factor)
        pair.backward(step, scaler.scale)
        hook.remove()
        scaler.step(pair.optimizer)
        scaler.update()
        if step != 1:
            pair.plain_optimizer.step()
        pair.optimizer.zero_grad(set_to_none=False)
        pair.plain_optimizer.zero_grad()
    assert scaler.get_scale() == 8
    pair.check()


@sampled(SETUPS, count=1, layout=["tensor", "experts"])
def test_an_overflow_on_one_rank_skips_the_step_on_all(ranks, layout, setup):
    run(ranks, setup, scales_its_loss, layout)


ACTIONS = {
    "clip by value": lambda model: nn.utils.clip_grad_value_(model.parameters(), 0.01),
    "clip one by one": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.3, foreach=False),
    "clip the largest": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.05, math.inf),
    "clip the sum": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 3, 1),
    "read gradients": lambda model: [whole(p.grad) for p in model.parameters()],
    "read norms": lambda model: [[whole(p.grad.data.norm()), whole(p.norm())] for p in model.parameters()],
    "read weights": lambda model: [whole(p.data) for p in model.parameters()],
    "halve gradients": lambda model: [p.grad.data.div_(2) is None for p in model.parameters()],
    "assign gradients": lambda model: [setattr(p, "grad", p.grad * 0.5 + 0.01) for p in model.parameters()],
    "descend by hand": lambda model: [p.data.add_(p.grad, alpha=-0.1) is None for p in model.parameters()],
    "decay by hand": lambda model: [p.data.sub_(p.data * 0.1) is None for p in model.parameters()],
    "assign weights": lambda model: [setattr(p, "data", p.data.clamp(-0.5, 0.5)) for p in model.parameters()],
    "reload": lambda model: list(model.load_state_dict({k: v * 0.9 for k, v in model.state_dict().items()})[0]),
    "copy": lambda model: [whole(p.data) for p in copy.deepcopy(model).parameters()],
}


def acts(settings, layout, seed):
    pair, names = Pair(layout, settings, depth=1), list(ACTIONS)
    random.Random(seed).shuffle(names)
    for step, name in enumerate(names):
        pair.backward(step)
        with torch.no_grad():
            try:
                pair.same(ACTIONS[name](pair.model), ACTIONS[name](pair.plain))
            except Exception as error:
                error.add_note(name)
                raise
        pair.step()
    pair.check()


@sampled(SETUPS, count=1, layout=["sequence", "uneven-experts"])
def test_what_loops_do_to_weights_and_gradients(ranks, layout, setup):
    run(ranks, setup, acts, layout, setup["stage"])


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                mean = self.state[p].setdefault("mean", torch.zeros_like(p))
                p.data.sub_(mean.lerp_(p.grad, 0.5).tanh(), alpha=group["lr"])


def resumes(settings, layout, optimizer):
    first, second = (Pair(layout, settings, **optimizer) for _ in range(2))
    first.train(2)
    for p, q in zip(first.model.parameters(), first.plain.parameters(), strict=True):
        first.same({k: whole(v) for k, v in first.optimizer.state[p].items()}, first.plain_optimizer.state[q])
    second.model.load_state_dict(first.model.state_dict())
    second.optimizer.load_state_dict(first.optimizer.state_dict())
    second.plain, second.plain_optimizer = first.plain, first.plain_optimizer
    with zeroshard.gathered(second.model), torch.no_grad():
        for p in (*second.model.parameters(), *second.plain.parameters()):
            p.mul_(0.9)
    second.train(2)
    second.check()


@sampled(SETUPS, count=1, layout=["sequence", "uneven-experts"], optimizer=["stock", "own"])
def test_whole_state_goes_out_and_comes_back(ranks, layout, optimizer, setup):
    run(ranks, setup, resumes, layout, {"optimizer": SignDescent} if optimizer == "own" else {})


def starts_from_the_first_rank(settings):
    model, plain, mesh = lay_out("tensor")
    with torch.no_grad():
        model.head.weight.add_(dist.get_rank())
    for each, rank in ((model, dist.get_rank()), (plain, 0)):
        each.register_buffer("expanded", torch.arange(3.0).add(rank).expand(2, 3))
    zeroshard.shard(model, mesh=mesh, **settings)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)


def test_plain_weights_are_equal_along_the_tensor_parallel_ranks(ranks):
    run(ranks, {"stage": 3, "device": "cpu"}, starts_from_the_first_rank)


def rounds():
    return sum(session.line.rounds for session in contexts._SESSIONS)


def counts_rounds(settings, layout):
    counts = []
    for depth in (2, 6):
        model, _, mesh = lay_out(layout, depth)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        zeroshard.shard(model, optimizer, mesh=mesh, units=list(model.blocks), **settings)
        for _ in range(5):
            before = rounds()
            model(batch(0, rank_in(mesh))).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
        counts.append(rounds() - before)
    return counts


@pytest.mark.parametrize("layout", ["sequence", "experts"])
def test_a_steady_step_keeps_the_bound_on_rounds(ranks, layout):
    for few, many in run(ranks, {"stage": 3, "transport": "network", "device": "cpu"}, counts_rounds, layout):
        assert few == many <= 8


def holds_no_weights(settings, autocast):
    mesh = mesh_of(dp=2, tp=2)
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(8))).to(devices.current())
    style = torch.distributed.tensor.parallel
    style.parallelize_module(model, mesh["tp"], {"[0246]": style.ColwiseParallel(), "[1357]": style.RowwiseParallel()})
    zeroshard.shard(model, mesh=mesh["dp"], units=list(model), **settings)
    before = torch.accelerator.memory_allocated()
    with torch.autocast("emu", torch.bfloat16, enabled=autocast):
        output = model(torch.ones(1, 256, device="emu"))
    held = torch.accelerator.memory_allocated() - before
    output.sum().backward()
    return held / (256 * 128 * 4)


@pytest.mark.parametrize("autocast", [False, True])
def test_stage_3_keeps_no_gathered_dtensors_for_backward(ranks, autocast):
    assert max(run(ranks, {"stage": 3, "device": "emu"}, holds_no_weights, autocast)) < 2
