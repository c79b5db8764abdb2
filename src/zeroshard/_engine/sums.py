"""A running sum of reductions."""

from typing import TYPE_CHECKING

from torch import Tensor

from zeroshard._storage import Place
from zeroshard._transport import Deliver, sum_into

if TYPE_CHECKING:
    from zeroshard._engine.unit import Member


class Sum:
    """It is laid out like the shard. Clearing a member only marks it: its owner may still be read from."""

    def __init__(self, members: "list[Member]", tensor: Tensor, place: Place) -> None:
        self.tensor = tensor
        self.place = place
        self.stale = set(range(len(members)))  # members that count as zero, whatever their memory holds
        self.vacant = False
        self._members = members

    @property
    def empty(self) -> bool:
        return len(self.stale) == len(self._members)

    def receiver(self) -> Deliver:
        """What adds the next reduction. Receivers must be called in the order in which they were made."""
        self._occupy()
        add, stale, self.stale = not self.empty, self.stale, set()

        def deliver(parts: list[Tensor]) -> None:
            with self.place.using(self.tensor, write=True):
                self._zero(stale if add else set())
                sum_into(self.tensor, parts, add=add)

        return deliver

    def values(self) -> Tensor:
        """The tensor, with real zeros. Only inside a meeting."""
        if self.stale:
            self._occupy()
            with self.place.using(self.tensor, write=True):
                self.tensor.zero_() if self.empty else self._zero(self.stale)
            self.stale = set()
        return self.tensor

    def vacate(self) -> None:
        """Give up the memory until the next use, which its views outlive. No rank may still be reading it."""
        if self.empty and (storage := self.tensor.untyped_storage()).resizable():
            self.vacant = True
            storage.resize_(0)

    def _occupy(self) -> None:
        if self.vacant:
            self.tensor.untyped_storage().resize_(self.tensor.nbytes)
            self.vacant = False

    def _zero(self, indices: set[int]) -> None:
        for index in indices:
            self._members[index].in_shard(self.tensor).zero_()
