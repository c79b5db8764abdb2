"""The examples of docs/migrating.md. All describe one training run, so all must end with DDP's weights."""

import json
import re
from contextlib import chdir
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import zeroshard
from tests.models import WIDTH, Net

PAGE = (Path(__file__).parents[2] / "docs" / "migrating.md").read_text()
EXAMPLES = dict(
    zip(
        ["ddp", "fsdp", "deepspeed", "oss", "fairscale-fsdp"], re.findall(r"```diff\n(.*?)```", PAGE, re.S), strict=True
    )
)


def run(example, sign, folder):
    torch.manual_seed(dist.get_rank())
    names = {"torch": torch, "model": Net(), "loader": torch.randn(3, 4, WIDTH) * 3}
    with chdir(folder):
        exec("\n".join(line[1:] for line in example.splitlines() if line[:1] in f" {sign}"), names)
    if sign == "+":
        assert zeroshard.stats(names["model"]).memory_savings > 0.2
    return [*names["model"].state_dict().values()]


@pytest.mark.parametrize(("name", "sign"), [*((name, "+") for name in EXAMPLES), ("oss", "-")])
def test_the_example_gives_ddps_weights(ranks, tmp_path, name, sign):
    config = {"zero_optimization": {"stage": 3}, "gradient_clipping": 1.0, "train_batch_size": "auto"}
    (tmp_path / "ds_config.json").write_text(json.dumps(config))
    expected = ranks(2).run(run, EXAMPLES["ddp"], "-", tmp_path)
    torch.testing.assert_close(ranks(2).run(run, EXAMPLES[name], sign, tmp_path), expected)
