"""The loop that `zeroshard config` prints for a DeepSpeed file."""

import contextlib
import io
import json
import re
import textwrap

import pytest
import torch
import torch.distributed as dist
from torch import nn

from zeroshard._cli import main
from zeroshard._config import explain, write_program


def printed_loop(folder, **sections):
    (path := folder / "ds.json").write_text(json.dumps({**sections, "zero_optimization": {"stage": 2}}))
    with contextlib.redirect_stdout(out := io.StringIO()):
        assert main(["config", str(path)]) == 0
    return textwrap.dedent(re.search(r"Your loop needs:\n(.*)As zeroshard", out.getvalue(), re.DOTALL)[1])


class Line(nn.Module):
    """Its gradient is the mean of the batch."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, batch):
        return (self.weight * batch).float().sum(1).mean()


def run(program, names):
    """Only the names that the program asks for are defined."""
    model = Line()
    known = {"model": model, "data": torch.tensor([[3.0, 4.0]] * 16), **names}
    known["optimizer"] = torch.optim.SGD(model.parameters(), lr=1.0)
    exec(program, {name: known[name] for name in re.search("first: (.*)", program)[1].split(", ")})
    dist.barrier()
    return model.state_dict()["weight"].tolist()


SGD = {"type": "SGD", "params": {"lr": 0.5}}
WARM_UP = {"type": "WarmupLR", "params": {"warmup_max_lr": 2, "warmup_num_steps": 2, "warmup_type": "linear"}}
AUTO = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")


@pytest.mark.parametrize(
    ("sections", "names", "distance"),
    [
        # Each of 2 ranks has 8 rows. The gradient's norm is 5, and DeepSpeed clips at 1 unless told otherwise.
        ({"train_batch_size": 4, "optimizer": SGD}, {}, 4 * 0.5),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0}, {}, 2 * 5),
        ({"train_batch_size": 8, "gradient_accumulation_steps": 2, "gradient_clipping": 9}, {}, 2 * 5),
        ({"scheduler": WARM_UP, "optimizer": SGD, "train_batch_size": 4}, {}, 0 + 0 + 1 + 2),
        ({"train_micro_batch_size_per_gpu": 3, "dataloader_drop_last": True}, {}, 2),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}, "train_batch_size": 16}, {}, 1),
        (
            {
                "gradient_clipping": 4,
                "scheduler": WARM_UP,
                "gradient_accumulation_steps": 2,
                "fp16": {"enabled": True, "initial_scale_power": 4},
                "train_micro_batch_size_per_gpu": 1,
            },
            {},
            (0 + 0 + 1 + 2) * 4,
        ),
        (
            {**dict.fromkeys(AUTO, "auto"), "bf16": {"enabled": "auto"}, "optimizer": {"type": "Lamb"}},
            {"batch_size": 2, "accumulation_steps": 2, "max_grad_norm": 3},
            2 * 3,
        ),
    ],
)
def test_the_printed_loop_runs_as_it_stands_and_does_what_the_file_says(ranks, tmp_path, sections, names, distance):
    for weight in ranks(2).run(run, printed_loop(tmp_path, **sections), names):
        assert weight == pytest.approx([-0.6 * distance, -0.8 * distance], rel=1e-3)


def test_the_optimizer_gets_the_files_values_and_deepspeeds_defaults():
    source = {"optimizer": {"type": "Adam", "params": {"lr": 2e-4, "betas": [0.8, 0.95], "momentum": 0.9}}}
    exec(explain(source).findings[0].line, names := {"torch": torch, "model": Line()})
    assert type(names["optimizer"]) is torch.optim.AdamW
    assert [names["optimizer"].defaults[name] for name in ("lr", "betas", "weight_decay")] == [2e-4, (0.8, 0.95), 0]


CYCLE = {"cycle_min_lr": 0.1, "cycle_max_lr": 0.5, "cycle_first_step_size": 2, "cycle_second_step_size": 4}
CYCLE |= {"decay_step_size": 2, "decay_lr_rate": 0.5, "decay_mom_rate": 0.02}
# The rates of each optimizer step, as DeepSpeed 0.20.3's schedulers give them for an optimizer with lr=0.1.
RATES = [
    ("WarmupLR", {"warmup_num_steps": 4}, [0.0, 0.0, 0.05, 0.07925, 0.1, 0.1, 0.1, 0.1, 0.1, 0.1]),
    (
        "WarmupLR",
        {"warmup_num_steps": 1, "warmup_min_lr": 0.2, "warmup_max_lr": 0.6, "warmup_type": "linear"},
        [0.2, 0.2, 0.4, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6, 0.6],
    ),
    ("WarmupLR", {}, [0.0, 0.0, 0.01003, 0.0159, 0.02007, 0.0233, 0.02594, 0.02817, 0.0301, 0.03181]),
    (
        "WarmupDecayLR",
        {"warmup_num_steps": 3, "total_num_steps": 5},
        [0.0, 0.0, 0.0006309, 0.001, 0.001, 0.0005, 0.0, 0.0, 0.0, 0.0],
    ),
    (
        "WarmupDecayLR",
        {"warmup_num_steps": 2, "total_num_steps": 6, "warmup_min_lr": 0.1, "warmup_max_lr": 0.5},
        [0.1, 0.1, 0.5, 0.5, 0.4, 0.3, 0.2, 0.1, 0.1, 0.1],
    ),
    (
        "WarmupCosineLR",
        {"warmup_num_steps": 2, "total_num_steps": 5},
        [0.0, 0.0, 0.1, 0.075, 0.02501, 1e-05, 1e-05, 1e-05, 1e-05, 1e-05],
    ),
    (
        "WarmupCosineLR",
        {
            "warmup_num_steps": 3,
            "total_num_steps": 6,
            "warmup_min_ratio": 0.4,
            "cos_min_ratio": 0.2,
            "warmup_type": "linear",
        },
        [0.0, 0.04, 0.06, 0.08, 0.08, 0.04, 0.02, 0.02, 0.02, 0.02],
    ),
    ("OneCycle", CYCLE, [0.1, 0.3, 0.5, 0.4, 0.3, 0.2, 0.1, 0.08, 0.06667, 0.05714]),
    (
        "OneCycle",
        {"cycle_min_lr": 0.1, "cycle_max_lr": 0.5, "cycle_first_step_size": 4, "cycle_first_stair_count": 2},
        [0.1, 0.1, 0.3, 0.3, 0.5, 0.3, 0.3, 0.1, 0.1, 0.1],
    ),
    (
        "LRRangeTest",
        {"lr_range_test_min_lr": 0.01, "lr_range_test_step_size": 4, "lr_range_test_step_rate": 2},
        [0.01, 0.015, 0.02, 0.025, 0.03, 0.035, 0.04, 0.045, 0.05, 0.055],
    ),
    (
        "LRRangeTest",
        {"lr_range_test_step_size": 3, "lr_range_test_staircase": True},
        [0.001, 0.001, 0.001, 0.002, 0.002, 0.002, 0.003, 0.003, 0.003, 0.004],
    ),
    (
        "WarmupDecayLR",
        {"warmup_num_steps": 2, "total_num_steps": 10, "warmup_max_lr": 0.8, "last_batch_iteration": 3},
        # Its first is the optimizer's own rate, which a checkpoint would have made 0.7.
        [0.7, 0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.0, 0.0, 0.0],
    ),
]


def groups_of_ten_steps(folder, kind, parameters, **names):
    program = printed_loop(folder, scheduler={"type": kind, "params": parameters | dict.fromkeys(names, "auto")})
    names["optimizer"] = optimizer = torch.optim.Adam([torch.zeros(1)], lr=0.1)
    exec(re.sub(r"zeroshard\.shard.*", "", program).partition("for batch")[0], names)
    for _ in range(10):
        yield optimizer.param_groups[0]
        optimizer.step()
        names["scheduler"].step()


@pytest.mark.parametrize("auto", [False, True])
@pytest.mark.parametrize(("kind", "parameters", "rates"), RATES)
def test_a_schedule_gives_deepspeeds_rates(tmp_path, kind, parameters, rates, auto):
    names = {name: value for name, value in parameters.items() if auto and type(value) in (int, float)}
    groups = groups_of_ten_steps(tmp_path, kind, parameters, **names)
    assert [group["lr"] for group in groups] == pytest.approx(rates, rel=1e-3)


def test_a_warm_up_with_no_peak_goes_from_its_start_to_each_groups_own_rate(tmp_path):
    parameters = {"warmup_min_lr": 0.1, "warmup_num_steps": 2, "warmup_type": "linear"}
    program = printed_loop(tmp_path, scheduler={"type": "WarmupLR", "params": parameters})
    optimizer = torch.optim.SGD([{"params": [torch.zeros(1)], "lr": rate} for rate in (0.3, 0.5)])
    exec(re.sub(r"zeroshard\.shard.*", "", program).partition("for batch")[0], names := {"optimizer": optimizer})
    for rates in [[0.1, 0.1], [0.1, 0.1], [0.2, 0.3], [0.3, 0.5]]:
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx(rates)
        optimizer.step()
        names["scheduler"].step()


def test_advice_of_several_lines_stays_a_comment(tmp_path):
    inner = {"zero_optimization": {"stage": "auto"}, "bf16": {"enabled": "auto"}, "gradient_clipping": 0}
    (path := tmp_path / "ds.json").write_text(json.dumps(inner))
    source = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"deepspeed_config_file": str(path)}}
    program = write_program({}, explain(source).findings)
    assert [line[0] for line in program.splitlines() if "zeroshard.shard(" in line] == ["#", "#", "z"]


def test_one_cycle_moves_adams_momentum_as_deepspeeds_does(tmp_path):
    momenta = [group["betas"][0] for group in groups_of_ten_steps(tmp_path, "OneCycle", CYCLE)]
    assert momenta == pytest.approx([0.8, 0.85, 0.8, 0.825, 0.85, 0.875, 0.9, 0.909, 0.918, 0.927])
