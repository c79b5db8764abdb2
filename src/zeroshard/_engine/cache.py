"""The few flat buffers that are gathered at a time, and gathering ahead of their use.

Nothing is ever freed here, only let go of: a buffer lives for as long as anything refers to it, so a twin that a
module kept, or a view that autograd saved, can never dangle.
"""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from zeroshard._engine.exchange import describe
from zeroshard._engine.modes import plain

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine
    from zeroshard._engine.unit import Unit

_MOST_AHEAD = 4

# The unit whose parameters a storage holds, for as long as it lives.
GATHERED: "weakref.WeakKeyDictionary[torch.UntypedStorage, weakref.ref[Unit]]" = weakref.WeakKeyDictionary()

# The last two units that had to be gathered, and whether autograd was recording. Two tell forward from backward.
_Trail = tuple["Unit | None", "Unit | None", bool]
_NO_TRAIL: _Trail = (None, None, False)


class Cache:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._coming: dict[Unit, Callable[[], Tensor]] = {}
        self._held: dict[Unit, Tensor] = {}
        self._alive: weakref.WeakValueDictionary[Unit, torch.UntypedStorage] = weakref.WeakValueDictionary()
        self._other: tuple[tuple[str, Unit], Tensor] | None = None  # the last gradients or master weights read
        self._next: dict[_Trail, Unit] = {}  # what followed the last time
        self._trail = _NO_TRAIL
        self._announced: Unit | None = None

    def parameters(self, unit: "Unit") -> Tensor:
        """The unit's flat buffer of parameters."""
        if unit.whole is not None:
            return unit.whole
        if unit in self._held:
            return self._held[unit]
        self._engine.check_alive(unit.members[0])
        if unit.common is not None:
            if unit is not self._announced:
                self._announced = unit
                self._engine.exchange.announce(unit)
            return unit.common
        recording = torch.is_grad_enabled()
        with plain():
            # The small sites between large ones share a unit, which is kept so that each need not gather it anew.
            keep = unit.neighbours | set([other for other in self._held if other.layout.merged][-1:])
            self._held = {other: buffer for other, buffer in self._held.items() if other in keep}
            if (storage := self._alive.get(unit)) is not None:
                buffer = torch.empty(0, dtype=unit.kind.compute, device=self._engine.device).set_(storage)
            else:
                buffer = self._gather(unit, recording)
        self._held[unit] = buffer
        return buffer

    def other(self, what: str, unit: "Unit") -> Tensor:
        """The unit's flat buffer of gradients or exact values."""
        if self._other is None or self._other[0] != (what, unit):
            self._other = None
            with plain():
                buffer = self._engine.exchange.gather([what, unit.index], f"the {what} of {describe(unit)}")()
            self._other = (what, unit), buffer
        return self._other[1]

    def let_go(self, unit: "Unit") -> None:
        """Backward is done with the unit."""
        self._held.pop(unit, None)

    def rest(self) -> None:
        """Let go of everything."""
        self._abandon(set(self._coming))
        self._held, self._other, self._announced = {}, None, None
        self._next.pop(self._trail, None)
        self._trail = _NO_TRAIL

    def invalidate(self) -> None:
        """The values are about to change."""
        self.rest()
        self._alive.clear()

    def _gather(self, unit: "Unit", recording: bool) -> Tensor:
        self._next[self._trail] = unit
        self._trail = (self._trail[1], unit, recording)
        ahead = self._predict() if self._engine.config.overlap.enabled else []
        self._abandon(set(self._coming) - {unit, *ahead})
        for wanted in (unit, *ahead):
            if wanted not in self._coming:
                source = ["parameter", wanted.index]
                self._coming[wanted] = self._engine.exchange.gather(source, describe(wanted), ahead=wanted is not unit)
        buffer = self._coming.pop(unit)()
        self._alive[unit] = buffer.untyped_storage()
        GATHERED[buffer.untyped_storage()] = weakref.ref(unit)
        return buffer

    def _predict(self) -> "list[Unit]":
        """The units that came next the last time, up to and including the first sizeable one."""
        ahead: list[Unit] = []
        trail = self._trail
        while len(ahead) < _MOST_AHEAD and (unit := self._next.get(trail)) is not None:
            if unit.whole is None and unit not in self._alive:
                ahead.append(unit)
            if unit.size * 8 >= self._engine.largest_unit or unit not in ahead:
                break
            trail = (trail[1], unit, trail[2])
        return ahead

    def _abandon(self, units: "set[Unit]") -> None:
        for unit in sorted(units, key=lambda unit: unit.index):
            self._coming.pop(unit)()
