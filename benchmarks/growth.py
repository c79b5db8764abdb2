"""How a step's time and memory grow with the model."""

from collections.abc import Iterator
from pathlib import Path
from statistics import median

from benchmarks.compare import SHARED, Runner
from benchmarks.contenders import BASELINE, CONTENDERS
from benchmarks.job import Job
from benchmarks.results import Figure, figure
from benchmarks.workloads import BASE_MODEL, TENFOLD_MODEL, Workload


def growth(scratch: Path) -> Iterator[Figure]:
    """The models of size-1x and size-10x, alive together; the median of 12 pairs of steps. Embeddings take no matrix
    product and are not among what was added, so the larger model has 11.2 times the arithmetic."""
    for name in (BASELINE, *SHARED):
        contender = CONTENDERS[name]
        with Job(Workload(BASE_MODEL), contender) as one, Job(Workload(TENFOLD_MODEL), contender) as other:
            small, large = Runner(one), Runner(other)
            seconds = median(large.step().seconds / small.step().seconds for _ in range(12))
        target = ("≤", large.size.parameters / small.size.parameters) if contender.ours else ()
        yield figure(f"{contender.label}: growth of the step", seconds, *target)
        yield figure(f"{contender.label}: growth of peak memory", large.run.peak_bytes / small.run.peak_bytes, *target)
