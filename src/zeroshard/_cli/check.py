"""Test zeroshard on this hardware: torchrun --nproc-per-node N -m zeroshard check"""

import os
import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

import zeroshard
from zeroshard._cli import check_loops
from zeroshard._cli.output import print_json, print_table, progress, say, size, verdict
from zeroshard._cli.values import count

_REPEATS = 3
_SLABS = 8


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is an accelerator")
    parser.add_argument(
        "--stage", type=int, choices=(1, 2, 3), action="append", help="only this stage; may be repeated"
    )
    parser.add_argument("--transport", choices=("auto", "shared_memory", "network"), default="auto")
    parser.add_argument("--megabytes", type=count, default=64, help="of weights for the speed test (default 64)")
    parser.add_argument("--timeout", type=count, default=120, help="seconds to wait for a rank (default 120)")


def run(arguments: Namespace) -> int:
    device = _device(arguments.cpu)
    if not dist.is_initialized():
        alone: dict[str, Any] = {}
        if "RANK" not in os.environ:
            alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}  # type: ignore[attr-defined]
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, timeout=timedelta(seconds=arguments.timeout), **alone)
    settings = {"transport": arguments.transport, "overlap": {"sync_timeout_secs": arguments.timeout}}
    stages = sorted(set(arguments.stage or (1, 2, 3)))
    results = _compare_all(device, stages, settings)
    report = {
        "passed": all(result["passed"] for result in results),
        "ranks": dist.get_world_size(),
        "device": device.type,
        "backend": str(dist.get_backend()),
        "torch": torch.__version__,
        "loops": results,
        "bytes_per_second": _speeds(device, arguments.megabytes, settings) if dist.get_world_size() > 1 else {},
    }
    if dist.get_rank() == 0:
        print_json(report) if arguments.json else _show(report, stages)
    dist.barrier()  # torchrun ends all ranks when one fails, perhaps before rank 0 has printed
    return int(not report["passed"])


def _device(cpu: bool) -> torch.device:
    accelerator = None if cpu else torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    index, devices = int(os.environ.get("LOCAL_RANK", 0)), torch.accelerator.device_count()
    if index >= devices:
        raise zeroshard.ConfigError(f"This host has more ranks than its {devices} devices. Start fewer, or pass --cpu.")
    torch.accelerator.set_device_index(index)
    return torch.device(accelerator.type, index)


def _compare_all(device: torch.device, stages: list[int], settings: dict[str, Any]) -> list[dict[str, Any]]:
    results = []
    with tempfile.TemporaryDirectory() as folder, progress(shown=dist.get_rank() == 0) as bars:
        for title, (loop, limit) in bars.track(check_loops.loops(device, folder).items(), description="Checking"):
            expected = _outcome(loop, check_loops.Reference(device, {}))
            for stage in stages:
                try:
                    actual = _outcome(loop, check_loops.Sharded(device, {**settings, "stage": stage}))
                except RuntimeError as error:  # the ranks may be out of step now, so there is no going on
                    raise zeroshard.ZeroShardError(f'"{title}" failed at stage {stage}: {error}') from error
                worst = ((actual - expected).abs() / (1 + expected.abs())).nan_to_num(1.0, 1.0).max().to(device)
                dist.all_reduce(worst, dist.ReduceOp.MAX)
                difference = worst.item()
                results.append({"loop": title, "stage": stage, "difference": difference, "passed": difference <= limit})
    return results


def _outcome(loop: Callable[[check_loops.Sharded], list[Tensor]], job: check_loops.Sharded) -> Tensor:
    """All that the loop returns, and the weights that it ends with."""
    tensors = [*loop(job), *job.model.state_dict().values()]
    return torch.cat([tensor.detach().to("cpu", torch.float32).flatten() for tensor in tensors])


class _Slab(nn.Module):
    """Many weights and next to no arithmetic, so that its time is that of its transfers."""

    def __init__(self, elements: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(elements))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.weight.sum()


def _speeds(device: torch.device, megabytes: int, settings: dict[str, Any]) -> dict[str, float]:
    """Bytes of whole weights per second."""
    elements, x = megabytes * 2**20 // 4, torch.zeros((), device=device)
    flat = torch.zeros(elements, device=device)

    def speed(work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(1 + _REPEATS):
            dist.barrier()
            start = time.perf_counter()
            work()
            dist.all_reduce(done := torch.zeros((), device=device))
            done.item()  # waits for the slowest rank, and for the device
            seconds.append(time.perf_counter() - start)
        return flat.nbytes / min(seconds[1:])

    def sharded(stage: int) -> nn.Module:
        model = nn.Sequential(*(_Slab(elements // _SLABS) for _ in range(_SLABS))).to(device)
        return zeroshard.shard(model, units=[_Slab], stage=stage, **settings)[0]

    model = sharded(3)
    with torch.no_grad():
        gather = speed(lambda: model(x))
    model = sharded(2)
    reduce = speed(lambda: model(x).backward())
    return {"gather": gather, "reduce": reduce, "all_reduce": speed(lambda: dist.all_reduce(flat))}


def _show(report: dict[str, Any], stages: list[int]) -> None:
    say("Ranks: {ranks}. Device: {device}. Backend: {backend}. PyTorch {torch}.".format(**report))
    rows: dict[str, list[object]] = {}
    for result in report["loops"]:
        cell = verdict(result["passed"], f"{'ok' if result['passed'] else 'WRONG'} {result['difference']:.0e}")
        rows.setdefault(result["loop"], [result["loop"]]).append(cell)
    print_table(["Difference from unsharded training", *(f"Stage {stage}" for stage in stages)], rows.values())
    titles = {"gather": "Gather parameters", "reduce": "Reduce gradients", "all_reduce": "torch.distributed.all_reduce"}
    if speeds := report["bytes_per_second"]:
        rates = [(titles[name], f"{size(speed)}/s") for name, speed in speeds.items()]
        print_table(["Transfer", "Speed"], rates, right=["Speed"])
    else:
        say("One rank transfers nothing. To test more: torchrun --nproc-per-node N -m zeroshard check")
    wrong = sum(not result["passed"] for result in report["loops"])
    say(f"{wrong} of {len(report['loops'])} runs are WRONG." if wrong else f"All {len(report['loops'])} runs match.")
