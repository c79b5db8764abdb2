"""Loading a pretrained model without holding it.

transformers' own loader runs, so keys, ties and new heads come out as they always do. A tensor that it takes unchanged
is a view of the mapped weights file, and one that it converts or quantises goes to a temporary file. Either way every
rank has the true values, so the model can be run, copied or resized before it is sharded.
"""

import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter

from zeroshard import ConfigError, lazy_init
from zeroshard._plan.packed import bitsandbytes_bits, is_packed, is_wrapper, parts_of
from zeroshard.hf._moving import FollowInputs
from zeroshard.hf._spill import Spill

_PLACEMENTS = ("device_map", "distributed_config", "tp_plan", "tp_size", "gguf_file")
_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


def from_pretrained(auto_class: Any, name_or_path: str | os.PathLike[str], /, **kwargs: Any) -> Any:
    """`auto_class.from_pretrained(name_or_path, **kwargs)`, with the weights left on disk until `shard` reads them."""
    if not hasattr(auto_class, "from_pretrained"):
        raise ConfigError(
            "from_pretrained() takes a model class first, such as transformers.AutoModelForCausalLM, "
            f"not a {type(auto_class).__name__}."
        )
    if name := placement_in(kwargs):
        raise ConfigError(f"{name}= cannot be used: shard() places the weights. Remove it.")
    loaded = load_to_files(lambda: auto_class.from_pretrained(name_or_path, **kwargs))
    if isinstance(model := _model_in(loaded), nn.Module):
        plain = [parameter for parameter in model.parameters() if not is_packed(parameter)]
        with lazy_init():  # it notes the mapped parameters, so that `shard` takes them to the accelerator by default
            nn.ParameterList(each for each in plain if not each.untyped_storage().resizable())
    return loaded


def placement_in(kwargs: Mapping[str, Any]) -> str | None:
    """The first argument with which the loader would place the weights itself."""
    return next((name for name in _PLACEMENTS if kwargs.get(name) is not None), None)


def load_to_files(load: Callable[[], Any], *, off_device: bool = True) -> Any:
    """For bitsandbytes the loader takes each tensor to the accelerator. With `off_device` it does not stay there."""
    mover = _Mover(off_device)
    with _one_tensor_at_a_time(), on_new_parameter(mover.adopt):
        loaded = load()
    if mover.device is not None:
        for buffer in (model := _model_in(loaded)).buffers():
            buffer.data = buffer.data.cpu()
        FollowInputs(model, mover.device)
    return loaded


def _model_in(loaded: Any) -> Any:
    return loaded[0] if isinstance(loaded, tuple) else loaded


class _Mover:
    """Moves each parameter to a file as soon as the loader has made it."""

    def __init__(self, off_device: bool) -> None:
        self.device: torch.device | None = None  # that it has taken parameters from
        self._spill, self._off_device = Spill(), off_device
        self._bitsandbytes = False

    def adopt(self, module: nn.Module, name: str, parameter: nn.Parameter) -> None:
        self._bitsandbytes |= bitsandbytes_bits(parameter) is not None  # its layers are made before any is loaded
        if parameter.is_meta or not (type(parameter) is nn.Parameter or is_packed(parameter)):
            return
        if not parameter.is_cpu:
            if not (self._bitsandbytes and self._off_device):
                return
            self.device = parameter.device
        for part in parts_of(parameter, None) if is_packed(parameter) else ():
            setattr(part.owner, part.attribute, self._filed(part.parameter.data))
        if not is_wrapper(parameter) and self._is_loose(parameter):
            parameter.data = self._spill.mapped(parameter.data.cpu())
            if vars(parameter).get("CB") is not None:  # bitsandbytes' second name for 8-bit values
                vars(parameter)["CB"] = parameter.data

    def _filed(self, tensor: Tensor) -> Tensor:
        large = self._is_loose(tensor) and tensor.is_contiguous() and tensor.nbytes >= mmap.PAGESIZE
        return self._spill.mapped(tensor.cpu()) if large else tensor.cpu()

    @staticmethod
    def _is_loose(tensor: Tensor) -> bool:
        return tensor.numel() > 0 and tensor.untyped_storage().resizable()  # mapped memory is not resizable


@contextmanager
def _one_tensor_at_a_time() -> Iterator[None]:
    """Otherwise the loader's threads convert the whole model ahead of it."""
    before = os.environ.get(_IN_TURN)
    os.environ[_IN_TURN] = "1"
    try:
        yield
    finally:
        if before is None:
            del os.environ[_IN_TURN]
        else:
            os.environ[_IN_TURN] = before
