"""Measure zeroshard beside its peers, and report the results."""

import argparse
import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import agreement, budget, cpu, emulated, gpu, growth, meshes, post_training, report
from benchmarks.job import JobError
from benchmarks.results import Figure, Result, Row
from benchmarks.workloads import Options


class Benchmark(NamedTuple):
    measure: Callable[[Options], Iterator[Row | Figure]]
    """Its docstring is its method."""
    steps: int
    quick_steps: int


MEASURED = {
    "stage-3": Benchmark(cpu.stage_3, 8, 2),
    "stage-3-512": Benchmark(cpu.stage_3_longer, 4, 2),
    "shared-memory": Benchmark(cpu.shared_memory, 16, 5),
    "host": Benchmark(cpu.host, 30, 15),
    "tiny-tensors": Benchmark(cpu.tiny_tensors, 30, 20),
    "agreement": Benchmark(agreement.agreement, 10, 3),
    "growth": Benchmark(growth.growth, 3, 1),
    "tensor-parallel": Benchmark(meshes.tensor_parallel, 12, 3),
    "post-training": Benchmark(post_training.post_training, 8, 2),
}
MODELLED = {
    "device": Benchmark(emulated.device, 2, 1),
    "launches": Benchmark(emulated.launches, 20, 12),
    "offload": Benchmark(emulated.offload, 2, 1),
    "budget": Benchmark(budget.budget, 2, 1),
    "shard-size": Benchmark(emulated.shard_size, 2, 1),
    "whole-tensors": Benchmark(emulated.whole_tensors, 1, 1),
    "tensor-parallel-device": Benchmark(meshes.tensor_parallel_device, 2, 1),
    "post-training-device": Benchmark(post_training.post_training_device, 1, 1),
}
ON_A_GPU = {
    "gpu-nccl": Benchmark(gpu.gpu_nccl, 10, 3),
    "gpu-gloo": Benchmark(gpu.gpu_gloo, 4, 2),
    "gpu-offload": Benchmark(gpu.gpu_offload, 5, 2),
}
BENCHMARKS = MEASURED | MODELLED | ON_A_GPU
SECTIONS = {"Measured on a GPU": ON_A_GPU, "Measured on CPU ranks": MEASURED, "Modelled on the emulator": MODELLED}


def matching(pattern: str) -> list[str]:
    if found := [name for name in BENCHMARKS if fnmatch(name, pattern)]:
        return found
    raise argparse.ArgumentTypeError(f"{pattern!r} matches none of: {', '.join(BENCHMARKS)}")


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    common = argparse.ArgumentParser(add_help=False)
    common.add_argument("--results", type=Path, default=Path(__file__).parent / "results", help="folder of JSON files")
    commands = parser.add_subparsers(required=True)

    command = commands.add_parser("run", parents=[common], help="run benchmarks and record their results")
    command.set_defaults(command=run)
    names = f"names or patterns (default: all that need no GPU): {', '.join(BENCHMARKS)}"
    command.add_argument("names", nargs="*", type=matching, metavar="BENCHMARK", help=names)
    command.add_argument("--steps", type=count, help="timed steps or repeats, in place of each benchmark's own number")
    command.add_argument("--quick", action="store_true", help="take fewer steps, and record nothing")
    command.add_argument("--plain-malloc", action="store_true", help="tune nobody's malloc, and record nothing")
    command.add_argument("--scratch", type=Path, default=Path(), help="where checkpoints are written: a real disk")

    command = commands.add_parser("report", parents=[common], help="write the recorded results into the docs")
    command.set_defaults(command=write_report)
    command.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs", help="the folder to write to")
    return parser.parse_args()


def run_one(name: str, arguments: argparse.Namespace) -> Result:
    benchmark = BENCHMARKS[name]
    steps = arguments.steps or (benchmark.quick_steps if arguments.quick else benchmark.steps)
    result = Result.start(name, " ".join(benchmark.measure.__doc__.split()), steps)
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=arguments.scratch) as scratch:
        for item in benchmark.measure(Options(steps, not arguments.plain_malloc, Path(scratch).resolve())):
            (result.rows if isinstance(item, Row) else result.figures).append(item)
    return result


def run(arguments: argparse.Namespace) -> str | None:
    """A missed target is a result. Only a run that failed, or that missed a check, is an error."""
    names = [name for found in arguments.names for name in found] or [*MEASURED, *MODELLED]
    if ON_A_GPU.keys() & names and not torch.cuda.is_available():
        return "The GPU benchmarks need a CUDA device, and a build of PyTorch for it."
    results, failed = [], []
    for name in names:
        print(f"Running {name}", flush=True)
        start = time.monotonic()
        try:
            result = run_one(name, arguments)
        except JobError as error:
            print(f"{name}: {error}", file=sys.stderr)
            failed.append(name)
            continue
        results.append(result)
        if any(figure.check and not figure.met for figure in result.figures):
            failed.append(name)
        elif not (arguments.quick or arguments.plain_malloc):
            result.write(arguments.results)
        if result.rows:
            print(f"\n{report.contenders(result)}\n")
        print(f"{name} took {time.monotonic() - start:.0f} s\n", flush=True)
    print(report.targets(results))
    return f"Failed, and not recorded: {', '.join(failed)}" if failed else None


def results_page(folder: Path) -> str:
    recorded = {title: [r for name in names if (r := Result.read(folder, name))] for title, names in SECTIONS.items()}
    return report.markdown(recorded)


def write_report(arguments: argparse.Namespace) -> None:
    (arguments.docs / "results.md").write_text(results_page(arguments.results), encoding="utf-8")


if __name__ == "__main__":
    # DeepSpeed builds its CPU operator with the ninja that is installed beside this Python.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that ranks and files are cleaned up.
    arguments = parse()
    sys.exit(arguments.command(arguments))
