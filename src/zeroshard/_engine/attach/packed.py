"""Quantised parameters. At stage 3 their tensors stay stand-ins inside `forward` too, and each operator reads them.

So whatever a library keeps for backward, in whichever attribute, holds no gathered memory.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from zeroshard._plan import Ignored, Plan
from zeroshard._plan.packed import Part, bitsandbytes_bits, is_wrapper, parts_of
from zeroshard._torch_private import own_parameters, swap_values


def quantise(model: nn.Module, ignored: Ignored, device: torch.device) -> None:
    """bitsandbytes packs a weight when it first moves to a device. One at a time goes there, and back."""
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if bitsandbytes_bits(parameter) and id(parameter) not in ignored.parameters and not parameter.is_meta:
                if getattr(getattr(parameter, "quant_state", None), "packing_format_for_cpu", False):
                    module.state_dict()  # which undoes the layout that evaluation on a CPU has given it
                if not getattr(parameter, "bnb_quantized", parameter.dtype == torch.int8):
                    origin = parameter.device
                    parameter.data = parameter.to(device).data.to(origin)


def install(plan: Plan, device: torch.device) -> None:
    """Put the sharded parts in the place of the originals."""
    for parameter, parts in plan.packed:
        places = _moved(parameter, parts, device) if is_wrapper(parameter) and parameter.device != device else parts
        for part, place in zip(parts, places, strict=True):
            setattr(place.owner, place.attribute, part.parameter)
        # Its way back to the layer would keep the model alive, and `CB` is a second name for its old memory.
        if not is_wrapper(parameter):
            vars(parameter).update(dict.fromkeys({"module", "CB"}.intersection(vars(parameter))))


def adapt(module: Any, replace: Callable[[str, Any], None]) -> None:
    """bitsandbytes' linear layers change their parameters inside `forward`. Give them no cause to."""
    weight = own_parameters(module).get("weight")
    if not isinstance(module, nn.Linear) or weight is None or not (bits := bitsandbytes_bits(weight)):
        return
    layer: Any = module
    stock = layer.forward

    def point_at_weight() -> None:
        if bits == 8 and layer.weight.SCB is not None:  # one that PEFT has merged gives its scales to the layer
            layer.state.CB, layer.state.SCB = layer.weight.detach(), layer.weight.SCB

    @functools.wraps(stock, updated=())
    def forward(x: Tensor) -> Any:
        point_at_weight()
        if (bias := layer.bias) is None:
            return stock(x)
        own_parameters(layer)["bias"] = bias.to(getattr(layer, "compute_dtype", None) or x.dtype)
        try:
            return stock(x)
        finally:
            own_parameters(layer)["bias"] = bias

    point_at_weight()
    replace("forward", forward)
    replace("support_avx512bf16_for_cpu", False)  # or it would pack the weight anew for evaluation


def _moved(wrapper: Tensor, parts: list[Part], device: torch.device) -> list[Part]:
    """A wrapper's device is fixed when it is made. So it becomes its own copy, with blank parts."""
    for part in parts:
        setattr(
            part.owner, part.attribute, torch.empty(part.parameter.shape, dtype=part.parameter.dtype, device=device)
        )
    copy = wrapper.to(device)
    swap_values(wrapper, copy)
    vars(wrapper).update(vars(copy))
    return parts_of(wrapper, None)
