"""Measuring a frugal step: the peak at each place, and what each place saves for backward."""

import weakref
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from zeroshard._budget.activations import ALIGNMENT_BYTES, activations_in, span_of
from zeroshard._budget.gauges import Gauge, state_bytes
from zeroshard._budget.planner import Numbers, Profile
from zeroshard._engine.runtime import Engine
from zeroshard._stats import held


def _gradient_bytes(engine: Engine) -> int:
    """The part of `state_bytes` that changes during passes."""
    return sum(
        item.nbytes for unit in engine.units for item in held(unit, []) if item.what == "grad" and not item.offloaded
    )


class Meter:
    """Takes the most that any pass shows. A place is as in `Profile`."""

    def __init__(self, engine: Engine, gauge: Gauge, sizes: list[int]) -> None:
        """`sizes` has each block's parameters."""
        self._engine, self._gauge, self._sizes = engine, gauge, sizes
        self._profile = Profile.blank(len(sizes))
        self._outer, self._inner = np.zeros((2, len(sizes) + 2))  # since the last backward pass
        self._seen: weakref.WeakKeyDictionary[torch.UntypedStorage, set[Any]] = weakref.WeakKeyDictionary()
        self._stretch: tuple[Numbers, int] | None = None  # the entry that the peak since the last mark belongs to
        self._steady = self._gradients = 0  # the state at that mark
        self._place = 0  # that forward has come to; 0 again once backward has begun
        self._passes, self._largest, self._jumbled = 0, 0, False
        self._at_rest: int | None = None

    def begin_forward(self) -> None:
        self._mark(self._profile.forward, self._place)
        if self._at_rest is None:
            self._at_rest = self._gauge.now() - self._steady - self._gradients

    def enter(self, block: int, inputs: list[Tensor]) -> None:
        self._jumbled |= block + 1 <= self._place
        self._passes += not self._place
        self._place = block + 1
        self._mark(self._profile.forward, self._place)
        rows = inputs[0].shape[:-1].numel() if inputs else 0
        self._profile.operations[self._place] = 2 * rows * self._sizes[block]

    def leave_blocks(self) -> None:
        self._place = len(self._sizes) + 1
        self._mark(self._profile.forward, self._place)

    def end_forward(self) -> None:
        """What follows is the loss, and the start of backward."""
        self._mark_backward(self._place + 1)

    def reach(self, place: int) -> None:
        """Backward is about to use what was saved there."""
        self._place = 0
        self._outer[:] = self._inner[:] = 0
        self._seen.clear()
        self._mark_backward(place + 1)

    def recompute(self, place: int) -> None:
        self._mark_backward(place)

    def saved_outside(self, place: int, tensor: Tensor) -> None:
        self._outer[place] += self._new_bytes(tensor, place)
        self._profile.outer[place] = max(self._profile.outer[place], self._outer[place])

    def saved_inside(self, place: int, tensor: Tensor) -> None:
        """In a block that will be recomputed, so that the tensor is not really kept."""
        self._inner[place] += self._new_bytes(tensor, place)
        self._profile.inner[place] = max(self._profile.inner[place], self._inner[place])

    def note(self, tensor: Tensor) -> None:
        """An activation that no choice keeps for longer: a result, or one of a recomputation."""
        self._new_bytes(tensor, -1)

    def pause(self) -> None:
        """Until the next mark, nothing counts, and the state may move."""
        self._mark(None, 0)

    def finish(self) -> Profile:
        """As the optimizer's step begins. What the loop still holds, such as logits, it holds in the next forward."""
        self.pause()
        now, profile = self._gauge.now() - state_bytes(self._engine), self._profile
        left = max(now - (self._at_rest or 0), 0)
        shared = len(self._engine.session.clients) > 1  # then it may be another model's state, which is there to stay
        return replace(
            profile,
            forward=profile.forward + left,
            backward=profile.backward + left * shared,
            at_rest=max(now, self._at_rest or 0),
            in_step=now,
            passes=max(self._passes, 1),
            jumbled=float(self._jumbled),
        )

    def _mark_backward(self, place: int) -> None:
        self._mark(self._profile.backward, min(place, len(self._sizes) + 1))

    def _mark(self, peaks: Numbers | None, place: int) -> None:
        peak, gradients = self._gauge.restart() + self._gauge.unseen(self._largest), _gradient_bytes(self._engine)
        if self._stretch is None:
            self._steady = state_bytes(self._engine) - gradients
        else:
            earlier, at = self._stretch
            earlier[at] = max(earlier[at], peak - self._steady - min(gradients, self._gradients))
        self._stretch, self._gradients = None if peaks is None else (peaks, place), gradients

    def _new_bytes(self, tensor: Tensor, place: int) -> int:
        """All of a storage stays for one view of it, unless that is a slice of data, which stays anyway."""
        new = 0
        for each in activations_in(tensor, self._engine.device.where):
            storage = each.untyped_storage()
            start, stop = (0, storage.nbytes()) if tensor.requires_grad else span_of(each)
            self._gauge.note(storage, stop - start)
            self._largest = max(self._largest, min(each.nbytes, stop - start))
            if (key := (place, start, stop)) not in (seen := self._seen.setdefault(storage, set())):
                seen.add(key)
                new += -(-(stop - start) // ALIGNMENT_BYTES) * ALIGNMENT_BYTES
        return new
