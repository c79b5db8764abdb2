"""What one rank holds, counted from its tensors."""

import copy
import dataclasses
import sys
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zeroshard._config import ZeroStage
from zeroshard._config.messages import plain
from zeroshard._engine import Sharded, sharded_of
from zeroshard._engine.device import HOST, Cause, Work
from zeroshard._engine.state import OptimizerShards, Residence, Unit
from zeroshard._torch_private import tree_map_only

_NAMES_SHOWN = 8


@dataclass(frozen=True)
class ZeroStats:
    """One rank's share of a sharded model. Each byte counts once: on the device, or in `offloaded_bytes`."""

    stage: ZeroStage
    world_size: int
    rank: int
    num_partitioned_params: int
    """Parameters of which this rank owns a part."""
    total_param_elements: int
    """Held at rest, on the device or off it, without padding."""
    total_grad_elements: int
    """Likewise. Their memory is taken in the first backward pass, and kept."""
    memory_savings: float
    """From 0 to 1: the share of the unsharded model state that this rank does not hold in device memory."""
    cpu_offload_enabled: bool
    """Whether any state rests off the device, in host memory or in files."""
    param_bytes: int
    grad_bytes: int
    optimizer_bytes: int
    """The optimizers' state and the master weights."""
    buffer_bytes: int
    """The modules' buffers, and the transfer buffers that are kept for reuse."""
    offloaded_bytes: int
    bytes_sent: int
    """Since `shard`."""
    wait_secs: float
    """Spent waiting for transfers and for other ranks, since `shard`."""
    unused_parameters: tuple[str, ...]
    """The trainable parameters that no rank used for the last step."""
    peak_bytes: int = 0
    """The most that this process has allocated on the device since PyTorch's peak was reset; on a CPU, resident."""
    gather_wait_secs: float = 0.0
    """How long computation stood still for gathers in the last step, its forward and backward passes included."""
    reduce_wait_secs: float = 0.0
    """Likewise for reductions."""
    offload_wait_secs: float = 0.0
    """Likewise for copies to and from the host or files, and for the optimizer where that runs on the host."""
    rank_wait_secs: float = 0.0
    """How long the host waited to agree with other ranks in that step. An accelerator may have had work meanwhile."""
    chosen_settings: dict[str, Any] | None = dataclasses.field(default=None, hash=False)
    """What `memory_budget` has chosen, as keywords of `shard`. None without a budget."""

    def to_dict(self) -> dict[str, Any]:
        """The fields, as values that JSON can hold."""
        return {**dataclasses.asdict(self), "stage": int(self.stage), "unused_parameters": [*self.unused_parameters]}

    def __str__(self) -> str:
        more = len(self.unused_parameters) - _NAMES_SHOWN
        unused = ", ".join(map(plain, self.unused_parameters[:_NAMES_SHOWN])) + f" and {more} more" * (more > 0)
        rows = {
            "parameters": f"{self.param_bytes / 2**20:,.1f} MiB",
            "gradients": f"{self.grad_bytes / 2**20:,.1f} MiB",
            "optimizer": f"{self.optimizer_bytes / 2**20:,.1f} MiB",
            "buffers": f"{self.buffer_bytes / 2**20:,.1f} MiB",
            "offloaded": f"{self.offloaded_bytes / 2**20:,.1f} MiB",
            "peak": f"{self.peak_bytes / 2**20:,.1f} MiB",
            "saved": f"{self.memory_savings:.1%}",
            "sent": f"{self.bytes_sent / 2**20:,.1f} MiB",
            "waited": f"{self.wait_secs:,.2f} s",
            "unused": unused or "none",
        }
        title = f"Stage {self.stage:d}, rank {self.rank} of {self.world_size}"
        waits = {
            "gathers": self.gather_wait_secs,
            "reductions": self.reduce_wait_secs,
            "offload": self.offload_wait_secs,
            "other ranks": self.rank_wait_secs,
        }
        lines = [title, *(f"  {label:<11}{value:>14}" for label, value in rows.items()), "The last step waited for"]
        lines += (f"  {label:<11}{seconds * 1000:>11,.1f} ms" for label, seconds in waits.items())
        if self.chosen_settings is not None:
            keywords = ", ".join(f"{name}={value!r}" for name, value in self.chosen_settings.items())
            lines += ["The budget chose", f"  {keywords}"]
        return "\n".join(lines)


# What `stats` says of each model that is asleep. `sleep` works it out beforehand.
WHILE_ASLEEP: weakref.WeakKeyDictionary[Sharded, ZeroStats] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class _Held:
    what: Literal["param", "grad", "optimizer"]
    nbytes: int
    elements: int  # of parameters, so without padding
    offloaded: bool


def stats(model: nn.Module) -> ZeroStats:
    """What this rank holds of a sharded model. Any rank may ask, alone, and nothing is sent.

    It waits for the device to finish the last step, whose times it reads.
    """
    engine = (sharded := sharded_of(model)).engine
    if sharded in WHILE_ASLEEP:
        return WHILE_ASLEEP[sharded]
    waits = engine.device.waits.last_step(lambda event: engine.device.synchronize(Work(event, "the last step")))
    engine.await_updates()
    engine.vacate()
    items = [item for unit in engine.units for item in held(unit, engine.optimizers)]
    resident = {
        what: sum(item.nbytes for item in items if item.what == what and not item.offloaded)
        for what in ("param", "grad", "optimizer")
    }
    resident["optimizer"] += _whole_state_bytes(sharded)
    root = sharded.model()
    buffers = [] if root is None else [buffer for buffer in root.buffers() if buffer.layout == torch.strided]
    tiers = [unit.tiers for unit in engine.units]
    slack = sum(tier.slack for tier in {tier for each in tiers for tier in (each.parameters, each.optimizer)})
    return ZeroStats(
        stage=sharded.config.stage,
        world_size=engine.session.size,
        rank=engine.session.rank,
        num_partitioned_params=sum(member.owns_part for unit in engine.units for member in unit.members),
        total_param_elements=sum(item.elements for item in items if item.what == "param"),
        total_grad_elements=sum(item.elements for item in items if item.what == "grad"),
        memory_savings=max(1 - sum(resident.values()) / max(_unsharded_bytes(sharded), 1), 0.0),
        cpu_offload_enabled=any(each.offloaded for each in tiers),
        param_bytes=resident["param"],
        grad_bytes=resident["grad"],
        optimizer_bytes=resident["optimizer"],
        buffer_bytes=sum(buffer.nbytes for buffer in buffers) + sum(each.pool.nbytes for each in engine.transports),
        offloaded_bytes=sum(item.nbytes for item in items if item.offloaded) + slack,
        bytes_sent=sum(each.bytes_sent for each in engine.transports)
        + engine.side.bytes_sent
        + engine.transfers.broadcast_bytes,
        wait_secs=engine.session.waited - sharded.waited_before,
        unused_parameters=sharded.steps.unused,
        peak_bytes=max(_peak_bytes(engine.device.where), sharded.manager.earlier_peak),
        gather_wait_secs=waits[Cause.GATHERS],
        reduce_wait_secs=waits[Cause.REDUCTIONS],
        offload_wait_secs=waits[Cause.OFFLOAD],
        rank_wait_secs=waits[Cause.RANKS],
        chosen_settings=copy.deepcopy(sharded.manager.chosen),
    )


def _peak_bytes(device: torch.device) -> int:
    if device != HOST:
        return torch.accelerator.max_memory_allocated(device)
    import resource  # which Windows lacks, where zeroshard can still be imported

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def held(unit: Unit, optimizers: list[OptimizerShards]) -> Iterator[_Held]:
    """A flat buffer that all ranks address counts by `shard`, this rank's range of it."""
    gradient, whole = unit.gradient, unit.whole if unit.residence is Residence.WHOLE else None
    every, own = sum(m.numel for m in unit.members), sum(m.stop - m.start for m in unit.members)
    if whole is not None:
        yield _Held("param", whole.nbytes, every, offloaded=False)
    if whole is None or not 0 <= unit.shard.data_ptr() - whole.data_ptr() < whole.nbytes:
        yield _Held("param", unit.shard.nbytes, own, unit.tiers.parameters.offloaded)
    if gradient.local is not None:
        yield _Held("grad", gradient.local.nbytes, every, offloaded=False)
    if gradient.total is not None and gradient.total.nbytes and not gradient.inside_local:
        yield _Held("grad", gradient.total.nbytes, own, gradient.total.tier.offloaded)
    state = [tensor for shards in optimizers for tensor in shards.tensors(unit)]
    for tensor in state if unit.master is None else [unit.master, *state]:
        yield _Held("optimizer", tensor.nbytes, tensor.numel(), unit.tiers.optimizer.offloaded)


def _whole_state_bytes(sharded: Sharded) -> int:
    """Of the optimizers that every rank keeps whole."""
    states = {id(each.optimizer.state): each.optimizer.state for each in sharded.optimizers if each.view is None}
    sizes: list[int] = []
    for state in states.values():
        tree_map_only(Tensor, lambda tensor: sizes.append(tensor.nbytes), list(state.values()))
    return sum(sizes)


def _unsharded_bytes(sharded: Sharded) -> float:
    """The same state, whole. Other ranks' optimizer state is taken to weigh as much per element as this rank's."""
    total, units = float(_whole_state_bytes(sharded)), sharded.engine.units
    for unit in units:
        exact, kind = unit.exact()[0], unit.kind
        total += unit.size * (kind.compute.itemsize + exact.itemsize * (exact.dtype != kind.compute))
        total += unit.size * kind.gradient.itemsize * (unit.gradient.total is not None)
    for shards, each in {each.view.shards: each for each in sharded.optimizers if each.view is not None}.items():
        stepped = [b.member for b in each.groups() if b.unit.gradient.total or b.member in shards.states]
        nbytes = sum(tensor.nbytes for unit in units for tensor in shards.tensors(unit))
        total += nbytes * sum(m.numel for m in stepped) / max(sum(m.stop - m.start for m in stepped), 1)
    return total
