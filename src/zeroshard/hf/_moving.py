"""A model that waits on the host to be sharded, since it may not fit the device, and is run there before that."""

from itertools import islice
from typing import Any

import torch
from accelerate.utils import find_device
from torch import nn
from transformers import PreTrainedModel

from zeroshard._engine import sharded_in
from zeroshard._lazy import is_lazy
from zeroshard._plan.packed import bitsandbytes_bits


def move(module: nn.Module, device: torch.device) -> None:
    """`to` alone leaves what bitsandbytes keeps beside 8-bit values where it is."""
    for parameter in module.to(device).parameters():
        if bitsandbytes_bits(parameter) == 8 and (scales := vars(parameter).get("SCB")) is not None:
            vars(parameter).update(CB=parameter.data, SCB=scales.to(device))


class FollowInputs:
    """Hooks that move a model to the device when its inputs are there. They go once it has moved or is sharded."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self._device = device
        if not is_lazy(model):  # scripts and `generate` send inputs to `model.device`, which is the first parameter's
            move(nn.ParameterList(islice(model.parameters(), 1)), device)
        entries = [each for each in model.modules() if each is model or isinstance(each, PreTrainedModel)]
        self._hooks = {each: each.register_forward_pre_hook(self._follow, with_kwargs=True) for each in entries}

    def remove(self) -> None:
        for hook in self._hooks.values():
            hook.remove()

    def _follow(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if not sharded_in(module):
            if (given := find_device([args, kwargs])) is None or given.type != self._device.type:
                return
            move(module, given)
        self._hooks[module].remove()
