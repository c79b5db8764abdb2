"""An estimate as a chart."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

from zeroshard import ConfigError
from zeroshard._config.messages import plain

_PARTS = {
    "param_bytes": "Weights",
    "grad_bytes": "Gradients",
    "optimizer_bytes": "Optimizer",
}


def check_target(path: str) -> None:
    if Path(path).suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ConfigError(f"--plot: the file's name should end in .png, .svg or .pdf; got {path!r}.")
    if find_spec("matplotlib") is None:
        raise ConfigError("--plot needs matplotlib: pip install 'zeroshard[plot]'")


def plot(report: dict[str, Any], path: str) -> None:
    from matplotlib.figure import Figure

    rows, limit = report["rows"], report["device_memory"]
    figure = Figure(figsize=(9, 4), dpi=150, layout="constrained")
    axes = figure.subplots()
    left = [0.0] * len(rows)
    parts = {label: [row[key] for row in rows] for key, label in _PARTS.items()}
    rest = "Activations and buffers" if report["sequence_length"] else "Buffers"
    parts[rest] = [max(row["needed_bytes"] - row["state_bytes"], 0) for row in rows]
    for label, sizes in parts.items():
        widths = [nbytes / 2**30 for nbytes in sizes]
        bars = axes.barh([row["name"] for row in rows], widths, left=left, label=label)
        left = [start + width for start, width in zip(left, widths, strict=True)]
    axes.bar_label(bars, [f"{total:,.3g}" if total < 100 else f"{total:,.0f}" for total in left], padding=3)
    if limit is not None:
        axes.axvline(limit / 2**30, color="black", linestyle="--", label="Device memory")
    axes.set_xlim(0, 1.1 * max(*left, (limit or 0) / 2**30))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"GiB on each device. {report['note']}")
    axes.set_title(plain("{model} on {ranks} ranks, {precision}, {optimizer}".format(**report)), parse_math=False)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path)
