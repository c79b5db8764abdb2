"""What a block reads may have changed by backward. Its second run finds what the first did, or is refused."""

import contextlib
import itertools

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils import parametrizations, parametrize

import zeroshard
from tests import emulator
from tests.models import WIDTH, Block, Net
from tests.reference import compare, full, run

BUDGET = {"ranks": 2, "memory_budget": "1GiB"}
SETUPS = [BUDGET, full(BUDGET | {"device": "emu", "stage": 3})]


def net_of(block):
    model = Net(depth=0)
    model.blocks.extend(block() for _ in range(2))
    return model


class Attends(Block):
    def __init__(self):
        super().__init__()
        self.gate = parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH))

    def forward(self, x):
        heads = self.gate(x).tanh()[None, None]
        return super().forward(nn.functional.scaled_dot_product_attention(heads, heads, heads)[0, 0])


class Shifted(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        return func(args[0] + 1) if func is torch.Tensor.tanh else func(*args, **(kwargs or {}))


@contextlib.contextmanager
def frozen(module):
    module.requires_grad_(False)
    yield
    module.requires_grad_(True)


@contextlib.contextmanager
def without_gate(block):
    gate, block.gate = block.gate, nn.Identity()
    yield
    block.gate = gate


def with_tangents(model, x):
    with forward_ad.dual_level(), sdpa_kernel(SDPBackend.MATH):
        result, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x.flip(0))))
    return result + tangent.detach()


CONTEXTS = {
    "hook": lambda model: model.blocks[1].gate.register_forward_hook(lambda module, args, result: result + 1),
    "frozen": lambda model: frozen(model.blocks[1]),
    "child": lambda model: without_gate(model.blocks[1]),
    "mode": lambda model: Shifted(),
    "kernel": lambda model: sdpa_kernel(SDPBackend.MATH),
    "cached": lambda model: parametrize.cached(),
}
CALLS = {
    "functional_call": lambda model, x: torch.func.functional_call(
        model, {name: 1.5 * value for name, value in model.named_parameters()}, (x,)
    ),
    "vmap": lambda model, x: torch.vmap(model)(x.view(2, -1, WIDTH)),
    "tangents": with_tangents,
}


def changes_for_a_pass(job, kind):
    model, optimizer = job.prepare(net_of(Attends))
    for _ in range(2):
        x = job.data(6, WIDTH)
        loss = model(x).square().mean()
        with CONTEXTS[kind](model) if kind in CONTEXTS else contextlib.nullcontext():
            loss = loss + sum(CALLS.get(kind, Net.__call__)(model, x * scale).square().mean() for scale in (1, 2))
        job.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("setup", SETUPS, ids=str)
@pytest.mark.parametrize("kind", [*CONTEXTS, *CALLS])
def test_what_held_for_one_pass_only_gives_the_references_gradients(ranks, kind, setup):
    compare(ranks, changes_for_a_pass, setup, kind)


def test_activation_checkpointing_finds_it_too(ranks):
    compare(ranks, changes_for_a_pass, {"ranks": 2, "stage": 3}, "functional_call", activation_checkpointing=True)


class Follows(Block):
    """It goes by an attribute of its class, which nothing puts back."""

    change = staticmethod(lambda x: x)

    def forward(self, x):
        return super().forward(self.change(x))


CHANGES = {
    "scale": lambda x: x * 1.01,
    "order": lambda x: x.roll(1, 0),
    "one element": lambda x: x + (torch.arange(x.numel(), device=x.device) == 3).view_as(x),
    "more": lambda x: x.tanh(),
    "failure": lambda x: x[:, 1:],
}


def changes_unseen(job, kind):
    model, optimizer = job.prepare(net_of(Follows))
    loss, usual = model(job.data(40, WIDTH)).square().mean(), vars(Follows)["change"]
    Follows.change = staticmethod(CHANGES[kind])
    try:
        job.backward(loss)
    except RuntimeError as error:
        return type(error), " ".join([str(error), *getattr(error, "__notes__", ())])
    finally:
        Follows.change = usual
    optimizer.step()
    return model


@pytest.mark.parametrize("device", ["cpu", "emu"])
@pytest.mark.parametrize("kind", CHANGES)
def test_any_other_change_is_refused_with_the_block_and_the_remedy(ranks, kind, device):
    for error, message in run(ranks, changes_unseen, BUDGET, kind, device=device):
        assert error is zeroshard.UnsupportedError or kind == "failure"
        assert "blocks.1 (Follows)" in message and "activation_checkpointing=False" in message


def test_the_remedy_works(ranks):
    compare(ranks, changes_unseen, BUDGET, "scale", activation_checkpointing=False)


class Unsteady(Block):
    """As a kernel that adds in no fixed order, it rounds otherwise each time. It also saves a mask with infinities."""

    runs = itertools.count()

    def forward(self, x):
        noise = torch.randint(-1, 2, x.shape, generator=torch.Generator().manual_seed(next(self.runs))).to(x)
        mask = torch.full_like(x[:1], -torch.inf).triu(2).expand_as(x)
        return super().forward(torch.maximum(x * (1 + torch.finfo(x.dtype).eps * noise), mask))


def goes_backward(job, block):
    model, optimizer = job.prepare(net_of(block))
    job.backward(model(job.data(64, WIDTH)).square().mean())
    optimizer.step()
    return model


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_rounding_is_no_change(ranks, precision):
    run(ranks, goes_backward, BUDGET, Unsteady, precision=precision)


def waits_of_the_host(job):
    model, x = job.prepare(Net())[0], job.data(4, WIDTH).requires_grad_()
    model(x).sum().backward()
    before, waits = len(emulator.syncs() + emulator.polls()), []
    x.register_hook(lambda _: waits.append(len(emulator.syncs() + emulator.polls()) - before))
    model(x).sum().backward()
    return waits


def test_the_host_reads_no_value_before_backward_ends(ranks):
    assert run(ranks, waits_of_the_host, {"ranks": 2, "device": "emu"}, recomputed_blocks=2) == [[0], [0]]


def waits_in_each_step(job):
    model, optimizer = job.prepare(Net())
    x, waited = job.data(4, WIDTH), []
    for _ in range(7):
        emulator.reset()
        model(x).sum().backward()
        optimizer.step()
        waited.append(bool(emulator.syncs() + emulator.polls()))
    return waited


def test_and_it_waits_in_ever_fewer_steps(ranks):
    for waited in run(ranks, waits_in_each_step, {"ranks": 2, "device": "emu"}, recomputed_blocks=2):
        assert [step for step, did in enumerate(waited, 1) if did] == [1, 2, 4]


def stock_layers(job):
    """Their kernels save workspaces, noise, indices and statistics."""
    layers = [
        nn.BatchNorm1d(4),
        nn.MaxPool1d(1),
        nn.TransformerEncoderLayer(WIDTH, 1, 8),
        nn.LSTM(WIDTH, 3),
    ]
    model, optimizer = job.prepare(nn.Sequential(nn.Sequential(nn.Conv1d(4, 4, 1), nn.RReLU()), nn.Sequential(*layers)))
    job.backward(model(job.data(5, 4, WIDTH))[0].square().mean())
    optimizer.step()
    return model


def test_nor_is_what_stock_layers_save(ranks):
    compare(ranks, stock_layers, BUDGET)


class Averages(Block):
    """It keeps a moving average in a frozen parameter."""

    def __init__(self):
        super().__init__()
        self.average = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)

    def forward(self, x):
        self.average.data.lerp_(torch.ones_like(self.average), 0.1)
        return super().forward(x)


@pytest.mark.parametrize("device", ["cpu", "emu"])
def test_a_parameter_that_the_block_writes_to_moves_once(ranks, device):
    compare(ranks, goes_backward, BUDGET, Averages, device=device)


class Descends(Block):
    def forward(self, x):
        return x - 0.1 * torch.autograd.grad(super().forward(x).square().sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("device", ["cpu", "emu"])
def test_a_block_may_differentiate(ranks, device):
    compare(ranks, goes_backward, BUDGET, Descends, device=device)


class Transforms(Block):
    def forward(self, x):
        return x - torch.func.grad(lambda y: Block.forward(self, y).square().sum())(x)


def transforms(job):
    with pytest.raises(zeroshard.UnsupportedError, match=r"blocks\.0, since memory_budget"):
        goes_backward(job, Transforms)


def test_but_not_with_torch_func(ranks):
    run(ranks, transforms, BUDGET)
