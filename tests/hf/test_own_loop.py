"""transformers' and PEFT's models in the user's own loop."""

import pytest
import torch
import torch.distributed as dist

from tests.hf.tiny import FAMILIES, batch, build, with_lora
from tests.reference import compare

STAGE3 = {"ranks": 2, "stage": 3, "transport": "network"}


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


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("stage", "transport"), [(1, "network"), (2, "auto"), (3, "auto")])
def test_training_matches_the_unsharded_model(ranks, family, stage, transport):
    compare(ranks, training, {"ranks": 2, "stage": stage, "transport": transport}, family)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_transformers_own_checkpointing_changes_nothing(ranks, family, reentrant):
    compare(ranks, training, STAGE3, family, reentrant)


@pytest.mark.parametrize("family", FAMILIES)
def test_activation_checkpointing_copes_with_the_default_key_value_cache(ranks, family):
    compare(ranks, training, STAGE3, family, activation_checkpointing=True)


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


@pytest.mark.parametrize(("family", "lora"), [("gpt2", False), ("t5", False), ("mixtral", False), ("llama", True)])
@pytest.mark.parametrize("alone", [False, True])
def test_generate_needs_no_other_rank(ranks, family, lora, alone):
    compare(ranks, generating, STAGE3, family, lora, alone)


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


@pytest.mark.parametrize(("family", "stage"), [("gpt2", 2), *((family, 3) for family in FAMILIES)])
def test_save_pretrained_on_one_rank_writes_the_unsharded_folder(ranks, tmp_path, family, stage):
    compare(ranks, saving, STAGE3, family, tmp_path, stage=stage)


def merging(job, family, options, folder):
    model, optimizer = job.prepare(with_lora(build(family), **options))
    history = train(job, model, optimizer)
    merged = model.merge_and_unload()
    return history, merged, merged(**batch()).logits, saved_and_loaded(job, merged, family, folder)


@pytest.mark.parametrize(
    ("family", "options"), [("gpt2", {}), ("llama", {"use_dora": True}), ("llama", {"modules_to_save": ["lm_head"]})]
)
@pytest.mark.parametrize("stage", [2, 3])
def test_lora_trains_and_merges(ranks, tmp_path, family, options, stage):
    compare(ranks, merging, STAGE3, family, options, tmp_path, stage=stage)
