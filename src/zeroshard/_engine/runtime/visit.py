"""Offloaded state that comes to the device for its step, so that where it rests changes no bit."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from zeroshard._engine.device import Cause, Stream, Work
from zeroshard._engine.runtime.transfers import Transfers
from zeroshard._engine.state import OptimizerShards, Unit
from zeroshard._engine.state.optimizer import is_array
from zeroshard._torch_private import foreach_copy, version_of


class Visit:
    """One unit's. The copies start when it is made, so that they run while an earlier unit is stepped and goes back."""

    def __init__(self, transfers: Transfers, unit: Unit, optimizers: list[OptimizerShards]) -> None:
        self._transfers, self._unit = transfers, unit
        self._trips: list[tuple[Tensor, Tensor]] = []  # each tensor where it rests, and its copy
        self.values = self._copy_of(unit.exact()[0])
        self._gradients = self._copy_of(unit.gradient.values()) if unit.gradient.present else self.values
        states = [shards.states.get(member, {}) for shards in optimizers for member in unit.members]
        self._entries = [
            (state, key, value, self._copy_of(value))
            for state in states
            for key, value in state.items()
            if is_array(value) and value.is_cpu
        ]
        self._arriving = self._launch(Stream.GATHER, [(copy, home) for home, copy in self._trips])

    @contextmanager
    def staying(self) -> Iterator[Tensor]:
        """A context in which the optimizers' state holds the copies. It gives the gradient shard's."""
        self._transfers.wait(self._arriving)
        version = version_of(self._gradients)
        for state, key, _, copy in self._entries:
            state[key] = copy
        try:
            yield self._gradients
        finally:
            for state, key, home, copy in self._entries:
                if state.get(key) is copy:  # one that the optimizer has replaced is packed, as new state is
                    state[key] = home
            edited = self._gradients is self.values or version_of(self._gradients) != version
            back = [(home, copy) for home, copy in self._trips if edited or copy is not self._gradients]
            self._transfers.wait(self._launch(Stream.REDUCE, back))

    def _copy_of(self, tensor: Tensor) -> Tensor:
        if not tensor.is_cpu:
            return tensor
        self._trips.append((tensor, torch.empty_like(tensor, device=self._transfers.device.where)))
        return self._trips[-1][1]

    def _launch(self, stream: Stream, pairs: list[tuple[Tensor, Tensor]]) -> Work:
        """Each pair's second is copied to its first."""
        if not pairs:
            return Work(None)
        job = functools.partial(foreach_copy, *map(list, zip(*pairs, strict=True)), non_blocking=True)
        what, copies = f"a copy of the state of {self._unit.description}", (copy for _, copy in self._trips)
        work = self._transfers.device.launch(stream, what, job, *copies)
        work.cause = Cause.OFFLOAD
        return work
