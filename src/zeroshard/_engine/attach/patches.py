"""The three parts of PyTorch that are wrapped, as no hook shows them. Each is left as it is until a model needs it."""

import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from zeroshard._engine.attach.bindings import BINDINGS
from zeroshard._engine.attach.unsharded import leaf_behind
from zeroshard._engine.proxy import StandIn
from zeroshard._torch_private import map_autograd_inputs, never_compiled


@functools.cache
def watch_parameters() -> None:
    """Stages 1 and 2 must know of edits, to compare the ranks', and `p.data` has a version counter of its own."""
    stock: Any = Tensor.data

    @never_compiled
    def get(parameter: Tensor) -> Tensor:
        data: Tensor = stock.__get__(parameter)
        if (binding := BINDINGS.get(id(parameter))) is not None and binding.memory is not None:
            binding.count_writes_to(data)
        return data

    @never_compiled
    def assign(parameter: Tensor, values: Tensor) -> None:
        binding = BINDINGS.get(id(parameter))
        if isinstance(values, StandIn):
            if binding is None:
                values.refuse("become the `.data` of a parameter that is not", "Assign a clone(), or use copy_()")
            values = values.detach().clone()
        stock.__set__(parameter, values)
        if binding is not None and binding.memory is not None and (binding.moved or not binding.packed):
            binding.assigned(values)

    @never_compiled
    def resize_(parameter: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if (binding := BINDINGS.get(id(parameter))) is not None and binding.memory is not None:
            binding.check_outline(torch.empty(0, device="meta").resize_(*args, **kwargs).shape)
        return Tensor.resize_(parameter, *args, **kwargs)

    nn.Parameter.data = property(get, assign)  # type: ignore[assignment]
    nn.Parameter.resize_ = resize_  # type: ignore[method-assign, assignment]


@functools.cache
def differentiate_for_parameters() -> None:
    """At stage 3, a weight that `save_for_backward` kept is that of one call. `autograd.grad` needs the leaf."""
    map_autograd_inputs(leaf_behind)


@functools.cache
def average_master_weights() -> None:
    """Under `precision`, `AveragedModel` would mix its fp32 copies with the rounded weights."""
    stock = AveragedModel.update_parameters

    def exact(parameter: Tensor, average: Tensor) -> Tensor:
        binding = BINDINGS.get(id(parameter))
        if binding is None or parameter.dtype == average.dtype:
            return parameter
        values = binding.exact_local(average.device)
        return values if binding.place is None else binding.place.around(values)

    @functools.wraps(stock)
    def update_parameters(self: AveragedModel, model: Any) -> None:
        values = map(exact, model.parameters(), self.module.parameters())
        stock(self, SimpleNamespace(parameters=lambda: values, buffers=model.buffers))  # type: ignore[arg-type]

    AveragedModel.update_parameters = update_parameters  # type: ignore[method-assign]
