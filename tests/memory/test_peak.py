"""The peak that `estimate` predicts, beside the one that the emulated accelerator's allocator counts."""

import sys

import peft
import pytest
import torch
import transformers as tf
from torch import nn

import zeroshard
from benchmarks.models import GPT
from tests.memory.measure import device_growth
from tests.reference import run
from zeroshard._engine.device import memory

VOCABULARY = 256
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 192,
    "num_hidden_layers": 6,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": VOCABULARY,
}


class Experts(nn.Module):
    """Each expert is a module, and the shapes of its tensors depend on the router's values."""

    def __init__(self, width):
        super().__init__()
        self.router = nn.Linear(width, 4)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width)) for _ in range(4)
        )

    def forward(self, x):
        weights, chosen = self.router(rows := x.flatten(0, -2)).softmax(-1).topk(2)
        result = torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            row, place = torch.where(chosen == number)
            result.index_add_(0, row, expert(rows[row]) * weights[row, place, None])
        return x + result.view_as(x)


def llama():
    return tf.LlamaForCausalLM(tf.LlamaConfig(**SIZES))


def lora(model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # or importing bitsandbytes would look for one on the network
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))


MODELS = {
    "gpt": lambda: GPT(64, 6, VOCABULARY),
    "llama": llama,
    "lora": lambda: lora(llama()),
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(num_local_experts=4, **SIZES)),
    "experts": lambda: nn.Sequential(
        nn.Embedding(VOCABULARY, 64), *(Experts(64) for _ in range(6)), nn.Linear(64, VOCABULARY)
    ),
}


def loss_of(model, tokens):
    if hasattr(model, "config"):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return nn.functional.cross_entropy(model(tokens).float().flatten(0, 1), tokens.flatten())


def predicted_over_real(job, make, shape, passes=1):
    model = MODELS[make]() if isinstance(make, str) else make()
    batch = {"batch_size": shape[0], "sequence_length": shape[1], "accumulation_steps": passes}
    predicted = zeroshard.estimate(model, job.size, **batch, **job.settings)
    memory._odd_factors.cache_clear()
    with device_growth() as growth:
        job.shard(model, optimizer := torch.optim.Adam([p for p in model.parameters() if p.requires_grad]))
        torch.accelerator.reset_peak_memory_stats()
        for _ in range(3):
            for _ in range(passes):
                loss_of(model, torch.randint(VOCABULARY, shape).to(job.device)).backward()
            optimizer.step()
            optimizer.zero_grad()
    return predicted.peak_bytes / growth.peak


SETTINGS = {
    "stage 1": {"stage": 1},
    "stage 2": {"stage": 2},
    "stage 3": {"stage": 3},
    "stage 1, bf16": {"stage": 1, "precision": "bf16"},
    "stage 3, bf16": {"stage": 3, "precision": "bf16"},
    "stage 2, recomputed": {"stage": 2, "activation_checkpointing": True},
    "stage 3, bf16, recomputed": {"stage": 3, "precision": "bf16", "activation_checkpointing": True},
    "not resharded": {"stage": 3, "reshard_after_forward": False, "activation_checkpointing": 2},
    "optimizer offloaded": {"stage": 2, "precision": "bf16", "memory": {"optimizer_offloading": True}},
    "all offloaded": {"stage": 3, "activation_checkpointing": True, "memory": {"cpu_offloading": True}},
    "half offloaded": {
        "stage": 3,
        "memory": {"optimizer_offloading": 0.5, "parameter_offloading": 0.3, "step_on_device": True},
    },
    "activations offloaded": {"stage": 3, "memory": {"activation_offloading": True}},
    "some activations offloaded": {"stage": 2, "recomputed_blocks": 2, "memory": {"activation_offloading": 0.6}},
    "everything offloaded": {
        "stage": 3,
        "precision": "bf16",
        "activation_checkpointing": True,
        "memory": {"cpu_offloading": True, "activation_offloading": True},
    },
    "kept and prefetched": {"stage": 3, "kept_units": 3, "prefetch_units": 2},
    "replicas": {"stage": 3, "shard_size": 1, "precision": "bf16"},
    "compressed": {"stage": 2, "memory": {"gradient_compression": True}},
    "no overlap": {"stage": 3, "overlap": {"enabled": False}},
}
SHAPES = {"long": (4, 64), "short": (1, 8)}
