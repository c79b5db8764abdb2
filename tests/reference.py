"""Running one training loop twice, sharded and not, and comparing all that it returns.

A loop is a module-level function of a `Job`. The reference holds whole, ordinary models and uses nothing of zeroshard:
after each backward pass it sums the ranks' gradients in rank order and divides by their number.

A setup holds settings of `shard`, and "ranks", "optimizer" and the "device" of both runs ("cpu" or "emu").
"""

import contextlib
import itertools
import pickle
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn

import zeroshard
from tests import devices
from tests.ranks import dumps

OPTIMIZERS = {
    "sgd": lambda parameters: torch.optim.SGD(parameters, lr=0.05, momentum=0.9, weight_decay=0.01),
    "adamw": lambda parameters: torch.optim.AdamW(parameters, lr=0.01, eps=1e-4),
}

# Every stage on both transports, with 2 and 3 ranks; the optimizers alternate so that each meets all of those.
CPU_SETUPS = [
    pytest.param(
        {"ranks": ranks, "stage": stage, "transport": transport, "optimizer": optimizer},
        id=f"stage{stage}-{transport}-{ranks}ranks-{optimizer}",
    )
    for stage, (t, transport), ranks in itertools.product((1, 2, 3), enumerate(("shared_memory", "network")), (2, 3))
    for optimizer in [("sgd", "adamw")[(t + ranks) % 2]]
]
# Every stage on the emulated accelerator: with 2 and 3 ranks, and with the state offloaded to the host.
EMULATOR_SETUPS = [
    pytest.param(
        {"ranks": ranks, "stage": stage, "transport": "network", "optimizer": optimizer, "device": "emu", **offload},
        id=f"stage{stage}-emu-{ranks}ranks-{optimizer}" + "-offloaded" * bool(offload),
    )
    for stage in (1, 2, 3)
    for ranks, optimizer, offload in [
        (2, "sgd", {}),
        (3, "adamw", {}),
        (2, "adamw", {"memory": {"cpu_offloading": True}}),
    ]
]
SETUPS = CPU_SETUPS + EMULATOR_SETUPS


def sampled(setups, count=None, *, every=1, **cases):
    """A decorator that runs a test in each of `setups`, and marks all but `count` of them as `full`.

    As far as `setups` allow, those few are on both devices, include stage 3, and differ in their stages. The test's
    name picks them, so they are the same in every run, and differ from one test to the next. Each keyword gives the
    values of another argument of the test, and each value gets a few of its own. Where that is only one, the values
    take turns on the two devices. By default `count` is 2, or 1 if there are several values, of which every third then
    runs below stage 3. Values that show one behaviour, as families of models do, can be thinned to `every` n-th.
    """
    rotating = count is None and len(list(itertools.product(*cases.values()))) > 1
    count = (1 if rotating else 2) if count is None else count
    setups = [each if hasattr(each, "marks") else pytest.param(each, id=_name(each)) for each in setups]

    def decorate(test):
        rows = []
        for index, case in enumerate(itertools.product(*cases.values())):
            names = [str(value) for value in case]
            seed, third = "-".join([test.__name__, *names]), not (rotating and index % 3 == 1)
            few = _few(setups, count, seed, ("emu", "cpu")[index // every % 2], third) if index % every == 0 else []
            for setup in setups:
                marks = () if setup in few else pytest.mark.full
                rows.append(pytest.param(*case, *setup.values, id="-".join([*names, setup.id]), marks=marks))
        return pytest.mark.parametrize([*cases, "setup"], rows)(test)

    return decorate


def _few(setups, count, seed, device, third_stage):
    def variety(few):
        places = {setup.values[0].get("device", "cpu") for setup in few}
        stages = {setup.values[0].get("stage") for setup in few}
        return device in places, (3 in stages) == third_stage, len(places), len(stages)

    generator = random.Random(seed)
    return max((generator.sample(setups, min(count, len(setups))) for _ in range(30)), key=variety)


def full(*values, id=None):
    """A case of `parametrize` that only `make test-full` runs."""
    return pytest.param(*values, id=id, marks=pytest.mark.full)


def _name(setup):
    return "-".join(
        _name(value) if isinstance(value, dict) else value if isinstance(value, str) else f"{key}{value}"
        for key, value in setup.items()
    )


everywhere = sampled(SETUPS)
on_each_device = pytest.mark.parametrize("device", ["cpu", "emu"])

# The reference's results by rank, under all that it was given. It is not told the stage or the transport.
_EXPECTED = {}


class Job:
    """The sharded run."""

    sharded = True

    def __init__(self, optimizer, settings):
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.device = devices.current()
        self.optimizer = OPTIMIZERS[optimizer]
        self.settings = settings
        torch.manual_seed(self.rank)  # ranks are always seeded differently

    def data(self, *shape):
        return torch.randn(shape).to(self.device)

    def shard(self, model, optimizer=None, **settings):
        return zeroshard.shard(model, optimizer, **{**self.settings, **settings})

    def prepare(self, model, **settings):
        return self.shard(model, self.optimizer(model.parameters()), **settings)

    def backward(self, loss, **kwargs):
        loss.backward(**kwargs)

    def no_sync(self, model):
        return model.no_sync()

    def lockstep(self, batches):
        return zeroshard.lockstep(batches)

    def skip_backward(self, model):
        zeroshard.skip_backward(model)

    def gathered(self, module):
        return zeroshard.gathered(module)


class Reference(Job):
    sharded = False

    def __init__(self, optimizer, settings):
        super().__init__(optimizer, settings)
        self._models, self._held = [], set()

    def shard(self, model, optimizer=None, **settings):
        self._models.append(model if self.device.type == "cpu" else model.to(self.device))
        _follow_rank_0([*model.parameters(), *model.buffers()])
        for each in optimizer if isinstance(optimizer, list) else filter(None, [optimizer]):
            for parameter, state in each.state.items():
                moved = [key for key, value in state.items() if torch.is_tensor(value) and key != "step"]
                state.update({key: state[key].to(parameter.device) for key in moved})
            each.register_step_post_hook(lambda *_: _follow_rank_0(list(model.buffers())))
        return model, optimizer

    def backward(self, loss, **kwargs):
        loss.backward(**kwargs)
        self.average()

    def average(self):
        """What was averaged before is equal on all ranks, so averaging again leaves it as it is."""
        if self._held:
            return
        parameters = [parameter for model in self._models for parameter in model.parameters()]
        everyone = _all_gather([None if p.grad is None else p.grad.to_dense() for p in parameters])
        for parameter, gradients in zip(parameters, zip(*everyone, strict=True), strict=True):
            if present := [gradient for gradient in gradients if gradient is not None]:
                parameter.grad = (sum(present[1:], present[0]) / self.size).to(parameter.device)

    @contextlib.contextmanager
    def no_sync(self, model):
        self._held.add(model)
        yield
        self._held.remove(model)

    def lockstep(self, batches):
        batches = list(batches)
        return batches + [None] * (max(_all_gather(len(batches))) - len(batches))

    def skip_backward(self, model):
        self.average()

    def gathered(self, module):
        return contextlib.nullcontext()


def compare(ranks, loop, setup, *args, tolerance=2e-5, **settings):
    """Assert that `loop(job, *args)` returns the same on each rank with and without sharding. Returns the results."""
    pool, optimizer, settings = _unpack(ranks, {**setup, **settings})
    told = {name: value for name, value in settings.items() if name not in ("stage", "transport")}
    key = pickle.dumps((pool.size, pool.device, loop, args, optimizer, told))
    results = pool.run(_sharded, loop, args, optimizer, settings)
    if key not in _EXPECTED:
        _EXPECTED[key] = pool.run(_one, Reference, loop, args, optimizer, told)
    for actual, expected in zip(results, _EXPECTED[key], strict=True):
        torch.testing.assert_close(actual, expected, rtol=tolerance * 10, atol=tolerance, equal_nan=True)
    return results


def run(ranks, loop, setup, *args, **settings):
    """The sharded run alone."""
    pool, optimizer, settings = _unpack(ranks, {**setup, **settings})
    return pool.run(_one, Job, loop, args, optimizer, settings)


def _unpack(ranks, settings):
    size, device = settings.pop("ranks"), settings.pop("device", "cpu")
    return ranks(size) if device == "cpu" else ranks(size, device), settings.pop("optimizer", "sgd"), settings


def _sharded(loop, args, optimizer, settings):
    result = _one(Job, loop, args, optimizer, settings)
    dist.barrier(devices.host_group())  # a rank that is still reading weights then knows not to wait for this one
    return result


def _one(kind, loop, args, optimizer, settings):
    return _values(loop(kind(optimizer, settings), *args))


def _values(result):
    """Modules and optimizers become their state."""
    if isinstance(result, nn.Module):
        return {name: value.clone() for name, value in result.state_dict().items()}
    if isinstance(result, torch.optim.Optimizer):
        return result.state_dict()["state"]
    if isinstance(result, list | tuple):
        return [_values(item) for item in result]
    return result.detach().clone() if isinstance(result, torch.Tensor) else result


def _all_gather(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, dumps(value), devices.host_group())
    return [pickle.loads(each) for each in values]


def _follow_rank_0(tensors):
    values = [dumps([tensor.detach() for tensor in tensors])]
    dist.broadcast_object_list(values, 0, devices.host_group())
    for tensor, value in zip(tensors, pickle.loads(values[0]), strict=True):
        tensor.data.copy_(value)
