"""What each rank of `test_hosts` runs. Rank 0 writes what it found to the file that is named."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import zeroshard
from tests.memory.mixed import step, wide
from tests.models import Net, train
from tests.reference import Job, Reference
from zeroshard._engine import engine_of


def bytes_over_the_link():
    dist.barrier()
    line = next(line for line in Path("/proc/self/net/dev").read_text().splitlines() if "wire:" in line)
    dist.barrier()
    return int(line.split(":")[1].split()[8])


def trained(job):
    model, optimizer = job.prepare(Net(depth=2))
    train(job, model, optimizer, steps=2)
    return model.state_dict()


def traffic(**settings):
    model, optimizer = Job("sgd", settings).prepare(wide(512, 4))
    before = bytes_over_the_link()
    step(model, optimizer)
    sent = bytes_over_the_link() - before
    return {"sent": sent, "held": zeroshard.stats(model).param_bytes, "transport": engine_of(model).transport.name}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    expected = trained(Reference("adamw", {}))
    for settings in ({"stage": 1, "shard_size": 2}, {"stage": 3, "shard_size": 2}, {"stage": 3}):
        torch.testing.assert_close(trained(Job("adamw", settings)), expected, rtol=2e-4, atol=2e-5)
    found = {
        "all": traffic(stage=3),
        "groups": traffic(stage=3, shard_size=2),
        "compressed": traffic(stage=3, shard_size=2, memory={"gradient_compression": True}),
    }
    if dist.get_rank() == 0:
        Path(sys.argv[1]).write_text(json.dumps(found))
