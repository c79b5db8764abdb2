"""How full a rank's memory is: by an accelerator's allocator, or on a CPU by a count of tensors."""

import weakref
from typing import ClassVar, Protocol

import torch

from zeroshard._engine.runtime import Engine
from zeroshard._stats import held

_TEMPORARIES = 3  # of the largest activation: two gradients, and a result that is not saved


class Gauge(Protocol):
    highest: int  # the allocator's peak, up to the last time that a gauge has reset it

    def now(self) -> int: ...

    def peak(self) -> int:
        """Since the last `restart`."""

    def restart(self) -> int:
        """Returns `peak`."""

    def note(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        """So much of this storage is activations."""

    def unseen(self, largest: int) -> int:
        """What a pass holds beyond `peak`, given the bytes of its largest activation."""


class Allocator:
    """It has one peak for all models, so each gauge keeps what another's `restart` resets."""

    _all: ClassVar[weakref.WeakSet["Allocator"]] = weakref.WeakSet()

    def __init__(self, device: torch.device) -> None:
        self.highest = 0
        self._device, self._stretch = device, 0
        self._all.add(self)

    def now(self) -> int:
        return torch.accelerator.memory_allocated(self._device)

    def peak(self) -> int:
        return max(self._stretch, torch.accelerator.max_memory_allocated(self._device))

    def restart(self) -> int:
        latest = torch.accelerator.max_memory_allocated(self._device)
        torch.accelerator.reset_peak_memory_stats(self._device)
        for gauge in (gauge for gauge in self._all if gauge._device == self._device):
            gauge.highest, gauge._stretch = max(gauge.highest, latest), max(gauge._stretch, latest)
        peak, self._stretch = self._stretch, 0
        return peak

    def note(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        pass

    def unseen(self, largest: int) -> int:
        return 0


class Tally:
    """A CPU's allocator keeps no count. This one has a model's state, and the activations that it is shown."""

    highest = 0

    def __init__(self, engine: Engine, taken: int) -> None:
        """`taken` is the model's buffers, and the parameters that are not sharded."""
        self._engine, self._taken = engine, taken
        self._known: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._alive = self._most = 0
        # A unit's gradient as autograd makes it, as it is sent and as it is received.
        self._reducing = max(
            unit.size * (unit.kind.compute.itemsize + 2 * unit.kind.reduce.itemsize) * unit.kind.trainable
            for unit in engine.units
        )

    def now(self) -> int:
        return self._taken + state_bytes(self._engine) + self._engine.unsharder.held_bytes() + self._alive

    def peak(self) -> int:
        return self.now() - self._alive + self._most

    def restart(self) -> int:
        peak, self._most = self.peak(), self._alive
        return peak

    def note(self, storage: torch.UntypedStorage, nbytes: int) -> None:
        if storage not in self._known:
            self._known.add(storage)
            self._add(nbytes)
            weakref.finalize(storage, self._add, -nbytes).atexit = False

    def unseen(self, largest: int) -> int:
        return _TEMPORARIES * largest + self._reducing

    def _add(self, nbytes: int) -> None:
        self._alive += nbytes
        self._most = max(self._most, self._alive)


def state_bytes(engine: Engine) -> int:
    """On the device."""
    return sum(item.nbytes for unit in engine.units for item in held(unit, engine.optimizers) if not item.offloaded)
