"""Loading a pretrained model without holding it.

transformers' own loader runs, so keys, ties and new heads come out as they always do. A tensor that it takes unchanged
is a view of the mapped weights file, and one that it converts or quantises goes to a temporary file. Either way every
rank has the true values, so the model can be run, copied or resized before it is sharded.
"""

import functools
import mmap
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter
from transformers import modeling_utils

from zeroshard import ConfigError, lazy_init
from zeroshard._api.launch import usable_accelerator
from zeroshard._engine.device import trim_heap
from zeroshard._job import current_job
from zeroshard._plan.packed import bitsandbytes_bits, is_packed, is_wrapper, parts_of
from zeroshard.hf._moving import FollowInputs
from zeroshard.hf._spill import Spill

_SPLITTING = ("distributed_config", "tp_plan", "tp_size", "gguf_file")  # arguments
_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential", "disk")  # values of `device_map`
_IN_TURN = "HF_DEACTIVATE_ASYNC_LOAD"


def from_pretrained(auto_class: Any, name_or_path: str | os.PathLike[str], /, **kwargs: Any) -> Any:
    """`auto_class.from_pretrained(name_or_path, **kwargs)`, with the weights left on disk until `shard` reads them."""
    if not hasattr(auto_class, "from_pretrained"):
        raise ConfigError(
            "from_pretrained() takes a model class first, such as transformers.AutoModelForCausalLM, "
            f"not a {type(auto_class).__name__}."
        )
    if name := next((name for name in ("device_map", *_SPLITTING) if kwargs.get(name) is not None), None):
        raise ConfigError(f"{name}= cannot be used: shard() places the weights. Remove it.")
    loaded = load_to_files(functools.partial(auto_class.from_pretrained, name_or_path), kwargs)
    if isinstance(model := _model_in(loaded), nn.Module):
        plain = [parameter for parameter in model.parameters() if not is_packed(parameter)]
        with lazy_init():  # it notes the mapped parameters, so that `shard` takes them to the accelerator by default
            nn.ParameterList(each for each in plain if not each.untyped_storage().resizable())
    return loaded


def loads_to_one_device(kwargs: Mapping[str, Any]) -> bool:
    """As QLoRA scripts ask with `device_map={"": rank}`. Otherwise the loader spreads the model by itself."""
    device_map = kwargs.get("device_map")
    places = set(map(str, device_map.values() if isinstance(device_map, Mapping) else [device_map]))
    return len(places) == 1 and places.isdisjoint(_SPREADING) and all(kwargs.get(name) is None for name in _SPLITTING)


def load_to_files(load: Callable[..., Any], kwargs: Mapping[str, Any], *, off_device: bool = True) -> Any:
    """For bitsandbytes the loader takes each tensor to the accelerator. With `off_device` it does not stay there."""
    quantising = kwargs.get("quantization_config") is not None
    mover = _Mover(off_device, mapped=not quantising)
    with ExitStack() as stack:
        stack.enter_context(_one_tensor_at_a_time())
        stack.enter_context(on_new_parameter(mover.adopt))
        stack.enter_context(_around("caching_allocator_warmup", mover.reserve))
        if quantising:
            stack.enter_context(_around("safe_open", _open_unmapped))
        if usable_accelerator():  # a script may load before it chooses a device, and all ranks would use the first
            own = current_job().local_rank % torch.accelerator.device_count()
            stack.enter_context(torch.accelerator.device_index(torch.accelerator.current_device_index() or own))
        loaded = load(**kwargs)
    if mover.device is not None:
        FollowInputs(_model_in(loaded), mover.device)
    return loaded


def _model_in(loaded: Any) -> Any:
    return loaded[0] if isinstance(loaded, tuple) else loaded


class _Mover:
    """Moves each parameter to a file as soon as the loader has made it."""

    def __init__(self, off_device: bool, *, mapped: bool) -> None:
        """`mapped` tells whether the loader maps the model's files."""
        self.device: torch.device | None = None  # that it has taken parameters from
        self._spill, self._off_device, self._mapped = Spill(), off_device, mapped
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
        if is_packed(parameter):
            trim_heap()  # malloc would keep each tensor's temporaries

    def reserve(self, stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """The loader first takes device memory for the whole model, which may be more than there is."""
        if not (self._bitsandbytes and self._off_device):
            stock(*args, **kwargs)

    def _filed(self, tensor: Tensor) -> Tensor:
        large = self._is_loose(tensor) and tensor.is_contiguous() and tensor.nbytes >= mmap.PAGESIZE
        return self._spill.mapped(tensor.cpu()) if large else tensor.cpu()

    def _is_loose(self, tensor: Tensor) -> bool:
        """Mapped memory is not resizable. Nor is what safetensors reads without mapping."""
        in_file = not tensor.untyped_storage().resizable() if self._mapped else self._spill.holds(tensor)
        return tensor.numel() > 0 and not in_file


def _open_unmapped(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The pages of a mapped file count as the process's until it is closed, though their tensors are long quantised."""
    return stock(*args, **kwargs | ({"backend": "pread"} if "backend" in kwargs else {}))


@contextmanager
def _around(name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Wrap one of the loader's functions. It only saves memory, so a release that lacks it loads all the same."""
    with ExitStack() as stack:
        if stock := getattr(modeling_utils, name, None):
            stack.callback(setattr, modeling_utils, name, stock)
            setattr(modeling_utils, name, functools.partial(around, stock))
        yield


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
