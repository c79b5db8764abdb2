"""`lazy_init`. The model's own code runs unchanged, on parameters whose memory is a mapped file.

Recording the initialisation on the meta device and replaying it would be silently wrong for any that looks at values,
such as `trunc_normal_`.
"""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook as on_new_child
from torch.nn.modules.module import register_module_parameter_registration_hook as on_new_parameter
from torch.overrides import TorchFunctionMode

from zeroshard._engine.attach.initialising import replace
from zeroshard._engine.device import Arena, carve, trim_heap
from zeroshard._errors import StorageError
from zeroshard._job import current_job
from zeroshard._lazy.placeholders import Placeholder, mark_all, unmark

_LARGE_BYTES = 1 << 18
_COPIES = {Tensor.clone, Tensor.to, Tensor.type, Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double}

# The storages that lie in a file, and whether each holds real values or is a placeholder.
_IN_FILE: "weakref.WeakKeyDictionary[torch.UntypedStorage, bool]" = weakref.WeakKeyDictionary()
# What `lazy_init` has put on the meta device, since its values are to come from a file or from rank 0.
_HOLLOWED: "weakref.WeakValueDictionary[int, Tensor]" = weakref.WeakValueDictionary()


@contextmanager
def lazy_init(initialize: bool = True, *, directory: str | os.PathLike[str] | None = None) -> Iterator[None]:
    """A context in which a model of any size can be built on the CPU, to be passed to `shard` afterwards.

    It gets the weights of an ordinary build with rank 0's seed, and every rank's random stream moves as in one. Until
    `shard`, rank 0's parameters rest in a temporary file, and the other ranks' are placeholders: they can be
    initialised, cast and copied, but running or reading them raises `UnsupportedError`.

    Args:
        initialize: With False all ranks' parameters are on the meta device, and `shard` needs `weights=`. Buffers are
            ordinary tensors either way.
        directory: Where the file goes. By default the system's folder for temporary files.
    """
    with ExitStack() as stack:
        if not initialize:
            stack.enter_context(on_new_parameter(lambda module, name, parameter: _hollow(parameter)))
        else:
            rank = dist.get_rank() if dist.is_initialized() else current_job().rank
            builder = _Builder(directory, keeps_values=rank == 0)
            stack.callback(builder.finish)
            stack.enter_context(on_new_parameter(lambda module, name, parameter: builder.adopt(parameter)))
            stack.enter_context(on_new_child(builder.adopt_all))
            stack.enter_context(builder)
        yield


def is_lazy(model: nn.Module) -> bool:
    """Whether some of the model's parameters have yet to come to life."""
    return any(parameter.is_meta or in_file(parameter) for parameter in model.parameters())


def is_hollowed(tensor: Tensor) -> bool:
    return id(tensor) in _HOLLOWED


def in_file(tensor: Any) -> bool:
    return _is_plain(tensor) and tensor.untyped_storage() in _IN_FILE


def drop_placeholders(model: nn.Module) -> None:
    """Make them ordinary tensors. Those in the file go to the meta device, where nothing can take them for values."""
    for tensor in (*model.parameters(), *model.buffers()):
        unmark(tensor)
        if in_file(tensor) and not _IN_FILE[tensor.untyped_storage()]:
            _hollow(tensor)


class _Builder(TorchFunctionMode):
    """On a rank that keeps no values all parameters lie over the same bytes: only their random numbers are drawn."""

    def __init__(self, directory: str | os.PathLike[str] | None, *, keeps_values: bool) -> None:
        super().__init__()
        folder = os.path.expanduser(directory or tempfile.gettempdir())
        name = f"the file of lazy_init() in {folder} (choose another folder with directory=)"
        try:
            os.makedirs(folder, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder) as file:
                self._arena = Arena(os.dup(file.fileno()), None, name)
        except OSError as error:
            raise StorageError(f"Cannot make {name}: {error.strerror}.") from error
        self._keeps_values = keeps_values
        self._scratch: list[Tensor] = []  # each at least twice the last
        self._over_scratch: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Copies, as `deepcopy` and `Module.to` make without any hook, go to the file too. What was written leaves."""
        result = func(*args, **(kwargs or {}))
        if func in _COPIES and in_file(args[0]) and _can_move(result) and not result.requires_grad:
            result = self._filed(result)
        if in_file(result) and result.nbytes >= _LARGE_BYTES and result.is_contiguous():
            self._arena.advise(result, mmap.MADV_DONTNEED)
            trim_heap()  # or the originals of what was moved would add up there
        return result

    def adopt(self, parameter: Tensor) -> None:
        """Move a parameter to the file, unless another tensor shares its memory and could still write to it."""
        if not _can_move(parameter):
            return
        if not parameter.untyped_storage().resizable():  # borrowed memory: a mapped weights file, as a rule
            _IN_FILE[parameter.untyped_storage()] = True
            return
        storage = weakref.ref(parameter.untyped_storage())
        geometry = parameter.storage_offset(), parameter.shape, parameter.stride()
        parameter.data = self._filed(parameter.data)
        if (shared := storage()) is not None:
            parameter.data = parameter.data.new_empty(0).set_(shared, *geometry)

    def adopt_all(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        """The child's constructor has ended, and with it the local variables that shared its parameters' memory."""
        for parameter in child.parameters() if child is not None else ():
            self.adopt(parameter)

    def finish(self) -> None:
        for scratch in self._scratch:
            self._arena.advise(scratch.fill_(0xFF), mmap.MADV_DONTNEED)  # NaN in every floating dtype
        mark_all(self._over_scratch)
        trim_heap()

    def _filed(self, tensor: Tensor) -> Tensor:
        if self._keeps_values:
            flat = self._arena.allocate(tensor.numel(), tensor.dtype)
        else:
            if (room := self._scratch[-1].nbytes if self._scratch else 0) < tensor.nbytes:
                self._scratch.append(self._arena.allocate(max(tensor.nbytes, 2 * room), torch.uint8))
            flat = carve(self._scratch[-1], 0, (tensor.numel(),), tensor.dtype)
            self._over_scratch.add(flat.untyped_storage())
        _IN_FILE[flat.untyped_storage()] = self._keeps_values
        # The strides are kept, since they decide which element gets which random number.
        strides = torch.empty_like(tensor, device="meta").stride()
        filed = flat.set_(flat.untyped_storage(), 0, tensor.shape, strides).copy_(tensor)
        self._arena.advise(filed, mmap.MADV_DONTNEED)
        return filed


def _is_plain(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter, Placeholder) and value.layout == torch.strided and value.is_cpu


def _can_move(tensor: Any) -> bool:
    return _is_plain(tensor) and tensor.numel() > 0 and not tensor.is_quantized and not in_file(tensor)


def _hollow(tensor: Tensor) -> None:
    if type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta:
        replace(tensor, torch.empty_like(tensor, device="meta"))
        _HOLLOWED[id(tensor)] = tensor
