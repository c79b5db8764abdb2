"""Time contenders against the step with no communication.

A machine's speed drifts by more than the differences that matter here. So the baseline and as many contenders as fit
in memory stay alive together and take one step each in turn, a *sweep*. Each step counts as its ratio to the
baseline's in the same sweep, and the figure is the mean of the middle half of those. Steps during which other
processes were busy are left out. Each round starts all processes afresh.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from statistics import fmean

from benchmarks.contenders import BASELINE, CONTENDERS, STAGES
from benchmarks.job import Call, Job, JobError
from benchmarks.memory import MIB
from benchmarks.models import DistilGPT2, Synthetic
from benchmarks.results import Result, Row, Run, Step, commit
from benchmarks.trainer import Trainer
from benchmarks.workloads import BASE_MODEL, CORE_MODEL, TENFOLD_MODEL, Workload


@dataclass(frozen=True)
class Comparison:
    workload: Workload
    contenders: tuple[str, ...]
    rounds: int = 1
    steps: int = 5
    clipped_steps: int = 0


SHARED, NETWORK, SERIAL = (tuple(f"zs{n}-{kind}" for n in STAGES) for kind in ("shm", "net", "serial"))
PEERS = ("ddp", "ddp-zero", "fsdp2", "fsdp2-keep", "deepspeed1", "deepspeed2", "deepspeed3", "fairscale")
EVERYONE = SHARED + NETWORK + PEERS
GPU_MODEL = Synthetic(width=1536, depth=16, vocabulary=32768)  # 555M parameters
GPU = {"model": GPU_MODEL, "sequences": 8, "length": 512, "device": "cuda"}

COMPARISONS = {
    "core": Comparison(Workload(CORE_MODEL), (*EVERYONE, "plain"), rounds=2, steps=10, clipped_steps=3),
    "tokens-512": Comparison(Workload(CORE_MODEL, length=512), SHARED + PEERS),
    "ranks-4": Comparison(Workload(Synthetic(512, 8, 4096), ranks=4), EVERYONE),
    "hf-full": Comparison(Workload(DistilGPT2(lora=False)), SHARED + PEERS),
    "hf-lora": Comparison(Workload(DistilGPT2(lora=True)), SHARED + PEERS, steps=10),
    "deep-narrow": Comparison(Workload(Synthetic(64, 83, 256)), EVERYONE, steps=20),
    "link-1gbit": Comparison(Workload(Synthetic(384, 8, 2048), length=512, link_mbit=1000), NETWORK + SERIAL + PEERS),
    "size-1x": Comparison(Workload(BASE_MODEL), EVERYONE, steps=10),
    "size-10x": Comparison(Workload(TENFOLD_MODEL), SHARED + PEERS),
    "gpu-nccl": Comparison(Workload(**GPU, ranks=1, backend="nccl"), (*NETWORK, "ddp", "ddp-zero", "fsdp2"), steps=10),
    "gpu-gloo": Comparison(Workload(**GPU, ranks=2), (*NETWORK, "ddp", "ddp-zero"), steps=4),
    "gpu-offload": Comparison(Workload(**GPU, ranks=1, backend="nccl"), ("zs3-offload", "fsdp2-offload", "ddp")),
}


class Runner:
    """One launch of a contender, warmed up and ready for timed steps."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.run = Run(commit=commit())
        built = job.call(Trainer.build)
        self.size = built.values[0]
        self.run.setup_bytes = self._memory(built)
        job.call(Trainer.forward)
        for _ in range(2):  # The first step allocates optimizer state, and DDP rebuilds its buckets in the second.
            self.step()
        self.sent_before = job.call(Trainer.bytes_sent).values

    def _memory(self, call: Call) -> int:
        return call.peak.total if self.job.workload.device == "cpu" else sum(self.job.call(Trainer.device_peak).values)

    def step(self) -> Call:
        call = self.job.call(Trainer.turn)
        self.run.losses.append(fmean(turn.loss for turn in call.values))
        self.run.peak_bytes = max(self.run.peak_bytes, self._memory(call))
        return call

    def record(self, call: Call, baseline: Call) -> None:
        step = Step(
            seconds=round(call.seconds, 4),
            baseline_seconds=round(baseline.seconds, 4),
            update_seconds=update_seconds(call),
            other_load=round(max(call.other_load, baseline.other_load), 2),
        )
        self.run.steps.append(step)

    def finish(self, clipped_steps: int) -> Run:
        if self.job.contender.ours:
            sent = zip(self.job.call(Trainer.bytes_sent).values, self.sent_before, strict=True)
            self.run.bytes_per_step = max(after - before for after, before in sent) / len(self.run.steps)
            clipped = [self.job.call(Trainer.turn, True) for _ in range(clipped_steps)]
            self.run.clipped_update_seconds = [update_seconds(call) for call in clipped]
        return self.run


def update_seconds(call: Call) -> float:
    return round(fmean(turn.update_seconds for turn in call.values), 5)


def groups(names: list[str], room: float) -> Iterator[list[str]]:
    """Split contenders into runs of neighbours whose footprints fit in `room`. One that is too big goes alone."""
    group: list[str] = []
    for name in names:
        if group and sum(CONTENDERS[member].footprint for member in (*group, name)) > room:
            yield group
            group = []
        group.append(name)
    if group:
        yield group


def time_group(comparison: Comparison, names: list[str], baseline: Runner, rows: dict[str, Row]) -> None:
    runners: dict[str, Runner] = {}

    @contextmanager
    def failure_drops(name: str) -> Iterator[None]:
        try:
            yield
        except JobError as error:
            print(f"  {name}: {error}", file=sys.stderr)
            rows[name] = Row(error=str(error).strip().splitlines()[-1])
            if name in runners:
                runners.pop(name).job.close()

    with ExitStack() as stack:
        for name in names:
            with failure_drops(name), ExitStack() as starting:
                job = starting.enter_context(Job(comparison.workload, CONTENDERS[name]))
                runners[name] = Runner(job)
                stack.enter_context(starting.pop_all())
        for sweep in range(comparison.steps):
            # The baseline steps in the middle, close in time to all, and the order flips so that no place is favoured.
            order = list(runners)[:: -1 if sweep % 2 else 1]
            order.insert(len(order) // 2, BASELINE)
            calls = {}
            for name in order:
                if name == BASELINE:
                    calls[name] = baseline.step()
                    continue
                with failure_drops(name):
                    calls[name] = runners[name].step()
            for name, runner in {BASELINE: baseline, **runners}.items():
                runner.record(calls[name], calls[BASELINE])
        for name in list(runners):
            with failure_drops(name):
                rows[name].runs.append(runners[name].finish(comparison.clipped_steps))
                print(
                    f"  {name:14} {rows[name].ratio:5.2f} x baseline {rows[name].peak_bytes / MIB:6.0f} MiB", flush=True
                )


def compare(comparison: Comparison, result: Result, memory_bytes: float) -> Iterator[None]:
    """Add runs to the result's rows. Yields after each group, so that the caller can save what there is."""
    names = [name for name in CONTENDERS if name in comparison.contenders and name != BASELINE]
    for name in (BASELINE, *names):
        result.rows[name] = Row(runs=result.rows.get(name, Row()).runs)
    for _ in range(comparison.rounds):
        with Job(comparison.workload, CONTENDERS[BASELINE]) as job:
            baseline = Runner(job)
            result.tensors, result.parameters, _ = baseline.size
            result.ranks = comparison.workload.ranks
            for number, group in enumerate(groups(names, room=memory_bytes / baseline.run.peak_bytes - 1)):
                time_group(comparison, group, baseline, result.rows)
                if number == 0:
                    result.rows[BASELINE].runs.append(baseline.run)
                yield
