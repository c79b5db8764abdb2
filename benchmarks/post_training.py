"""One step of DPO and one of GRPO, on transformers' Llama with a frozen reference.

The steps do what TRL's do, and are written out so that FSDP2 runs them too: Accelerate has it only on GPUs.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.compare import MEMORY, STEP, losses_agree, ratio
from benchmarks.contenders import LEARNING_RATE, replicated
from benchmarks.job import Job
from benchmarks.memory import MIB, trim_heap
from benchmarks.results import Figure, Row, figure
from benchmarks.trainer import Trainer, calm_gloo
from benchmarks.workloads import Options, Workload
from tests import emulator

LLAMA = Workload(width=384, blocks=8, vocabulary=2048, sequences=4, length=16)
NEW_TOKENS, FEW_TOKENS, BETA = 24, 6, 0.1
SENT = "Sent by all ranks, MiB"


@dataclass
class Models:
    policy: nn.Module
    reference: nn.Module
    optimizer: torch.optim.Optimizer
    generating: Callable[[], AbstractContextManager[Any]]
    """A context that gives what has `generate`."""


Wrap = Callable[[Any, Any, Workload], Models]


def adamw(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)


def ddp(policy: Any, reference: Any, workload: Workload) -> Models:
    return Models(replicated(policy), reference, adamw(policy), partial(nullcontext, policy))


def fsdp2(policy: Any, reference: Any, workload: Workload) -> Models:
    from torch.distributed.fsdp import FSDPModule, fully_shard

    mesh = dist.init_device_mesh(workload.device, (workload.ranks,))
    for model in (policy, reference):
        for layer in model.model.layers:
            fully_shard(
                layer, mesh=mesh, reshard_after_forward=model is reference or layer is not model.model.layers[-1]
            )
        fully_shard(model, mesh=mesh, reshard_after_forward=model is reference)

    @contextmanager
    def generating() -> Iterator[Any]:
        """Its users keep the weights gathered by hand."""
        layers: list[FSDPModule] = list(policy.model.layers[:-1])
        for layer in layers:
            layer.set_reshard_after_forward(False)
        yield policy
        for layer in layers:
            layer.set_reshard_after_forward(True)
        for module in (*policy.model.layers, policy):
            module.reshard()

    return Models(policy, reference, adamw(policy), generating)


def sharded(policy: Any, reference: Any, workload: Workload, **settings: Any) -> Models:
    import zeroshard  # Only here, so that it does not count in the peers' memory.

    _, optimizer = zeroshard.shard(policy, adamw(policy), stage=3, **settings)
    zeroshard.shard(reference, stage=3, **settings)
    return Models(policy, reference, optimizer, partial(nullcontext, policy))


OURS = "zeroshard stage 3"
CONTENDERS: dict[str, Wrap] = {OURS: partial(sharded, transport="network"), "DDP": ddp, "FSDP2": fsdp2}


def build(trainer: Any, workload: Workload, wrap: Wrap) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": workload.width, "intermediate_size": 8 * workload.width // 3}
    sizes |= {"num_hidden_layers": workload.blocks, "num_attention_heads": workload.width // 64}
    torch.manual_seed(0)
    policy = LlamaForCausalLM(LlamaConfig(vocab_size=workload.vocabulary, eos_token_id=None, **sizes))
    reference = copy.deepcopy(policy.to(workload.device)).requires_grad_(False)
    trainer.workload, trainer.models = workload, wrap(policy, reference, workload)
    torch.manual_seed(dist.get_rank())


def log_probabilities(model: nn.Module, tokens: Tensor, count: int) -> Tensor:
    """Of the last `count` tokens."""
    logits = model(tokens, use_cache=False, logits_to_keep=count + 1).logits[:, :-1]
    return -F.cross_entropy(logits.flatten(0, 1), tokens[:, -count:].flatten(), reduction="none").view(-1, count)


def learn(models: Models, tokens: Tensor, count: int, loss_of: Callable[[Tensor, Tensor], Tensor]) -> float:
    """Returns the tokens' mean log-probability, by which runs can be compared: GRPO's own loss is near zero."""
    with torch.no_grad():
        frozen = log_probabilities(models.reference, tokens, count)
    loss_of(own := log_probabilities(models.policy, tokens, count), frozen).backward()
    torch.nn.utils.clip_grad_norm_(models.policy.parameters(), 1.0)
    models.optimizer.step()
    models.policy.zero_grad()
    return own.mean().item()


def dpo(trainer: Any) -> float:
    workload = trainer.workload
    tokens = torch.randint(workload.vocabulary, (workload.sequences, workload.length + NEW_TOKENS))

    def loss_of(own: Tensor, frozen: Tensor) -> Tensor:
        chosen, rejected = (own - frozen).sum(1).chunk(2)
        return -F.logsigmoid(BETA * (chosen - rejected)).mean()

    return learn(trainer.models, tokens.to(workload.device), NEW_TOKENS, loss_of)


def grpo(trainer: Any, count: int = NEW_TOKENS) -> float:
    workload = trainer.workload
    prompts = torch.randint(workload.vocabulary, (1, workload.length)).repeat(workload.sequences, 1)
    with trainer.models.generating() as model:
        tokens = model.generate(prompts.to(workload.device), max_new_tokens=count, do_sample=True, top_k=0)
    rewards = (tokens[:, -count:] / workload.vocabulary).mean(1, keepdim=True)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

    def loss_of(own: Tensor, frozen: Tensor) -> Tensor:
        divergence = (frozen - own).exp() - (frozen - own) - 1
        return (BETA * divergence - (own - own.detach()).exp() * advantages).mean()

    return learn(trainer.models, tokens, count, loss_of)


STEPS = {"DPO": dpo, "GRPO": grpo}


def warm_up(trainer: Trainer, step: Callable[[Trainer], float]) -> None:
    """The first step makes optimizer state, and DDP rebuilds its buckets in the second."""
    step(trainer)
    calm_gloo()
    trim_heap()
    step(trainer)


def loopback_bytes() -> int:
    return int(Path("/sys/class/net/lo/statistics/tx_bytes").read_text())


@dataclass(frozen=True)
class Measured:
    seconds: float
    peak_bytes: int
    sent_bytes: int
    loss: float


def on_cpus(job: Job, step: Callable[..., float], *arguments: Any) -> Measured:
    before, call = loopback_bytes(), job.call(step, *arguments)
    return Measured(call.seconds, call.peak.total, loopback_bytes() - before, fmean(call.values))


def row(label: str, steps: list[Measured], columns: tuple[str, str, str]) -> Row:
    time, sent = median(each.seconds for each in steps), median(each.sent_bytes for each in steps)
    values = 1000 * time, max(each.peak_bytes for each in steps) / MIB, sent / MIB
    return Row(label=label, values=dict(zip(columns, values, strict=True)))


def post_training(options: Options) -> Iterator[Row | Figure]:
    """A Llama of 16M parameters and its frozen reference, in fp32 on 2 CPU ranks that send through gloo. Each rank has
    4 sequences of 16 + 24 tokens: two pairs for DPO, and for GRPO one prompt, whose completions it samples. FSDP2 keeps
    its weights gathered while it generates. Bytes are those of the loopback interface, so the machine must be idle."""
    with ExitStack() as stack:
        jobs = {label: stack.enter_context(Job(LLAMA, options)) for label in CONTENDERS}
        for label, job in jobs.items():
            job.call(build, LLAMA, CONTENDERS[label])
        for name, step in STEPS.items():
            for job in jobs.values():
                job.call(warm_up, step)
            turns = [[on_cpus(job, step) for job in jobs.values()] for _ in range(options.steps)]
            runs = dict(zip(jobs, map(list, zip(*turns, strict=True)), strict=True))
            yield from (row(f"{name}: {label}", steps, (STEP, MEMORY, SENT)) for label, steps in runs.items())
            seconds = {label: [each.seconds for each in steps] for label, steps in runs.items()}
            yield from (ratio(f"{name}: step over {peer}'s", seconds[OURS], seconds[peer]) for peer in ("DDP", "FSDP2"))
            yield losses_agree(([each.loss for each in steps] for steps in runs.values()), 1e-3)
        few, many = (on_cpus(jobs[OURS], grpo, count).sent_bytes for count in (FEW_TOKENS, NEW_TOKENS))
    yield figure(f"GRPO: bytes sent with {NEW_TOKENS} new tokens over those with {FEW_TOKENS}", many / few, "≤", 1.01)


def on_the_emulator(trainer: Trainer, step: Callable[[Trainer], float]) -> tuple[Measured, int]:
    """With the races so far."""
    torch.accelerator.synchronize()
    torch.accelerator.reset_peak_memory_stats()
    begin, before = emulator.clock(), emulator.counters()["collective_bytes"]
    loss = step(trainer)
    torch.accelerator.synchronize()
    moved = emulator.counters()["collective_bytes"] - before
    return Measured(emulator.clock() - begin, trainer.device_peak(), moved, loss), len(emulator.races())


def post_training_device(options: Options) -> Iterator[Row | Figure]:
    """The steps of `post-training` on 2 emulated devices. With so few tokens, the modelled time is mostly that of
    launching kernels."""
    workload, losses, races = replace(LLAMA, device="emu"), [], 0
    columns = ("Modelled step, ms", "Peak device memory of a rank, MiB", "Sent by a rank, MiB")
    for label, wrap in CONTENDERS.items():
        losses.append([])
        with Job(workload, options) as job:
            job.call(build, workload, wrap)
            for name, step in STEPS.items():
                job.call(warm_up, step)
                calls = [job.call(on_the_emulator, step).values for _ in range(options.steps)]
                yield row(f"{name}: {label}", [measured for ranks in calls for measured, _ in ranks], columns)
                losses[-1] += [fmean(measured.loss for measured, _ in ranks) for ranks in calls]
            races += sum(found for _, found in calls[-1]) * (label == OURS)
    yield losses_agree(losses, 1e-3)
    yield Figure(name="zeroshard's races", value=races, relation="≤", bound=0, check=True)
