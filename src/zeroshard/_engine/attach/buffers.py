"""The modules' buffers. They stay whole and uncast, and follow rank 0's."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

import torch
from torch import Tensor, nn

from zeroshard._torch_private import local_of, own_buffers

_BUCKET_BYTES = 1 << 25

Broadcast = Callable[[Tensor, str], bool]  # gives a buffer rank 0's bytes, and says whether this is another rank


class Buffers:
    def __init__(self, model: nn.Module, ignored: Collection[nn.Module], device: torch.device) -> None:
        self._tables = [(path, own_buffers(module)) for path, module in model.named_modules() if module not in ignored]
        self._device = device

    def __iter__(self) -> Iterator[Tensor]:
        return iter(self._current().values())

    def move_to_device(self) -> None:
        """A buffer on the meta device gets memory but no values: those come from rank 0, or from a file."""
        moved: dict[int, tuple[Tensor, Tensor]] = {}
        for _, table in self._tables:
            for name, buffer in table.items():
                if buffer is not None and id(buffer) not in moved:
                    new = torch.zeros_like(buffer, device=self._device) if buffer.is_meta else buffer.to(self._device)
                    moved[id(buffer)] = buffer, new
                table[name] = None if buffer is None else moved[id(buffer)][1]

    def signature(self) -> list[int]:
        """For a meeting's note: a number for each buffer's name, shape and dtype."""
        return list(self._current())

    def follow_rank_0(self, signatures: list[list[int]], broadcast: Broadcast) -> None:
        """A buffer whose shape differs among the ranks, such as a cache that grows with the input, is left alone."""
        if not signatures[0]:
            return
        shared = set.intersection(*map(set, {id(signature): signature for signature in signatures}.values()))
        buckets: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)
        sizes: defaultdict[torch.dtype, int] = defaultdict(int)
        for number, buffer in sorted(self._current().items()):
            if number in shared and buffer.numel():
                buckets[buffer.dtype].append(verbatim(buffer))
                sizes[buffer.dtype] += buffer.nbytes
                if sizes[buffer.dtype] >= _BUCKET_BYTES:
                    self._broadcast(buckets.pop(buffer.dtype), broadcast)
                    del sizes[buffer.dtype]
        for bucket in buckets.values():
            self._broadcast(bucket, broadcast)

    def _current(self) -> dict[int, Tensor]:
        return {
            zlib.crc32(f"{path}.{name} {buffer.shape} {buffer.dtype}".encode()): buffer
            for path, table in self._tables
            for name, buffer in table.items()
            if buffer is not None and buffer.layout == torch.strided and local_of(buffer) is buffer
        }

    def _broadcast(self, bucket: list[Tensor], broadcast: Broadcast) -> None:
        flat = torch.cat([buffer.reshape(-1).to(self._device) for buffer in bucket])
        if not broadcast(flat, "the model's buffers"):
            return
        for buffer, values in zip(bucket, flat.split([buffer.numel() for buffer in bucket]), strict=True):
            overwrite(buffer, values.view(buffer.shape))


def verbatim(tensor: Tensor) -> Tensor:
    """A view whose copies keep every bit. Those of booleans would lose the mark of a tensor that has no values yet."""
    return tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor


@torch.inference_mode()  # a buffer may have been made under it
def overwrite(tensor: Tensor, values: Tensor) -> None:
    target = tensor.data  # which leaves a graph that saved it valid
    for dim in range(tensor.dim()):
        if tensor.stride(dim) == 0 and tensor.size(dim) > 1:  # expanded, as transformers' position ids are
            target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
    target.copy_(values)
