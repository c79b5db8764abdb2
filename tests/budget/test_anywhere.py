"""Wherever the most frugal settings fit, a budget holds and changes no bit: in random runs, and in real models."""

import random

import pytest
import torch

import zeroshard
from tests import emulator
from tests.budget.runs import FRUGAL, SETUP, assert_same_bits, peak_of, trains, within
from tests.memory.measure import drop_old_models
from tests.reference import full, run


@pytest.mark.parametrize("seed", [0, *map(full, range(1, 8))])
def test_random_batches_and_budgets(ranks, seed):
    draw = random.Random(seed)
    setup = SETUP | {"optimizer": draw.choice(["sgd", "adamw"]), "precision": draw.choice([None, "bf16"])}
    rows, passes = [[draw.choice([2, 16, 60, 64, 200]) for _ in range(2)] for _ in range(4)], draw.choice([1, 1, 2])
    frugal = run(ranks, trains, setup | FRUGAL, rows, passes)
    budget = int(peak_of(frugal) * 1.05 * 3 ** draw.random())
    assert_same_bits(within(ranks, budget, rows, passes, setup=setup), frugal)


def language_model(job, kind, limit):
    """Its sequences grow, and it generates in between."""
    from tests.hf import tiny

    family, _, variant = kind.partition("+")
    drop_old_models()
    torch.accelerator.reset_peak_memory_stats()
    model, results = tiny.build(family).train(), []
    if variant.endswith("checkpoints"):
        model.gradient_checkpointing_enable({"use_reentrant": variant.startswith("reentrant")})
    model = tiny.with_lora(model, lora_dropout=0.1) if variant == "lora" else model
    options = {"output_router_logits": True} if family == "mixtral" else {}
    with emulator.memory_limit(limit):
        model, optimizer = job.prepare(model)
        for length in (8, 8, 30, 30, 12):
            tokens = torch.randint(3, tiny.VOCABULARY, (8, length)).to("emu")
            with torch.autocast("emu", torch.bfloat16, enabled=variant == "autocast"):
                loss = model(input_ids=tokens, labels=tokens, **options).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            results.append(loss.item())
            if variant == "lora":
                results.append(model.generate(input_ids=tokens[:2, :6], max_new_tokens=2, do_sample=True).tolist())
    return zeroshard.stats(model).peak_bytes, results, model


KINDS = ["llama", "llama+lora", "llama+checkpoints", "llama+reentrant checkpoints", "gpt2+autocast", "t5", "mixtral"]


@pytest.mark.full
@pytest.mark.parametrize("kind", KINDS)
def test_models_of_transformers(ranks, kind):
    frugal, expected = (run(ranks, language_model, SETUP | each, kind, None) for each in (FRUGAL, {"stage": 3}))
    least, most = (max(peak for peak, *_ in outcomes) for outcomes in (frugal, expected))
    budget = int(max(1.05 * least, (least + most) / 2))
    found = run(ranks, language_model, SETUP, kind, budget, memory_budget=budget)
    torch.testing.assert_close([each[1:] for each in found], [each[1:] for each in expected], rtol=0, atol=0)
