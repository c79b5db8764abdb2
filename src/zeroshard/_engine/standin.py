"""The tensor that stands for a sharded parameter or gradient: the full shape, and no storage."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from zeroshard._engine import operations
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import allow_foreach, count_as_parameter, hollow_tensor, no_torch_function, swap_contents

if TYPE_CHECKING:
    from zeroshard._engine.unit import Member

_SOURCE = "_zeroshard_source"
_DERIVED: "WeakValueDictionary[int, StandIn]" = WeakValueDictionary()  # the living views and aliases, by id


@dataclass(frozen=True)
class Source:
    """What a stand-in stands for."""

    member: "Member"
    what: Literal["parameter", "gradient"]
    views: tuple[Callable[[Tensor], Tensor], ...] = ()  # to be applied to the whole tensor, in turn
    origin: "StandIn | None" = None  # the stand-in that this one is a view or alias of
    lease: object = None  # keeps the shards for as long as a view of them lives

    @property
    def dtype(self) -> torch.dtype:
        kind = self.member.unit.kind
        return kind.compute if self.what == "parameter" else kind.exact

    def outline(self) -> Tensor:
        """The stand-in's shape, strides and dtype, on the meta device."""
        return self.view(torch.empty(self.member.shape, dtype=self.dtype, device="meta"))

    def view(self, whole: Tensor) -> Tensor:
        for view in self.views:
            whole = view(whole)
        return whole

    @property
    def label(self) -> str:
        return self.member.name + (".grad" if self.what == "gradient" else "")


class _NoMemoryError(UnsupportedError, NotImplementedError):
    """Libraries such as PEFT find out whether a tensor subclass has memory by catching NotImplementedError."""


class StandIn(Tensor):
    """Operations reach `operations.dispatch`. The methods here are those that would bypass it for raw memory."""

    _zeroshard_source: Source
    __torch_function__ = no_torch_function

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return operations.dispatch(op, args, kwargs or {})

    @classmethod
    def for_parameter(cls, member: "Member") -> "StandIn":
        return cls.make(source := Source(member, "parameter"), source.outline())

    @classmethod
    def make(cls, source: Source, outline: Tensor) -> "StandIn":
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return cls.make(source, outline)
        stand_in: StandIn = hollow_tensor(cls, outline, source.member.unit.engine.device)
        stand_in._zeroshard_source = source
        return stand_in

    @staticmethod
    def trade_sources(parameter: Tensor, other: Tensor) -> None:
        """After their contents were swapped. An ordinary parameter must carry nothing of ours into a pickle."""
        sources = vars(parameter).pop(_SOURCE, None), vars(other).pop(_SOURCE, None)
        for tensor, source in zip((other, parameter), sources, strict=True):
            if source is not None:
                vars(tensor)[_SOURCE] = source
        if isinstance(parameter, StandIn):
            count_as_parameter(parameter)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def derive(self, outline: Tensor, view: Callable[[Tensor], Tensor] | None) -> "StandIn":
        """A stand-in for a view of this one, so that a write through it is not lost."""
        source = self._zeroshard_source
        lease = source.member.unit.engine.lease
        views = source.views if view is None else (*source.views, view)
        origin = self if source.origin is None else source.origin
        derived = self.make(replace(source, views=views, origin=origin, lease=lease and lease()), outline)
        _DERIVED[id(derived)] = derived
        return derived

    def is_same(self, other: object) -> bool:
        """Whether `other` is this stand-in, or its `.data` or `detach()`."""
        source = other._zeroshard_source if isinstance(other, StandIn) else None
        return other is self or (source is not None and source.origin is self and not source.views)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def whole(self) -> Tensor:
        """An ordinary tensor with these values. It may share memory with the engine, so it is only for reading."""
        return operations.read(self)

    @property
    def data(self) -> Tensor:
        alias: Tensor = self.derive(self, None)  # unlike detach(), it has a version counter of its own
        return alias

    @data.setter
    def data(self, values: Tensor) -> None:
        source = self._zeroshard_source
        if self.is_same(values):
            return
        if source.origin is not None:
            self.refuse("have a view of it pointed at other values", "Use copy_() on the view")
        dtypes = (self.dtype, source.member.unit.kind.exact)
        if (values.shape, values.device) != (self.shape, self.device) or values.dtype not in dtypes:
            self.refuse("be given another shape, dtype or device", "Change it before shard()")
        self._part_from_aliases()
        self.data.copy_(values.detach())

    def _part_from_aliases(self) -> None:
        """After `old = p.data; p.data = new`, `old` keeps its values. So it becomes an ordinary tensor."""
        aliases = [alias for alias in _DERIVED.values() if alias._zeroshard_source.origin is self]
        old = None
        for alias in (alias for alias in aliases if not alias.requires_grad):
            old = self.whole().clone() if old is None else old
            del _DERIVED[id(alias)]
            swap_contents(alias, ordinary := alias._zeroshard_source.view(old).detach())
            self.trade_sources(alias, ordinary)

    def refuse(self, action: str, remedy: str, error: type[UnsupportedError] = UnsupportedError) -> NoReturn:
        raise error(f"{self._zeroshard_source.label} is sharded, so it cannot {action}. {remedy}.")

    def _refuse_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        remedy = "Use a clone(), or work inside `with zeroshard.gathered(module):`"
        self.refuse("give out its memory", remedy, _NoMemoryError)

    data_ptr = share_memory_ = __dlpack__ = apply_ = map_ = map2_ = _refuse_memory

    def _copy(self) -> Tensor:
        copy: Tensor = self.whole().clone()
        if isinstance(self, nn.Parameter):
            parameter = nn.Parameter(copy, self.requires_grad)
            vars(parameter).update({k: v for k, v in vars(self).items() if k not in (_SOURCE, "_is_param")})
            return parameter
        return copy.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return repr(self._copy())

    def __format__(self, spec: str) -> str:
        return format(self._copy(), spec)

    def __float__(self) -> float:  # `torch.tensor([p, q])` calls it with dispatch to Python turned off
        return float(self.whole())

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._copy().numpy(force=force)
        array.flags.writeable = False  # a write to it would be lost
        return array


allow_foreach(StandIn)
