"""The casts of activations that `precision` needs."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zeroshard._plan import Plan
from zeroshard._torch_private import tree_map_only


def add_casts(model: nn.Module, plan: Plan, dtype: torch.dtype) -> Iterator[tuple[nn.Module, RemovableHandle]]:
    """Each module with weights casts its own inputs: adding an fp32 buffer has often widened them on the way."""
    inside_kept = {inner for module in plan.kept_in_fp32 for inner in module.modules() if inner is not module}
    sites = {site.module for site in plan.sites}
    for module in model.modules():
        if module in inside_kept:
            continue
        if module in plan.kept_in_fp32:
            yield module, module.register_forward_pre_hook(_cast_inputs(torch.float32), with_kwargs=True)
            yield module, module.register_forward_hook(lambda module, args, result: _cast(result, dtype))
        elif module in sites or any(p.dtype == dtype for p in module.parameters(recurse=False)):
            yield module, module.register_forward_pre_hook(_cast_inputs(dtype), with_kwargs=True)


def _cast_inputs(dtype: torch.dtype) -> Callable[..., Any]:
    return lambda module, args, kwargs: _cast((args, kwargs), dtype)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)
