"""Each run is compared with the same run under Lightning's own DDPStrategy, on the running ranks."""

import functools
import logging
import os
import warnings
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.fabric.plugins.environments import LightningEnvironment
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import nn
from torch.utils.data import DataLoader

import zeroshard
from tests import devices
from tests.models import WIDTH, Net
from tests.reference import full, on_each_device
from zeroshard._engine import sharded_of
from zeroshard.lightning import ZeroShardStrategy

ROWS = 24  # 12 a step, on any number of ranks
# The stock strategy moves the module to the CPU when it is done, and ours leaves the shards where they are.
assert_close = functools.partial(torch.testing.assert_close, check_device=False)


class Pool(LightningEnvironment):
    """The ranks are running already, and their group outlives the Trainer."""

    creates_processes_externally = True

    def local_rank(self):
        return dist.get_rank()

    def teardown(self):
        pass


class Module(L.LightningModule):
    """It has no `forward`, and a weight of its own."""

    def __init__(self, rate=0.05, optimizer="sgd"):
        super().__init__()
        self.save_hyperparameters()
        self.gain = nn.Parameter(torch.ones(3))
        self.build()

    def build(self):
        with torch.device("cpu"):  # the stock strategy would draw from the device's generator, and ours never does
            self.net = Net(depth=3)

    def loss(self, batch):
        return (self.net(batch) * self.gain - batch[:, :3]).square().mean()

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("loss", self.loss(batch), sync_dist=True)

    def predict_step(self, batch):
        with torch.inference_mode():  # as Lightning does on a GPU, and not on gloo
            return self.net(batch)

    def configure_optimizers(self):
        if self.hparams.optimizer == "sgd":
            optimizer = torch.optim.SGD(self.parameters(), self.hparams.rate, momentum=0.9)
        else:
            optimizer = torch.optim.AdamW(self.parameters(), 0.01, eps=1e-4)
        return [optimizer], [{"scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.8), "interval": "step"}]


class Deferred(Module):
    def build(self):
        pass

    def configure_model(self):
        if not hasattr(self, "net"):
            super().build()

    def configure_optimizers(self):
        self.was_hollow = self.net.stem.weight.isnan().all().item()
        return super().configure_optimizers()


class Manual(Module):
    def build(self):
        super().build()
        self.automatic_optimization = False

    def training_step(self, batch):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                self.clip_gradients(optimizer, 0.2, "norm")
                optimizer.step()

    def configure_optimizers(self):
        return torch.optim.Adafactor(self.net.parameters()), torch.optim.SGD([self.gain], 0.1)


def data():
    rows = torch.randn(ROWS, WIDTH, generator=torch.Generator().manual_seed(1))
    sampler = torch.utils.data.DistributedSampler(rows, shuffle=False)
    return DataLoader(rows, batch_size=12 // dist.get_world_size(), sampler=sampler)


def trainer_for(settings, plugins=(), **options):
    """With `settings` None, the stock strategy."""
    warnings.simplefilter("ignore")
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    torch.manual_seed(0)
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_checkpointing"], False)
    return L.Trainer(
        accelerator=devices.current().type,
        devices=dist.get_world_size(),
        strategy=DDPStrategy(find_unused_parameters=True) if settings is None else ZeroShardStrategy(**settings),
        plugins=[Pool(), *plugins],
        **{"max_epochs": 3, "enable_model_summary": False, **quiet, **options},
    )


def fit(settings, kind=Module, optimizer="sgd", ckpt_path=None, **options):
    trainer = trainer_for(settings, **options)
    trainer.fit(module := kind(optimizer=optimizer), data(), data(), ckpt_path=ckpt_path)
    return trainer, module


def outcome(trainer, module):
    states = [optimizer.state_dict()["state"] for optimizer in trainer.optimizers]
    return module.state_dict(), states, trainer.callback_metrics, trainer.global_step


def equals_ddp(settings, tolerance=2e-5, **options):
    trainer, module = fit(settings, **options)
    assert_close(outcome(trainer, module), outcome(*fit(None, **options)), rtol=2e-4, atol=tolerance)
    assert zeroshard.stats(module).stage == settings["stage"]
    return getattr(module, "was_hollow", None)


RUNS = {
    "accumulated": (1, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3}),
    "summarized": (3, {"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "enable_model_summary": True}),
    "manual": (3, {"kind": Manual}),
    "clipped_by_value": (2, {"optimizer": "adamw", "gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"}),
    "64-true": (3, {"precision": "64-true", "optimizer": "adamw"}),
    "bf16-mixed": (3, {"precision": "bf16-mixed", "tolerance": 1e-3}),
    "bf16-true": (2, {"precision": "bf16-true", "tolerance": 3e-2}),
}


@pytest.mark.parametrize(
    ("name", "device"),
    [
        (name, device) if device == ("cpu", "emu")[index % 2] else full(name, device)
        for index, name in enumerate(RUNS)
        for device in ("cpu", "emu")
    ],
)
def test_weights_state_and_validation_loss_equal_ddps(ranks, name, device):
    stage, options = RUNS[name]
    ranks(2, device).run(equals_ddp, {"stage": stage}, **options)


@pytest.mark.parametrize(("lazy", "device"), [full(None, "cpu"), (False, "cpu"), (None, "emu"), full(False, "emu")])
def test_configure_model_builds_lazily_and_gives_ddps_weights(ranks, lazy, device):
    settings = {"stage": 3, "memory": {"lazy_parameter_init": lazy}}
    assert ranks(2, device).run(equals_ddp, settings, kind=Deferred) == [False, lazy is None]


def under_a_budget(options):
    trainer, module = fit({"memory_budget": "1GiB"}, **options)
    assert_close(outcome(trainer, module), outcome(*fit(None, **options)), rtol=2e-4, atol=2e-5)
    return zeroshard.stats(module).chosen_settings


@pytest.mark.parametrize(
    ("options", "device"),
    [
        ({"accumulate_grad_batches": 2, "gradient_clip_val": 0.3, "optimizer": "adamw"}, "emu"),
        full({"kind": Manual}, "emu"),
        full({"kind": Deferred}, "cpu"),
    ],
)
def test_a_budget_chooses_the_settings_and_relaxes_though_the_module_has_no_forward(ranks, options, device):
    for chosen in ranks(2, device).run(under_a_budget, options):
        assert chosen == {"stage": 2} | ({"memory": {"step_on_device": True}} if device == "emu" else {})


def half(precision):
    plugins = [MixedPrecision("16-mixed", devices.current().type)] if precision == "fp16" else []
    scaler = {"init_scale": 128.0} if plugins else {}
    trainer, module = fit(
        {"stage": 3, "precision": precision, "grad_scaler": scaler}, plugins=plugins, gradient_clip_val=0.3
    )
    assert_close(module.state_dict(), fit(None, gradient_clip_val=0.3)[1].state_dict(), rtol=0, atol=3e-3)
    return module.gain.dtype, trainer.precision_plugin.state_dict().get("scale")


@pytest.mark.parametrize(("precision", "expected"), [("bf16", (torch.bfloat16, None)), ("fp16", (torch.float16, 128))])
@pytest.mark.parametrize("device", [full("cpu"), "emu"])
def test_half_precision_with_master_weights_follows_fp32(ranks, precision, expected, device):
    assert ranks(2, device).run(half, precision) == [expected] * 2


def conflict():
    with pytest.raises(zeroshard.ConfigError, match=r"precision='fp16'.*precision='32-true'.*'16-mixed'"):
        fit({"precision": "fp16"})
    _, module = fit({"stage": 1}, max_epochs=1)
    with pytest.raises(zeroshard.ConfigError, match="already sharded with other settings"):
        trainer_for({"stage": 3}).fit(module, data())


def test_conflicts_are_errors_that_name_both_sides(ranks):
    ranks(2).run(conflict)


def test_bad_settings_are_refused_when_the_strategy_is_made():
    with pytest.raises(zeroshard.ConfigError, match="Did you mean 'stage'"):
        ZeroShardStrategy(stag=3)
    with pytest.raises(zeroshard.ConfigError, match="state_dict_type"):
        ZeroShardStrategy(state_dict_type="whole")
    assert ZeroShardStrategy(zeroshard.Config(stage=1), precision="bf16").config.stage == 1
    assert ZeroShardStrategy(Path(__file__).parents[1] / "config/samples/deepspeed.json", stage=3).config.stage == 3


def test_a_release_of_lightning_without_a_hook_is_refused(monkeypatch):
    monkeypatch.delattr(Strategy, "_reset_optimizers_and_schedulers")
    with pytest.raises(zeroshard.UnsupportedError, match=r"lightning \d.*_reset_optimizers_and_schedulers is gone"):
        ZeroShardStrategy()


def first_epoch(settings, path):
    fit(settings, optimizer="adamw", max_epochs=1)[0].save_checkpoint(path)


def resume(settings, path):
    resumed = outcome(*fit(settings, Deferred, "adamw", ckpt_path=path))
    assert_close(resumed, outcome(*fit(None, optimizer="adamw")), rtol=2e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("saver", "loader", "size", "device"),
    [
        full({"stage": 3}, {"stage": 2}, 3, "cpu"),
        ({"stage": 3, "state_dict_type": "full"}, None, 2, "cpu"),
        (None, {"stage": 3}, 2, "cpu"),
        ({"stage": 3}, {"stage": 2, "memory": {"cpu_offloading": True}}, 2, "emu"),
        full({"stage": 3, "state_dict_type": "full"}, None, 2, "emu"),
        full(None, {"stage": 3}, 2, "emu"),
    ],
)
def test_a_run_resumes_with_another_stage_strategy_or_number_of_ranks(ranks, tmp_path, saver, loader, size, device):
    ranks(2, device).run(first_epoch, saver, path := tmp_path / "first.ckpt")
    assert path.is_dir() == (saver == {"stage": 3})
    if path.is_dir():
        assert not any(b"net.stem.weight" in file.read_bytes() for file in path.glob("*rank*")), "saved twice"
    ranks(size, device).run(resume, loader, path)


def keep_the_best(folder, weights_only):
    callback = ModelCheckpoint(folder, monitor="loss", mode="max", save_last=True, save_weights_only=weights_only)
    trainer, module = fit({"stage": 3}, callbacks=[callback], enable_checkpointing=True)
    last = trainer.callback_metrics["loss"].item()
    (best,) = trainer.validate(module, data(), ckpt_path="best", verbose=False)
    assert best["loss"] == pytest.approx(callback.best_model_score.item()) and best["loss"] > last
    (fresh,) = trainer_for({"stage": 1}).validate(Module(), data(), ckpt_path=callback.best_model_path, verbose=False)
    assert fresh == pytest.approx(best)
    return sorted(os.listdir(folder))


@pytest.mark.parametrize(("weights_only", "device"), [full(False, "cpu"), (True, "cpu"), (False, "emu")])
def test_model_checkpoint_keeps_and_reloads_the_best(ranks, tmp_path, weights_only, device):
    assert ranks(2, device).run(keep_the_best, tmp_path, weights_only)[0] == ["epoch=0-step=2.ckpt", "last.ckpt"]


def prune(folder):
    fit({"stage": 2}, callbacks=[ModelCheckpoint(folder, save_last="link")], enable_checkpointing=True)
    dist.barrier()
    callbacks = [ModelCheckpoint(folder, save_last="link")]
    trainer, _ = fit({"stage": 3}, ckpt_path="last", max_epochs=4, callbacks=callbacks, enable_checkpointing=True)
    return trainer.global_step


def test_old_checkpoint_folders_are_removed_and_the_last_is_found(ranks, tmp_path):
    assert ranks(2).run(prune, tmp_path) == [8, 8]
    assert sorted(os.listdir(tmp_path)) == ["epoch=3-step=8.ckpt", "last.ckpt"]


def in_any_order(settings):
    trainer = trainer_for(settings, max_epochs=1)
    with trainer.init_module():
        module = Module()
    before = trainer.validate(module, data(), verbose=False)
    trainer.fit(module, data())
    trainer_for(settings, max_epochs=2).fit(module, data())
    return before, trainer.predict(module, data()), module.state_dict()


@on_each_device
def test_a_module_can_be_validated_fitted_twice_and_then_predict(ranks, device):
    assert_close(ranks(2, device).run(in_any_order, {"stage": 3}), ranks(2, device).run(in_any_order, None))


def average(settings, path):
    fit(settings, callbacks=[EMAWeightAveraging(decay=0.5)], max_epochs=1)[0].save_checkpoint(path)
    return outcome(*fit(settings, callbacks=[EMAWeightAveraging(decay=0.5)], ckpt_path=path))


@pytest.mark.parametrize("device", ["cpu", full("emu")])
def test_a_callback_that_swaps_weights_works_across_a_resume_with_offload(ranks, tmp_path, device):
    settings = {"stage": 3, "memory": {"offload_dir": tmp_path}}
    expected = ranks(2, device).run(average, None, tmp_path / "ddp.ckpt")
    torch.testing.assert_close(ranks(2, device).run(average, settings, tmp_path / "ours.ckpt"), expected)


class Blocks(L.LightningModule):
    """No `forward` encloses its blocks."""

    def __init__(self):
        super().__init__()
        self.blocks, self.rounds = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(12)), []

    def training_step(self, batch):
        self.rounds.append(sharded_of(self).engine.session.line.rounds)
        for block in self.blocks:
            batch = block(batch)
        return batch.square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def rounds_of_a_steady_step():
    trainer_for({"stage": 3, "transport": "network"}, gradient_clip_val=1.0).fit(module := Blocks(), data())
    return module.rounds[-1] - module.rounds[-2]


def test_a_training_step_is_one_forward_pass(ranks):
    assert max(ranks(2).run(rounds_of_a_steady_step)) <= 8
