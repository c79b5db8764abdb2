"""What a rank holds of each unit between steps."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroshard._config import Config, offloads_optimizer, offloads_parameters
from zeroshard._config.messages import show
from zeroshard._engine.runtime import IN_FLIGHT_BYTES
from zeroshard._engine.state import Residence, shard_dtype
from zeroshard._errors import ConfigError
from zeroshard._plan import Layout, Scope, find_scope, is_stock, shape_of_piece

_BATCH_ELEMENTS = 1 << 23


class Probe:
    """Finds out what state an optimizer keeps by letting it step on a tiny tensor."""

    def __init__(self, optimizer: Callable[..., Optimizer] | Optimizer, declared: Scope | None) -> None:
        self._make: Any = optimizer
        if isinstance(optimizer, Optimizer):
            accepted = inspect.signature(type(optimizer)).parameters
            options = {key: value for key, value in optimizer.defaults.items() if key in accepted}
            options.pop("capturable", None)  # which a CPU refuses
            self._make = lambda parameters: type(optimizer)(parameters, **options)
        self._state = cache(self._step)
        example = self._optimizer(nn.Parameter(torch.ones(2, 3, device="cpu")))
        self.scope = find_scope(example, declared)
        self.in_batches = is_stock(example)
        self.fused = bool(example.defaults.get("fused"))

    def state_bytes(self, shape: tuple[int, ...], dtype: torch.dtype) -> int:
        """For a piece of this shape. A state dimension follows the piece's, unless it is kept at 1, as Adafactor's."""
        total = 0
        for tensor in self._state(len(shape), dtype):
            sizes = dict(zip(_probe_shape(len(shape)), shape, strict=True))
            total += torch.Size(sizes.get(size, size) for size in tensor.shape).numel() * tensor.itemsize
        return total

    def _step(self, ndim: int, dtype: torch.dtype) -> list[Tensor]:
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            parameter = nn.Parameter(torch.ones(_probe_shape(ndim), dtype=dtype, device="cpu"))
            parameter.grad = torch.ones_like(parameter)
            optimizer = self._optimizer(parameter)
            optimizer.step()
        return [value for value in optimizer.state[parameter].values() if isinstance(value, Tensor)]

    def _optimizer(self, parameter: Tensor) -> Optimizer:
        try:
            optimizer = self._make([parameter])
        except (TypeError, ValueError) as error:
            raise ConfigError(f"optimizer: cannot make one for a {parameter.dim()}-d parameter: {error}") from error
        if not isinstance(optimizer, Optimizer):
            raise ConfigError(f"optimizer: should make an Optimizer; got {show(optimizer)}.")
        return optimizer


def _probe_shape(ndim: int) -> tuple[int, ...]:
    """All sizes differ, so that each tells which dimension it came from."""
    return tuple(range(2, 2 + ndim))


def unit_bytes(layout: Layout, rank: int, config: Config, probe: Probe | None) -> Counter[str]:
    kind, own = layout.kind, layout.cuts[rank + 1] - layout.cuts[rank]
    offload = offloads_optimizer(config)
    held: Counter[str] = Counter()
    elements = own if config.stage == 3 else layout.size
    gathers = config.stage == 3 and (len(layout.cuts) > 2 or offloads_parameters(config))
    residence = Residence.SHARDED if gathers else Residence.WHOLE
    dtype = shard_dtype(kind, residence, offload == offloads_parameters(config))
    held["offloaded" if offloads_parameters(config) else "param"] += elements * dtype.itemsize
    state = own * kind.exact.itemsize * (kind.has_master and dtype != kind.exact)
    if probe is not None and kind.trainable:
        if config.stage == 1:
            held["grad"] += layout.size * kind.gradient.itemsize
        if config.stage > 1 or offload:
            held["offloaded" if offload else "grad"] += own * kind.gradient.itemsize
        for entry in layout.entries:
            start, stop = layout.owned(entry, rank)
            if probe.scope == "model":
                held["optimizer"] += probe.state_bytes(entry.shape, kind.exact)
            elif stop > start:
                state += probe.state_bytes(shape_of_piece(entry.shape, stop - start), kind.exact)
    held["offloaded" if offload else "optimizer"] += state
    return held


def transfer_bytes(layouts: list[Layout], ranks: int, world_size: int, config: Config, *, training: bool) -> int:
    """The largest units that can be gathered, and being reduced, at one time."""
    gathered = sorted((layout.size * layout.kind.compute.itemsize for layout in layouts), reverse=True)
    if ranks == 1 and not offloads_parameters(config):
        gathered = []
    elif config.stage < 3:  # only a shard on its way to the others
        gathered = [nbytes // ranks for nbytes in gathered[:1]]
    elif config.reshard_after_forward or not training:
        gathered = gathered[: 1 + config.overlap.enabled]
    trained = [layout for layout in layouts if layout.kind.trainable and training]
    # Stage 1 reduces the gradients where they lie, if they have the dtype for it.
    staged = [layout for layout in trained if config.stage > 1 or layout.kind.gradient != layout.kind.reduce]
    in_flight = config.overlap.max_pending_syncs if config.overlap.enabled and ranks > 1 else 0
    reduced = sorted((layout.size * layout.kind.reduce.itemsize for layout in staged), reverse=True)
    sending = max(min(sum(reduced[1 : 1 + in_flight]), IN_FLIGHT_BYTES), sum(reduced[1:2]) * bool(in_flight))
    # Across groups a shard is averaged in a copy, beside which the other groups' parts arrive.
    averaged = sorted((2 * layout.size * layout.kind.reduce.itemsize // ranks for layout in trained), reverse=True)
    across = (config.overlap.max_pending_syncs if config.overlap.enabled else 1) * (world_size > ranks)
    return sum(gathered) + sum(reduced[:1]) + sending + sum(averaged[:across])


def step_bytes(layouts: list[Layout], rank: int, config: Config, probe: Probe) -> int:
    """What `optimizer.step()` needs on the device for a while."""
    trained = [layout for layout in layouts if layout.kind.trainable]
    if offloads_optimizer(config):
        return 0
    if probe.scope == "model":  # whole weights and gradients, and a temporary
        return 3 * sum(layout.size * layout.kind.exact.itemsize for layout in trained)
    batch = room = most = 0
    for layout in trained:
        kind, own = layout.kind, layout.cuts[rank + 1] - layout.cuts[rank]
        if probe.in_batches and layout.size > room:
            batch, room = 0, _BATCH_ELEMENTS
        room -= layout.size
        batch += own * kind.exact.itemsize * ((not probe.fused) + (kind.gradient != kind.exact))
        # After the first step each unit's new state is copied into one block.
        most = max(most, batch, unit_bytes(layout, rank, config, probe)["optimizer"])
    return most
