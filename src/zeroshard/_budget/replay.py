"""Python's side of a recomputation. PyTorch replays its own generators, and the engine the buffers."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zeroshard._budget.activations import require_version
from zeroshard._engine.device import plain
from zeroshard._torch_private import never_compiled, saved_tensor_hooks, tree_map_only, version_of

_Access = tuple[Callable[[], Any], Callable[[Any], Any]]  # reads some state, and sets it
_Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState

_PYTORCHS = vars(nn.Module()).keys() - {"training"}
_SMALL = 1 << 16  # elements. The copy of a larger tensor is kept only if its version shows a write


@dataclass(slots=True)
class _Found:
    """A tensor among a module's attributes."""

    tensor: Tensor
    version: int
    copy: Tensor | None


class Replay:
    """What one call of a block finds, so that a second run can find the same and leave no trace."""

    def __init__(self, block: nn.Module, *, attributes: bool) -> None:
        """`attributes` includes the modules' own, such as a counter of calls or a list of losses."""
        tables = [vars(module) for module in block.modules()]
        self._generators: list[_Access] = [_access(random), _access(np.random)]
        self._generators += [_access(v) for table in tables for v in table.values() if isinstance(v, _Generator)]
        self._drawn = [read() for read, _ in self._generators]
        self._tables, self._tensors = tables if attributes else [], list[_Found]()
        self._found = tree_map_only((Tensor, set), self._keep, self._attributes())  # it copies lists and dicts

    def end_first_run(self) -> None:
        for found in self._tensors:
            if found.tensor.numel() > _SMALL and version_of(found.tensor) == found.version:
                found.copy = None

    @contextmanager
    def again(self) -> Iterator[None]:
        current = [read() for read, _ in self._generators], self._attributes()
        self._write(self._drawn, tree_map_only((_Found, set), _as_found, self._found))
        try:
            yield
        finally:
            self._write(*current)

    def _attributes(self) -> list[dict[str, Any]]:
        return [{name: table[name] for name in table if name not in _PYTORCHS} for table in self._tables]

    def _keep(self, value: Any) -> Any:
        if isinstance(value, set):
            return copy.copy(value)
        if value.grad_fn is not None:  # or each step's graph would keep the one before it alive
            return value.detach().requires_grad_()
        if type(value) is not Tensor or value.requires_grad or value.is_inference():
            return value
        self._tensors.append(_Found(value, version_of(value), value.clone()))
        return self._tensors[-1]

    def _write(self, states: list[Any], attributes: list[dict[str, Any]]) -> None:
        for (_, write), state in zip(self._generators, states, strict=True):
            write(state)
        for table, values in zip(self._tables, attributes, strict=True):
            for name in table.keys() - _PYTORCHS - values.keys():
                del table[name]
            table.update(values)


def _as_found(value: Any) -> Any:
    if isinstance(value, set):
        return copy.copy(value)
    return value.tensor if value.copy is None else value.copy.clone()


def _access(generator: Any) -> _Access:
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return lambda: bits.state, lambda state: setattr(bits, "state", state)
    if hasattr(generator, "getstate"):
        return generator.getstate, generator.setstate
    return generator.get_state, generator.set_state


@dataclass(slots=True)
class _Input:
    saved: Any  # the tensor, until the first run has ended
    version: int
    before: Tensor | None
    overwritten: bool = False


class Inputs:
    """A block may write to its input, as `x += f(x)` does. Its first call tells, and if so each call saves a copy."""

    def __init__(self) -> None:
        self.may_change = True

    @contextmanager
    def saving(self, notify: Callable[[Tensor], None] | None) -> Iterator[None]:
        """A context for a checkpoint. The hooks in force see its inputs only at the end, and `notify` at once."""
        outer, inputs = saved_tensor_hooks(), list[_Input]()

        @never_compiled
        def pack(tensor: Tensor) -> _Input:
            if notify is not None:
                notify(tensor)
            with plain():
                before = tensor.clone() if type(tensor) is Tensor else None
            inputs.append(_Input(tensor, version_of(tensor), before))
            return inputs[-1]

        @never_compiled
        def unpack(each: _Input) -> Tensor:
            tensor: Tensor = outer[1](each.saved) if outer else require_version(each.saved, each.version)
            return tensor.clone() if each.overwritten else tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
        self.may_change = False
        while inputs:
            each = inputs.pop()
            if version_of(each.saved) != each.version and each.before is not None:
                each.saved, each.version, each.overwritten = each.before, version_of(each.before), True
                self.may_change = True
            each.saved, each.before = outer[0](each.saved) if outer else each.saved.detach(), None
