"""Which gathered units stay for the length of one `generate`, and letting them go as memory tightens.

A margin is kept free, for what PyTorch's allocator never sees, such as NCCL's buffers, and for compiled code. But no
margin foresees every allocation. So a call of PyTorch's that runs out of memory is made again, with a unit less.

Each rank decides alone. Ranks that lack different units cannot share their gathers, though. So a rank that has had no
room for a unit says so before it gathers it again, and the others follow.
"""

import functools
import inspect
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from zeroshard._engine import MODELS, Sharded
from zeroshard._engine.device.room import free_bytes
from zeroshard._engine.state import Residence, Unit
from zeroshard._torch_private import in_backward, never_compiled

_Result = TypeVar("_Result")

_CHANCES = 2  # a unit that had no room beside the prompt's activations may have some beside one token's
_MARGIN = 1 / 16  # of the memory that is free or holds kept units
_GATHERS_AT_ONCE = 3  # the unit in use, the next, and one that only another rank wants
_BACKWARD = {"backward", "grad"}


def keeps_gathered(sharded: Sharded) -> bool:
    """Not where ranks that differ are an error, since their memory may."""
    gathers = any(unit.residence is Residence.SHARDED for unit in sharded.engine.units)
    return gathers and sharded.config.gather_for_generation and not sharded.engine.policy.strict


class Keeper(TorchFunctionMode):
    """It serves every sharded model on the device, since one `generate` may run a draft or a reward model too."""

    def __init__(self, sharded: Sharded) -> None:
        super().__init__()
        self._where = sharded.engine.device.where
        models = [each for each in dict.fromkeys(MODELS.values()) if each.engine.device.where == self._where]
        self._engines = [each.engine for each in models]
        self._retained = {
            unit: each.engine.unsharder.retained
            for each in models
            if keeps_gathered(each)
            for unit in each.engine.units
        }
        ceilings = [engine.unsharder.ceiling for engine in self._engines if engine.unsharder.ceiling is not None]
        self._ceiling = min(ceilings, default=None) if self._where.type != "cpu" else None
        self._lost: Counter[Unit] = Counter()  # how often each has had no room
        self._told: Counter[Unit] = Counter()  # as far as all ranks know
        self._seen: set[Unit] = set()
        self._largest = 0  # the bytes of the largest tensor that a call has returned
        self._largest_unit = 0
        self._allowance = 0.0  # the bytes that calls may return before memory is looked at again

    @contextmanager
    def keeping(self) -> Iterator[None]:
        with ExitStack() as stack:
            for unsharder in (engine.unsharder for engine in self._engines):
                stack.callback(setattr, unsharder, "keeper", unsharder.keeper)
                unsharder.keeper = self
            with self:
                yield

    def close(self) -> None:
        for engine in self._engines:
            if engine.unsharder.retained:
                engine.unsharder.retained.clear()
                self._empty_pools()

    # What the unsharders need.

    def gathered(self, unit: Unit, buffer: Tensor) -> None:
        self._largest_unit = max(self._largest_unit, buffer.nbytes)
        if unit not in self._retained or self._lost[unit] >= _CHANCES or in_backward():
            return
        if self._ceiling is not None and unit not in self._seen:
            self._seen.add(unit)  # passing a budget raises nothing, so one whole pass first shows what it needs
            return
        self._retained[unit][unit] = buffer
        self._keep_margin()

    def news(self, unit: Unit) -> dict[Unit, int]:
        if self._lost[unit] <= self._told[unit]:
            return {}
        own = [other for other, retained in self._retained.items() if retained is self._retained[unit]]
        losses = {other: self._lost[other] for other in own if self._lost[other] > self._told[other]}
        self._told.update({other: count - self._told[other] for other, count in losses.items()})
        return losses

    def hear(self, losses: dict[Unit, int]) -> None:
        for unit, count in losses.items():
            self._told[unit] = max(self._told[unit], count)
            if count > self._lost[unit]:
                self._lost[unit] = count
                self._retained.get(unit, {}).pop(unit, None)

    def retrying(self, action: Callable[[], _Result], undo: Callable[[], object] = lambda: None) -> _Result:
        while True:
            try:
                return action()
            except torch.OutOfMemoryError:
                # A rank that takes part in another's gather needs a buffer more than it would without keeping.
                if self._release_newest() is None and not any(e.unsharder.drop_prefetched() for e in self._engines):
                    raise
            undo()

    # Watching the user's calls.

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or (name := getattr(func, "__name__", "")) == "__get__":
            return func(*args, **kwargs)
        if name in _BACKWARD:  # it adds to gradients as it goes, so it cannot be made again
            self.close()
        call = functools.partial(func, *args, **kwargs)
        if _may_draw(name, inspect.isfunction(func)) and self._where.type != "cpu":
            result = self.retrying(call, self._rewind(kwargs.get("generator")))
        else:
            result = self.retrying(call)
        if type(result) is Tensor and result.layout == torch.strided and result.is_contiguous():
            self._largest, self._allowance = max(self._largest, result.nbytes), self._allowance - result.nbytes
            if self._allowance < 0:
                self._keep_margin()
        return result

    def _rewind(self, generator: torch.Generator | None) -> Callable[[], object]:
        """A call may draw its random numbers before it runs out of memory. Its next try must draw the same."""
        if generator is not None:
            return functools.partial(generator.set_state, generator.get_state())
        module = torch.get_device_module(self._where)
        return functools.partial(module.set_rng_state, module.get_rng_state(self._where), self._where)

    def _keep_margin(self) -> None:
        kept = sum(buffer.nbytes for engine in self._engines for buffer in list(engine.unsharder.retained.values()))
        if not kept:
            self._allowance = float("inf")  # until a unit is kept
            return
        free = free_bytes(self._where)
        if self._ceiling is not None:
            free = min(free, self._ceiling - torch.accelerator.memory_allocated(self._where))
        margin = (free + kept) * _MARGIN
        if self._ceiling is not None or self._where.type == "cpu":  # no error would come in time
            margin = max(2 * margin, 4 * self._largest) + _GATHERS_AT_ONCE * self._largest_unit
        while free < margin and (released := self._release_newest()) is not None:
            free += released
        self._allowance = max(free - margin, 0) + (free + kept) * _MARGIN / 2

    def _release_newest(self) -> int | None:
        """Returns its bytes, or None if no unit is kept. All ranks drop them in this order, and so lack the same."""
        for engine in reversed(self._engines):
            try:
                unit, nbytes = _popped(engine.unsharder.retained)
            except KeyError:
                continue
            self._lost[unit] += 1
            self._empty_pools()
            return nbytes
        return None

    def _empty_pools(self) -> None:
        """On a CPU they would keep the memory for later transfers."""
        for engine in self._engines:
            for transport in engine.transports:
                transport.pool.release_idle()


def _popped(retained: dict[Unit, Tensor]) -> tuple[Unit, int]:
    unit, buffer = retained.popitem()
    return unit, buffer.nbytes


@functools.cache
def _may_draw(name: str, in_python: bool) -> bool:
    """Whether a function may draw random numbers. An operator says so; one that is written in Python might."""
    operator: Any = getattr(torch.ops.aten, name.partition(".")[0], None) if not name.startswith("_") else None
    if not hasattr(operator, "overloads"):
        return in_python and not name.startswith("__")
    return any(torch.Tag.nondeterministic_seeded in getattr(operator, each).tags for each in operator.overloads())
