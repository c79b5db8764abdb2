"""Whether a block's second run saves for backward what its first run did. If not, the gradients would be wrong."""

import functools
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from zeroshard._budget.activations import activations_in
from zeroshard._engine.device import Device, Work, plain
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import after_backward, arrived, base_of, in_backward, local_of

_SUMS = 47  # for each tensor. A prime, so that each sum takes from all rows and all columns
# Kernels that add in no fixed order may differ by so many roundings, and a GPU may multiply in TF32.
_ROUNDINGS, _LEAST_ON_HOST, _LEAST_ON_DEVICE = 4, 1e-4, 1e-3

REMEDY = "Pass activation_checkpointing=False to shard(), and no recomputed_blocks, so that each block runs once."


class Fingerprint:
    """Of one run: the shapes of the tensors that it saves, and a few sums of each, which take one pass over it."""

    def __init__(self) -> None:
        self.outlines: list[tuple[object, torch.dtype]] = []
        self._sums: defaultdict[torch.device, list[Tensor]] = defaultdict(list)

    def add(self, tensor: Tensor) -> None:
        self.outlines.append((None if tensor.is_nested else tensor.shape, tensor.dtype))
        with plain():
            for values in _values_in(tensor):
                self._sums[values.device].append(_sums_of(values))

    def joined(self) -> dict[torch.device, Tensor]:
        """A row for each tensor. One block of memory is also less to keep than many."""
        with plain():
            for rows in self._sums.values():
                rows[:] = [torch.cat(rows)]
        return {device: rows[0] for device, rows in self._sums.items()}


class Comparison:
    """Of a second run with the first. Values are judged when backward ends, so that the host waits only then."""

    def __init__(self, first: Fingerprint, name: str, device: Device) -> None:
        self._first, self._second, self._name, self._device = first, Fingerprint(), name, device

    def add(self, tensor: Tensor) -> None:
        """PyTorch ends the run as soon as it has saved as many tensors as the first."""
        wanted, found = self._first.outlines, self._second.outlines
        if len(found) < len(wanted):
            self._second.add(tensor)
            if found[-1] != wanted[len(found) - 1]:
                raise _differs(self._name)
            if len(found) == len(wanted):
                self._compare()

    def require_all(self) -> None:
        if len(self._second.outlines) < len(self._first.outlines):
            raise _differs(self._name)

    def _compare(self) -> None:
        first, second = self._first.joined(), self._second.joined()
        dtypes = {dtype for _, dtype in self._first.outlines if dtype.is_floating_point and dtype.itemsize > 1}
        least = _LEAST_ON_HOST if self._device.is_host else _LEAST_ON_DEVICE
        tolerance = max([least, *(_ROUNDINGS * torch.finfo(dtype).eps for dtype in dtypes)])
        for where in first.keys() | second.keys():
            if where not in first or where not in second or first[where].shape != second[where].shape:
                raise _differs(self._name)
            with plain():
                old, new = first[where].nan_to_num(), second[where].nan_to_num()
                differs = ((new - old).abs().amax(1) > tolerance * old.abs().amax(1)).any()
            judge = functools.partial(_judge, differs, self._device.mark(), self._device, self._name)
            after_backward(judge) if in_backward() else judge()


def _judge(differs: Tensor, computed: Work, device: Device, name: str) -> None:
    with plain():
        if device.to_host(differs, computed).item():
            raise _differs(name)


def _differs(name: str) -> UnsupportedError:
    return UnsupportedError(
        f"{name} was recomputed in backward to save memory, and did not compute what it had in forward, so the "
        f"gradients are wrong. Something that it reads has changed meanwhile, such as a global. {REMEDY}"
    )


def _values_in(tensor: Tensor) -> Iterator[Tensor]:
    """Without the weights, and without kernels' workspaces and seeds, which are partly uninitialised."""
    if isinstance(base_of(tensor), nn.Parameter):
        return
    tensor = arrived(local_of(tensor))
    if type(tensor) is Tensor and tensor.is_floating_point() and not tensor.dim():
        tensor = tensor[None]
    for each in activations_in(tensor, tensor.device):
        if each.dtype == torch.bool or (each.itemsize > 1 and each.dtype.is_signed):
            yield torch.view_as_real(each) if each.is_complex() else each


def _sums_of(tensor: Tensor) -> Tensor:
    """In the order of its memory, and of an expanded dimension only one slice, so that there is seldom a copy."""
    layout = sorted((each for each in zip(tensor.stride(), tensor.shape, strict=True) if each[0]), reverse=True)
    flat = tensor.as_strided([size for _, size in layout], [stride for stride, _ in layout]).reshape(-1)
    rows, rest = divmod(len(flat), _SUMS)
    sums = flat[rest:].view(rows, _SUMS).sum(0, keepdim=True, dtype=torch.float32)
    if rest:
        sums[0, :rest].add_(flat[:rest])
    return sums
