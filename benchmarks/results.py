"""What the benchmarks record, one JSON file for each."""

import operator
import os
import platform
import re
import subprocess
from datetime import date
from importlib.metadata import distributions
from pathlib import Path
from statistics import median
from typing import Literal, Self

import numpy
import torch
from pydantic import BaseModel

RELATIONS = {"≤": operator.le, "<": operator.lt, "≥": operator.ge, ">": operator.gt}
QUIET_LOAD = 0.1  # Cores. A step counts as quiet if other processes took no more.
PACKAGES = ("torch", "deepspeed", "fairscale", "transformers", "peft")


class Figure(BaseModel):
    """One measured number, with its target if it has one."""

    name: str
    value: float
    relation: Literal["≤", "<", "≥", ">"] | None = None
    bound: float | None = None

    @property
    def met(self) -> bool | None:
        return RELATIONS[self.relation](self.value, self.bound) if self.relation else None


def figure(name: str, value: float, relation: str | None = None, bound: float | None = None) -> Figure:
    return Figure(name=name, value=value, relation=relation, bound=bound)


def trimmed_mean(values: numpy.ndarray) -> numpy.ndarray:
    """The mean of the middle half along the last axis: steadier than a median, and still deaf to spikes."""
    count = values.shape[-1]
    cut = (count + 1) // 4
    return numpy.sort(values)[..., cut : count - cut].mean(axis=-1)


class Step(BaseModel):
    """One timed step."""

    seconds: float
    baseline_seconds: float
    """The baseline's step in the same sweep."""
    update_seconds: float
    other_load: float
    """Cores that others kept busy during this step or the baseline's, whichever is more."""


class Run(BaseModel):
    """One launch of one contender."""

    commit: str
    steps: list[Step] = []
    clipped_update_seconds: list[float] = []
    losses: list[float] = []
    setup_bytes: int = 0
    peak_bytes: int = 0
    bytes_per_step: float | None = None


class Row(BaseModel):
    """All launches of one contender on one workload."""

    runs: list[Run] = []
    error: str | None = None

    @property
    def steps(self) -> list[Step]:
        return [step for run in self.runs for step in run.steps]

    @property
    def quiet_steps(self) -> list[Step]:
        return [step for step in self.steps if step.other_load <= QUIET_LOAD]

    @property
    def counted_steps(self) -> list[Step]:
        """The quiet steps if there are at least three, or else all."""
        return self.quiet_steps if len(self.quiet_steps) >= 3 else self.steps

    @property
    def ratios(self) -> list[float]:
        return [step.seconds / step.baseline_seconds for step in self.counted_steps]

    @property
    def ratio(self) -> float:
        return float(trimmed_mean(numpy.array(self.ratios)))

    @property
    def interval(self) -> list[float]:
        """A 90% bootstrap interval for `ratio`."""
        resampled = numpy.random.default_rng(0).choice(self.ratios, size=(2000, len(self.ratios)))
        return numpy.quantile(trimmed_mean(resampled), [0.05, 0.95]).tolist()

    @property
    def seconds(self) -> float:
        return median(step.seconds for step in self.counted_steps)

    @property
    def peak_bytes(self) -> float:
        return median(run.peak_bytes for run in self.runs)

    @property
    def clip_share(self) -> float | None:
        """What clipping adds to the update in the same processes, over a whole step.

        Forward and backward are left out of the difference, since their noise is larger than it.
        """
        added = [
            seconds - median(step.update_seconds for step in run.steps)
            for run in self.runs
            for seconds in run.clipped_update_seconds
        ]
        return median(added) / self.seconds if added else None

    def drift_from(self, reference: Self) -> float:
        """The largest relative difference between the losses of the same step."""
        theirs = max((run.losses for run in reference.runs), key=len)
        pairs = [pair for run in self.runs for pair in zip(run.losses, theirs, strict=False)]
        return float(numpy.max([abs(own / other - 1) for own, other in pairs]))  # Keeps a NaN; max() may not.


class Result(BaseModel, ser_json_inf_nan="constants"):
    """One benchmark: rows for a comparison of contenders, figures for a study of one feature."""

    name: str
    setup: str
    machine: str
    date: date
    parameters: int = 0
    tensors: int = 0
    ranks: int = 0
    rows: dict[str, Row] = {}
    figures: list[Figure] = []

    @property
    def measured(self) -> dict[str, Row]:
        return {name: row for name, row in self.rows.items() if row.runs}

    @classmethod
    def start(cls, name: str, setup: str) -> Self:
        return cls(name=name, setup=setup, machine=machine(), date=date.today())

    @classmethod
    def read(cls, folder: Path, name: str) -> Self | None:
        path = folder / f"{name}.json"
        return cls.model_validate_json(path.read_bytes()) if path.exists() else None

    def write(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        draft = folder / f"{self.name}.draft"
        draft.write_text(self.model_dump_json(exclude_defaults=True) + "\n", encoding="utf-8")
        draft.replace(folder / f"{self.name}.json")


def machine() -> str:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    hardware = f"{len(os.sched_getaffinity(0))} cores of {processor[1] if processor else platform.machine()}"
    if torch.cuda.is_available():
        hardware += f", {torch.cuda.get_device_name()}"
    versions = {package.name: package.version for package in distributions()}
    return f"{hardware}; " + ", ".join(f"{name} {versions[name]}" for name in PACKAGES if name in versions)


def commit() -> str:
    command = ["git", "-C", Path(__file__).parent, "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
