"""Generation, `stream_weights` and `sleep` in one round of reinforcement learning, for each kind of model."""

import gc
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import zeroshard
from tests import devices
from tests.handoff.test_generation import traffic
from tests.memory.measure import allocated, drop_old_models
from tests.meshes.layouts import mesh_of
from tests.models import Block
from tests.quantised import models as quantised
from tests.quantised.models import WIDTH, plain_parts
from tests.reference import run, sampled

SETUPS = [{"ranks": 2, "stage": stage, "device": "emu"} for stage in (1, 2, 3)]
SETUPS += [{"ranks": 2, "stage": 3, "device": "emu", "precision": "bf16", "memory": {"cpu_offloading": True}}]
SETUPS += [{"ranks": 2, "stage": 2}, {"ranks": 2, "stage": 3}, {"ranks": 2, "stage": 3, "transport": "network"}]
KINDS = ["nf4", "two_optimizers", "ignored", "tied", "lora", "checkpointed", *quantised.KINDS[1:]]


class Policy(nn.Sequential):
    @torch.no_grad()
    def generate(self, x, count):
        for _ in range(count):
            x = self(x).tanh()
        return x


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.01)


def prepare(job, kind):
    torch.manual_seed(0)
    model = Policy(*(quantised.build(kind, 0) if kind in quantised.KINDS else (Block(WIDTH) for _ in range(3))))
    options = {"checkpointed": {"activation_checkpointing": True}, "budget": {"memory_budget": 5 << 20}}.get(kind, {})
    if kind == "tied":
        model[2].up.weight = model[0].up.weight
    elif kind == "lora":
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["up"], modules_to_save=["norm"]))
    elif kind == "ignored":
        dtype = torch.bfloat16 if job.settings.get("precision") else torch.float32  # `precision` does not cast them
        options = {"ignore": [model[1].to(job.device, dtype), model[2].norm.to(job.device, dtype).bias]}
    elif kind == "tensor_parallel":
        mesh = mesh_of(data=2, tensor=2)
        model = Policy(*(nn.Sequential(nn.Linear(WIDTH, 8), nn.Linear(8, WIDTH)) for _ in range(2))).to(job.device)
        parallelize_module(model, mesh["tensor"], {"*.0": ColwiseParallel(), "*.1": RowwiseParallel()})
        options = {"mesh": mesh["data"]}
    if kind == "two_optimizers":
        matrices, vectors = ([p for p in model.parameters() if p.dim() == dim] for dim in (2, 1))
        return job.shard(model, [torch.optim.Adafactor(matrices), adamw(vectors)])
    return job.shard(model, [adamw([p for p in model.parameters() if p.requires_grad])], **options)


def hand_off(job, model, kind, folder, base):
    if job.rank == 0 or kind == "tensor_parallel":
        streamed, state = (plain_parts(dict(x)) for x in (zeroshard.stream_weights(model), model.state_dict()))
        assert list(streamed) == list(state)
        torch.testing.assert_close(streamed, state, rtol=0, atol=0)
        for name, value in plain_parts(dict(zeroshard.stream_weights(model, torch.float16))).items():
            uncast = ".base.weight" in name or name.endswith("SCB") or not value.is_floating_point()
            torch.testing.assert_close(value, state[name] if uncast else state[name].half(), rtol=0, atol=0)
    dist.barrier(devices.host_group())
    zeroshard.sleep(model, folder)
    assert base is None or allocated() <= base
    for use in (lambda: model.generate(job.data(1, WIDTH), 1), model.state_dict):
        with pytest.raises((zeroshard.UnsupportedError, RuntimeError), match="asleep"):
            use()
    zeroshard.wake(model)


@torch.compiler.set_stance("force_eager")  # bitsandbytes would compile its kernels
def rounds(job, kind, folder):
    drop_old_models()
    base = allocated() if job.device.type != "cpu" else None
    model, optimizers = prepare(job, kind)
    results = []
    for number in range(3):
        prompts = quantised.data(number, job.rank // (1 + (kind == "tensor_parallel")))
        loss = model(model.generate(prompts, 2)).float().square().mean()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
        results.append(loss.item())
        del prompts, loss
        if number:
            model.zero_grad()
        if folder is not None and number < 2:
            gc.collect()
            hand_off(job, model, kind, folder if number else None, base)
    if job.settings.get("transport") == "network" or (base is not None and kind != "budget"):
        few, many = (traffic(model, lambda n=n: model.generate(quantised.data(0, 0), n)) for n in (1, 4))
        assert many <= few  # the first may prefetch a unit that only training uses
    state = plain_parts(model.state_dict())
    dist.barrier(devices.host_group())
    return results, state


def check(ranks, setup, kind, folder):
    expected = run(ranks, rounds, setup, kind, None)
    torch.testing.assert_close(run(ranks, rounds, setup, kind, folder), expected, rtol=0, atol=0)


@sampled(SETUPS, count=1, every=6, kind=KINDS)
def test_handing_off_changes_no_bit_and_frees_the_device(ranks, tmp_path, kind, setup):
    check(ranks, setup, kind, tmp_path)


@pytest.mark.full
def test_so_it_is_under_a_budget(ranks, tmp_path):
    check(ranks, {"ranks": 2, "device": "emu"}, "budget", tmp_path)


@pytest.mark.full
@pytest.mark.parametrize("stage", [2, 3])
def test_so_it_is_beside_tensor_parallelism(ranks, tmp_path, stage):
    check(ranks, {"ranks": 4, "stage": stage, "transport": "network"}, "tensor_parallel", tmp_path)


class Engine:
    """Stands for an inference engine."""

    def __init__(self):
        self.weights = {}

    def rollouts(self):
        return quantised.data(0, dist.get_rank())

    def load_weights(self, pairs):
        self.weights.update(pairs)


def page(job):
    model, (optimizer,) = prepare(job, "plain")
    before, engine = model.state_dict()["0.up.weight"].clone(), Engine()
    (code,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/post-training.md").read_text(), re.S
    )
    exec(code, {"zeroshard": zeroshard, "torch": torch, "model": model, "optimizer": optimizer, "engine": engine})
    torch.testing.assert_close(plain_parts(engine.weights), {k: v.bfloat16() for k, v in model.state_dict().items()})
    assert not torch.equal(model.state_dict()["0.up.weight"], before)


def test_the_round_in_the_docs_hands_over_the_trained_weights(ranks):
    run(ranks, page, {"ranks": 2, "stage": 3, "device": "emu"})
