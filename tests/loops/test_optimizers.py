"""Any optimizer, made at any time, with state that moves to and from an unsharded one."""

import copy
from collections import defaultdict

import pytest
import torch
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

import zeroshard
from tests.loops.setups import at_each_stage
from tests.models import WIDTH, Net, loss_of, train
from tests.reference import SETUPS, compare, everywhere, run, sampled

STOCK = {
    "ASGD": {},
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {"initial_accumulator_value": 0.1},
    "Adam": {"amsgrad": True, "eps": 1e-4, "fused": True},
    "AdamW": {"eps": 1e-4, "foreach": True},
    "Adamax": {"eps": 1e-4},
    "NAdam": {"eps": 1e-4},
    "RAdam": {},
    "RMSprop": {"centered": True, "momentum": 0.5, "eps": 1e-3},
    "Rprop": {},
    "SGD": {"momentum": 0.9, "nesterov": True, "maximize": True},
}


class Lars(optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.02})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p))
                velocity.mul_(0.9).add_(p.grad * (p.norm() + 0.1) / (p.grad.norm() + 0.1))
                p.sub_(velocity, alpha=group["lr"])


def test_no_optimizer_of_pytorch_is_left_untested():
    classes = {name for name, cls in vars(optim).items() if isinstance(cls, type) and issubclass(cls, optim.Optimizer)}
    assert classes == {*STOCK, "Muon", "LBFGS", "SparseAdam", "Optimizer"}


def stock_optimizers(job):
    model = nn.ModuleDict({name: nn.Linear(WIDTH, 3) for name in STOCK}).to(job.device)
    optimizers = [getattr(optim, name)(model[name].parameters(), lr=0.01, **STOCK[name]) for name in STOCK]
    job.shard(model, optimizers)
    for _ in range(2):
        job.backward(sum(loss_of(layer, job) for layer in model.values()))
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad()
    return model, optimizers


@everywhere
def test_stock_optimizers_step_as_they_do_unsharded(ranks, setup):
    compare(ranks, stock_optimizers, setup)


def muon_and_adamw(job):
    model = Net(depth=2)
    optimizers = [
        optim.Muon([p for p in model.parameters() if p.dim() == 2], lr=0.01),
        optim.AdamW([p for p in model.parameters() if p.dim() != 2], eps=1e-4),
    ]
    job.shard(model, optimizers)
    for _ in range(2):
        job.backward(loss_of(model, job))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return model, optimizers


@sampled(SETUPS, 1)
def test_muon_takes_the_matrices_and_adamw_the_rest(ranks, setup):
    compare(ranks, muon_and_adamw, setup, tolerance=5e-4)  # Muon rounds to bf16


def lars(job):
    model = Net(depth=2)
    _, optimizer = job.shard(model, Lars(model.parameters()), optimizer_scope="tensor")
    train(job, model, optimizer)
    return model, optimizer


@everywhere
def test_a_users_optimizer_sees_whole_tensors_when_it_asks_to(ranks, setup):
    compare(ranks, lars, setup)


def refused_optimizers(job):
    model = Net(depth=2)
    for cls, reason in [(optim.LBFGS, "LBFGS couples"), (optim.SparseAdam, "SparseAdam")]:
        with pytest.raises(zeroshard.ConfigError, match=reason):
            job.shard(model, cls(model.parameters()))
    train(job, *job.prepare(model))


@at_each_stage
def test_optimizers_that_cannot_step_on_shards_are_refused_at_shard(ranks, setup):
    run(ranks, refused_optimizers, setup)


def late_optimizer(job):
    model, _ = job.shard(Net(depth=2))
    optimizer = job.optimizer(model.parameters())
    scheduler = optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    for _ in range(2):
        train(job, model, optimizer, steps=1)
        scheduler.step()
    second = optim.Adagrad(model.parameters(), initial_accumulator_value=0.1)  # it makes its state at once
    train(job, model, second, steps=2)
    return model, optimizer, second


@at_each_stage
def test_an_optimizer_may_be_made_after_shard(ranks, setup):
    compare(ranks, late_optimizer, setup)


def closures(job):
    model, optimizer = job.prepare(Net(depth=2))
    calls = []
    optimizer.register_step_pre_hook(lambda *_: calls.append(1))

    def closure():
        optimizer.zero_grad()
        job.backward(loss := loss_of(model, job))
        return loss

    with register_optimizer_step_pre_hook(lambda *_: calls.append(2)):
        return [optimizer.step(closure), optimizer.step(closure=closure)], model, calls


@at_each_stage
def test_a_closure_and_step_hooks_run_once_a_step(ranks, setup):
    compare(ranks, closures, setup)


def round_trip(job, late):
    model, optimizer = job.prepare(Net(depth=2))
    train(job, model, optimizer, steps=2)
    plain = Net(depth=2).to(job.device)
    plain_optimizer = job.optimizer(plain.parameters())
    plain.load_state_dict(model.state_dict())
    plain_optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    plain_optimizer.param_groups[0]["lr"] = 0.02
    plain(torch.ones(2, 7, device=job.device)).sum().backward()
    plain_optimizer.step()
    model.zero_grad()

    if late:
        model, _ = job.shard(Net(depth=2))
        optimizer = job.optimizer(model.parameters())
    model.load_state_dict(plain.state_dict())
    optimizer.load_state_dict(copy.deepcopy(plain_optimizer.state_dict()))
    assert optimizer.state_dict()["param_groups"] == plain_optimizer.state_dict()["param_groups"]
    train(job, model, optimizer, steps=2)
    return model, optimizer


@at_each_stage
def test_state_goes_to_a_plain_optimizer_and_back(ranks, setup):
    for late in (False, True):
        compare(ranks, round_trip, setup, late)


def loaded_through_a_hook(job):
    model, optimizer = job.prepare(Net(depth=2))
    train(job, model, optimizer, steps=2)
    saved = copy.deepcopy(optimizer.state_dict())

    def halve_the_rate(_, state):
        assert state["param_groups"] == saved["param_groups"]
        return {**state, "param_groups": [{**group, "lr": group["lr"] / 2} for group in state["param_groups"]]}

    optimizer.load_state_dict(copy.deepcopy(saved))
    optimizer.register_load_state_dict_pre_hook(halve_the_rate)
    optimizer.load_state_dict(copy.deepcopy(saved))
    train(job, model, optimizer, steps=2)
    return model, optimizer


def test_a_hook_of_load_state_dict_sees_what_was_saved_and_may_change_it(ranks):
    compare(ranks, loaded_through_a_hook, {"ranks": 2, "stage": 3, "optimizer": "adamw"})


def resumed_before_shard(job):
    torch.manual_seed(0)
    model = Net(depth=2).to(job.device)
    optimizer = job.optimizer(model.parameters())
    loss_of(model, job).backward()
    optimizer.step()
    optimizer.zero_grad()
    job.shard(model, optimizer)
    torch.manual_seed(job.rank)
    train(job, model, optimizer)
    return model, optimizer


@at_each_stage
def test_state_from_before_shard_is_kept(ranks, setup):
    compare(ranks, resumed_before_shard, setup)


def resets_state(job):
    model, optimizer = job.prepare(Net(depth=2))
    train(job, model, optimizer, steps=2)
    optimizer.state = defaultdict(dict)
    train(job, model, optimizer, steps=2)
    return model, optimizer


@at_each_stage
def test_assigning_an_empty_state_resets_the_optimizer(ranks, setup):
    compare(ranks, resets_state, setup)
