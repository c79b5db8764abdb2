"""Quantised parameters. A checkpoint holds the plain tensors that each is made of: packed values, and their scales."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor, nn

from zeroshard._checkpoint.entries import entries_of
from zeroshard._errors import CheckpointError
from zeroshard._plan.packed import Part, bitsandbytes_bits, is_packed, is_wrapper, parts_of
from zeroshard._torch_private import uncompiled_name

FORMAT_SUFFIX = ".quantisation"
# What a 4-bit layer puts into `state_dict()` beside its weight.
_FOUR_BITS = ["absmax", "quant_map", "nested_absmax", "nested_quant_map"]
_FOUR_BITS += ["quant_state.bitsandbytes__nf4", "quant_state.bitsandbytes__fp4"]


class Component(NamedTuple):
    """One of those tensors."""

    parameter: Tensor
    path: str  # from the parameter
    tensor: Tensor


@dataclass
class Packing:
    """What `export` needs to write them as `state_dict()` has them."""

    uncast: list[str] = field(default_factory=list)  # the names of all components
    hidden: list[str] = field(default_factory=list)  # of those that bitsandbytes' `state_dict()` does not show
    derived: dict[str, Tensor] = field(default_factory=dict)  # what it shows instead

    def __add__(self, other: "Packing") -> "Packing":
        return Packing(self.uncast + other.uncast, self.hidden + other.hidden, self.derived | other.derived)


class Format(str):
    """Says how a parameter is quantised. It is saved as extra state, and compared instead of loaded."""


def require_same_formats(own: Mapping[str, Any], saved: Mapping[str, Any], prefix: str) -> None:
    for name, value in own.items():
        if isinstance(value, Format) and saved.get(name) != value:
            found = saved.get(name, "not quantised")
            raise CheckpointError(
                f"{prefix} {name.removesuffix(FORMAT_SUFFIX)} is {found!r:.200} in it, and {value!r} here."
            )


def unpacked_state(module: nn.Module, packing: Packing) -> dict[str, Any]:
    """Its entries, with `Component`s and a `Format` for each quantised parameter."""
    state = entries_of(module)
    layers = {id(p): layer for layer in module.modules() for p in layer.parameters(recurse=False) if is_packed(p)}
    for key, parameter in [(key, value) for key, value in state.items() if id(value) in layers]:
        bits, prefix = bitsandbytes_bits(parameter), key.removesuffix("weight")
        keys = [f"{prefix}SCB", f"{prefix}weight_format"] if bits == 8 else [f"{key}.{name}" for name in _FOUR_BITS]
        beside = {other: state.pop(other) for other in keys if other in state}
        del state[key]
        for component in _components(parameter, layers[id(parameter)]):
            shown = next((other for other, value in beside.items() if value is component.tensor), None)
            name = shown or ".".join(filter(None, (key, component.path)))
            state[name] = component
            beside.pop(name, None)
            packing.uncast.append(uncompiled_name(name))
            packing.hidden += [uncompiled_name(name)] * bool(bits and component.path and shown is None)
        packing.derived |= {uncompiled_name(other): value.detach() for other, value in beside.items()}
        state[key + FORMAT_SUFFIX] = _format_of(parameter)
    return state


def _components(parameter: Tensor, layer: Any) -> Iterator[Component]:
    def tensor_of(part: Part) -> Tensor:
        found: Tensor | None = getattr(part.owner, part.attribute)
        return layer.state.SCB if found is None else found  # where an 8-bit layer's first call has moved it

    if not is_wrapper(parameter):
        yield Component(parameter, "", parameter)
    yield from (Component(parameter, part.path, tensor_of(part)) for part in parts_of(parameter, layer))


def _format_of(parameter: Any) -> Format:
    if (state := getattr(parameter, "quant_state", None)) is not None:
        return Format(f"{state.quant_type} of shape {list(state.shape)} in blocks of {state.blocksize}")
    return Format(f"{type(parameter).__name__} of shape {list(parameter.shape)}")
