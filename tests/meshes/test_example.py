import contextlib
import io
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests import devices
from tests.ranks import torchrun
from tests.reference import full

EXAMPLE = Path(__file__).parents[2] / "examples/moe.py"


def figures(output):
    return [float(number) for number in re.search(r"step 3: loss (\S+), gradient norm (\S+)", output).groups()]


def run_example(flags):
    arguments = [EXAMPLE.name, "--steps=3", f"--device={devices.current().type}", *flags.split()]
    with mock.patch.object(sys, "argv", arguments), contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(str(EXAMPLE), run_name="__main__")
    return output.getvalue()


@pytest.mark.parametrize(
    ("flags", "device"),
    [
        ("--tensor-parallel 2 --expert-parallel 2", "cpu"),
        full("--tensor-parallel 2 --replicas 2 --stage 2", "cpu"),
        full("--expert-parallel 2 --replicas 2", "emu"),
        full("--expert-parallel 4 --stage 1", "emu"),
        full("--tensor-parallel 4", "cpu"),
    ],
)
def test_each_layout_prints_the_losses_of_one_rank(ranks, flags, device):
    expected = figures(ranks(1).run(run_example, "")[0])
    assert figures(ranks(4, device).run(run_example, flags)[0]) == pytest.approx(expected, abs=3e-4)


@pytest.mark.full
def test_it_starts_and_ends_under_torchrun():
    job = torchrun(EXAMPLE, "--steps=3", "--expert-parallel=2", "--tensor-parallel=2", ranks=4)
    assert job.returncode == 0, job.stdout
    assert figures(job.stdout)[0] < 6
