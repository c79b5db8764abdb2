"""PEFT adapts a mixture's experts by a parametrization, which it registers and removes in every forward pass."""

import peft

from tests.hf.tiny import batch, build
from tests.reference import compare, sampled

SETUPS = [{"ranks": 2, "stage": 3, "device": "emu"}, {"ranks": 2, "stage": 3}, {"ranks": 2, "stage": 2}]


def adapts_all(job):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    model, optimizer = job.prepare(peft.get_peft_model(build("mixtral"), config))
    assert any("experts" in name and p.requires_grad for name, p in model.named_parameters())
    for _ in range(2):
        job.backward(model(**batch()).loss)
        optimizer.step()
        optimizer.zero_grad()
    return model


@sampled(SETUPS, 2)
def test_lora_on_all_layers_of_a_mixture_trains_as_unsharded(ranks, setup):
    compare(ranks, adapts_all, setup)
