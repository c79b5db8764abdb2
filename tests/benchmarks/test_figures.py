"""The benchmarks' arithmetic and reports. Nothing here is timed."""

import math
from pathlib import Path

import pytest

from benchmarks.__main__ import results_page
from benchmarks.compare import losses_agree, ratio
from benchmarks.results import Result, Row, figure

ROOT = Path(__file__).parents[2]


def test_a_ratio_ignores_the_machines_drift_and_a_spike():
    peer = [1, 2, 4, 8, 4, 2, 1, 1]
    own = [0.6 * seconds for seconds in peer]
    own[3] *= 10
    found = ratio("step", own, peer, "≤", 0.7)
    assert found.value == pytest.approx(0.6)
    assert found.met


@pytest.mark.parametrize(("loss", "agrees"), [(5.0001, True), (5.01, False), (math.nan, False)])
def test_a_contender_that_trains_otherwise_fails_the_check(loss, agrees):
    assert losses_agree([[6, loss], [6, 5], [6, 5]]).met is agrees


def test_a_recorded_miss_shows_in_the_report(tmp_path):
    result = Result.start("host", "A method.", steps=3)
    result.rows = [Row(label="ours", values={"a": 1, "b": 2}), Row(label="peer", values={"a": 3})]
    result.figures = [figure("Step", 1.25, "≤", 0.7), figure("Syncs", 0, "≤", 0), losses_agree([[1], [1]])]
    result.write(tmp_path)
    Result.start("device", "Another.", steps=1).write(tmp_path)
    measured, modelled = results_page(tmp_path).split("## Modelled on the emulator")
    assert "| Step | 1.25 | ≤ 0.7 | **no** |\n| Syncs | 0 | ≤ 0 | yes |\n\n" in measured
    assert "| ours | 1 | 2 |\n| peer | 3 |  |" in measured
    assert "### device" in modelled and "GPU" not in measured


def test_the_results_page_shows_what_is_recorded():
    page = results_page(ROOT / "benchmarks/results")
    assert (ROOT / "docs/results.md").read_text(encoding="utf-8") == page, "run make bench-report"
