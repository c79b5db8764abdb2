"""Blocks that are hard to run twice, and a budget beside the other features."""

import collections
import copy
import dataclasses
import types

import numpy as np
import pytest
import torch
import torch.distributed as dist

import zeroshard
from tests import devices, emulator
from tests.budget.runs import FRUGAL, ROWS, SETUP, WIDTH, assert_same_bits, peak_of, trains, within
from tests.memory.measure import drop_old_models
from tests.meshes import layouts
from tests.models import Block, Net, train
from tests.pipelines.runs import Alone, Pipeline
from tests.quantised import models as quantised
from tests.reference import compare, full, run


class Meddling(Block):
    """It writes to its input, to a list that it is given, and to attributes of every kind."""

    def __init__(self):
        super().__init__(WIDTH)
        self.history, self.average, self.table = [], torch.zeros(()), torch.zeros(100_000)
        self.random = np.random.RandomState(0)

    def forward(self, x, skips):
        self.history.append(self.random.uniform())
        self.table += 1
        self.average = 0.5 * self.average + x.detach().mean().cpu()
        scale = sum(self.history) * (1 + self.average.item()) / self.table[0].item()
        x *= scale
        y = super().forward(x + skips.pop())
        self.unused = y.square().mean()
        skips.append(y * 0.5)
        return y + 1


class Meddled(Net):
    def __init__(self):
        super().__init__(depth=0, width=WIDTH)
        self.blocks.extend(Meddling() for _ in range(3))

    def forward(self, x):
        skips, x = [x], self.stem(x)
        for block in self.blocks:
            x = block(x, skips)
        return self.head(x)


def meddles(job):
    drop_old_models()
    model, optimizer = job.prepare(Meddled())
    held = []
    for _ in range(4):
        model(job.data(8, WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        held.append(torch.accelerator.memory_allocated() if job.device.type == "emu" else 0)
    assert held[-1] <= held[-2]
    for block in model.blocks:
        del block.unused  # as under PyTorch's checkpoint, its graph would keep the block alive
    return model, [[block.history, block.average, block.table] for block in model.blocks]


@pytest.mark.parametrize(
    ("device", "settings"),
    [
        ("cpu", {"memory_budget": "1GiB"}),
        full("emu", {"memory_budget": "1GiB"}),
        full("emu", {"recomputed_blocks": 3}),
        full("emu", {"recomputed_blocks": 2, "memory": {"activation_offloading": True}}),
    ],
    ids=str,
)
def test_a_block_that_changes_its_inputs_and_attributes_is_recomputed_unnoticed(ranks, device, settings):
    setup = SETUP | {"device": device, "stage": 3}
    torch.testing.assert_close(run(ranks, meddles, setup, **settings), run(ranks, meddles, setup), rtol=0, atol=0)


@dataclasses.dataclass(slots=True)
class Slotted:
    inner: object


class Ledger:
    def __init__(self):
        self.losses, self.calls = [], 0


LEDGER = Ledger()


class OnGraphs(Block):
    """As a layer of a graph network, it keeps its result in the object that it is given."""

    def __init__(self):
        super().__init__()
        self.schedule = Ledger()

    def forward(self, batch):
        self.schedule.calls += 1
        features = batch.inner.features
        x = features["x"] * torch.rand((), generator=batch.inner.generator).item() / self.schedule.calls
        LEDGER.losses.append(x.square().mean())
        features["x"] = super().forward(x)


class GraphNet(Net):
    def __init__(self):
        super().__init__(depth=0)
        self.blocks.extend(OnGraphs() for _ in range(3))
        self.generator = torch.Generator().manual_seed(0)

    def forward(self, x):
        features = collections.OrderedDict(x=self.stem(x))
        batch = Slotted(types.SimpleNamespace(features=features, generator=self.generator))
        for block in self.blocks:
            block(batch)
        extra, LEDGER.losses = sum(LEDGER.losses), []
        return self.head(features["x"]) + extra


def on_graphs(job):
    model, optimizer = job.prepare(GraphNet())
    return train(job, model, optimizer), model, len(LEDGER.losses)


@pytest.mark.parametrize(
    "settings",
    [{"memory_budget": "1GiB"}, full({"device": "emu", "stage": 3, "recomputed_blocks": 3})],
    ids=str,
)
def test_so_is_one_that_changes_objects_among_its_arguments_attributes_and_globals(ranks, settings):
    compare(ranks, on_graphs, {"ranks": 2}, **settings)


class Halves(Block):
    def forward(self, x):
        return super().forward(0.5 * (x if torch.is_tensor(x) else x[0]))


def overwrites_an_input(job, nested):
    model = Net(depth=0)
    model.blocks.append(Halves())
    job.prepare(model)
    x = model.stem(job.data(4, 7))
    x += model.blocks[0]((x,) if nested else x)
    with pytest.raises(zeroshard.UnsupportedError, match="activation_checkpointing=False"):
        x.sum().backward()


@pytest.mark.parametrize("nested", [False, True])
def test_an_input_that_is_overwritten_before_the_second_run_is_refused(ranks, nested):
    run(ranks, overwrites_an_input, {"ranks": 1}, nested, recomputed_blocks=1)


def with_collectives(layout, budget):
    """The last rank's device is fuller than the others', and in the third step its group's batch is larger."""
    drop_old_models()
    pair = layouts.Pair(layout, {"stage": 3, "memory_budget": budget}, depth=4)
    chosen = []
    for step in range(5):
        if step == 1 and dist.get_rank() == 3:
            pair.ballast = torch.empty(budget - 60_000, dtype=torch.uint8, device=devices.current())
        pair.backward(step)
        chosen.append(zeroshard.stats(pair.model).chosen_settings.get("recomputed_blocks", 0))
        pair.step()
        pair.ballast = None
    pair.check()
    return chosen


@pytest.mark.parametrize(
    "layout", [full("sequence"), full("tensor"), "experts", full("wide-experts"), full("replicas")]
)
def test_a_rank_may_turn_frugal_alone_though_the_blocks_run_collectives(ranks, layout):
    first, *_, last = ranks(4, "emu").run(with_collectives, layout, 4 << 20)
    assert (first[:2], last[:2]) == ([4, 0], [4, 4])


def tensor_parallel(budget):
    drop_old_models()
    torch.accelerator.reset_peak_memory_stats()
    model, _, mesh = layouts.lay_out("sequence", depth=6)
    tokens, optimizer = layouts.batch(0, 0).repeat(64, 1), layouts.adamw(model.parameters())
    zeroshard.shard(model, optimizer, mesh=mesh, stage=3, memory_budget=budget)
    for _ in range(3):
        model(tokens).backward()
        optimizer.step()
        optimizer.zero_grad()
    return zeroshard.stats(model).peak_bytes


@pytest.mark.full
def test_activations_that_are_dtensors_count(ranks):
    budget = int(0.8 * max(ranks(2, "emu").run(tensor_parallel, None)))
    assert max(ranks(2, "emu").run(tensor_parallel, budget)) <= budget


def adapts(kind, budget, **settings):
    drop_old_models()
    model = quantised.build(kind, 0, depth=6)
    optimizer, losses = torch.optim.AdamW(model.parameters()), []
    torch.accelerator.reset_peak_memory_stats()
    with emulator.memory_limit(budget):
        zeroshard.shard(model, optimizer, {"stage": 3, **settings}, device="emu", memory_budget=budget)
        for step in range(3):
            (loss := model(quantised.data(step, dist.get_rank()).repeat(64, 1)).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    return zeroshard.stats(model).peak_bytes, losses, quantised.plain_parts(model.state_dict())


@pytest.mark.full
@pytest.mark.parametrize("kind", ["nf4", "int8", "torchao-int8"])
def test_adapters_over_quantised_weights(ranks, kind):
    expected = ranks(2, "emu").run(adapts, kind, None)
    # 8-bit layers keep inputs where no hook sees them, for as long as the loss lives, so a budget counts them twice.
    frugal = ranks(2, "emu").run(adapts, kind, None, **FRUGAL)
    least, most = (max(peak for peak, *_ in outcomes) for outcomes in (frugal, expected))
    found = ranks(2, "emu").run(adapts, kind, int(max(1.05 * least, 0.8 * most)))
    torch.testing.assert_close([each[1:] for each in found], [each[1:] for each in expected], rtol=0, atol=0)


class Writer(Net):
    @torch.no_grad()
    def generate(self, x):
        for _ in range(3):
            x = x + self(x).sum()
        return x.tanh()


def several_models(job, kind, limit):
    """A policy that generates, beside a reference model, or a critic that is trained too."""
    drop_old_models()
    torch.accelerator.reset_peak_memory_stats()
    policy, other, losses = Writer(6, WIDTH), Net(6, WIDTH), []
    with emulator.memory_limit(limit):
        optimizers = [job.prepare(policy)[1]]
        optimizers += [job.prepare(other)[1]] if kind == "critic" else []
        if kind != "critic":
            job.shard(other.requires_grad_(False))
        for step in range(5):
            batch = policy.generate(job.data(ROWS, WIDTH))
            (loss := (policy(batch) - other(batch)).square().mean()).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
            if kind == "asleep" and step < 3:
                zeroshard.sleep(policy)
                zeroshard.wake(policy)
    return zeroshard.stats(policy).peak_bytes, losses, policy, other


@pytest.mark.parametrize("share", [full(0.9), 0.65])
@pytest.mark.parametrize("kind", ["critic", full("reference"), full("asleep")])
def test_models_on_one_device_share_the_budget(ranks, kind, share):
    expected = run(ranks, several_models, SETUP, kind, None, stage=3)
    budget = int(share * max(peak for peak, *_ in expected))
    found = run(ranks, several_models, SETUP, kind, budget, memory_budget=budget)
    torch.testing.assert_close([each[1:] for each in found], [each[1:] for each in expected], rtol=0, atol=0)


def compiled():
    torch.compiler.reset()
    model = Net(4, WIDTH)
    for block in model.blocks:
        block.compile(backend="aot_eager")
    return model


@pytest.mark.full
def test_compiled_blocks(ranks):
    expected = run(ranks, trains, SETUP, (ROWS,) * 3, 1, None, compiled, stage=3)
    assert_same_bits(within(ranks, int(0.8 * peak_of(expected)), make=compiled), expected)


def copies(job):
    model, _ = job.prepare(Net(2, WIDTH), memory_budget="1GiB")
    twin, batch = copy.deepcopy(model), job.data(4, WIDTH)
    with torch.no_grad():
        torch.testing.assert_close(twin.eval()(batch), model.eval()(batch))


@pytest.mark.full
def test_a_copy_is_an_ordinary_model(ranks):
    run(ranks, copies, SETUP)


def pipelined(name):
    pipeline, alone = Pipeline(name, memory_budget="1GiB", stage=3), Alone()
    torch.testing.assert_close(pipeline.train(range(4)), alone.train(range(4)), rtol=2e-4, atol=0)
    pipeline.assert_equals(alone.model, 2e-5)
    return [zeroshard.stats(part).chosen_settings for part in pipeline.parts]


@pytest.mark.full
@pytest.mark.parametrize("name", ["1F1B", "ZBVZeroBubble"])
def test_the_stages_of_a_pipeline(ranks, name):
    for chosen in ranks(4, "emu").run(pipelined, name):
        assert all("recomputed_blocks" not in each for each in chosen)


def other_steps(job, kind):
    drop_old_models()
    model = Net(3, WIDTH)
    optimizer = job.optimizer(model.parameters())
    job.shard(model, optimizer, precision="fp16" if kind == "scaled" else None)
    scaler = torch.amp.GradScaler("emu", init_scale=2.0**19, enabled=kind == "scaled")  # the first steps overflow

    def closure():
        optimizer.zero_grad()
        scaler.scale(loss := model(batch).float().square().mean()).backward()
        return loss

    for _ in range(2 if kind == "closure" else 7):
        batch = job.data(8, WIDTH)
        if kind == "closure":
            optimizer.step(closure)
        else:
            closure()
            scaler.step(optimizer)
            scaler.update()
    assert "recomputed_blocks" not in (zeroshard.stats(model).chosen_settings or {})
    return model


@pytest.mark.full
@pytest.mark.parametrize("kind", ["closure", "scaled"])
def test_steps_that_take_a_closure_or_are_skipped(ranks, kind):
    found, expected = (run(ranks, other_steps, SETUP, kind, stage=3, memory_budget=b) for b in ("1GiB", None))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
