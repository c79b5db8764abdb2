"""A pipeline with tensor parallelism, built on the meta device as pre-training scripts do; and a traced one."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zeroshard
from tests import devices
from tests.checkpoint.test_pipelines import exported
from tests.models import WIDTH
from tests.pipelines.runs import MICRO_BATCHES, ROWS, SCHEDULES, adamw, batch, grid, loss_of
from tests.reference import full


class Layer(nn.Module):
    def __init__(self, number):
        super().__init__()
        self.number, self.norm = number, nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Layers(nn.ModuleDict):
    def __init__(self, numbers):
        super().__init__({str(number): Layer(number) for number in numbers})

    def init_weights(self):
        for layer in self.values():
            torch.manual_seed(layer.number)
            for module in layer.children():
                module.reset_parameters()
        return self

    def forward(self, x):
        for layer in self.values():
            x = layer(x)
        return x


def alone(steps, replicas, path=None):
    optimizer = adamw(model := Layers(range(4)).to(devices.current()).init_weights())
    if path is not None:
        zeroshard.load(path, model, optimizer)
    for step in steps:
        for inputs, target in (batch(step, replica) for replica in range(replicas)):
            (loss_of(model(inputs), target) / replicas).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return dict(model.state_dict())


def train(schedule, parts, optimizer, mesh, steps, *, first, last):
    parameters = [parameter for part in parts for parameter in part.parameters()]
    for step in steps:
        inputs, target = batch(step, mesh["dp"].get_local_rank())
        schedule.step(*[inputs] * first, target=target if last else None)
        square = nn.utils.get_total_norm([p.grad for p in parameters]) ** 2
        dist.all_reduce(square, group=mesh["pp"].get_group())
        nn.utils.clip_grads_with_norm_(parameters, 0.5, square.sqrt())
        optimizer.step()
        optimizer.zero_grad()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, {name: expected[name] for name in actual}, rtol=0, atol=2e-5, check_device=False)


def three_dimensions(name, path, resumes=False, **settings):
    mesh = grid("pp", "dp", "tp", shape=(2, dist.get_world_size() // 4, 2))
    own, count = SCHEDULES[name][mesh["pp"].get_local_rank()], 2 * len(SCHEDULES[name][0])
    with torch.device("meta"):
        parts = nn.ModuleList(Layers(range(index * 4 // count, (index + 1) * 4 // count)) for index in own)
    for layer in (layer for part in parts for layer in part.values()):
        parallelize_module(layer, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
    _, optimizer = zeroshard.shard(parts, adamw(parts), mesh=mesh["dp"], **settings)
    group = mesh["pp"].get_group()
    stages = [
        pipelining.PipelineStage(p, i, count, devices.current(), group=group) for p, i in zip(parts, own, strict=True)
    ]
    schedule = getattr(pipelining, f"Schedule{name}")(stages if len(own) > 1 else stages[0], MICRO_BATCHES, loss_of)
    if resumes:
        zeroshard.load(path / "saved", [*parts], optimizer)
    for part in () if resumes else parts.to_empty(device=devices.current()):
        part.init_weights()
    train(schedule, parts, optimizer, mesh, range(2, 5) if resumes else range(2), first=0 in own, last=count - 1 in own)
    zeroshard.export([*parts], path / "live")
    if not resumes:
        zeroshard.save(path / "saved", [*parts], optimizer)
    for part in parts:
        assert_close(part.state_dict(), alone(range(5 if resumes else 2), mesh["dp"].size()))


@pytest.mark.parametrize(
    ("size", "device", "first", "second"),
    [
        (4, "cpu", ("1F1B", 3), ("ZBVZeroBubble", 2)),
        full(4, "emu", ("InterleavedZeroBubble", 1), ("GPipe", 3)),
        full(8, "cpu", ("ZBVZeroBubble", 3), ("Interleaved1F1B", 1)),
    ],
)
def test_tensors_and_stages_train_as_one_process_and_change_their_layout(ranks, tmp_path, size, device, first, second):
    ranks(size, device).run(three_dimensions, first[0], tmp_path, stage=first[1], transport="network")
    ranks(size, device).run(three_dimensions, second[0], tmp_path, True, stage=second[1], transport="network")
    assert_close(alone(range(2, 5), size // 4, tmp_path / "saved"), exported(tmp_path / "live"))


def traced(stage_number):
    mesh, model = grid("pp", "dp"), Layers(range(4)).init_weights()
    index, splits = mesh["pp"].get_local_rank(), {"2": pipelining.SplitPoint.BEGINNING}
    pipe = pipelining.pipeline(model, (batch(0, 0)[0][:ROWS],), split_spec=splits)
    stage = pipe.build_stage(index, devices.current(), mesh["pp"].get_group())
    _, optimizer = zeroshard.shard(stage.submod, adamw(stage.submod), mesh=mesh["dp"], stage=stage_number)
    schedule = pipelining.Schedule1F1B(stage, MICRO_BATCHES, loss_of)
    train(schedule, [stage.submod], optimizer, mesh, range(2), first=index == 0, last=index == 1)
    assert_close(stage.submod.state_dict(), alone(range(2), 2))


@pytest.mark.full
@pytest.mark.parametrize("stage", [1, 3])
def test_a_stage_that_the_tracer_has_cut_out_trains_as_one_process(ranks, stage):
    ranks(4).run(traced, stage)
