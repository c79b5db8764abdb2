"""Finding all the tensors that a sharded model keeps on its device."""

from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from zeroshard._engine import BINDINGS, MODELS, Sharded
from zeroshard._engine import state as engine_state
from zeroshard._engine.proxy import StandIn
from zeroshard._handoff.asleep import Asleep
from zeroshard._plan.packed import bitsandbytes_bits, with_parts
from zeroshard._torch_private import own_buffers, own_parameters, use_count

_SETTINGS = ("param_groups", "defaults")  # a scheduler may go on writing to a learning rate that is a tensor


def device_tensors(sharded: Sharded) -> list[Tensor]:
    """The engine's first, since the parameters of stages 1 and 2 are carved from them."""
    engine = sharded.engine
    holders: list[Any] = [engine.units, engine.optimizers, vars(engine.reductions), list(_of_modules(sharded))]
    for adoption in sharded.optimizers:
        holders += [value for name, value in vars(adoption.optimizer).items() if name not in _SETTINGS]
        holders += [] if adoption.view is None else [vars(adoption.view)]
    tiers = {tier for unit in engine.units for tier in (unit.tiers.parameters, unit.tiers.optimizer)}

    def on_device(tensor: Tensor) -> bool:
        usual = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_conj())
        if not usual or tensor.device != engine.device.where or not tensor.untyped_storage().nbytes():
            return False
        return not any(tier.in_file(tensor) for tier in tiers)

    return list(filter(on_device, _tensors_in(holders, {})))


def saved_for_backward(sharded: Sharded) -> set[int]:
    """The ids of the parameters and buffers that a graph holds. Its node for a parameter's gradient does not count."""

    def usual(tensor: Tensor) -> int:
        binding = BINDINGS.get(id(tensor))
        return 1 + (tensor.requires_grad if binding is None else binding.accumulator is not None)

    return {id(tensor) for tensor in _of_modules(sharded) if use_count(tensor) > usual(tensor)}


def _of_modules(sharded: Sharded) -> Iterator[Tensor]:
    """Ignored modules' too, which only their parents lead to."""
    own = [module for module, owner in MODELS.items() if owner is sharded]
    ignored = [child for module in own for child in module.children() if child not in MODELS]
    for module in (*own, *(inner for child in ignored for inner in child.modules())):
        yield from (buffer for buffer in own_buffers(module).values() if buffer is not None)
        for parameter in filter(torch.is_tensor, own_parameters(module).values()):
            yield from with_parts(parameter)
            if bitsandbytes_bits(parameter) == 8:  # it and its layer have second names for the values and scales
                seconds = [*vars(parameter).values(), *getattr(getattr(module, "state", None), "__dict__", {}).values()]
                yield from filter(torch.is_tensor, seconds)


def _tensors_in(value: Any, seen: dict[int, Any]) -> Iterator[Tensor]:
    """It looks inside containers, the engine's records of state, and tensors that are made of others."""
    if id(value) in seen:
        return
    seen[id(value)] = value
    inside: Any = ()
    if isinstance(value, Tensor):
        if isinstance(value, StandIn | Asleep):
            return
        if hasattr(value, "__tensor_flatten__"):
            inside = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
        else:
            yield value
        inside = [*inside, value.grad] if value.is_leaf else inside
    elif isinstance(value, dict):
        inside = value.values()
    elif isinstance(value, list | tuple | deque):
        inside = value
    elif type(value).__module__.startswith(engine_state.__name__):
        inside = getattr(value, "__dict__", {}).values()
    for item in inside:
        yield from _tensors_in(item, seen)
