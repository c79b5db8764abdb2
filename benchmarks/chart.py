"""A comparison as a chart: step time and peak memory, a bar for each contender."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from benchmarks.contenders import CONTENDERS
from benchmarks.memory import MIB
from benchmarks.report import by_stage
from benchmarks.results import Result

OURS, PEER = "#1565c0", "#b0b7bf"


def draw(result: Result, path: Path) -> None:
    names = [name for name in by_stage(result) if name in result.measured]
    contenders, rows = [CONTENDERS[name] for name in names], [result.rows[name] for name in names]
    places = [index + 0.6 * contender.stage for index, contender in enumerate(contenders)]  # A gap between stages.
    panels = (
        ("Step time, over the step with no communication", [row.ratio for row in rows], "%.2f"),
        ("Peak memory of all ranks, MiB", [row.peak_bytes / MIB for row in rows], "%.0f"),
    )
    figure = Figure(figsize=(11, 1.3 + 0.27 * len(names)), layout="constrained")
    figure.supxlabel(f"{result.setup} Shorter is better.", fontsize=9)
    for axes, (title, values, form) in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        bars = axes.barh(places, values, color=[OURS if contender.ours else PEER for contender in contenders])
        axes.bar_label(bars, fmt=form, padding=3, fontsize=9)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.12 * max(values)), ylim=(places[-1] + 0.8, -0.8))
        axes.set_yticks(places, [contender.label for contender in contenders], fontsize=9)
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "zeroshard"}):  # Same results, same file.
        figure.savefig(path, dpi=150, metadata={"Date": None})
