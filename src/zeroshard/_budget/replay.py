"""Python's side of a recomputation. PyTorch replays its own generators, and the engine the buffers."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

_Access = tuple[Callable[[], Any], Callable[[Any], Any]]  # reads some state, and sets it


class Replay:
    """What one call of a block finds, so that a second run can find the same and leave no trace."""

    def __init__(self, block: nn.Module, *, numbers: bool) -> None:
        """`numbers` includes the plain numbers among the modules' attributes, such as a counter of calls."""
        self._states: list[_Access] = [(random.getstate, random.setstate), (np.random.get_state, np.random.set_state)]
        for table in map(vars, block.modules()):
            for name, value in table.items():
                if numbers and type(value) in (int, float, bool):
                    self._states.append(_entry(table, name))
                elif isinstance(value, torch.Generator | random.Random | np.random.Generator):
                    self._states.append(_generator(value))
        self._found = self._read()

    @contextmanager
    def again(self) -> Iterator[None]:
        current = self._read()
        self._write(self._found)
        try:
            yield
        finally:
            self._write(current)

    def _read(self) -> list[Any]:
        return [read() for read, _ in self._states]

    def _write(self, values: list[Any]) -> None:
        for (_, write), value in zip(self._states, values, strict=True):
            write(value)


def _entry(table: dict[str, Any], name: str) -> _Access:
    return lambda: table.get(name), lambda value: table.__setitem__(name, value)


def _generator(generator: torch.Generator | random.Random | np.random.Generator) -> _Access:
    if isinstance(generator, torch.Generator):
        return generator.get_state, generator.set_state
    if isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    bits = generator.bit_generator
    return lambda: bits.state, lambda state: setattr(bits, "state", state)
