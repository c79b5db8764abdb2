"""`memory_budget` on the emulated accelerator, against the best of a grid of settings chosen by hand."""

import functools
import gc
import logging
import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

import zeroshard
from benchmarks.job import Job, JobError
from benchmarks.memory import MIB
from benchmarks.models import GPT
from benchmarks.results import Figure, Row, figure
from benchmarks.workloads import Options, Workload
from tests import emulator
from zeroshard._budget import planner
from zeroshard._budget.footprint import Habits, footprint_of
from zeroshard._budget.start import Room, start
from zeroshard._plan import make_plan

WIDTH, BLOCKS, VOCABULARY, TOKENS = 64, 6, 256, 128
SCALE = 32  # of the width and of the tokens, so that bytes grow with its square and operations with its cube
RATES = {"flops": 3e14 / SCALE**3} | {
    name: rate / SCALE**2
    for name, rate in {
        "device_bandwidth": 2e12,
        "copy_bandwidth": 2.5e10,
        "link_bandwidth": 1e11,
        "thread_bandwidth": 1e10,
        "host_bandwidth": 8e10,
    }.items()
}
WARM_STEPS = 2
BUDGETS = 6

Settings = dict[str, Any]


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear, rank: int = 2) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, bias=False)
        self.up = nn.Linear(rank, base.out_features, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.base(x) + self.up(self.down(x))


class Experts(nn.Module):
    """In place of a linear layer: each token goes to one of four."""

    def __init__(self, like: nn.Linear) -> None:
        super().__init__()
        self.router = nn.Linear(like.in_features, 4)
        self.experts = nn.ModuleList(nn.Linear(like.in_features, like.out_features) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        weights, chosen = self.router(tokens).softmax(-1).max(-1)
        order, counts = chosen.argsort(), F.one_hot(chosen, len(self.experts)).sum(0).tolist()
        outputs = [expert(part) for expert, part in zip(self.experts, tokens[order].split(counts), strict=True)]
        return (torch.cat(outputs)[order.argsort()] * weights[:, None]).unflatten(0, x.shape[:2])


def gpt(blocks: int = BLOCKS) -> GPT:
    return GPT(WIDTH, blocks, VOCABULARY)


def lora() -> GPT:
    model = gpt().requires_grad_(False)
    for block in model.blocks:
        block.qkv, block.down = Adapted(block.qkv), Adapted(block.down)
    return model


def mixture() -> GPT:
    model = gpt()
    for block in model.blocks:
        block.up = Experts(block.up)
    return model


MODELS = {"GPT": gpt, "LoRA": lora, "Mixture of experts": mixture}
DEEPER = {f"{blocks} blocks": functools.partial(gpt, blocks) for blocks in (16, 32)}
OFFLOADED = {"stage": 3, "memory": {"cpu_offloading": True, "activation_offloading": True}}


def grid() -> list[Settings]:
    """Each way to spare the state's memory, with each way to spare the activations'."""
    visiting = {"step_on_device": True}
    states: list[Settings] = [
        {"stage": 2},
        {"stage": 3, "reshard_after_forward": False},
        {"stage": 3},
        {"stage": 3, "memory": {"optimizer_offloading": 0.5, **visiting}},
        {"stage": 3, "memory": {"optimizer_offloading": True, **visiting}},
        {"stage": 3, "memory": {"parameter_offloading": True}},
    ]
    found = [state | {"activation_checkpointing": every} for state in states for every in (False, 2, True)]
    for state in [*states[2:], {"stage": 3, "memory": {"cpu_offloading": True}}]:
        memory = state.get("memory", {}) | {"activation_offloading": True}
        found.append(state | {"activation_checkpointing": True, "memory": memory, "overlap": {"max_pending_syncs": 1}})
    return [*found, found[-1] | {"prefetch_units": 0}]


@dataclass(frozen=True)
class Run:
    seconds: float = 0.0
    """Of a steady step."""
    peak_bytes: int = 0
    """From `shard` on."""
    races: int = 0
    chosen: Settings | None = None
    least: int | None = None
    """The budget that a refusal has named."""


def train(_: object, name: str, settings: Settings, steps: int, limit: int | None) -> Run:
    logging.getLogger("zeroshard").setLevel(logging.ERROR)
    empty_the_device()
    torch.manual_seed(0)
    model, random = (MODELS | DEEPER)[name](), torch.Generator().manual_seed(dist.get_rank())
    optimizer = torch.optim.AdamW([parameter for parameter in model.parameters() if parameter.requires_grad])
    warm = WARM_STEPS + ("memory_budget" in settings)  # its settings begin after the step that it measures
    batches = torch.randint(VOCABULARY, (warm + steps, 1, TOKENS + 1), generator=random)
    batches = batches.pin_memory()  # so that their copies do not stop the host
    emulator.reset()
    torch.accelerator.reset_peak_memory_stats()
    try:
        with emulator.memory_limit(limit):
            zeroshard.shard(model, optimizer, device="emu", units=model.blocks, **settings)
            for step, pinned in enumerate(batches):
                batch = pinned.to("emu", non_blocking=True)
                if step == warm:
                    torch.accelerator.synchronize()
                    begin = emulator.clock()
                F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                optimizer.step()
                optimizer.zero_grad()
    except zeroshard.ConfigError as error:
        return Run(least=int(re.search(r"would do is (\d+) bytes", str(error))[1]))
    stats = zeroshard.stats(model)  # which waits for a step that the host may still be making
    torch.accelerator.synchronize()
    return Run((emulator.clock() - begin) / steps, stats.peak_bytes, len(emulator.races()), stats.chosen_settings)


def empty_the_device() -> None:
    """A model's memory goes once all ranks have dropped it, on a thread."""
    gc.collect()
    if not gc.get_freeze_count():
        gc.freeze()  # or each collection would walk all of PyTorch
    dist.barrier()
    held = None
    while held != (held := torch.accelerator.memory_allocated()):
        time.sleep(0.03)
        gc.collect()


def run(job: Job, name: str, settings: Settings, steps: int, limit: int | None = None) -> Run:
    ranks = job.call(train, name, settings, steps, limit).values
    highest = (max(getattr(rank, field) for rank in ranks) for field in ("seconds", "peak_bytes", "races"))
    return Run(*highest, ranks[0].chosen, ranks[0].least)


def least_budget(job: Job, name: str) -> int:
    """As a user finds it: `shard` names what the state needs, and the first step what the rest does."""
    least = 1
    for _ in range(2):
        least = run(job, name, {"memory_budget": least}, 1).least or least
    return least


def planning_seconds() -> float:
    """For 80 blocks of width 8,192 on 64 devices of 40 GiB: what `shard` does, and what follows a measured step."""
    blocks, width, tokens, config = 80, 8192, 4096, zeroshard.Config(memory_budget="40GiB", precision="bf16")
    with torch.device("meta"):
        model = GPT(width, blocks, 320_000)
    begin = time.process_time()
    layouts = make_plan(model, 64, config).layouts
    begun = start(config, layouts, blocks, Habits(), Room(config.memory_budget, 0, 1 << 40))
    profile, hidden = planner.Profile.blank(blocks, taken=8 << 30), 2 * tokens * width
    profile.outer[:], profile.inner[1:-1], profile.operations[1:-1] = hidden, 16 * hidden, 24 * tokens * width**2
    planner.fastest(footprint_of(layouts, 0, begun.options, Habits()), profile, config.memory_budget)
    return time.process_time() - begin


def budget(options: Options) -> Iterator[Row | Figure]:
    """A GPT of 6 blocks in fp32 with AdamW and clipping, the same with LoRA, and with 4 experts in each block, on 2
    emulated devices. Width 64 and 128 tokens are timed as 2,048 and 4,096, which have the same proportions in memory.
    Six budgets, in equal ratios from what plain stage 2 needs to the least that zeroshard accepts, are each the
    device's limit. The grid has 24 settings; the best that fits a budget is found from their peaks."""
    ratios, fullness, races = [], [], 0
    with Job(Workload(WIDTH, BLOCKS, device="emu", rates=RATES), options) as job:
        for name in MODELS:
            by_hand = [run(job, name, settings, options.steps) for settings in grid()]
            roomy, least = 1.1 * by_hand[0].peak_bytes, least_budget(job, name)
            for index in reversed(range(BUDGETS)):
                nbytes = round(least * (roomy / least) ** (index / (BUDGETS - 1)))
                own = run(job, name, {"memory_budget": nbytes}, options.steps, limit=nbytes)
                if own.least is not None:
                    raise JobError(f"{name}: a budget of {nbytes} bytes was refused, though {least} should do.")
                values = {"Budget, MiB": nbytes / MIB, "Peak, MiB": own.peak_bytes / MIB}
                values["Modelled step, ms"] = 1000 * own.seconds
                if fitting := [each.seconds for each in by_hand if each.peak_bytes <= nbytes]:
                    values["Best of the grid, ms"] = 1000 * min(fitting)
                    ratios.append(own.seconds / min(fitting))
                fullness.append(own.peak_bytes / nbytes)
                races += own.races
                yield Row(label=f"{name}, budget {BUDGETS - index}", values=values)
        shallow, deep = (run(job, name, OFFLOADED, 1).peak_bytes for name in DEEPER)
    yield figure("Modelled peak over the budget, at worst", max(fullness), "≤", 1)
    yield figure("Modelled step over the grid's best, at worst", max(ratios), "≤", 1.1)
    yield figure("Modelled peak at 32 blocks over that at 16, with everything offloaded", deep / shallow, "≤", 1)
    yield figure("Planning for 70B parameters on the meta device, CPU s", planning_seconds(), "<", 1)
    yield Figure(name="zeroshard's races", value=races, relation="≤", bound=0, check=True)
