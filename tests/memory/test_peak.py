"""The peak that `estimate` predicts, beside the one that the emulated accelerator's allocator counts."""

import contextlib
import copy
import itertools
import sys
from unittest import mock

import peft
import pytest
import torch
import transformers as tf
from torch import nn

import zeroshard
from benchmarks.models import GPT
from tests import devices
from tests.memory.measure import device_growth
from tests.reference import full, run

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


def lora(model, change=lambda model: model):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "kernels", None)  # or importing bitsandbytes would look for one on the network
        return peft.get_peft_model(change(model), peft.LoraConfig(r=4, target_modules="all-linear"))


def four_bits(model):
    """As transformers does when it loads a model."""
    from bitsandbytes.nn import Linear4bit

    for parent in list(model.model.layers.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, nn.Linear):
                packed = Linear4bit(layer.in_features, layer.out_features, False, None, False, "nf4")
                packed.load_state_dict(layer.state_dict())
                setattr(parent, name, packed.to(devices.current()).cpu())
    model.is_loaded_in_4bit = True
    return model


def unpacking_as_on_cuda():
    """There it is one kernel, which allocates only its result. bitsandbytes' code for other devices has temporaries."""
    if (ops := sys.modules.get("bitsandbytes.backends.default.ops")) is None:
        return contextlib.nullcontext()

    def on_the_host(packed, scales, code, *rest, unpack=ops._dequantize_4bit_compute):
        return unpack(packed.cpu(), scales.cpu(), code.cpu(), *rest).to(packed.device)

    return mock.patch.object(ops, "_dequantize_4bit_compute", on_the_host)


MODELS = {
    "gpt": lambda: GPT(64, 6, VOCABULARY),
    "llama": llama,
    "lora": lambda: lora(llama()),
    "planned lora": lambda: lora(llama()),
    "qlora": lambda: lora(llama(), four_bits),
    "planned qlora": lambda: lora(llama(), four_bits),
    "wide gpt": lambda: GPT(384, 4, VOCABULARY),  # large enough that no blocks share a unit
    "mixtral": lambda: tf.MixtralForCausalLM(tf.MixtralConfig(num_local_experts=4, **SIZES)),
    "experts": lambda: nn.Sequential(
        nn.Embedding(VOCABULARY, 64), *(Experts(64) for _ in range(6)), nn.Linear(64, VOCABULARY)
    ),
}
# These are estimated from the plain model, as the command line does.
PLANNED = {"planned lora": {"lora_rank": 4}, "planned qlora": {"lora_rank": 4, "weight_bits": 4}}


def loss_of(model, tokens):
    if hasattr(model, "config"):
        return model(input_ids=tokens, labels=tokens, use_cache=False).loss
    return nn.functional.cross_entropy(model(tokens).float().flatten(0, 1), tokens.flatten())


def predicted_over_real(job, name, shape, passes=1):
    model = MODELS[name]()
    batch = {"batch_size": shape[0], "sequence_length": shape[1], "accumulation_steps": passes}
    predicted = zeroshard.estimate(
        llama() if name in PLANNED else model, job.size, **batch, **PLANNED.get(name, {}), **job.settings
    )
    with unpacking_as_on_cuda(), device_growth() as growth:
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
QUICK = [
    ("gpt", "stage 3, bf16", "long"),
    ("gpt", "half offloaded", "short"),
    ("llama", "everything offloaded", "long"),
    ("planned qlora", "stage 3", "short"),
    ("qlora", "stage 2, recomputed", "long"),
    ("experts", "optimizer offloaded", "short"),
]
# Each model meets a third of the settings in each shape. Products in bf16 are too slow for the wide one.
CASES = [
    case
    for (m, model), (s, settings), (b, shape) in itertools.product(*map(enumerate, (MODELS, SETTINGS, SHAPES)))
    if (case := (model, settings, shape)) in QUICK
    or ((m + s + b) % 3 == 0 and not (model == "wide gpt" and "precision" in SETTINGS[settings] and shape == "long"))
]


@pytest.mark.parametrize(("model", "settings", "shape"), [case if case in QUICK else full(*case) for case in CASES])
def test_the_peak_is_within_a_tenth_of_the_emulators(ranks, model, settings, shape):
    setup = {"ranks": 2, "device": "emu", **SETTINGS[settings]}
    assert min(run(ranks, predicted_over_real, setup, model, SHAPES[shape])) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("stage", [full(1), 2, full(3)])
def test_so_it_is_with_accumulation_on_three_ranks(ranks, stage):
    setup = {"ranks": 3, "device": "emu", "stage": stage}
    assert min(run(ranks, predicted_over_real, setup, "gpt", (2, 16), 2)) == pytest.approx(1, abs=0.1)


def test_device_memory_gives_the_fastest_settings_that_fit_and_keeps_those_given():
    model, batch = GPT(64, 6, VOCABULARY), {"batch_size": 8, "sequence_length": 64}
    needed = zeroshard.estimate(model, 4, stage=1, **batch).peak_bytes
    roomy, short = (zeroshard.estimate(model, 4, device_memory=n, **batch) for n in (needed, needed // 2))
    assert (roomy.fits, roomy.fitting_settings) == (True, {"stage": 1})
    assert (short.fits, short.fitting_settings) == (False, {"stage": 1, "activation_checkpointing": True})
    assert zeroshard.estimate(model, 4, device_memory=needed // 2, **batch, **short.fitting_settings).fits
    assert zeroshard.estimate(model, 4, stage=3, device_memory="1GiB").fitting_settings == {"stage": 3}
    assert zeroshard.estimate(model, 4, device_memory="1KiB").fitting_settings is None


def test_any_input_can_be_counted_and_the_model_is_left_as_it_is():
    model = nn.Sequential(nn.Conv2d(3, 8, 1), nn.BatchNorm2d(8), nn.Dropout())
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    found = zeroshard.estimate(model, 2, loss=lambda model: model(torch.empty(1000, 3, 1000, 1000)).sum())
    assert 3 <= found.activation_bytes / (4 * 8 * 1000**3) <= 5  # in feature maps, which would take 32 GB each
    torch.testing.assert_close(model.state_dict(), before)
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(zeroshard.ConfigError, match="its input is not known"):
        zeroshard.estimate(model, 2, batch_size=4)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"batch_size": 2}, "sequence_length: is needed"),
        ({"sequence_length": 2}, "batch_size: is needed"),
        ({"batch_size": 0, "sequence_length": 2}, "batch_size: should be a whole number"),
        ({"batch_size": 2, "loss": print}, "loss: should be a function"),
        ({"loss": lambda model: model("text")}, "fails on tensors without values"),
        ({"lora_rank": True}, "lora_rank: should be a whole number"),
        ({"weight_bits": 3}, "4 or 8"),
        ({"device_memory": "24"}, "device_memory: should be bytes"),
        ({"memory_budget": "1GiB"}, "Pass device_memory="),
    ],
)
def test_a_bad_question_is_refused(arguments, words):
    with pytest.raises(zeroshard.ConfigError, match=words):
        zeroshard.estimate(GPT(8, 2, 8), 2, **arguments)
