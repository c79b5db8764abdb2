"""A model's `state_dict()` with its own tensors as the entries, so that listing it gathers nothing.

Hooks and overrides may do anything to an entry. So they get deferred ones, which have the values of `state_dict()` and
gather them only if they are read.
"""

import inspect
from collections.abc import Hashable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from zeroshard._engine import BINDINGS
from zeroshard._engine.attach.modules import DEFER
from zeroshard._engine.device import plain
from zeroshard._engine.proxy import StandIn
from zeroshard._torch_private import hollow_tensor, tree_map_only, version_of

EXTRA_STATE = "_extra_state"

_OUTLINE = {"shape", "dtype", "device", "layout", "ndim", "itemsize", "nbytes", "requires_grad", "is_cpu", "is_cuda"}
_OUTLINE |= {"is_meta", "is_sparse", "size", "dim", "numel", "element_size", "is_floating_point", "is_complex"}
_CONVERSIONS = {"clone", "contiguous", "cpu", "cuda", "to", "float", "half", "bfloat16"}


def entries_of(module: nn.Module) -> dict[str, Any]:
    """An entry with the values of a parameter or buffer is that object. Any other is as `state_dict()` has it."""
    made: dict[Hashable, Tensor] = {}

    def defer(tensor: Tensor, device: torch.device) -> Tensor:
        return made.setdefault((id(tensor), device), _Deferred.of(tensor, device))

    def resolve(name: str, value: Any) -> Any:
        if isinstance(value, _Deferred) and not value.is_changed:
            return value.origin
        if id(value) in own:
            return value
        if isinstance(value, Tensor) and not name.endswith(EXTRA_STATE) and _memory_of(value) in aliased:
            return aliased[_memory_of(value)]
        return tree_map_only(Tensor, _read, value)

    keywords = inspect.signature(module.state_dict).parameters.values()
    keeps = any(each.name == "keep_vars" or each.kind is each.VAR_KEYWORD for each in keywords)
    token = DEFER.set(defer)
    try:
        state = module.state_dict(keep_vars=True) if keeps else module.state_dict()
    finally:
        DEFER.reset(token)
    own = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    aliased = {_memory_of(tensor): tensor for tensor in own.values()}
    return {name: resolve(name, value) for name, value in state.items()}


def _memory_of(tensor: Tensor) -> Hashable:
    """Equal for a tensor and its `detach()`."""
    if isinstance(tensor, StandIn):
        origin = tensor._zeroshard_source.origin
        return id(origin if isinstance(origin, StandIn) and origin.is_same(tensor) else tensor)
    if type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and tensor.data_ptr():
        return tensor.device, tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
    return id(tensor)


def _read(tensor: Tensor) -> Tensor:
    """A stand-in cannot be read later, inside a meeting. The parts of a quantised parameter stay as they are."""
    if isinstance(tensor, _Deferred):
        return tensor.whole
    return tensor.detach().cpu().clone() if isinstance(tensor, StandIn) and id(tensor) not in BINDINGS else tensor


class _Deferred(Tensor):
    """A copy of a parameter or buffer that is made at its first read."""

    origin: Tensor
    _place: torch.device
    _as_read: tuple[int, int] | None = None  # the copy's version and address

    @classmethod
    def of(cls, origin: Tensor, device: torch.device) -> "_Deferred":
        dtype = BINDINGS[id(origin)].unit.kind.exact if id(origin) in BINDINGS else origin.dtype
        deferred: _Deferred = hollow_tensor(cls, origin.shape, dtype=dtype, device=device)
        deferred.origin, deferred._place = origin, device
        return deferred

    @cached_property
    def whole(self) -> Tensor:
        binding = BINDINGS.get(id(self.origin))
        with torch.inference_mode(False), plain():
            whole = binding.exact_copy(self._place) if binding else self.origin.detach().to(self._place, copy=True)
        self._as_read = version_of(whole), whole.data_ptr()
        return whole

    @property
    def is_changed(self) -> bool:
        return self._as_read is not None and self._as_read != (version_of(self.whole), self.whole.data_ptr())

    def __getattr__(self, name: str) -> Any:
        """The attributes that the user has given the parameter."""
        if name == "origin" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.origin, name)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first, kwargs = getattr(function, "__name__", ""), args[0] if args else None, kwargs or {}
        name = getattr(function.__self__, "__name__", "") if name == "__get__" else name
        if isinstance(first, cls) and name in ("detach", "data"):
            return first
        if isinstance(first, cls) and first._as_read is None:
            if name in _OUTLINE:
                return super().__torch_function__(function, (cls,), args, kwargs)  # type: ignore[no-untyped-call]
            if name in _CONVERSIONS and "memory_format" not in kwargs:
                probe = function(torch.empty(0, dtype=first.dtype, device=first.device), *args[1:], **kwargs)
                if probe.dtype == first.dtype:
                    return cls.of(first.origin, probe.device)
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, _read, (args, kwargs or {}))
        return op(*args, **kwargs)
