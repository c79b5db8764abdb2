"""Python's side of a recomputation. PyTorch replays its own generators, and the engine the buffers."""

import copy
import inspect
import random
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from zeroshard._budget.activations import require_version
from zeroshard._budget.snapshot import Snapshot
from zeroshard._engine import BINDINGS
from zeroshard._engine.device import plain
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import (
    call_tables,
    function_modes,
    in_function_modes,
    never_compiled,
    saved_tensor_hooks,
    tree_map_only,
    version_counter_of,
    version_of,
)

_Access = tuple[Callable[[], Any], Callable[[Any], Any]]  # reads some state, and sets it
_Generator = torch.Generator | random.Random | np.random.Generator | np.random.RandomState

_PYTORCHS = vars(nn.Module()).keys() - {"training"}
_ATTENTION_KERNELS: list[_Access] = [  # what `sdpa_kernel` sets, for all devices
    (getattr(torch.backends.cuda, f"{name}_sdp_enabled"), getattr(torch.backends.cuda, f"enable_{name}_sdp"))
    for name in ("flash", "mem_efficient", "math", "cudnn")
]
_SMALL = 1 << 16  # elements. The copy of a larger tensor is kept only if its version shows a write
_OVERWRITTEN = (
    "{} was overwritten in place, so the block cannot be recomputed. Write `x = x + y` for `x += y`, or pass "
    "activation_checkpointing=False to shard()."
)


@dataclass(slots=True)
class _Found:
    """A tensor among a module's attributes."""

    tensor: Tensor
    version: int
    copy: Tensor | None


class Replay:
    """What one call of a block finds, so that a second run can find the same and leave no trace."""

    def __init__(self, block: nn.Module, arguments: Iterable[Any], *, attributes: bool) -> None:
        """`attributes` includes the modules' own, such as a counter of calls, and globals, such as a list of losses."""
        modules, parameters, self._name = list(block.modules()), list(block.parameters()), type(block).__name__
        tables = [vars(module) for module in modules]
        self._tables, self._tensors = tables if attributes else [], list[_Found]()
        self._found = tree_map_only((Tensor, set), self._keep, self._attributes())  # it copies lists and dicts
        # Tensors that are arguments themselves are the checkpoint's to keep, or to offload.
        self._given = Snapshot(value for value in arguments if not isinstance(value, Tensor))
        self._versions = [(x, version_of(x)) for x in self._given.leaves if type(x) is Tensor and not x.is_inference()]
        named = [value for cls in dict.fromkeys(map(type, modules)) if attributes for value in _globals_of(cls)]
        self._around = Snapshot([*(value for table in self._found for value in table.values()), *named], _cut_off)
        near = [*self._given.leaves, *self._around.leaves, *(value for table in tables for value in table.values())]
        generators = {id(value): value for value in near if isinstance(value, _Generator)}
        self._accesses = [*map(_access, (random, np.random, *generators.values())), *_ATTENTION_KERNELS]
        self._accesses += map(_whether_trained, parameters)
        self._states, self._modes = [read() for read, _ in self._accesses], function_modes()
        self._around.add_tables(table for module in modules for table in call_tables(module))
        self._around.leaves.clear()
        self._writes = [(parameter, _writes_to(parameter)) for parameter in parameters]
        self._written: list[nn.Parameter] = []

    def end_first_run(self) -> None:
        self._written = [parameter for parameter, count in self._writes if _writes_to(parameter) != count]
        for found in self._tensors:
            if found.tensor.numel() > _SMALL and version_of(found.tensor) == found.version:
                found.copy = None

    @contextmanager
    def again(self) -> Iterator[None]:
        if any(version_of(tensor) != version for tensor, version in self._versions):
            raise UnsupportedError(_OVERWRITTEN.format(f"A tensor inside an argument of {self._name}"))
        current = [read() for read, _ in self._accesses], self._attributes()
        # A parameter that the block writes to, as a moving average, must not move twice.
        written = [(each, each.detach().clone()) for each in self._written]
        self._write(self._states, tree_map_only((_Found, set), _as_found, self._found))
        try:
            with self._around.again(), self._given.again(), in_function_modes(self._modes):
                yield
        finally:
            self._write(*current)
            for parameter, values in written:
                parameter.data.copy_(values)

    def _attributes(self) -> list[dict[str, Any]]:
        return [{name: table[name] for name in table if name not in _PYTORCHS} for table in self._tables]

    def _keep(self, value: Any) -> Any:
        if isinstance(value, set):
            return copy.copy(value)
        if type(value) is not Tensor or value.requires_grad or value.is_inference():
            return _cut_off(value)
        self._tensors.append(_Found(value, version_of(value), value.clone()))
        return self._tensors[-1]

    def _write(self, states: list[Any], attributes: list[dict[str, Any]]) -> None:
        for (_, write), state in zip(self._accesses, states, strict=True):
            write(state)
        for table, values in zip(self._tables, attributes, strict=True):
            for name in table.keys() - _PYTORCHS - values.keys():
                del table[name]
            table.update(values)


def _cut_off(value: Any) -> Any:
    """Without its graph, or each step's would keep the one before it alive."""
    return value.detach().requires_grad_() if isinstance(value, Tensor) and value.grad_fn is not None else value


def _globals_of(cls: type[nn.Module]) -> list[Any]:
    """Those that its `forward` names."""
    if not inspect.isfunction(forward := inspect.unwrap(cls.forward)):
        return []
    return [forward.__globals__[name] for name in forward.__code__.co_names if name in forward.__globals__]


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


def _writes_to(parameter: Tensor) -> int:
    """The engine also counts those through `.data`."""
    binding = BINDINGS.get(id(parameter))
    return version_of(parameter) if binding is None else binding.edits


def _whether_trained(parameter: Tensor) -> _Access:
    return lambda: parameter.requires_grad, lambda on: on == parameter.requires_grad or parameter.requires_grad_(on)


@dataclass(slots=True)
class _Input:
    saved: Any  # the tensor, until the first run has ended
    version: int
    before: Tensor | None
    running: bool = True
    overwritten: bool = False
    counter: Tensor | None = None  # it shares the saved tensor's version, and not its memory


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
            if each.running:  # the block differentiates inside its `forward`
                return each.before.clone() if each.before is not None else each.saved
            if each.counter is not None and version_of(each.counter) != each.version:
                raise UnsupportedError(_OVERWRITTEN.format("After a block had returned, its input"))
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
            with plain():
                each.counter = version_counter_of(each.saved) if each.before is not None else None
            each.saved, each.before = outer[0](each.saved) if outer else each.saved.detach(), None
            each.running = False
