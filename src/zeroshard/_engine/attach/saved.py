"""Keeping autograd from saving gathered weights, or autocast's copies of them. Backward gathers them again."""

import bisect
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.overrides import TorchFunctionMode

from zeroshard._engine.device import plain
from zeroshard._engine.proxy import StandIn
from zeroshard._engine.runtime import Store
from zeroshard._engine.state import Member, Unit
from zeroshard._errors import UnsupportedError
from zeroshard._plan.packed import is_wrapper
from zeroshard._torch_private import (
    PARAMETER_MARK,
    DispatchMode,
    dtensor_around,
    local_of,
    never_compiled,
    saved_tensor_hooks,
    saved_tensor_hooks_allowed,
    spec_of,
    storage_number,
    version_of,
)

_OVERWRITTEN = "one of the variables needed for gradient computation has been modified by an inplace operation: "


@dataclass(slots=True)
class _Gathered:
    store: Store
    unit: Unit


@dataclass(slots=True)
class _Cast:
    of: "_Weight"
    options: dict[str, Any]
    version: int


@dataclass(slots=True)
class _Weight:
    """What autograd keeps in place of a view of a gathered unit, or of a cast of one: enough to make it again."""

    base: _Gathered | _Cast
    outline: tuple[Any, ...]
    member: Member
    version: int

    def values(self) -> Tensor:
        if version_of(self.member.counter) != self.version:
            raise RuntimeError(f"{_OVERWRITTEN}{self.member.name} was changed between forward and backward")
        if isinstance(self.base, _Gathered):
            self.base.store.lifetime.check(self.member)
            return self.base.store.unsharder.parameters(self.base.unit).as_strided(*self.outline)
        weight = self.base.of.values()
        with plain():
            return torch.ops.aten._to_copy.default(weight, **self.base.options).as_strided(*self.outline)  # type: ignore[no-any-return]


@dataclass(slots=True)
class _SplitWeight:
    local: _Weight
    spec: Any

    def values(self) -> Tensor:
        return dtensor_around(DTensor, self.local.values(), self.spec)


_BASES: dict[int | None, _Gathered | _Cast] = {}  # by the number of a storage, while that lives


def register(flat: Tensor, store: Store, unit: Unit) -> None:
    _note(flat, _Gathered(store, unit))


def _note(tensor: Tensor, base: _Gathered | _Cast) -> None:
    if (number := storage_number(tensor)) not in _BASES:
        weakref.finalize(tensor.untyped_storage(), _BASES.pop, number).atexit = False
    _BASES[number] = base


def without_weights(unit: Unit | None, device: torch.device) -> AbstractContextManager[None]:
    """A context for a `forward` that has gathered this unit, if any."""
    wanted = unit is not None and torch.is_grad_enabled() and saved_tensor_hooks_allowed()
    return _hooked(unit, device) if unit is not None and wanted else nullcontext()


@contextmanager
def _hooked(unit: Unit, device: torch.device) -> Iterator[None]:
    outer = saved_tensor_hooks()
    try:
        with ExitStack() as stack:
            if outer is None or not isinstance(getattr(outer[0], "__self__", None), _Hooks):
                hooks = _Hooks(outer)
                stack.enter_context(torch.autograd.graph.saved_tensors_hooks(hooks.pack, hooks.unpack))
            if torch.is_autocast_enabled(device.type):
                stack.enter_context(_WatchWeights())
            yield
    except RuntimeError as error:
        if "support saved tensor hooks" not in str(error):
            raise
        raise UnsupportedError(
            f"torch.func cannot differentiate inside the forward() that gathers {unit.description}, since stage 3 lets "
            "go of them before backward. Set reshard_after_forward=False, or use torch.autograd.grad."
        ) from error


@dataclass(slots=True)
class _Hooks:
    """Only the innermost hooks run, so ours pass all but weights on to those that were in force, as checkpointing's."""

    outer: tuple[Any, Any] | None

    @never_compiled
    def pack(self, tensor: Tensor) -> Any:
        if (weight := _weight(tensor)) is not None:
            return weight
        if type(tensor) is DTensor and (weight := _weight(local_of(tensor))) is not None:
            return _SplitWeight(weight, spec_of(tensor))
        if self.outer is None or isinstance(tensor, StandIn) or is_wrapper(tensor):
            return tensor.detach(), version_of(tensor)
        return self.outer[0](tensor), None

    @never_compiled
    def unpack(self, saved: Any) -> Any:
        if type(saved) is not tuple:
            return saved.values()
        tensor, version = saved
        if version is None and self.outer is not None:
            return self.outer[1](tensor)
        if version_of(tensor) != version:  # hooks turn off autograd's own check
            found = f"a tensor of shape {list(tensor.shape)} is at version {version_of(tensor)}; expected {version}"
            raise RuntimeError(_OVERWRITTEN + found)
        return tensor


def _weight(tensor: Tensor) -> _Weight | None:
    if (base := _BASES.get(storage_number(tensor))) is None:
        return None
    if not (type(tensor) is Tensor or hasattr(tensor, PARAMETER_MARK)) or tensor.is_conj() or tensor.is_neg():
        return None
    outline = tensor.shape, tensor.stride(), (offset := tensor.storage_offset())
    if isinstance(base, _Cast):
        same = version_of(tensor) == base.version and tensor.dtype == base.options["dtype"]
        return _Weight(base, outline, base.of.member, base.of.version) if same else None
    member = base.unit.members[bisect.bisect_right(base.unit.offsets, offset) - 1]
    same = tensor.dtype == base.unit.kind.compute
    return _Weight(base, outline, member, version_of(member.counter)) if same else None


class _WatchWeights(TorchFunctionMode):
    """Autocast's copies show only to a dispatch mode. That is slow, so it is entered only for calls on weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() or not _takes_weight(func, args, kwargs):
            return func(*args, **kwargs)
        with _NoteCasts():
            return func(*args, **kwargs)


@never_compiled
def _takes_weight(func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    given = (
        each for value in (*args, *kwargs.values()) for each in (value if type(value) in (list, tuple) else [value])
    )
    return getattr(func, "__name__", "") != "__get__" and any(
        isinstance(_BASES.get(storage_number(local_of(each))), _Gathered) for each in given if isinstance(each, Tensor)
    )


class _NoteCasts(DispatchMode):  # type: ignore[misc]
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        cast = local_of(result)
        if op is torch.ops.aten._to_copy.default and type(cast) is Tensor and (weight := _weight(local_of(args[0]))):
            _note(cast, _Cast(weight, {**kwargs, "dtype": cast.dtype}, version_of(cast)))
        return result
