"""Optimizer state that PyTorch's own optimizers do not have. tests/optimizers has the same on sharded models."""

import pytest
import torch
from torch import nn, optim

import zeroshard
from tests import devices
from tests.optimizers import handwritten as hand
from tests.optimizers.runs import HANDWRITTEN, MAKERS, QUICK_PACKAGED, numbers
from tests.reference import full
from zeroshard import CheckpointError


class Silent(hand.Lookahead):
    """Its `state_dict()` leaves the inner optimizer out."""

    state_dict = optim.Optimizer.state_dict

    def load_state_dict(self, state_dict):
        optim.Optimizer.load_state_dict(self, state_dict)
        self.inner.param_groups = self.param_groups


class Nested(hand.Lookahead):
    """Its `state_dict()` has a form of its own."""

    def state_dict(self):
        return {"all": super().state_dict()}

    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict["all"])


class Counting(hand.Lion):
    """Keeps a count in `state`, under a key that is no parameter."""

    def step(self, closure=None):
        self.state["count"] = self.state.get("count", torch.ones(1, device=devices.current())) + 1
        super().step()

    def rule(self, p, state, group):
        return super().rule(p, state, group) / self.state["count"]


KINDS = {
    **MAKERS,
    "silent": lambda parameters: Silent(optim.AdamW(parameters), k=2),
    "nested": lambda parameters: Nested(optim.AdamW(parameters), k=2),
    "twice-wrapped": lambda parameters: hand.Lookahead(hand.Lookahead(optim.SGD(parameters, momentum=0.9), k=2), k=3),
    "counting": Counting,
}
OURS = [name for name in KINDS if name in HANDWRITTEN or name not in MAKERS]


def start(name, seed, order=list):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 80), nn.Tanh(), nn.Linear(80, 3)).to(devices.current())
    optimizer = KINDS[name](list(order(list(model.parameters()))))
    getattr(optimizer, "train", int)()
    return model, optimizer


def train(model, optimizer, steps):
    for step in steps:
        batch = torch.randn(4, 64, generator=torch.Generator().manual_seed(step))
        model(batch.to(devices.current())).square().mean().backward()
        with torch.compiler.set_stance("force_eager"):
            optimizer.step()
        optimizer.zero_grad()
    return numbers([model.state_dict(), optimizer.state_dict()])


def resumes(name, path, blocking=True):
    saved = train(*(run := start(name, 0)), range(3))
    zeroshard.save(path, *run, blocking=blocking)
    never_stopped = train(*run, range(3, 7))
    train(*(run := start(name, 1)), [9])
    zeroshard.load(path, *run)
    torch.testing.assert_close(train(*run, []), saved, rtol=0, atol=0)
    torch.testing.assert_close(train(*run, range(3, 7)), never_stopped, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name if name in (*OURS, *QUICK_PACKAGED) else full(name) for name in KINDS])
@pytest.mark.parametrize("blocking", [True, full(False)])
def test_a_plain_model_resumes_bit_for_bit_with_the_dtypes_of_its_state(tmp_path, name, blocking):
    resumes(name, tmp_path, blocking)


def resumes_alone(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.distributed, "is_initialized", lambda: False)  # each rank stands for a single process
        for name in OURS:
            resumes(name, path / f"{name}-{devices.current().index}")


def test_all_state_returns_to_the_device(ranks, tmp_path):
    ranks(2, "emu").run(resumes_alone, tmp_path)


def test_state_that_goes_by_position_is_not_given_to_other_parameters(tmp_path):
    train(*(run := start("momentum-in-a-list", 0)), [0])
    zeroshard.save(tmp_path, *run)
    with pytest.raises(CheckpointError, match="in another order"):
        zeroshard.load(tmp_path, *start("momentum-in-a-list", 0, reversed))


def test_a_wrapper_round_another_optimizer_is_refused(tmp_path):
    zeroshard.save(tmp_path, *start("lookahead", 0))
    with pytest.raises(CheckpointError, match="'Lookahead round AdamW', not 'Lookahead round Lamb'"):
        zeroshard.load(tmp_path, *start("lookahead-over-lamb", 0))
