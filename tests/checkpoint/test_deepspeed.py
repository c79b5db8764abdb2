"""DeepSpeed's folders. Under `make test-deepspeed` it writes them during the test, on 3 ranks.

Elsewhere it is not installed, since Accelerate would import it in every process. Then the tests read those in
deepspeed-0.20, which deepspeed_run.py wrote on 2 ranks, or for bf16 on 3.
"""

import importlib.util
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import zeroshard
from tests.checkpoint import deepspeed_run
from tests.checkpoint.deepspeed_run import ADAPTED, RUNS
from tests.checkpoint.switching import (
    MakesAFolder,
    assert_close,
    damaged_at_random,
    make_adapted,
    make_model,
    make_optimizer,
    never_switched,
    refusal,
    start,
    state,
    takes_over,
    train,
)
from tests.ranks import torchrun
from tests.reference import full
from zeroshard import CheckpointError
from zeroshard._checkpoint import describe

KEPT = Path(__file__).parent / "deepspeed-0.20"
INSTALLED = importlib.util.find_spec("deepspeed") is not None
NAMES = [name for name in RUNS if INSTALLED or (KEPT / name).exists()]
PLAIN = [name for name in NAMES if RUNS[name][2].keys() <= {"zero_optimization"}]
TAG = "global_step3"


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if not INSTALLED:
        return KEPT
    folder, path = tmp_path_factory.mktemp("deepspeed"), os.pathsep.join([".", os.environ.get("PYTHONPATH", "")])
    environment = {"DS_ACCELERATOR": "cpu", "PYTHONPATH": path}
    job = torchrun(deepspeed_run.__file__, folder, *RUNS, *ADAPTED, ranks=3, timeout=280, env=environment)
    assert job.returncode == 0, job.stdout
    return folder


@pytest.fixture(params=["stage-2", "stage-3"])
def path(written, tmp_path, request):
    return shutil.copytree(written / request.param, tmp_path / "checkpoint")


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize(("size", "device"), [(3, "cpu"), full(2, "cpu"), full(2, "emu")])
def test_three_more_steps_equal_those_of_a_run_that_never_switched(ranks, written, name, size, device):
    stage, kind, _ = RUNS[name]
    expected = never_switched(kind=kind)
    assert_close(takes_over(written / name / TAG, kind)[0], expected)
    for result, extra in ranks(size, device).run(takes_over, written / name, kind, stage=stage % 3 + 1):
        assert_close(result, expected)
        assert (extra["epoch"], extra["global_steps"]) == (7, 3)


@pytest.mark.parametrize("name", [name for name in NAMES if name not in PLAIN])
def test_mixed_precision_and_a_configured_optimizer_load(written, name):
    model, optimizer = start(1)
    extra = zeroshard.load(written / name, model, optimizer)
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    torch.testing.assert_close(trained, torch.load(written / name / "expected.pt"), rtol=0, atol=0)
    for index, found in optimizer.state_dict()["state"].items():  # near those of a run in fp32
        for key, expected in never_switched(3)[1][index].items():
            assert (found[key] - expected).norm() < 0.15 * expected.norm()
    assert len(optimizer.state) == len(trained)
    torch.testing.assert_close(model.frozen.weight, make_model().frozen.weight, rtol=0.01, atol=0)
    assert "configured" not in name or extra["lr_scheduler"] == {"last_batch_iteration": 2}


def takes_over_the_adapted(path):
    optimizer = make_optimizer(model := make_adapted())
    zeroshard.load(path, *zeroshard.shard(model, optimizer, stage=3))
    return state(*train(model, optimizer, range(3, 6)))


@pytest.mark.parametrize("name", ADAPTED)
def test_a_run_that_left_out_its_frozen_weights_goes_on_with_the_models(ranks, written, name, caplog):
    expected = state(*train(model := make_adapted(), make_optimizer(model), range(6)))
    assert_close(ranks(3).run(takes_over_the_adapted, written / name)[2], expected)
    zeroshard.load(written / name, model)
    assert "keeps its own embedding.weight, frozen.bias, frozen.weight, head.weight" in caplog.text
    with pytest.raises(CheckpointError, match=r"the checkpoint lacks frozen\.bias\."):
        model.frozen.bias.requires_grad_()
        zeroshard.load(written / name, model)


def test_a_frozen_weight_that_the_run_never_had_is_refused(path):
    (model := make_model()).more = torch.nn.Linear(1, 1).requires_grad_(False)
    with pytest.raises(CheckpointError, match=r"the checkpoint lacks more\.bias"):
        zeroshard.load(path, model)


def test_it_is_described_and_exported_even_without_latest(path, tmp_path):
    (path / "latest").unlink()
    found = describe(path)
    assert (found.format, found.ranks, found.steps, found.optimizers) == ("DeepSpeed", 2 + INSTALLED, 3, ["AdamW"])
    assert (found.parameters, found.trainable_parameters) == (151, 121)
    exported, expected = load_file(*zeroshard.export(path, tmp_path / "out")), never_switched(3)[0]
    assert len(exported) == len(expected) - 1  # the tied weight is there once
    assert_close(exported, {name: expected[name] for name in exported})


def test_a_partial_folder_is_refused_on_all_ranks(ranks, path):
    (file := path / TAG / "zero_pp_rank_1_mp_rank_00_optim_states.pt").unlink()
    (error,) = set(ranks(2).run(refusal, path, stage=3))
    assert file.name in error


@pytest.mark.parametrize("trials", [15, full(1500)])
def test_random_damage_is_refused_or_harmless(path, trials):
    for script in path.glob("*.py"):
        script.unlink()
    assert damaged_at_random(path, random.Random(0), trials) > trials / 3


def test_what_does_not_fit_or_cannot_be_read_is_named(written, path):
    assert "saved with AdamW" in refusal(path, "sgd")
    with pytest.raises(CheckpointError, match=r"shift has shape \[5\] in it, and \[6\]"):
        zeroshard.load(path, make_model(width=6))
    name = "zero_pp_rank_1_mp_rank_00_optim_states.pt"
    other = "stage-2" if len([*path.glob("*/*model_states.pt")]) > 1 else "stage-3"
    shutil.copy(written / other / TAG / name, path / TAG)
    assert f"{name} is of another save" in refusal(path)
    (path / TAG / "mp_rank_01_model_states.pt").touch()
    assert "tensor, pipeline or expert parallelism" in refusal(path)
    (path / "latest").write_text("../elsewhere")
    assert "'../elsewhere', but that is no DeepSpeed checkpoint" in refusal(path)


def test_a_pickle_runs_no_code_and_what_is_not_allowed_is_named(path, tmp_path):
    torch.save({"module": MakesAFolder(tmp_path / "made")}, min(path.glob("*/*model_states.pt")))
    assert "'posix.mkdir', which is not on the list" in refusal(path)
    assert not (tmp_path / "made").exists()
