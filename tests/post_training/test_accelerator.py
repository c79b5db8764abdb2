"""Stock Accelerate loops, against the same loop under DDP."""

import copy
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.local_sgd import LocalSGD
from accelerate.utils import TorchDynamoPlugin
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import DataLoader

import zeroshard
import zeroshard.hf
from tests.post_training.runs import STAGE3, assert_close, check_against_ddp, check_placed, on_each_device, run
from tests.reference import full
from zeroshard.hf import _saving


def net(seed):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6))


def adam(*models):
    return torch.optim.AdamW([p for model in models for p in model.parameters()], lr=0.01, eps=1e-4)


def weights(accelerator, *models):
    return [{name: value.cpu().clone() for name, value in accelerator.get_state_dict(m).items()} for m in models]


def two_models(folder, resume, calls):
    """Two models in a row learn from a frozen third."""
    accelerator = Accelerator(gradient_accumulation_steps=2)
    first, second, teacher = net(0), net(1), net(2)
    optimizers = [adam(first, second)] if calls.startswith("shared") else [adam(first), adam(second)]
    scheduler = torch.optim.lr_scheduler.StepLR(optimizers[0], 2, 0.5)
    loader = DataLoader(torch.randn(16, 6), batch_size=2)
    if calls in ("models_first", "shared_later"):
        first, second, optimizers = *map(accelerator.prepare, (first, second)), [*map(accelerator.prepare, optimizers)]
    elif calls == "optimizers_first":
        optimizers, (first, second) = accelerator.prepare(*optimizers), accelerator.prepare(first, second)
    else:
        first, second, *optimizers = accelerator.prepare(first, second, *optimizers)
    teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
    loader, scheduler = accelerator.prepare(loader, scheduler)
    check_placed(first, second, teacher)
    if resume:
        accelerator.load_state(resume)
    log = []
    for epoch in range(1 if resume else 0, 2):
        for batch in loader:
            with accelerator.accumulate(first, second):
                with torch.no_grad():
                    target = teacher(batch + torch.randn_like(batch))
                accelerator.backward(loss := (second(first(batch)) - target).square().mean())
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_([*first.parameters(), *second.parameters()], 0.2)
                    log.append((loss.item(), norm.item()))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
                scheduler.step()
        if epoch == 0:
            accelerator.save_state(folder / "checkpoint-2")
    return log[-2:], weights(accelerator, first, second)


CALLS = [("one", 3), ("shared", 3), ("shared", 1), ("models_first", 3), ("optimizers_first", 2)]
CALLS += [("shared_later", 3), ("shared_later", 2)]
QUICK = [("one", 3, "emu"), ("shared", 3, "cpu"), ("optimizers_first", 2, "cpu"), ("shared_later", 3, "cpu")]


@pytest.mark.parametrize(
    ("calls", "stage", "device"),
    [case if (case := (*each, device)) in QUICK else full(*case) for each in CALLS for device in ("cpu", "emu")],
)
def test_two_models_and_a_frozen_one_equal_ddp_and_resume(ranks, tmp_path, calls, stage, device):
    check_against_ddp(ranks(2, device), tmp_path, two_models, calls, settings=STAGE3 | {"stage": stage})
    assert not [name for name in os.listdir(tmp_path / "ours/checkpoint-2") if name.startswith(("model", "optim"))]


@pytest.mark.parametrize("calls", ["one", full("shared_later")])
def test_the_stock_accelerators_state_resumes_sharded(ranks, tmp_path, calls):
    expected = ranks(2).run(run, None, two_models, tmp_path, None, calls)
    assert_close(ranks(2).run(run, STAGE3, two_models, tmp_path, tmp_path / "checkpoint-2", calls), expected)


def steps(accelerator, model, optimizer, numbers):
    for number in numbers:
        batch = torch.randn(2, 6, generator=torch.Generator().manual_seed(2 * number + dist.get_rank()))
        accelerator.backward(model(batch.to(accelerator.device)).float().square().mean())
        optimizer.step()
        optimizer.zero_grad()


def round_a_prepared_model(folder, resume, frozen):
    """DDP cannot wrap a model twice, so there the inner one is only moved."""
    accelerator = Accelerator()
    inner = accelerator.prepare_model(net(0).requires_grad_(not frozen), evaluation_mode=True)
    model = nn.Sequential(inner, nn.BatchNorm1d(6, affine=False).eval(), net(1))
    model, optimizer = accelerator.prepare(model, adam(model[2] if frozen else model))
    check_placed(accelerator.unwrap_model(model)[2])
    if resume:
        accelerator.load_state(resume)
    else:
        steps(accelerator, model, optimizer, [0, 1])
        accelerator.save_state(folder / "checkpoint-2")
    steps(accelerator, model, optimizer, [2])
    return weights(accelerator, model), optimizer.state_dict()["state"]


@pytest.mark.parametrize(("frozen", "device"), [(True, "cpu"), full(False, "cpu"), full(False, "emu")])
def test_a_model_that_holds_a_prepared_one_has_the_rest_sharded(ranks, tmp_path, frozen, device):
    check_against_ddp(ranks(2, device), tmp_path, round_a_prepared_model, frozen)


def saved_by_rank_0(folder, resume, late):
    """As in diffusers' scripts. The folder holds an older state."""
    accelerator, model = Accelerator(), net(0)
    model, optimizer = accelerator.prepare(model, adam(model))
    if resume:
        accelerator.load_state(resume)
    else:
        accelerator.save_state(folder / "checkpoint-2")
        steps(accelerator, model, optimizer, [0, 1])
        if late and not accelerator.is_main_process:
            accelerator.wait_for_everyone()
            accelerator.save_state(folder / "checkpoint-2")
        elif accelerator.is_main_process:
            with mock.patch.object(_saving, "PATIENCE_SECS", 0.05):
                accelerator.save_state(folder / "checkpoint-2")
            if late:
                accelerator.wait_for_everyone()
    steps(accelerator, model, optimizer, [2])
    return weights(accelerator, model)


@pytest.mark.parametrize(
    ("late", "stage", "device"), [(False, 3, "cpu"), full(True, 3, "cpu"), full(False, 2, "emu"), full(False, 3, "emu")]
)
def test_rank_0_may_save_the_state_alone_or_long_before_the_others(ranks, tmp_path, late, stage, device):
    check_against_ddp(ranks(2, device), tmp_path, saved_by_rank_0, late, settings=STAGE3 | {"stage": stage})


def with_another_head(folder, resume):
    accelerator, model = Accelerator(), net(0).append(nn.Linear(6, 6))
    steps(accelerator, *accelerator.prepare(model, adam(model)), [0])
    accelerator.save_state(folder)
    accelerator.wait_for_everyone()
    accelerator = Accelerator()
    model = accelerator.prepare(net(1).extend([nn.Tanh(), nn.Linear(6, 2)]))
    with pytest.raises((RuntimeError, zeroshard.CheckpointError), match=r"4\.weight"):
        accelerator.load_state(folder)
    accelerator.load_state(folder, strict=False)
    return weights(accelerator, model)


def test_load_state_passes_over_what_either_side_lacks_unless_it_is_strict(ranks, tmp_path):
    check_against_ddp(ranks(2), tmp_path, with_another_head, resumes=False)


def saves_constant(folder, value, trained):
    accelerator, model = Accelerator(), net(0)
    nn.init.constant_(model[0].weight, value)
    accelerator.prepare(model, *[adam(model)] * trained)
    accelerator.save_state(folder)


def loads_constant(folder, trained):
    accelerator, model = Accelerator(), net(1)
    model = accelerator.prepare(model, adam(model) if trained else None)[0]
    try:
        accelerator.load_state(folder)
    except (FileNotFoundError, zeroshard.CheckpointError) as error:
        return type(error)
    return weights(accelerator, model)[0]["0.weight"].mean().item()


@pytest.mark.parametrize("trained", [True, False])
def test_a_folder_that_both_accelerators_have_saved_to_never_gives_the_older_state(ranks, tmp_path, trained):
    def found_after(settings, value):
        ranks(2).run(run, settings, saves_constant, tmp_path, value, trained)
        return [ranks(2).run(run, loader, loads_constant, tmp_path, trained)[0] for loader in (None, STAGE3)]

    assert found_after(None, 1.0) == [1.0, 1.0]
    assert found_after(STAGE3, 2.0) == [FileNotFoundError, 2.0]
    assert found_after(None, 3.0) == [3.0, zeroshard.CheckpointError]
    assert found_after(STAGE3, 4.0) == [FileNotFoundError, 4.0]


def exports_beside_the_state(folder):
    accelerator = Accelerator()
    model = accelerator.prepare(net(0))
    for _ in range(2):
        accelerator.save_model(model, folder)
        accelerator.save_state(folder)
        accelerator.load_state(folder)
    assert_close([load_file(folder / "model.safetensors")], weights(accelerator, model), 0)


def test_the_file_of_save_model_may_lie_beside_the_state(ranks, tmp_path):
    ranks(2).run(run, STAGE3, exports_beside_the_state, tmp_path)


def local_sgd():
    accelerator = Accelerator()
    model = accelerator.prepare(net(0))
    with pytest.raises(zeroshard.UnsupportedError, match="LocalSGD needs"), LocalSGD(accelerator, model, 2):
        pass
    with LocalSGD(accelerator, model, 2, enabled=False):
        pass


def test_local_sgd_is_refused(ranks):
    ranks(2).run(run, STAGE3, local_sgd)


def hook_that_writes_the_weights(folder):
    accelerator = Accelerator()
    model = accelerator.prepare(net(0))
    for write in (torch.save, save_file):
        path = folder / f"{write.__name__}-{dist.get_rank()}"
        with accelerator.register_save_state_pre_hook(lambda _, states, __: write(states[0], path)):  # noqa: B023
            accelerator.save_state(folder)
        assert_close([(load_file if write is save_file else torch.load)(path)], weights(accelerator, model), 0)


def test_a_hook_gets_weights_that_can_be_written_as_they_are(ranks, tmp_path):
    ranks(2).run(run, STAGE3, hook_that_writes_the_weights, tmp_path)


def compiled_by_regions():
    accelerator = Accelerator(dynamo_plugin=TorchDynamoPlugin(backend="eager", use_regional_compilation=True))
    model = nn.ModuleDict({"blocks": nn.ModuleList(nn.Linear(16, 16) for _ in range(2))})
    model, optimizer = accelerator.prepare(model, adam(model))
    check_placed(model)
    assert set(map(id, model.parameters())) == set(map(id, optimizer.param_groups[0]["params"]))


@pytest.mark.full
def test_regional_compilation_keeps_the_sharded_parameters(ranks):
    ranks(2).run(run, {**STAGE3, "precision": "bf16"}, compiled_by_regions)


def hooked(folder):
    """As diffusers' scripts: the hooks write and read the model in a form of their own."""
    accelerator = Accelerator(project_dir=folder)
    accelerator.project_configuration.automatic_checkpoint_naming = True
    model = net(0)
    model, optimizer = accelerator.prepare(model, adam(model))
    model(torch.ones(1, 6, device=accelerator.device)).sum().backward()
    optimizer.step()
    (before,) = weights(accelerator, model)

    def save(models, states, path):
        assert models == [model]
        if accelerator.is_main_process:
            torch.save({name: 2 * value for name, value in states.pop().items()}, Path(path, "doubled.pt"))

    def load(models, path):
        models.pop().load_state_dict(torch.load(Path(path, "doubled.pt")))

    with accelerator.register_save_state_pre_hook(save):
        accelerator.save_state()
    sent = zeroshard.stats(model).bytes_sent
    accelerator.save_state()
    assert zeroshard.stats(model).bytes_sent == sent
    optimizer.step()
    accelerator.load_state()
    assert_close(weights(accelerator, model), [before], tolerance=0)
    accelerator.register_load_state_pre_hook(load)
    accelerator.load_state(folder / "checkpoints/checkpoint_0")
    assert_close(weights(accelerator, model), [{name: 2 * value for name, value in before.items()}], tolerance=0)
    assert {state["step"].item() for state in optimizer.state_dict()["state"].values()} == {1}


def test_saving_gathers_nothing_and_hooks_save_and_load_in_their_own_way(ranks, tmp_path):
    ranks(2).run(run, STAGE3, hooked, tmp_path)


def with_a_temperature(folder, **settings):
    """Each rank has the same batch, as DDP does not average the gradient of a parameter outside the model."""
    accelerator = zeroshard.hf.Accelerator(zeroshard=settings) if settings else Accelerator()
    model, temperature = net(0), nn.Parameter(torch.ones((), device=accelerator.device))
    optimizer = torch.optim.SGD([temperature, *model.parameters()], lr=0.1, momentum=0.9)
    model, optimizer, criterion = *accelerator.prepare(model, optimizer), nn.MSELoss()
    if settings:
        criterion = accelerator.prepare(criterion)
        assert zeroshard.stats(model).stage == settings["stage"]
    for batch in torch.randn(3, 2, 6).to(accelerator.device):
        accelerator.backward(criterion(model(batch).float() * temperature, batch))
        optimizer.step()
        optimizer.zero_grad()
        if settings:
            accelerator.load_state(accelerator.save_state(folder))
    return weights(accelerator, model), temperature.item()


@pytest.mark.parametrize(("precision", "tolerance"), [(None, 3e-5), ("bf16", 5e-3)])
def test_the_explicit_accelerator_trains_a_parameter_outside_the_model(ranks, tmp_path, precision, tolerance):
    expected = ranks(2).run(run, None, with_a_temperature, tmp_path)
    assert_close(
        ranks(2).run(run, None, with_a_temperature, tmp_path, stage=3, precision=precision), expected, tolerance
    )


def copied():
    accelerator = Accelerator()
    first, second = net(0), net(1)
    first, _, _ = accelerator.prepare(first, second, adam(first, second))
    average = accelerator.prepare(copy.deepcopy(first))
    check_placed(average)
    assert zeroshard.stats(average).param_bytes < zeroshard.stats(first).param_bytes
    assert_close(*weights(accelerator, first, average), tolerance=0)


def copied_under_autocast():
    accelerator, x = Accelerator(mixed_precision="bf16"), torch.ones(1, 6)
    average = copy.deepcopy(model := accelerator.prepare(net(0)))
    assert torch.equal(accelerator.unwrap_model(copy.deepcopy(model), keep_fp32_wrapper=False)(x), net(0)(x))
    assert torch.equal(accelerator.prepare(average)(x), model(x))


def test_a_copy_of_a_model_under_autocast_can_be_unwrapped_or_prepared(ranks):
    ranks(2).run(run, STAGE3, copied_under_autocast)


def test_a_copy_of_a_prepared_model_is_prepared_by_itself(ranks):
    ranks(2).run(run, {**STAGE3, "units": [nn.Linear, nn.Conv1d]}, copied)


class Timed(nn.Linear):
    def forward(self, x, time):
        return super().forward(x), time


def with_an_uncast_argument():
    accelerator = Accelerator()
    timed, other = accelerator.prepare(Timed(6, 6), net(0))
    check_placed(timed, other)
    output, time = timed(torch.ones(1, 6), time=torch.tensor(999.0))
    return output.dtype, other(torch.ones(1, 6)).dtype, time.item()


@pytest.mark.parametrize("kept", ["time", ["time"]], ids=str)
def test_keep_fp32_may_name_an_argument_that_only_one_model_has(ranks, kept):
    seen = ranks(2).run(run, {**STAGE3, "precision": "bf16", "keep_fp32": kept}, with_an_uncast_argument)
    assert seen == [(torch.bfloat16, torch.bfloat16, 999.0)] * 2


def overflowing(spanning):
    accelerator = Accelerator()
    model = nn.Sequential(*accelerator.prepare(net(0), net(1))) if spanning else net(0)
    model, optimizer = accelerator.prepare(model, adam(model))
    skipped = []
    for factor in (1.0, 1e9 if dist.get_rank() else 1.0, 1.0):
        accelerator.backward(model(torch.ones(1, 6, device=accelerator.device)).float().mean() * factor)
        accelerator.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        skipped.append(optimizer.step_was_skipped)
    return skipped, accelerator.scaler.get_scale()


@on_each_device
@pytest.mark.parametrize("spanning", [False, full(True)])
def test_fp16_in_the_settings_makes_an_unchanged_loop_scale_its_loss(ranks, device, spanning):
    settings = {**STAGE3, "precision": "fp16", "grad_scaler": {"init_scale": 64}}
    assert ranks(2, device).run(run, settings, overflowing, spanning) == [([False, True, False], 32)] * 2


def refusals(folder):
    accelerator = Accelerator()
    first, _ = accelerator.prepare(net(0), net(1))
    with pytest.raises(zeroshard.ConfigError, match=r"AdamW trains both.*one prepare\(\) call"):
        accelerator.prepare(adam(first, net(2)))
    accelerator.save_state(folder)
    accelerator.prepare(net(2))
    with pytest.raises(zeroshard.CheckpointError, match=r"no folder zeroshard_2.*same models"):
        accelerator.load_state(folder)
    with pytest.raises(zeroshard.ConfigError, match=r"precision='fp16'.*mixed_precision='no'"):
        zeroshard.hf.Accelerator(zeroshard={"precision": "fp16"})
    with pytest.MonkeyPatch.context() as patch, pytest.raises(zeroshard.UnsupportedError, match="no_sync is gone"):
        patch.delattr(Accelerator, "no_sync")
        Accelerator()


def test_what_cannot_work_is_refused_with_the_remedy(ranks, tmp_path):
    ranks(2).run(run, STAGE3, refusals, tmp_path)
