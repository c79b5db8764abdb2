"""transformers' and PEFT's models in the user's own loop."""

import pytest
import torch
import torch.distributed as dist

from tests.hf.tiny import FAMILIES, batch, build, with_lora
from tests.reference import compare, full, sampled

STAGE3 = {"ranks": 2, "stage": 3, "transport": "network"}
ON_EACH_DEVICE = [STAGE3, {**STAGE3, "device": "emu"}]


def train(job, model, optimizer, steps=2):
    history = []
    for _ in range(steps):
        loss = model(**batch()).loss
        job.backward(loss)
        history += [loss, torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)]
        optimizer.step()
        model.zero_grad()
    return history


def training(job, family, reentrant=None):
    model = build(family).train()
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    model, optimizer = job.prepare(model)
    return train(job, model, optimizer), model


LAYOUTS = [
    {"ranks": 2, "stage": 1, "transport": "network"},
    *({"ranks": 2, "stage": stage} for stage in (2, 3)),
    *({"ranks": 2, "stage": stage, "device": "emu"} for stage in (1, 2, 3)),
    {"ranks": 2, "stage": 3, "device": "emu", "memory": {"cpu_offloading": True}},
]


@sampled(LAYOUTS, count=1, family=FAMILIES)
def test_training_matches_the_unsharded_model(ranks, family, setup):
    compare(ranks, training, setup, family)


@sampled(ON_EACH_DEVICE, count=1, every=3, family=FAMILIES)
@pytest.mark.parametrize("reentrant", [full(False), True])
def test_transformers_own_checkpointing_changes_nothing(ranks, family, reentrant, setup):
    compare(ranks, training, setup, family, reentrant)


@sampled(ON_EACH_DEVICE, count=1, every=3, family=FAMILIES)
def test_activation_checkpointing_copes_with_the_default_key_value_cache(ranks, family, setup):
    compare(ranks, training, setup, family, activation_checkpointing=True)


def generating(job, family, lora, alone):
    model = build(family)
    model, optimizer = job.prepare(with_lora(model, task_type="CAUSAL_LM") if lora else model)
    train(job, model, optimizer, steps=1)
    tokens = []
    if job.rank == 1 or not alone:
        count = 3 + 2 * job.rank  # the ranks stop at different times
        options = {"min_new_tokens": count, "max_new_tokens": count, "num_beams": 1 + job.rank}
        tokens = model.eval().generate(input_ids=batch()["input_ids"], **options)
    dist.barrier()
    return tokens, train(job, model.train(), optimizer, steps=1)


@sampled(ON_EACH_DEVICE, count=1, every=3, family=["gpt2", "t5", "mixtral", "llama"])
@pytest.mark.parametrize("alone", [full(False), True])
def test_generate_needs_no_other_rank(ranks, family, alone, setup):
    compare(ranks, generating, setup, family, family == "llama", alone)


def saving(job, family, folder):
    model, optimizer = job.prepare(build(family))
    train(job, model, optimizer)
    return saved_and_loaded(job, model, family, folder)


def saved_and_loaded(job, model, family, folder):
    folder /= str(job.sharded)
    if job.rank == 0:
        model.save_pretrained(folder)
    dist.barrier()
    loaded, report = FAMILIES[family][0].from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert loaded.config.architectures == [type(loaded).__name__]
    return loaded, len(list(loaded.parameters())), (folder / "model.safetensors").stat().st_size


AT_STAGES_2_AND_3 = [{**setup, "stage": stage} for setup in ON_EACH_DEVICE for stage in (2, 3)]


@sampled(AT_STAGES_2_AND_3, count=1, every=3, family=FAMILIES)
def test_save_pretrained_on_one_rank_writes_the_unsharded_folder(ranks, tmp_path, family, setup):
    compare(ranks, saving, setup, family, tmp_path)


def merging(job, family, options, folder):
    model, optimizer = job.prepare(with_lora(build(family), **options))
    history = train(job, model, optimizer)
    merged = model.merge_and_unload()
    return history, merged, merged(**batch()).logits, saved_and_loaded(job, merged, family, folder)


ADAPTERS = {
    "lora": ("gpt2", {}),
    "dora": ("llama", {"use_dora": True}),
    "saved_head": ("llama", {"modules_to_save": ["lm_head"]}),
}


@sampled(AT_STAGES_2_AND_3, count=1, adapter=ADAPTERS)
def test_lora_trains_and_merges(ranks, tmp_path, adapter, setup):
    compare(ranks, merging, setup, *ADAPTERS[adapter], tmp_path)
