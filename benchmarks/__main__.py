"""Measure zeroshard beside its peers, and report the results."""

import argparse
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from fnmatch import fnmatch
from pathlib import Path

import torch

from benchmarks import checkpoints, scale, switches
from benchmarks.compare import COMPARISONS, compare
from benchmarks.contenders import CONTENDERS
from benchmarks.growth import growth
from benchmarks.job import JobError
from benchmarks.report import markdown, section
from benchmarks.results import Result
from benchmarks.targets import losses_agree

STUDIES = {
    study.__name__.replace("_", "-"): study
    for study in (
        switches.disk_capacity,
        switches.disk_speed,
        switches.lazy_init,
        switches.defragmentation,
        switches.compression_quality,
        switches.compression_speed,
        switches.activations,
        checkpoints.checkpoint_speed,
        checkpoints.checkpoint_memory,
        checkpoints.checkpoint_scale,
        growth,
        scale.scale,
    )
}
BENCHMARKS = [*COMPARISONS, *STUDIES]
GPU_BENCHMARKS = [name for name, comparison in COMPARISONS.items() if comparison.workload.device != "cpu"]


def matching(pattern: str, names: list[str]) -> list[str]:
    if found := [name for name in names if fnmatch(name, pattern)]:
        return found
    raise argparse.ArgumentTypeError(f"{pattern!r} matches none of: {', '.join(names)}")


def benchmarks(pattern: str) -> list[str]:
    return (
        [name for name in BENCHMARKS if name not in GPU_BENCHMARKS]
        if pattern == "all"
        else matching(pattern, BENCHMARKS)
    )


def contenders(patterns: str) -> set[str]:
    return {name for pattern in patterns.split(",") for name in matching(pattern, list(CONTENDERS))}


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
    names = f"names or patterns; 'all' is all that need no GPU (default: core): {', '.join(BENCHMARKS)}"
    command.add_argument("names", nargs="*", type=benchmarks, default=[["core"]], metavar="BENCHMARK", help=names)
    only = f"names or patterns, with commas between; other rows are kept as recorded: {', '.join(CONTENDERS)}"
    command.add_argument("--contenders", type=contenders, help=only)
    command.add_argument("--rounds", type=count, help="launches of each contender")
    command.add_argument("--steps", type=count, help="timed steps in each launch")
    command.add_argument("--append", action="store_true", help="add to the contenders' recorded runs, not replace them")
    command.add_argument(
        "--memory-gib", type=float, default=10, help="memory for the contenders that are alive together"
    )
    command.add_argument(
        "--scratch", type=Path, default=Path(), help="where offload and checkpoints write: a real disk"
    )

    command = commands.add_parser("report", parents=[common], help="print the recorded results as Markdown")
    command.set_defaults(command=report)
    command.add_argument("--chart", type=Path, metavar="FILE", help="also draw a chart into this .svg or .png file")
    command.add_argument("--chart-of", choices=COMPARISONS, default="core", metavar="BENCHMARK", help="default: core")
    return parser.parse_args()


def run_comparison(name: str, options: argparse.Namespace) -> Result:
    usual = COMPARISONS[name]
    # A pattern picks from the benchmark's usual contenders. Only if it names none of them does it bring in others.
    chosen = usual.contenders
    if options.contenders:
        chosen = tuple(options.contenders & set(usual.contenders) or options.contenders)
    comparison = replace(
        usual, contenders=chosen, rounds=options.rounds or usual.rounds, steps=options.steps or usual.steps
    )
    result = Result.start(name, f"{comparison.workload}.")
    recorded = Result.read(options.results, name)
    if recorded and (recorded.setup, recorded.machine) == (result.setup, result.machine):
        result.rows = {
            key: row for key, row in recorded.rows.items() if options.append or key not in (*chosen, "baseline")
        }
    for _ in compare(comparison, result, options.memory_gib * 2**30):
        result.write(options.results)
    return result


def run_study(name: str, options: argparse.Namespace) -> Result:
    result = Result.start(name, " ".join(STUDIES[name].__doc__.split()))
    with tempfile.TemporaryDirectory(prefix=".bench-", dir=options.scratch) as scratch:
        result.figures = list(STUDIES[name](Path(scratch).resolve()))
    result.write(options.results)
    return result


def recorded_results(folder: Path) -> dict[str, Result]:
    return {name: result for name in BENCHMARKS if (result := Result.read(folder, name))}


def run(options: argparse.Namespace) -> str | None:
    """A missed target is a result. Only a run that failed, or whose losses disagree, is an error."""
    names = [name for found in options.names for name in found]
    if set(names) & set(GPU_BENCHMARKS) and not torch.cuda.is_available():
        return "The GPU benchmarks need a CUDA device, and a build of PyTorch for it."
    failed = []
    for name in names:
        print(f"Running {name}", flush=True)
        start = time.monotonic()
        try:
            result = run_comparison(name, options) if name in COMPARISONS else run_study(name, options)
        except JobError as error:
            print(f"  {error}", file=sys.stderr)
            failed.append(name)
            continue
        print("", *section(result), sep="\n\n")
        print(f"\n{name} took {time.monotonic() - start:.0f} s\n", flush=True)
        if any(row.error for row in result.rows.values()) or not all(figure.met for figure in losses_agree(result)):
            failed.append(name)
    return f"Failed, or losses disagree: {', '.join(failed)}" if failed else None


def report(options: argparse.Namespace) -> str | None:
    results = recorded_results(options.results)
    if not results or (options.chart and options.chart_of not in results):
        return f"Nothing to report in {options.results}: first do `python -m benchmarks run {options.chart_of}`."
    print(markdown(results), end="")
    if options.chart:
        from benchmarks.chart import draw

        draw(results[options.chart_of], options.chart)
    return None


if __name__ == "__main__":
    # DeepSpeed builds its CPU operator with the ninja that is installed beside this Python.
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")  # Each rank in a namespace warns that it has no host name.
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that ranks, namespaces and files are cleaned up.
    options = parse()
    sys.exit(options.command(options))
