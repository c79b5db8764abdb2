"""What a rank holds of each unit between steps."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroshard._config import Config, offloads_parameters
from zeroshard._config.messages import show
from zeroshard._engine.runtime import IN_FLIGHT_BYTES
from zeroshard._engine.runtime.stepper import BATCH_ELEMENTS
from zeroshard._engine.state.policy import Offload, Policy, offloads, travelling_sizes
from zeroshard._errors import ConfigError
from zeroshard._plan import Layout, Scope, find_scope, is_stock, shape_of_piece

_FINGERPRINT_WORDS = 1 << 19  # the longest of the tables of int64 that `fingerprint` keeps, one for each power of two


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


def unit_bytes(layout: Layout, rank: int, config: Config, probe: Probe | None, offload: Offload) -> Counter[str]:
    """Under "param", "grad" and "optimizer" on the device, and "offloaded" off it. With no probe nothing is trained."""
    kind, trained = layout.kind, probe is not None and layout.kind.trainable
    whole = config.stage < 3 or (len(layout.cuts) == 2 and not offload.parameters)
    staying = Offload(not offload.parameters, not offload.optimizer)
    shard, master, gradient = travelling_sizes(layout, rank, staying, whole=whole)
    *weights_away, gradient_away = travelling_sizes(layout, rank, offload, whole=whole)
    held = Counter(param=layout.size * kind.compute.itemsize if whole else shard, optimizer=master)
    held["offloaded"] = sum(weights_away) + gradient_away * trained
    if probe is not None and trained:
        held["grad"] = layout.size * kind.gradient.itemsize if config.stage == 1 else gradient
        held["offloaded" if offload.optimizer and probe.scope != "model" else "optimizer"] += _state(
            layout, rank, probe
        )
    return held


def _state(layout: Layout, rank: int, probe: Probe) -> int:
    total = 0
    for entry in layout.entries:
        start, stop = (0, entry.numel) if probe.scope == "model" else layout.owned(entry, rank)
        total += probe.state_bytes(shape_of_piece(entry.shape, stop - start), layout.kind.exact) if stop > start else 0
    return total


def transfer_bytes(layouts: list[Layout], ranks: int, world_size: int, config: Config, *, training: bool) -> int:
    """The largest units that can be gathered, and being reduced, at one time."""
    gathered = sorted((layout.size * layout.kind.compute.itemsize for layout in layouts), reverse=True)
    if ranks == 1 and not offloads_parameters(config):
        gathered = []
    elif config.stage < 3:  # only a shard on its way to the others
        gathered = [nbytes // ranks for nbytes in gathered[:1]]
    elif config.reshard_after_forward or not training:
        ahead = 1 if config.prefetch_units is None else config.prefetch_units
        gathered = gathered[: 1 + ahead * config.overlap.enabled + (config.kept_units or 0)]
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


def step_bytes(layouts: list[Layout], rank: int, policy: Policy, probe: Probe) -> int:
    """What `optimizer.step()` needs on the device for a while."""
    trained = [pair for pair in zip(layouts, offloads(layouts, policy), strict=True) if pair[0].kind.trainable]
    if probe.scope == "model":  # whole weights and gradients, and a temporary
        return 3 * sum(layout.size * layout.kind.exact.itemsize for layout, _ in trained)
    batches: list[Counter[str]] = []
    room = 0
    for layout, offload in trained:
        kind, own = layout.kind, layout.cuts[rank + 1] - layout.cuts[rank]
        if offload.optimizer and not policy.step_on_device:
            continue
        if not batches or (probe.in_batches and (layout.size > room or any(offload))):
            batches.append(Counter())
            room = 0 if any(offload) else BATCH_ELEMENTS
        room -= layout.size
        batch, exact, state = batches[-1], own * kind.exact.itemsize, _state(layout, rank, probe)
        batch["temporary"] += exact * ((not probe.fused) + (kind.gradient != kind.exact))
        if offload.optimizer:
            batch["visiting"] += exact + own * kind.gradient.itemsize + state
        else:  # after the first step, each unit's new state is copied into one block
            batch["packed"] = max(batch["packed"], state)
            batch["visiting"] += exact * (offload.parameters and not kind.has_master)
    return max(
        (
            max(batch["temporary"], batch["packed"]) + batch["visiting"] + following["visiting"]
            for batch, following in pairwise([*batches, Counter()])
        ),
        default=0,
    )


def fingerprint_bytes(layouts: list[Layout], rank: int, policy: Policy) -> tuple[int, int]:
    """Whole parameters with offloaded master weights are searched for edits: the bytes that stay, and that pass."""
    apart = [layout for layout, offload in zip(layouts, offloads(layouts, policy), strict=True) if offload.optimizer]
    words = [(x.cuts[rank + 1] - x.cuts[rank]) * x.kind.compute.itemsize // 2 for x in apart if x.kind.has_master]
    if not words or not policy.whole_parameters:
        return 0, 0
    tables = {min(1 << count.bit_length(), _FINGERPRINT_WORDS) for count in words}
    return 8 * sum(tables), 8 * min(max(words), _FINGERPRINT_WORDS)
