"""The tensor that stands for a sharded parameter or gradient: the full shape, and no storage."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import torch
from torch import Tensor, nn

from zeroshard._engine import operations
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import allow_foreach, count_as_parameter, hollow_tensor, no_torch_function

if TYPE_CHECKING:
    from zeroshard._engine.unit import Member

_SOURCE = "_zeroshard_source"


@dataclass(frozen=True)
class Source:
    """What a stand-in stands for."""

    member: "Member"
    what: Literal["parameter", "gradient"]
    views: tuple[Callable[[Tensor], Tensor], ...] = ()  # to be applied to the whole tensor, in turn
    origin: "StandIn | None" = None  # the stand-in that this one is a view or alias of
    lease: object = None

    @property
    def label(self) -> str:
        return self.member.name + (".grad" if self.what == "gradient" else "")


class StandIn(Tensor):
    """Operations reach `operations.dispatch`. The methods here are those that would bypass it for raw memory."""

    _zeroshard_source: Source
    __torch_function__ = no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return operations.dispatch(op, args, kwargs or {})

    @classmethod
    def for_parameter(cls, member: "Member") -> "StandIn":
        return cls._make(Source(member, "parameter"), _outline(member, member.unit.kind.compute))

    @classmethod
    def for_gradient(cls, member: "Member") -> "StandIn":
        return cls._make(Source(member, "gradient"), _outline(member, member.unit.kind.exact))

    @classmethod
    def _make(cls, source: Source, outline: Tensor) -> "StandIn":
        with torch.inference_mode(False):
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

    def derive(self, outline: Tensor, view: Callable[[Tensor], Tensor] | None) -> "StandIn":
        """A stand-in for a view of this one, so that a write through it is not lost."""
        source = self._zeroshard_source
        lease = source.member.unit.engine.lease
        views = source.views if view is None else (*source.views, view)
        origin = self if source.origin is None else source.origin
        return self._make(replace(source, views=views, origin=origin, lease=lease and lease()), outline)

    def whole(self) -> Tensor:
        """An ordinary tensor with these values. It may share memory with the engine, so it is only for reading."""
        return operations.read(self)

    @property
    def data(self) -> Tensor:
        return self.derive(self, None)  # unlike detach(), it has a version counter of its own

    @data.setter
    def data(self, values: Tensor) -> None:
        if values is self:
            return
        if (values.shape, values.device) != (self.shape, self.device) or values.dtype not in (
            self.dtype,
            self._zeroshard_source.member.unit.kind.exact,
        ):
            self.refuse("be given another shape, dtype or device", "Change it before shard()")
        self.data.copy_(values.detach())

    def refuse(self, action: str, remedy: str) -> NoReturn:
        raise UnsupportedError(f"{self._zeroshard_source.label} is sharded, so it cannot {action}. {remedy}.")

    def _refuse_memory(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.refuse("give out its memory", "Use a clone(), or work inside `with zeroshard.gathered(module):`")

    data_ptr = share_memory_ = __dlpack__ = apply_ = map_ = map2_ = _refuse_memory  # type: ignore[assignment]

    def _copy(self) -> Tensor:
        copy = self.whole().clone()
        if isinstance(self, nn.Parameter):
            parameter = nn.Parameter(copy, self.requires_grad)
            vars(parameter).update({k: v for k, v in vars(self).items() if k not in (_SOURCE, "_is_param")})
            return parameter
        return copy.requires_grad_(self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self._copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._copy().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __repr__(self, *, tensor_contents: Any = None) -> str:
        return repr(self._copy())

    def __format__(self, spec: str) -> str:
        return format(self._copy(), spec)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        array = self._copy().numpy(force=force)
        array.flags.writeable = False  # a write to it would be lost
        return array


def _outline(member: "Member", dtype: torch.dtype) -> Tensor:
    return torch.empty(member.shape, dtype=dtype, device="meta")


allow_foreach(StandIn)
