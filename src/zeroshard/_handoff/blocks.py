"""Taking memory from under tensor objects, and giving them other memory with the same bytes.

The objects stay, so nothing that refers to one has to be told. No storage is freed under a tensor either: memory that
something else still uses, such as a view of the user's, stays where it is and is used again on waking.
"""

import functools
import weakref
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from zeroshard._engine.device import Device, Tier
from zeroshard._handoff.asleep import awaken, put_to_sleep
from zeroshard._torch_private import is_aliased, storage_number


class _Occupant:
    """One tensor object, and where it lies in its block."""

    def __init__(self, tensor: Tensor, block: Tensor) -> None:
        storage = tensor.untyped_storage()
        start = storage.data_ptr() - block.data_ptr()
        self.span = start, start + storage.nbytes()  # of its storage, which may have been carved from the block's
        self.number, self.storage = storage_number(tensor), weakref.ref(storage)
        self._tensor, self._class = tensor, type(tensor)
        self._outline = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._original: Tensor | None = None

    def leave(self, *, emptied: bool) -> None:
        self._original = put_to_sleep(self._tensor)
        if emptied:
            with torch.inference_mode(self._original.is_inference()):
                self._original.data = self._original.new_empty(0)

    def return_to(self, storage: torch.UntypedStorage) -> None:
        assert self._original is not None
        with torch.inference_mode(self._original.is_inference()):
            self._original.data = self._original.new_empty(0).set_(storage, *self._outline)
        awaken(self._tensor, self._class)


class Block:
    """One allocation on the device, with the tensors that lie in it."""

    def __init__(self, first: Tensor, device: Device) -> None:
        self.memory: Tensor | None = _bytes_of(first.untyped_storage())  # None while it is away
        self.address, self.nbytes = self.memory.data_ptr(), self.memory.nbytes
        self.own = slice(0, self.nbytes)  # what this rank answers for
        self.allocate: Callable[[], Tensor | None] = functools.partial(device.allocate, self.nbytes, torch.uint8)
        self._number = storage_number(first)
        self._occupants: dict[int, _Occupant] = {}
        self._copy: tuple[Tensor, Tier] | None = None

    def holds(self, storage: torch.UntypedStorage) -> bool:
        return self.address <= storage.data_ptr() <= self.address + self.nbytes - storage.nbytes()

    def admit(self, tensor: Tensor) -> None:
        assert self.memory is not None
        self._occupants[id(tensor)] = _Occupant(tensor, self.memory)

    def vacate(self, needed: set[int]) -> None:
        """`needed` has the ids of the tensors whose values autograd still refers to."""
        for key, occupant in self._occupants.items():
            occupant.leave(emptied=key not in needed)

    @property
    def in_use(self) -> bool:
        """After `vacate`: whether anything else lies over the memory."""
        return self.memory is not None and is_aliased(self.memory)

    def copy_to(self, tier: Tier) -> None:
        assert self.memory is not None
        copy = tier.allocate(self.own.stop - self.own.start, torch.uint8)
        with tier.using(copy, write=True):
            copy.copy_(self.memory[self.own], non_blocking=not tier.paged)
        self._copy = copy, tier

    def fetch(self) -> Tensor:
        """New memory, with the copy on its way into it."""
        memory = self.allocate()
        assert self._copy is not None and memory is not None
        (copy, tier), memory = self._copy, memory.view(torch.uint8)
        with tier.using(copy, write=False):
            memory[self.own].copy_(copy, non_blocking=not tier.paged)
        return memory

    def reoccupy(self, fetched: Tensor | None = None) -> None:
        """Tensors that had one storage have one again. In memory that has stayed, it is the one that they had."""
        memory = self.memory if fetched is None else fetched
        assert memory is not None
        storages = {self._number: memory.untyped_storage()}
        for occupant in self._occupants.values():
            if occupant.number not in storages:
                old = occupant.storage() if fetched is None else None
                storages[occupant.number] = storages[self._number][slice(*occupant.span)] if old is None else old
            occupant.return_to(storages[occupant.number])


def blocks_of(tensors: Iterable[Tensor], device: Device) -> list[Block]:
    """The tensors must have memory on the device. A buffer must come before what was carved from all of it."""

    def place(tensor: Tensor) -> tuple[int, int]:
        return tensor.untyped_storage().data_ptr(), -tensor.untyped_storage().nbytes()

    blocks: list[Block] = []
    for tensor in sorted(tensors, key=place):
        if not (blocks and blocks[-1].holds(tensor.untyped_storage())):
            blocks.append(Block(tensor, device))
        blocks[-1].admit(tensor)
    return blocks


def _bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
