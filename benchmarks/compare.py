"""Time contenders side by side.

A machine's speed drifts by more than the differences that matter here. So the contenders stay alive together and take
one step each in turn, and a step is compared only with the others of its turn.
"""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from statistics import fmean, median

import numpy

from benchmarks.contenders import Contender
from benchmarks.job import Job
from benchmarks.memory import MIB
from benchmarks.results import Figure, Row
from benchmarks.trainer import Trainer
from benchmarks.workloads import Options, Workload

STEP, MEMORY, LOAD = "Step, ms", "Peak memory, MiB", "Cores busy with other work"


@dataclass
class Run:
    """One contender's timed steps."""

    label: str
    seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    other_loads: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    """Of all ranks: host memory on CPU ranks, and otherwise the device's."""

    def step(self, job: Job) -> None:
        call = job.call(Trainer.step)
        self.seconds.append(call.seconds)
        self.cpu_seconds.append(fmean(step.cpu_seconds for step in call.values))
        self.losses.append(fmean(step.loss for step in call.values))
        self.other_loads.append(call.other_load)
        peak = call.peak.total if job.workload.device == "cpu" else sum(job.call(Trainer.device_peak).values)
        self.peak_bytes = max(self.peak_bytes, peak)

    def row(self) -> Row:
        values = {
            STEP: 1000 * median(self.seconds),
            MEMORY: self.peak_bytes / MIB,
            LOAD: round(median(self.other_loads), 2),
        }
        return Row(label=self.label, values=values)


def start(stack: ExitStack, workload: Workload, contender: Contender, options: Options) -> Job:
    """A contender's ranks, warmed up. They end with `stack`."""
    job = stack.enter_context(Job(workload, options))
    job.call(Trainer.build, workload, contender)
    job.call(Trainer.warm_up)
    return job


def take_turns(jobs: Sequence[Job], contenders: Sequence[Contender], steps: int) -> list[Run]:
    runs = [Run(contender.label) for contender in contenders]
    for _ in range(steps):
        for run, job in zip(runs, jobs, strict=True):
            run.step(job)
    return runs


def side_by_side(workload: Workload, contenders: Sequence[Contender], options: Options) -> list[Run]:
    with ExitStack() as stack:
        jobs = [start(stack, workload, contender, options) for contender in contenders]
        return take_turns(jobs, contenders, options.steps)


def trimmed_mean(values: numpy.ndarray) -> numpy.ndarray:
    """The mean of the middle half along the last axis: steadier than a median, and still deaf to spikes."""
    count = values.shape[-1]
    cut = (count + 1) // 4
    return numpy.sort(values)[..., cut : count - cut].mean(axis=-1)


def ratio(
    name: str, over: Sequence[float], under: Sequence[float], relation: str | None = None, bound: float | None = None
) -> Figure:
    """The typical ratio within a turn, with a 90% bootstrap interval."""
    ratios = numpy.divide(over, under)
    resampled = numpy.random.default_rng(0).choice(ratios, size=(2000, len(ratios)))
    interval = numpy.quantile(trimmed_mean(resampled), [0.05, 0.95]).tolist()
    return Figure(name=name, value=trimmed_mean(ratios), relation=relation, bound=bound, interval=interval)


def fastest(*runs: Run) -> Run:
    return min(runs, key=lambda run: median(run.seconds))


def losses_agree(losses: Iterable[Sequence[float]], tolerance: float = 1e-4) -> Figure:
    """That all contenders did the same training."""
    table = numpy.array(list(losses))
    worst = numpy.abs(table / table[-1] - 1).max()  # A NaN stays, and misses the bound.
    return Figure(name="Largest relative difference in loss", value=worst, relation="≤", bound=tolerance, check=True)
