"""`zeroshard launch`, run as users run it."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed import run as torchrun

from tests import devices
from tests.post_training.test_yaml import write
from zeroshard._cli import main
from zeroshard.hf._request import Request

SCRIPT = Path(__file__).with_name("stock_script.py")
HERE = ("--standalone", "--local-addr=127.0.0.1")
ACCUMULATING = {"zero_stage": 3, "gradient_accumulation_steps": 2}


@contextmanager
def started(*words):
    command = [sys.executable, "-m", "zeroshard", "launch", *map(str, words)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, env=environment) as job:
        try:
            yield job
        finally:
            job.terminate()  # it then ends its ranks


def ended(job, status=0):
    output, _ = job.communicate(timeout=280)
    assert job.returncode == status, output
    return output


def unsharded_losses():
    """By rank, of the script on two ranks that accumulate over two batches."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 6))
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9), []
    for batches in torch.randn(16, 6).view(2, 4, 2, 6):
        losses.append(each := (model(batches) - batches).square().mean((1, 2)))
        each.mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat(losses).view(-1, 2).T.tolist()


def check_seen(folder, **expected):
    for rank, losses in enumerate(unsharded_losses()):
        seen = json.loads((folder / f"{rank}.json").read_text())
        assert seen == {"losses": pytest.approx(losses, abs=1e-5), **expected}


@pytest.mark.parametrize("device", ["cpu", pytest.param("emu", marks=pytest.mark.full)])
def test_a_stock_script_trains_sharded_as_accelerates_file_says(tmp_path, device):
    devices.require(device)
    config = write(tmp_path, "DEEPSPEED", ACCUMULATING, num_processes=2)
    emulated = ["-m", "tests.emulator"] if device == "emu" else []
    with started(*HERE, "--config", config, *emulated, SCRIPT, tmp_path, "--config", "its own") as job:
        assert "without sharding" not in ended(job)
    check_seen(tmp_path, stage=3, config="its own", device=device)


@pytest.mark.full
def test_two_hosts_meet_where_the_file_says(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        meeting = {"main_process_ip": "127.0.0.1", "main_process_port": free.getsockname()[1]}
    config = write(tmp_path, "DEEPSPEED", ACCUMULATING, num_processes=2, num_machines=2, **meeting)
    words = ["--local-addr=127.0.0.1", "--config", config, "--stage=1", SCRIPT, tmp_path]
    with started(*words) as first, started("--node-rank=1", *words) as second:
        ended(first), ended(second)
    check_seen(tmp_path, stage=1, config=None, device="cpu")


@pytest.mark.full
def test_a_script_that_shards_nothing_is_warned_once_and_finds_its_neighbours(tmp_path):
    (tmp_path / "neighbour.py").write_text("")
    (tmp_path / "script.py").write_text("import neighbour\nassert __name__ == '__main__'")
    with started(*HERE, "--nproc-per-node=2", tmp_path / "script.py") as job:
        assert ended(job).count("ended without sharding anything") == 1


SETS_A_VARIABLE = """
import os, torch
os.environ["HF_HOME"] = os.path.dirname(__file__)
{}
import huggingface_hub, zeroshard.hf
assert huggingface_hub.constants.HF_HOME == os.environ["HF_HOME"]
assert isinstance(library.Accelerator(), zeroshard.hf.Accelerator)
"""


@pytest.mark.full
@pytest.mark.parametrize(
    "line", ["import accelerate as library", "import importlib; library = importlib.import_module('accelerate')"]
)
def test_the_libraries_see_a_variable_that_the_script_sets_first(tmp_path, line):
    (tmp_path / "script.py").write_text(SETS_A_VARIABLE.format(line))
    with started(*HERE, tmp_path / "script.py") as job:
        ended(job)


@pytest.mark.full
def test_the_exit_status_is_that_of_the_rank_that_failed(tmp_path):
    (tmp_path / "script.py").write_text("import os, time\nif os.environ['RANK'] == '1': exit(7)\ntime.sleep(200)")
    with started(*HERE, "--nproc-per-node=2", tmp_path / "script.py") as job:
        ended(job, 7)


WAITS = """
import pathlib, signal, sys, time
note = pathlib.Path(sys.argv[1])
signal.signal(signal.SIGTERM, lambda *_: (note.write_text("terminated"), sys.exit()))
note.write_text("waiting")
time.sleep(200)
"""


@pytest.mark.full
def test_a_signal_reaches_the_script(tmp_path):
    (tmp_path / "script.py").write_text(WAITS)
    with started(*HERE, tmp_path / "script.py", note := tmp_path / "note") as job:
        while not note.exists() and job.poll() is None:
            time.sleep(0.1)
        job.terminate()
        ended(job, 128 + signal.SIGTERM)
    assert note.read_text() == "terminated"


def given_to_torchrun(*words):
    with mock.patch.object(torchrun, "run") as run, mock.patch.dict(os.environ):
        assert main(["launch", *map(str, words), str(SCRIPT), "--log", "--stage=9"]) == 0
        (arguments,), gpus = run.call_args.args, os.environ.get("CUDA_VISIBLE_DEVICES")
    assert arguments.training_script_args[-3:] == [str(SCRIPT), "--log", "--stage=9"]
    return arguments, gpus


def test_the_file_gives_the_ranks_and_the_command_line_overrides_it(tmp_path):
    meeting = {"main_process_ip": "127.0.0.1", "main_process_port": 1234}
    config = write(tmp_path, "MULTI_GPU", num_machines=2, gpu_ids="4,5,6,7", **meeting)
    given, gpus = given_to_torchrun("--config", config)
    assert (given.nproc_per_node, given.nnodes, given.master_port, gpus) == ("4", "2", 1234, "4,5,6,7")
    given, _ = given_to_torchrun("--nproc_per_node", 3, "--config", config, "--node-rank", 1)
    assert (given.nproc_per_node, given.nnodes, given.node_rank) == ("3", "2", 1)


@pytest.mark.parametrize("from_file", [False, True])
def test_a_budget_reaches_the_ranks_with_the_stage_left_to_it(tmp_path, from_file):
    file = ["--config", write(tmp_path, "MULTI_GPU")] * from_file
    options = json.loads(given_to_torchrun("--memory-budget", "20GiB", *file)[0].training_script_args[0])
    config = Request.read(options["config"], options["settings"]).under("bf16").config
    assert config.memory_budget == 20 << 30 and "stage" not in config.model_fields_set


@pytest.mark.parametrize(
    ("keys", "words", "message"),
    [
        ({}, ["missing.py"], "There is no script missing.py"),
        ({}, ["--no-python", SCRIPT], "--no-python cannot be used"),
        ({}, ["--memory-budget=lots", SCRIPT], "memory_budget: should be"),
        ({"num_machines": 3}, [SCRIPT], "8 is no multiple of 3 hosts"),
        ({"num_processes": "many"}, [SCRIPT], "num_processes"),
        ({"section": {"zero_stage": 3, "offload_param_device": "cpu"}}, ["--stage=1", SCRIPT], "parameter_offloading"),
        ({"mixed_precision": "fp4"}, [SCRIPT], "mixed_precision: should be"),
    ],
)
def test_a_mistake_is_named_before_any_rank_starts(tmp_path, capsys, keys, words, message):
    config = write(tmp_path, "DEEPSPEED", **keys)
    with mock.patch.object(torchrun, "run") as run:
        assert main(["launch", "--config", str(config), *map(str, words)]) != 0
    assert message in " ".join(capsys.readouterr().err.split()) and not run.called
