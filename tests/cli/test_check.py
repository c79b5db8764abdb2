import contextlib
import io
import json
from unittest import mock

import pytest
import torch.distributed as dist

import zeroshard
from zeroshard._cli import check_loops, main

SMALL = ("--width=32", "--blocks=2", "--tokens=6")


def check(*arguments):
    """The exit status, and the report or else the error."""
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(errors := io.StringIO()):
        status = main(["check", "--megabytes=1", *map(str, arguments)])
    return status, out.getvalue() or errors.getvalue() * bool(status)


def only(*titles):
    """Leaves out the other loops."""
    loops = check_loops.loops
    return mock.patch.object(
        check_loops, "loops", lambda *args: {title: each for title, each in loops(*args).items() if title in titles}
    )


@pytest.mark.parametrize(
    ("size", "device", "stages"),
    [
        (2, "emu", [3]),
        pytest.param(3, "cpu", [1, 2, 3], marks=pytest.mark.full),
        pytest.param(4, "emu", [1, 2, 3], marks=pytest.mark.full),
    ],
)
def test_every_loop_matches_and_only_rank_0_prints(ranks, tmp_path, size, device, stages):
    options = ["--json", "--transport=network", "--directory", tmp_path, *(f"--stage={stage}" for stage in stages)]
    options += ["--cpu"] * (device == "cpu")
    (status, text), *others = ranks(size, device=device).run(check, *options, timeout=280)
    assert status == 0 and others == [(0, "")] * (size - 1), text
    report = json.loads(text)
    assert (report["passed"], report["ranks"], report["device"], report["speed"]) == (True, size, device, None)
    assert {result["stage"] for result in report["loops"]} == set(stages)
    titles = " ".join(result["loop"] for result in report["loops"])
    assert all(word in titles for word in ("bf16", "Fused", "shard_size", "lazy_init", "save", "export"))
    assert report["bytes_per_second"].keys() == {"gather", "reduce", "all_reduce"}
    assert not list(tmp_path.iterdir())


def check_speed(*arguments):
    with only():
        return check(*SMALL, *arguments)


def test_speed_is_a_markdown_table_in_which_all_engines_reach_one_loss(ranks):
    status, text = ranks(2).run(check_speed, "--cpu", "--speed", "--stage=3")[0]
    header, _, *rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines() if "|" in line]
    assert status == 0 and "2 transformer blocks of width 32, 25,408 parameters, fp32" in text
    ours, theirs = (dict(zip(header, row, strict=True)) for row in rows)
    assert (ours["Engine"], theirs["Engine"], ours["Peak device memory"]) == ("zeroshard, stage 3", "FSDP2", "-")
    assert float(ours["Last loss"]) == pytest.approx(float(theirs["Last loss"]), abs=2e-4)


@pytest.mark.full
def test_speed_counts_each_engines_own_memory_on_the_emulator(fresh_ranks):
    _, text = fresh_ranks(2, device="emu").run(check_speed, "--json", "--stage=1", "--stage=3", "--blocks=6")[0]
    speed = json.loads(text)["speed"]
    first, third, peer = speed["rows"]
    assert speed["precision"] == "bf16" and peer["name"] == "FSDP2"
    assert first["loss"] == pytest.approx(peer["loss"], rel=1e-2) == third["loss"]
    # Two ranks share 16 bytes for each parameter: the weight, its gradient and Adam's two moments.
    assert all(8 < row["peak_bytes"] / row["parameters"] < 24 for row in (third, peer)), text
    assert third["peak_bytes"] < first["peak_bytes"]


def check_on_two_hosts(folder, *arguments):
    """The same relative path is another folder for each rank."""
    (home := folder / str(dist.get_rank()) / "files").mkdir(parents=True, exist_ok=True)
    with contextlib.chdir(home.parent), mock.patch("tempfile.tempdir", "files"), only("AdamW", "export, and weights="):
        return check("--cpu", "--stage=1", *arguments)


def test_hosts_with_no_shared_folder_are_told_that_checkpoints_were_left_out(ranks, tmp_path):
    status, text = ranks(2).run(check_on_two_hosts, tmp_path)[0]
    assert status == 0 and "Checkpoints were NOT checked" in text and "All 1 runs match" in text
    for status, text in ranks(2).run(check_on_two_hosts, tmp_path, "--directory=files"):
        assert status == 1 and "do not share files" in text
    for status, text in ranks(2).run(check_on_two_hosts, tmp_path, "--directory=absent"):
        assert status == 1 and "make a folder in absent" in text


def check_with_a_load_that_does_nothing():
    with mock.patch.object(zeroshard, "load"), only("save, and load at another stage"):
        return check("--cpu", "--stage=3")


def test_a_checkpoint_that_does_not_come_back_fails_the_check(ranks):
    status, text = ranks(2).run(check_with_a_load_that_does_nothing)[0]
    assert status == 1 and "1 of 1 runs are WRONG" in text


def check_with_a_fault(factor):
    """One rank's gradients of one bias are off, as by a bad link."""
    shard = zeroshard.shard

    def faulty(model, *args, **kwargs):
        if dist.get_rank() == 1 and hasattr(model, "stem"):
            model.stem.bias.register_hook(lambda gradient: gradient * factor)
        return shard(model, *args, **kwargs)

    with mock.patch.object(zeroshard, "shard", faulty), only("SGD, clipping, tied weights"):
        return check("--cpu", "--stage=2")


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_mismatch_on_one_rank_is_shown_and_fails_all(ranks, factor):
    (status, text), (other, _) = ranks(2).run(check_with_a_fault, factor)
    assert status == other == 1
    assert "WRONG" in next(line for line in text.splitlines() if "SGD" in line) and "runs are WRONG" in text
