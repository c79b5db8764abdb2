"""Show the memory per rank for each stage and offload, and the fastest setting that fits."""

import functools
from argparse import ArgumentParser, Namespace
from typing import Any

import torch

import zeroshard
from zeroshard._cli.models import skeleton
from zeroshard._cli.output import print_json, print_table, progress, say, size, verdict
from zeroshard._cli.plot import check_target, plot
from zeroshard._cli.values import count, memory

_OFFLOADS: dict[str, dict[str, Any]] = {
    "none": {},
    "optimizer": {"memory": {"optimizer_offloading": True}},
    "all": {"memory": {"cpu_offloading": True}},
}
# The fastest first, going by how much each moves in a step, and over which link.
_SETTINGS = [(1, "none"), (2, "none"), (3, "none"), (1, "optimizer"), (2, "optimizer"), (3, "optimizer"), (3, "all")]
_OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
}
_COLUMNS = {
    "Weights": "param_bytes",
    "Grads": "grad_bytes",
    "Optimizer": "optimizer_bytes",
    "Buffers": "buffer_bytes",
    "Device": "total_bytes",
    "Offloaded": "offloaded_bytes",
}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, or a size such as 7.5B")
    parser.add_argument("--ranks", type=count, required=True, metavar="N", help="the number of devices")
    parser.add_argument("--device-memory", type=memory, metavar="SIZE", help="of one device, such as 24GB")
    parser.add_argument("--precision", choices=("bf16", "fp16", "fp32"), default="bf16", help="default: bf16")
    parser.add_argument("--optimizer", choices=_OPTIMIZERS, default="adam", help="default: adam; sgd has momentum")
    parser.add_argument("--plot", metavar="FILE", help="also draw a chart: .png, .svg or .pdf")


def run(arguments: Namespace) -> int:
    if arguments.plot is not None:
        check_target(arguments.plot)
    limit, rows = arguments.device_memory, []
    precision = {} if arguments.precision == "fp32" else {"precision": arguments.precision}
    with progress() as bars:
        task = bars.add_task("Estimating", total=len(_SETTINGS))
        model = skeleton(arguments.model)
        estimate = functools.partial(zeroshard.estimate, model, optimizer=_OPTIMIZERS[arguments.optimizer])
        for stage, offload in bars.track(_SETTINGS, task_id=task):
            settings = {"stage": stage, **precision, **_OFFLOADS[offload]}
            held = estimate(arguments.ranks, settings)
            name = f"Stage {stage}" + f", {offload} offloaded" * (offload != "none")
            fits = None if limit is None else held.total_bytes <= limit
            rows.append({"name": name, "offload": offload, "settings": settings, **held.to_dict(), "fits": fits})
    report = {
        "model": arguments.model,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "ranks": arguments.ranks,
        "precision": arguments.precision,
        "optimizer": arguments.optimizer,
        "device_memory": limit,
        "unsharded_bytes": estimate(1, {"stage": 1, **precision}).state_bytes,
        "rows": rows,
        "fastest": next((row for row in rows if row["fits"]), None),
        "note": "Activations come on top.",
    }
    print_json(report) if arguments.json else _show(report)
    if arguments.plot is not None:
        plot(report, arguments.plot)
    return 0


def _show(report: dict[str, Any]) -> None:
    say("{model}: {parameters:,} parameters, {precision}, {optimizer}.".format(**report))
    unit, scale = ("GiB", 2**30) if report["unsharded_bytes"] >= 2**34 else ("MiB", 2**20)
    say(f"Unsharded, each rank holds {size(report['unsharded_bytes'])}. As one of {report['ranks']}, in {unit}:")
    limit, fastest = report["device_memory"], report["fastest"]
    rows = [
        [row["settings"]["stage"], row["offload"]]
        + [f"{row[key] / scale:,.1f}" if row[key] else "-" for key in _COLUMNS.values()]
        + [verdict(row["fits"], "yes" if row["fits"] else "no")] * (limit is not None)
        for row in report["rows"]
    ]
    print_table(["Stage", "Offload", *_COLUMNS] + ["Fits"] * (limit is not None), rows, right=list(_COLUMNS))
    if fastest:
        keywords = ", ".join(f"{key}={value!r}" for key, value in fastest["settings"].items())
        say(f"The fastest that fits in {size(limit)}, with {size(limit - fastest['total_bytes'])} to spare:")
        say(f"  zeroshard.shard(model, optimizer, {keywords})")
    elif limit is not None:
        least = min(row["total_bytes"] for row in report["rows"])
        say(f"Nothing fits in {size(limit)}: the least is {size(least)}.")
    say(f"{report['note']} They grow with batch size and sequence length.")
