"""DTensor parameters. The user's DTensor stays the parameter, and its local tensor is what is sharded."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

from zeroshard._engine.attach.bindings import BINDINGS, Binding
from zeroshard._engine.device import HOST
from zeroshard._engine.proxy import Split, SplitStandIn, StandIn
from zeroshard._engine.state import PARAMETER, Residence
from zeroshard._torch_private import NoDTensor, local_of, never_compiled, swap_dtensors


class SplitBinding(Binding):
    place: Split
    piece_class = NoDTensor

    def __init__(self, place: Split, *args: Any) -> None:
        super().__init__(*args)
        self.place, self.shape = place, place.shape
        _watch_dtensors()

    def as_its_unit_rests(self) -> Tensor:
        if self.unit.residence is Residence.WHOLE:
            return self.place.around(self.member.carved_from(self.unit.whole))
        return self.place.around(StandIn.make(self.source(PARAMETER, self.unit.kind.compute)))

    def _turn_into(self, contents: Tensor) -> None:
        swap_dtensors(self.parameter, contents)
        self.local = local_of(self.parameter)
        self._aliases.clear()
        self._aliases.append(self.local)  # `to_local()` gives it out

    def _is_shown(self, stand_in: Tensor) -> bool:
        return self.shown is not None and stand_in is local_of(self.shown)

    def show(self) -> None:
        self.leaf.grad = self.shown = SplitStandIn.make(StandIn.make(self._gradient), self.place)

    def digest(self) -> int:
        """Ranks with other experts get one number, which covers them all."""
        number = super().digest()
        for dim in sorted(self.place.inside.intersection(self.place.partners)):
            numbers = torch.tensor(number, device=self.store.device.where)
            dist.all_reduce(numbers, group=self.place.partners[dim].group)
            number = int(numbers)
        return number

    def exact_copy(self, device: torch.device = HOST) -> Tensor:
        """All its partners must ask."""
        return self.place.whole(self.exact_local(self.store.device.where), self.member.name).to(device)


@functools.cache
def _watch_dtensors() -> None:
    """A write through a DTensor's `.data` would move no version counter, and an assignment would be lost.

    It would also keep the storage offset of its first local tensor, where torch.compile needs the gathered one's.
    """
    stock: Any = Tensor.data

    def either(ours: Callable[..., Any], theirs: Callable[..., Any]) -> Callable[..., Any]:
        @never_compiled
        def call(tensor: Tensor, *values: Tensor) -> Any:
            return (ours if id(tensor) in BINDINGS else theirs)(tensor, *values)

        return call

    def assign(parameter: Tensor, values: Tensor) -> None:
        parameter.detach().copy_(values.detach())

    def offset(parameter: Tensor) -> int:
        return int(local_of(parameter).storage_offset())

    DTensor.storage_offset = either(offset, Tensor.storage_offset)  # type: ignore[method-assign]
    DTensor.data = property(either(Tensor.detach, stock.__get__), either(assign, stock.__set__))  # type: ignore[assignment]
