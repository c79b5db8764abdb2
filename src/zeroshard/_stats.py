"""What one rank holds, counted from its tensors."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from zeroshard._config import ZeroStage
from zeroshard._config.messages import plain
from zeroshard._engine import Engine, Unit, engine_of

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
            "saved": f"{self.memory_savings:.1%}",
            "sent": f"{self.bytes_sent / 2**20:,.1f} MiB",
            "waited": f"{self.wait_secs:,.2f} s",
            "unused": unused or "none",
        }
        title = f"Stage {self.stage:d}, rank {self.rank} of {self.world_size}"
        return "\n".join([title, *(f"  {label:<11}{value:>14}" for label, value in rows.items())])


@dataclass(frozen=True)
class _Held:
    what: Literal["param", "grad", "optimizer"]
    nbytes: int
    elements: int  # of parameters, so without padding
    offloaded: bool


def stats(model: nn.Module) -> ZeroStats:
    """What this rank holds of a sharded model. Any rank may ask, alone, and nothing is sent."""
    engine = engine_of(model)
    held = [item for unit in engine.units for item in _held(unit)]
    resident = {
        what: sum(item.nbytes for item in held if item.what == what and not item.offloaded)
        for what in ("param", "grad", "optimizer")
    }
    root = engine.model()
    buffers = [] if root is None else [buffer for buffer in root.buffers() if buffer.layout == torch.strided]
    return ZeroStats(
        stage=engine.config.stage,
        world_size=engine.coordinator.size,
        rank=engine.coordinator.rank,
        num_partitioned_params=sum(member.owns_part for member in engine.members),
        total_param_elements=sum(item.elements for item in held if item.what == "param"),
        total_grad_elements=sum(item.elements for item in held if item.what == "grad"),
        memory_savings=max(1 - sum(resident.values()) / max(_unsharded_bytes(engine), 1), 0.0),
        cpu_offload_enabled=engine.offloaded,
        param_bytes=resident["param"],
        grad_bytes=resident["grad"],
        optimizer_bytes=resident["optimizer"],
        buffer_bytes=sum(buffer.nbytes for buffer in buffers) + sum(pool.nbytes for pool in engine.pools),
        offloaded_bytes=sum(item.nbytes for item in held if item.offloaded),
        bytes_sent=engine.bytes_sent,
        wait_secs=engine.waited,
        unused_parameters=engine.unused,
    )


def _held(unit: Unit) -> Iterator[_Held]:
    """A flat buffer that all ranks address counts by `shard`, this rank's range of it."""
    engine, gradient = unit.engine, unit.gradient
    every, own = sum(m.numel for m in unit.members), sum(m.stop - m.start for m in unit.members)
    if unit.whole is not None:
        yield _Held("param", unit.whole.nbytes, every, offloaded=False)
    if not _inside(unit.shard, unit.whole):
        yield _Held("param", unit.shard.nbytes, own, engine.parameter_place.offloaded)
    if gradient.whole is not None:
        yield _Held("grad", gradient.whole.nbytes, every, offloaded=False)
    if gradient.total is not None and not (gradient.total.vacant or _inside(gradient.total.tensor, gradient.whole)):
        yield _Held("grad", gradient.total.tensor.nbytes, own, gradient.total.place.offloaded)
    state = [tensor for optimizer in engine.optimizers for tensor in optimizer.tensors(unit)]
    for tensor in state if unit.master is None else [unit.master, *state]:
        yield _Held("optimizer", tensor.nbytes, tensor.numel(), engine.optimizer_place.offloaded)


def _inside(part: Tensor, whole: Tensor | None) -> bool:
    return whole is not None and 0 <= part.data_ptr() - whole.data_ptr() < whole.nbytes


def _unsharded_bytes(engine: Engine) -> float:
    """The same state, whole. Other ranks' optimizer state is taken to weigh as much per element as this rank's."""
    total = 0.0
    for unit in engine.units:
        tensors = (unit.shard, unit.master, None if unit.gradient.total is None else unit.gradient.total.tensor)
        total += unit.size * sum(tensor.itemsize for tensor in tensors if tensor is not None)
    for optimizer in engine.optimizers:
        stepped = [member for member in optimizer.groups() if member.unit.steps or member.parameter in optimizer.pieces]
        nbytes = sum(tensor.nbytes for unit in engine.units for tensor in optimizer.tensors(unit))
        total += nbytes * sum(m.numel for m in stepped) / max(sum(m.stop - m.start for m in stepped), 1)
    return total
