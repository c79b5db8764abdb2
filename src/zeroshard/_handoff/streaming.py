"""Handing the weights to an inference engine, a tensor at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from zeroshard._engine import BINDINGS, Binding, sharded_in, sharded_of
from zeroshard._engine.device import plain
from zeroshard._engine.state import PARAMETER, Residence, keep_edits
from zeroshard._errors import ConfigError


def stream_weights(model: nn.Module, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
    """Yield `(name, whole tensor)` for each entry of `state_dict()`. All ranks may read, or any alone.

    Each tensor is gathered when its turn comes. It is a copy on the model's device, and the caller's to keep or change.

    Args:
        model: A sharded model, or a part of one.
        dtype: What floating-point tensors are cast to. By default they are as in `state_dict()`, so under `precision`
            they are the master weights.
    """
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ConfigError(f"dtype= takes a floating-point torch.dtype, such as torch.bfloat16, not {dtype!r}.")
    for sharded in sharded_in(model) or [sharded_of(model)]:
        sharded.engine.check_alive()
    # With `keep_vars` nothing is gathered, and yet the modules' own ways of saving and the user's hooks run.
    return ((name, _whole(value, dtype)) for name, value in model.state_dict(keep_vars=True).items())


def _whole(value: Any, dtype: torch.dtype | None) -> Any:
    if not isinstance(value, Tensor):  # a module's extra state
        return value
    dtype = dtype if value.is_floating_point() else None
    with plain():
        if (binding := BINDINGS.get(id(value))) is not None:
            return _parameter(binding, dtype or binding.unit.kind.exact)
        return value.detach().to(dtype or value.dtype, copy=True)


def _parameter(binding: Binding, dtype: torch.dtype) -> Tensor:
    engine, unit, member = binding.engine, binding.unit, binding.member
    engine.make_readable(member, PARAMETER)
    binding.refuse_rounded_updates()
    ordinary = unit.residence is Residence.WHOLE
    exact = unit.kind.compute not in (dtype, unit.exact()[0].dtype)  # whether it takes the master weights
    if not member.numel:
        return torch.empty(member.shape, dtype=dtype, device=engine.device.where)
    if not exact and unit.residence is not Residence.SHARDED:
        values = binding.parameter.detach() if ordinary else engine.read(member, PARAMETER)
        return values.to(dtype, copy=True, memory_format=torch.contiguous_format)
    subject = "member", "exact" if exact else "parameter", unit.index, member.index
    values = engine.unsharder.read_afresh(subject, member.name).view(member.shape)
    if ordinary:
        keep_edits(values, binding.parameter.detach())
    return values.to(dtype, copy=engine.device.is_host)  # a CPU's buffer belongs to the transport's pool
