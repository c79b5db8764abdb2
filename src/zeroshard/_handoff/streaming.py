"""Handing the weights to an inference engine, a tensor at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zeroshard._checkpoint.entries import EXTRA_STATE, entries_of
from zeroshard._engine import BINDINGS, Binding, sharded_in, sharded_of
from zeroshard._engine.device import plain
from zeroshard._engine.state import PARAMETER, Residence, keep_edits
from zeroshard._engine.state.optimizer import map_tensors
from zeroshard._errors import ConfigError
from zeroshard._plan.packed import is_packed, is_wrapper


def stream_weights(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield `(name, whole tensor)` for each entry of `state_dict()`. All ranks may read, or any alone.

    Each tensor is gathered when its turn comes. It is a copy on the model's device, and the caller's to keep or change.

    Args:
        model: A sharded model, or a part of one.
        dtype: What floating-point tensors are cast to. By default they are as in `state_dict()`, so under `precision`
            they are the master weights. Quantised weights and their scales are never cast.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype= takes a floating-point torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    for sharded in sharded_in(model) or [sharded_of(model)]:
        sharded.engine.check_alive()
        sharded.initialisation.require_values()
    state, device = entries_of(model), sharded.engine.device.where
    uncast, own = _quantised_entries(model, state), set(map(id, (*model.parameters(), *model.buffers())))

    def whole(name: str, value: Any) -> Any:
        if name in uncast:
            return _whole(value, None)
        computed = isinstance(value, Tensor) and id(value) not in own and not name.endswith(EXTRA_STATE)
        return _whole(value.to(device).contiguous() if computed else value, dtype)

    return ((name, whole(name, value)) for name, value in state.items())


def _quantised_entries(model: nn.Module, state: dict[str, Any]) -> set[str]:
    """Packed values and their scales: all that a module with a quantised parameter saves, but for its other tensors."""
    packed = {name for name, parameter in model.named_parameters(remove_duplicate=False) if is_packed(parameter)}
    modules = tuple(name[: name.rfind(".") + 1] for name in packed)
    others = {id(tensor) for tensor in (*model.parameters(), *model.buffers()) if not is_packed(tensor)}
    return {name for name, value in state.items() if id(value) not in others and name.startswith(modules)}


def _whole(value: Any, dtype: torch.dtype | None) -> Any:
    if not isinstance(value, Tensor):  # a module's extra state
        return value
    dtype = dtype if value.is_floating_point() else None
    with plain():
        if (binding := BINDINGS.get(id(value))) is not None:
            local = _local(binding, dtype or binding.unit.kind.exact)
            return local if binding.place is None else binding.place.whole(local, binding.member.name)
        if is_wrapper(value):
            return map_tensors(lambda part: _whole(part, None), value)
        return value.detach().to(dtype or value.dtype, copy=True)


def _local(binding: Binding, dtype: torch.dtype) -> Tensor:
    """All of the parameter, or of a DTensor's local tensor."""
    store, unit, member = binding.store, binding.unit, binding.member
    store.make_readable(member, PARAMETER)
    binding.refuse_rounded_updates()
    ordinary = unit.residence is Residence.WHOLE
    exact = unit.kind.compute not in (dtype, unit.exact()[0].dtype)  # whether it takes the master weights
    if not member.numel:
        return torch.empty(member.shape, dtype=dtype, device=store.device.where)
    if not exact and unit.residence is not Residence.SHARDED:
        values = binding.local.detach() if ordinary else store.read(member, PARAMETER)
        return values.to(dtype, copy=True, memory_format=torch.contiguous_format)
    subject = "member", "exact" if exact else "parameter", unit.index, member.index
    values = store.unsharder.read_afresh(subject, member.name).view(member.shape)
    if ordinary:
        keep_edits(values, binding.local.detach())
    return values.to(dtype, copy=store.device.is_host)  # a CPU's buffer belongs to the transport's pool
