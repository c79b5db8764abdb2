"""Views of parameters that the user took before `shard`, such as a `state_dict()`. They follow the parameter still."""

import gc
import weakref
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from zeroshard._engine.attach.bindings import BINDINGS
from zeroshard._engine.attach.copies import ASSIGNED
from zeroshard._engine.device import plain
from zeroshard._engine.proxy import turn_into
from zeroshard._errors import UnsupportedError
from zeroshard._plan import Ignored
from zeroshard._plan.packed import is_packed
from zeroshard._torch_private import is_aliased, local_of


@dataclass
class EarlyView:
    tensor: Tensor
    parameter: nn.Parameter
    offset: int | None  # in the parameter, if it can be made a view of that

    def follow(self) -> None:
        """Once the parameter is sharded. One that `precision` has converted parts from its views, as in `to()`."""
        tensor, parameter, binding = self.tensor, self.parameter, BINDINGS[id(self.parameter)]
        if self.offset is None or tensor.dtype != parameter.dtype:
            return binding.copies.watch(binding.member.name, ASSIGNED, tensor)
        with plain(), torch.set_grad_enabled(tensor.requires_grad):
            view = parameter.as_strided(tensor.shape, tensor.stride(), self.offset)
            view = view if tensor.requires_grad else view.detach()
        if not (memory := tensor.untyped_storage()).resizable():  # an array of numpy's may rely on it for this memory
            weakref.finalize(tensor, lambda: memory).atexit = False
        turn_into(tensor, view)


def early_views(model: nn.Module, ignored: Ignored, device: torch.device) -> list[EarlyView]:
    """A parameter that moves to another device parts from its views, as in `to()`."""
    shared = defaultdict(list)
    for name, parameter in model.named_parameters():
        ours = local_of(parameter) is parameter and not is_packed(parameter) and id(parameter) not in ignored.parameters
        if ours and parameter.device == device and parameter.numel() and is_aliased(parameter):
            shared[parameter.untyped_storage()].append((name, parameter))
    views, own, buffers = [], set(map(id, model.parameters())), set(map(id, model.buffers()))
    for tensor in _all_tensors() if shared else ():
        for name, parameter in shared.get(tensor.untyped_storage(), ()) if id(tensor) not in own else ():
            (start, stop), (first, last) = span_of(tensor), span_of(parameter)
            if start < last and first < stop:
                independent = id(tensor) in buffers or isinstance(tensor, nn.Parameter)
                if independent and parameter.requires_grad:
                    raise UnsupportedError(
                        f"{name} shares its memory with a buffer, or with a parameter outside the model, and sharding "
                        "would part them. Give that one a clone()."
                    )
                inside = first <= start and stop <= last and parameter.is_contiguous()
                fits = inside and not independent and not (tensor.requires_grad and tensor.is_leaf)
                views.append(EarlyView(tensor, parameter, (start - first) // tensor.itemsize if fits else None))
    return views


def span_of(tensor: Tensor) -> tuple[int, int]:
    """The addresses of its first byte, and of the one after its last."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + (reach + 1) * tensor.itemsize


def _all_tensors() -> Iterator[Tensor]:
    """PyTorch counts the tensors over a storage, but does not list them."""
    gc.collect()
    for each in gc.get_objects():
        if type(each) in (Tensor, nn.Parameter) and each.layout == torch.strided and not each.is_nested:
            try:
                each.untyped_storage()
            except NotImplementedError:  # one that `vmap` has wrapped
                continue
            if each.numel() and not (each.is_conj() or each.is_neg()):
                yield each
