import contextlib
import io
import json
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import zeroshard
from zeroshard._cli import check_loops, main


def check(*arguments):
    with contextlib.redirect_stdout(out := io.StringIO()), contextlib.redirect_stderr(out):
        return main(["check", "--cpu", "--megabytes=1", *arguments]), out.getvalue()


def test_every_loop_matches_at_stage_3_over_the_network_and_only_rank_0_prints(ranks):
    (status, text), *others = ranks(3).run(check, "--json", "--transport=network", "--stage=3", timeout=280)
    report = json.loads(text)
    assert status == 0 and others == [(0, "")] * 2
    assert (report["passed"], report["ranks"], report["backend"]) == (True, 3, "gloo")
    assert {result["stage"] for result in report["loops"]} == {3}
    assert report["bytes_per_second"].keys() == {"gather", "reduce", "all_reduce"}


def check_with_a_fault(factor):
    """One rank's gradients of one bias are off, as by a bad link."""
    shard = zeroshard.shard

    def faulty(model, *args, **kwargs):
        if dist.get_rank() == 1 and hasattr(model, "stem"):
            model.stem.bias.register_hook(lambda gradient: gradient * factor)
        return shard(model, *args, **kwargs)

    first = dict(list(check_loops.loops(torch.device("cpu"), "").items())[:1])
    with mock.patch.object(zeroshard, "shard", faulty), mock.patch.object(check_loops, "loops", return_value=first):
        return check("--stage=2")


@pytest.mark.parametrize("factor", [1.2, float("nan")])
def test_a_mismatch_on_one_rank_is_shown_and_fails_all(ranks, factor):
    (status, text), (other, _) = ranks(2).run(check_with_a_fault, factor)
    assert status == other == 1
    assert "WRONG" in next(line for line in text.splitlines() if "SGD" in line) and "runs are WRONG" in text
