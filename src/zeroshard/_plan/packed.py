"""Quantised parameters. Each is sharded as the plain tensors that it is made of: packed values, and their scales."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor


@dataclass(frozen=True)
class Part:
    """A tensor that a quantised parameter keeps in an attribute."""

    path: str  # from the parameter, such as "quant_state.absmax"
    owner: Any
    attribute: str
    parameter: nn.Parameter  # a frozen one over its memory, which takes its place when it is sharded


def is_wrapper(tensor: Tensor) -> bool:
    """Whether all its values are in other tensors, as those of torchao's classes are."""
    return hasattr(tensor, "__tensor_flatten__") and not isinstance(tensor, DTensor)


def bitsandbytes_bits(tensor: Tensor) -> int | None:
    """4 or 8 for a parameter of bitsandbytes'. That holds the packed values itself, and the scales in attributes."""
    names = {cls.__name__ for cls in type(tensor).__mro__ if cls.__module__.startswith("bitsandbytes.")}
    return 4 if "Params4bit" in names else 8 if "Int8Params" in names else None


def is_packed(tensor: Tensor) -> bool:
    return type(tensor) is not nn.Parameter and (is_wrapper(tensor) or bitsandbytes_bits(tensor) is not None)


def with_parts(parameter: Tensor) -> list[Tensor]:
    """It, and the tensors that it keeps if it is quantised."""
    parts = parts_of(parameter, None) if is_packed(parameter) else []
    return [parameter, *(getattr(part.owner, part.attribute) for part in parts)]


def parts_of(parameter: Any, module: nn.Module | None) -> list[Part]:
    if is_wrapper(parameter):
        return list(_parts(parameter, ""))
    if bitsandbytes_bits(parameter) == 4:
        return list(_parts(parameter.quant_state, "quant_state.")) if parameter.quant_state is not None else []
    # The first forward pass moves the scales to the layer.
    scales = parameter.SCB if parameter.SCB is not None else getattr(getattr(module, "state", None), "SCB", None)
    return [] if scales is None else [Part("SCB", parameter, "SCB", _frozen(scales))]


def _parts(owner: Any, prefix: str) -> Iterator[Part]:
    for name in owner.__tensor_flatten__()[0] if is_wrapper(owner) else list(vars(owner)):
        value = getattr(owner, name)
        if type(value) is type(owner) or is_wrapper(value):
            yield from _parts(value, f"{prefix}{name}.")
        elif isinstance(value, Tensor):
            yield Part(prefix + name, owner, name, _frozen(value))


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor.detach(), requires_grad=False)
