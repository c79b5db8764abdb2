"""Three steps under DeepSpeed, and its checkpoint: `torchrun deepspeed_run.py FOLDER NAME...`, with names of runs."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist

from tests.checkpoint.switching import batch, make_adapted, make_model, make_optimizer

ADAMW = {"type": "AdamW", "params": {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.01, "torch_adam": True}}
CONSTANT = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.01, "warmup_max_lr": 0.01}}
FP16, HOST = {"fp16": {"enabled": True, "initial_scale_power": 4}}, {"device": "cpu"}
# Each has its stage, its optimizer, and more of the configuration.
RUNS = {
    "stage-1": (1, "adamw", {}),
    "stage-2": (2, "adamw", {}),
    "stage-3": (3, "adamw", {}),
    "stage-2-sgd": (2, "sgd", {}),
    "stage-3-adam": (3, "adam", {"zero_optimization": {"sub_group_size": 20}}),
    "stage-1-bf16": (1, "adamw", {"bf16": {"enabled": True}}),
    "stage-1-bf16-fp32-sums": (1, "adamw", {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}),
    "stage-3-bf16": (3, "adamw", {"bf16": {"enabled": True}}),
    "stage-2-fp16": (2, "adamw", FP16),
    "stage-3-fp16-offloaded": (
        3,
        "adamw",
        {**FP16, "zero_optimization": {"offload_optimizer": HOST, "offload_param": HOST}},
    ),
    "stage-2-offloaded": (
        2,
        "adamw",
        {"zero_optimization": {"offload_optimizer": HOST, "round_robin_gradients": True}},
    ),
    "stage-3-offloaded": (3, "adamw", {"zero_optimization": {"offload_optimizer": HOST, "offload_param": HOST}}),
    "stage-2-configured": (2, None, {"optimizer": ADAMW, "scheduler": CONSTANT}),
}
ADAPTED = {"stage-1-adapted": 1, "stage-3-adapted": 3}  # saved without the frozen weights, as a Trainer does for LoRA


def run(path, stage, kind="adamw", more=None, *, adapted=False):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    deepspeed.ops.__compatible_ops__.clear()  # or it would compile a shared-memory operator first
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # PyTorch computes in it on any CPU
    more = more or {}
    buckets = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size", "stage3_prefetch_bucket_size"), 1000)
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        **more,
        "zero_optimization": {"stage": stage, "overlap_comm": False, **buckets, **more.get("zero_optimization", {})},
    }
    model = make_adapted() if adapted else make_model()
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    given = {"optimizer": make_optimizer(model, kind)} if kind else {"model_parameters": [*trained.values()]}
    engine, *_ = deepspeed.initialize(model=model, config=config, **given)
    for step in range(3):
        engine.backward(engine(batch(step)))
        engine.step()
    engine.save_checkpoint(path, client_state={"epoch": 7}, exclude_frozen_parameters=adapted)
    if more.keys() - {"zero_optimization"}:  # no plain run gives the same numbers, so DeepSpeed says what they are
        own = {name: safe_get_full_fp32_param(parameter) for name, parameter in trained.items()}
        if dist.get_rank() == 0:
            torch.save(own, path / "expected.pt")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for name in sys.argv[2:]:
        run(Path(sys.argv[1], name), *RUNS.get(name) or [ADAPTED[name]], adapted=name in ADAPTED)
    dist.destroy_process_group()
