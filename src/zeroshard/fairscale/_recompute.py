"""Activation checkpointing, by PyTorch's own."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import nn
from torch.autograd.graph import save_on_cpu
from torch.utils.checkpoint import checkpoint

Module = TypeVar("Module", bound=nn.Module)


def checkpoint_wrapper(module: Module, offload_to_cpu: bool = False) -> Module:
    """Make the module recompute its activations in backward, in place. `offload_to_cpu` offloads its inputs."""
    vars(module)["forward"] = functools.partial(_checkpointed, module, module.forward, offload_to_cpu)
    return module


def _checkpointed(module: nn.Module, forward: Callable[..., Any], offload: bool, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    again = False

    def run(marker: torch.Tensor, *args: Any) -> Any:
        nonlocal again
        with _statistics_kept(module) if again else nullcontext():
            again = True
            return forward(*args, **kwargs)

    # Only the devices of its positional arguments have their random state replayed, so one is always passed.
    marker = torch.empty(0, device=next((parameter.device for parameter in module.parameters()), None))
    with save_on_cpu() if offload else nullcontext():
        return checkpoint(run, marker, *args, use_reentrant=False)


@contextmanager
def _statistics_kept(module: nn.Module) -> Iterator[None]:
    """Norm layers work on copies of their running statistics, so that a batch counts once."""
    norms = [layer for layer in module.modules() if getattr(layer, "track_running_stats", False)]
    kept = [(layer, name, buffer) for layer in norms for name, buffer in layer.named_buffers(recurse=False)]
    for layer, name, buffer in kept:
        setattr(layer, name, buffer.clone())
    try:
        yield
    finally:
        for layer, name, buffer in kept:
            setattr(layer, name, buffer)
