"""Show the memory per rank for each stage and offload, and the fastest setting that fits."""

import functools
from argparse import ArgumentParser, Namespace
from typing import Any

import torch

from zeroshard._cli.models import skeleton
from zeroshard._cli.output import print_json, print_table, progress, say, size, verdict
from zeroshard._cli.plot import check_target, plot
from zeroshard._cli.values import count, length, memory
from zeroshard._config import Config
from zeroshard._errors import ConfigError
from zeroshard._estimate import Estimator, Probe, adapted, usual_loss

_OPTIMIZERS: dict[str, Any] = {
    "adam": torch.optim.Adam,
    "sgd": functools.partial(torch.optim.SGD, momentum=0.9),
}
_ROOMY = 0.9  # the share of a device that leaves room for the runtime's own memory and for fragmentation
_STATE = {"Weights": "param_bytes", "Grads": "grad_bytes", "Optimizer": "optimizer_bytes"}
_AT_REST = {**_STATE, "Buffers": "buffer_bytes", "Device": "total_bytes", "Offloaded": "offloaded_bytes"}
_IN_A_STEP = {**_STATE, "Activations": "activation_bytes", "Peak": "peak_bytes", "Offloaded": "host_bytes"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a Hugging Face name or folder, or a size such as 7.5B")
    parser.add_argument("--ranks", type=count, required=True, metavar="N", help="the number of devices")
    parser.add_argument("--device-memory", type=memory, metavar="SIZE", help="of one device, such as 24GB")
    parser.add_argument("--sequence-length", type=length, metavar="N", help="in tokens; with it activations count")
    parser.add_argument("--batch-size", type=count, metavar="N", help="of one rank, in one pass; default: 1")
    parser.add_argument("--accumulation-steps", type=count, default=1, metavar="N", help="passes in a step; default: 1")
    parser.add_argument("--lora-rank", type=count, metavar="N", help="train adapters on the blocks' linear layers")
    parser.add_argument("--weight-bits", type=int, choices=(4, 8), help="those layers are quantised, as in QLoRA")
    parser.add_argument("--precision", choices=("bf16", "fp16", "fp32"), default="bf16", help="default: bf16")
    parser.add_argument("--optimizer", choices=_OPTIMIZERS, default="adam", help="default: adam; sgd has momentum")
    parser.add_argument("--plot", metavar="FILE", help="also draw a chart: .png, .svg or .pdf")


def run(arguments: Namespace) -> int:
    if arguments.plot is not None:
        check_target(arguments.plot)
    if arguments.batch_size and not arguments.sequence_length:
        raise ConfigError("--batch-size needs --sequence-length.")
    if arguments.weight_bits and not arguments.lora_rank:
        raise ConfigError("--weight-bits needs --lora-rank, since quantised weights are not trained.")
    report = _report(arguments)
    print_json(report) if arguments.json else _show(report)
    if arguments.plot is not None:
        plot(report, arguments.plot)
    return 0


def _report(arguments: Namespace) -> dict[str, Any]:
    limit, tokens, rows = arguments.device_memory, arguments.sequence_length, []
    precision = {} if arguments.precision == "fp32" else {"precision": arguments.precision}
    batch_size = tokens and (arguments.batch_size or 1)
    with progress() as bars:
        task = bars.add_task("Estimating", total=None)
        model = skeleton(arguments.model)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        if tokens and getattr(model, "main_input_name", "input_ids") != "input_ids":
            raise ConfigError(
                f"--sequence-length: {arguments.model} takes {model.main_input_name}, not tokens. Leave it out, or "
                "count activations in Python, with zeroshard.estimate(model, ranks, loss=...)."
            )
        if arguments.lora_rank:
            (model,) = adapted(model, arguments.lora_rank, arguments.weight_bits)
        probe, loss = Probe(_OPTIMIZERS[arguments.optimizer], None), tokens and usual_loss(model, batch_size, tokens)
        estimator = Estimator(model, arguments.ranks, probe, loss=loss, accumulating=arguments.accumulation_steps > 1)
        for remedy in bars.track(list(estimator.remedies()), task_id=task):
            held = estimator.under(Config(**(settings := {"stage": remedy["stage"], **precision, **remedy})))
            fits = None if limit is None else held.needed_bytes <= limit
            host = held.offloaded_bytes + (held.offloaded_activation_bytes or 0)
            sums = {"needed_bytes": held.needed_bytes, "host_bytes": host}
            rows.append({**_described(settings), **held.to_dict(), **sums, "fits": fits})
    return {
        "model": arguments.model,
        "parameters": parameters,
        "trainable_parameters": sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad),
        "ranks": arguments.ranks,
        "precision": arguments.precision,
        "optimizer": arguments.optimizer,
        "batch_size": batch_size,
        "sequence_length": tokens,
        "lora_rank": arguments.lora_rank,
        "weight_bits": arguments.weight_bits,
        "device_memory": limit,
        "unsharded_bytes": Estimator(model, 1, probe).under(Config(stage=1, **precision)).state_bytes,
        "rows": rows,
        "fastest": next((row for row in rows if row["fits"]), None),
        "note": "The runtime's own memory and fragmentation come on top." if tokens else "Activations come on top.",
    }


def _described(settings: dict[str, Any]) -> dict[str, Any]:
    switches, recompute = settings.get("memory", {}), "activation_checkpointing" in settings
    offload = "all" if "cpu_offloading" in switches else "optimizer" if switches else "none"
    if "activation_offloading" in switches:
        offload = "all + activations"
    name = f"Stage {settings['stage']}" + ", recomputed" * recompute + f", {offload} offloaded" * bool(switches)
    return {"name": name, "offload": offload, "recompute": recompute, "settings": settings}


def _show(report: dict[str, Any]) -> None:
    say("{model}: {parameters:,} parameters, {precision}, {optimizer}.".format(**report))
    if report["lora_rank"]:
        base = f", over {report['weight_bits']}-bit weights" if report["weight_bits"] else ""
        say("LoRA of rank {lora_rank} trains {trainable_parameters:,}".format(**report) + f"{base}.")
    if report["sequence_length"]:
        say("Each rank's batch is {batch_size} x {sequence_length:,} tokens.".format(**report))
    unit, scale = ("GiB", 2**30) if report["rows"][0]["needed_bytes"] >= 2**32 else ("MiB", 2**20)
    say(f"Unsharded, each rank holds {size(report['unsharded_bytes'])}. As one of {report['ranks']}, in {unit}:")
    limit, batch = report["device_memory"], bool(report["sequence_length"])
    columns = _IN_A_STEP if batch else _AT_REST
    rows = [
        [row["settings"]["stage"], *["yes" if row["recompute"] else "no"] * batch, row["offload"]]
        + [f"{row[key] / scale:,.1f}" if row[key] else "-" for key in columns.values()]
        + ([] if limit is None else [_fit(row, limit)])
        for row in report["rows"]
    ]
    headers = ["Stage", *["Recompute"] * batch, "Offload", *columns, *["Fits"] * (limit is not None)]
    print_table(headers, rows, right=list(columns))
    if limit is not None:
        _advise(report["rows"], limit)
    say(report["note"] + " Count them with --sequence-length and --batch-size." * (not batch))


def _advise(rows: list[dict[str, Any]], limit: int) -> None:
    fastest, roomy = (
        next((row for row in rows if row["needed_bytes"] <= most), None) for most in (limit, _ROOMY * limit)
    )
    if fastest is None:
        least = min(row["needed_bytes"] for row in rows)
        say(f"Nothing fits in {size(limit)}: the least is {size(least)}.")
        return
    say(f"The fastest that fits in {size(limit)}, with {size(limit - fastest['needed_bytes'])} to spare:")
    say(_call(fastest["settings"]))
    if roomy is not None and roomy is not fastest:
        say(f"That is tight. With {size(limit - roomy['needed_bytes'])} to spare:")
        say(_call(roomy["settings"]))


def _call(settings: dict[str, Any]) -> str:
    return f"  zeroshard.shard(model, optimizer, {', '.join(f'{key}={value!r}' for key, value in settings.items())})"


def _fit(row: dict[str, Any], limit: int) -> object:
    return verdict(row["fits"], "yes" if row["needed_bytes"] <= _ROOMY * limit else "barely" if row["fits"] else "no")
