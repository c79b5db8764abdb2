"""A small model, cut into stage modules that keep the names of the whole, and its loop on 2 x 2 ranks."""

import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh

import zeroshard
from tests import devices
from tests.models import WIDTH, Block

MICRO_BATCHES, ROWS = 4, 2
# Each schedule, and which stage modules the two ranks of a pipeline run.
ONE, LOOP, V = [[0], [1]], [[0, 2], [1, 3]], [[0, 3], [1, 2]]
SCHEDULES = {
    "GPipe": ONE,
    "1F1B": ONE,
    "Interleaved1F1B": LOOP,
    "LoopedBFS": LOOP,
    "InterleavedZeroBubble": LOOP,
    "ZBVZeroBubble": V,
    "DualPipeV": V,
}

if torch.__version__ < "2.13":  # where two neighbouring stages share a rank, it greets itself, which only NCCL allows
    _greetings = pipelining.PipelineStage._get_init_p2p_neighbors_ops
    pipelining.PipelineStage._get_init_p2p_neighbors_ops = lambda stage: [
        op for op in _greetings(stage) if op.peer != dist.get_rank()
    ]


class Gated(Block):
    """With a weight that is used twice, and one that is added straight to the activations."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.randn(WIDTH))

    def forward(self, x):
        return super().forward(self.norm(x) + self.shift)


class Whole(nn.Module):
    def __init__(self, depth=8):
        super().__init__()
        self.layers = nn.ModuleDict({str(index): Gated() if index == 5 else Block() for index in range(depth)})
        self.register_buffer("gain", torch.tensor(0.9))  # every stage module has it

    def forward(self, x):
        for layer in self.layers.values():
            x = layer(x) * self.gain.to(x.dtype)
        return x

    def part(self, index, count):
        part, size = copy.deepcopy(self), len(self.layers) // count
        for name in [name for name in part.layers if int(name) // size != index]:
            del part.layers[name]
        return part


@functools.cache
def grid(*names, shape=(2, 2)):
    return init_device_mesh(devices.current().type, shape, mesh_dim_names=names)


def adamw(*modules):
    parameters = [parameter for module in modules for parameter in module.parameters()]
    groups = [{"params": [p for p in parameters if p.dim() == 2]}]
    groups.append({"params": [p for p in parameters if p.dim() != 2], "weight_decay": 0.0})
    return torch.optim.AdamW(groups, lr=0.01, eps=1e-3)


def batch(step, replica):
    generator = torch.Generator().manual_seed(10 * step + replica)
    return torch.randn(2, MICRO_BATCHES * ROWS, WIDTH, generator=generator).to(devices.current())


def loss_of(output, target):
    return (output.float() - target).square().mean()


def whole_model(depth=8, seed=0):
    torch.manual_seed(seed)
    return Whole(depth).to(devices.current())


class Alone:
    """The reference: one process, which has all the data."""

    def __init__(self, depth=8, seed=0):
        self.model = whole_model(depth, seed)
        self.optimizer = adamw(self.model)

    def train(self, steps):
        norms = []
        for step in steps:
            for inputs, target in (batch(step, replica) for replica in range(2)):
                (loss_of(self.model(inputs), target) / 2).backward()
            norms.append(nn.utils.clip_grad_norm_(self.model.parameters(), 0.5))
            self.optimizer.step()
            self.optimizer.zero_grad()
        return norms


class Pipeline:
    """`holding`: a rank shards "each" stage module by itself, or a list of them with "one" or "more" optimizers."""

    def __init__(self, name, holding="each", *, depth=8, seed=0, scaler=None, **settings):
        self.mesh, self.scaler = grid("pp", "dp"), scaler or torch.amp.GradScaler(enabled=False)
        own, count = SCHEDULES[name][self.mesh["pp"].get_local_rank()], 2 * len(SCHEDULES[name][0])
        whole = whole_model(depth, seed)
        self.parts = [whole.part(index, count) for index in own]
        self.optimizers = [adamw(*self.parts)] if holding == "one" else [adamw(part) for part in self.parts]
        self.listed = nn.ModuleList(self.parts)
        pairs = zip(self.parts, self.optimizers, strict=True) if holding == "each" else [(self.listed, self.optimizers)]
        for module, optimizer in pairs:
            zeroshard.shard(module, optimizer, process_group=self.mesh["dp"].get_group(), **settings)
        self.group = self.mesh["pp"].get_group()
        stages = [
            pipelining.PipelineStage(part, index, count, devices.current(), group=self.group)
            for part, index in zip(self.parts, own, strict=True)
        ]
        self.schedule = getattr(pipelining, f"Schedule{name}")(
            stages if len(stages) > 1 else stages[0], MICRO_BATCHES, lambda *pair: self.scaler.scale(loss_of(*pair))
        )
        self._first, self._last = 0 in own, count - 1 in own

    def run(self, step, method="step"):
        inputs, target = batch(step, self.mesh["dp"].get_local_rank())
        return getattr(self.schedule, method)(*[inputs] * self._first, target=target if self._last else None)

    def clip(self):
        """As docs/pipelines.md has it."""
        parameters = list(self.listed.parameters())
        square = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None]) ** 2
        dist.all_reduce(square, group=self.group)
        nn.utils.clip_grads_with_norm_(parameters, 0.5, square.sqrt())
        return square.sqrt()

    def train(self, steps):
        norms = []
        for step in steps:
            self.run(step)
            for optimizer in self.optimizers:
                self.scaler.unscale_(optimizer)
            norms.append(self.clip())
            for optimizer in self.optimizers:
                self.scaler.step(optimizer)
                optimizer.zero_grad()
            self.scaler.update()
        return norms

    def assert_equals(self, model, tolerance=2e-5):
        expected = {name: value.cpu() for name, value in model.state_dict().items()}
        for part in self.parts:
            found = part.state_dict()
            torch.testing.assert_close(found, {name: expected[name] for name in found}, rtol=0, atol=tolerance)
