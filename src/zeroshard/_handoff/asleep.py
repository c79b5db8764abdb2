"""What a tensor object is while its model sleeps: an outline, and an error for every use of its values."""

import functools
from typing import Any, NoReturn

import torch
from torch import Tensor

from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import hollow_tensor, swap_values

_ORIGINAL, _SLEEPER = "_zeroshard_original", "_zeroshard_sleeper"  # each of the two objects knows the other
# Besides attributes, these methods need no values.
_OUTLINE = {"__get__", "__len__", "dim", "size", "stride", "numel", "element_size", "is_floating_point", "is_complex"}


def _refuse() -> NoReturn:
    raise UnsupportedError("This tensor is of a model that is asleep. Call zeroshard.wake(model) on all ranks first.")


class Asleep(Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _OUTLINE:
            _refuse()
        return super().__torch_function__(func, (cls,), args, kwargs or {})  # type: ignore[no-untyped-call]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        _refuse()

    @property
    def grad(self) -> Tensor | None:
        gradient: Tensor | None = vars(self)[_ORIGINAL].grad
        return getattr(gradient, _SLEEPER, gradient)

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        """So that `zero_grad()` works, as it does on stage 3's stand-ins."""
        vars(self)[_ORIGINAL].grad = value if value is None else _refuse()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"tensor(<asleep>, size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def put_to_sleep(tensor: Tensor) -> Tensor:
    """Returns what the object was, with its memory, its hooks and its place in autograd's graphs."""
    outline = {"dtype": tensor.dtype, "device": tensor.device, "requires_grad": tensor.requires_grad}
    original: Tensor = hollow_tensor(Asleep, tensor.shape, **outline)
    swap_values(tensor, original)
    _set_class(original, Tensor)
    _set_class(tensor, _asleep_class(type(tensor)))
    vars(tensor)[_ORIGINAL], vars(original)[_SLEEPER] = original, tensor
    return original


def awaken(tensor: Tensor, cls: type[Tensor]) -> None:
    original = vars(tensor).pop(_ORIGINAL)
    swap_values(tensor, original)
    _set_class(tensor, cls)
    _set_class(original, Asleep)


@functools.cache
def _asleep_class(cls: type[Tensor]) -> type[Tensor]:
    """A parameter stays one."""
    return Asleep if cls is Tensor else type(cls.__name__, (Asleep, cls), {})


def _set_class(tensor: Tensor, cls: type[torch.Tensor]) -> None:
    object.__setattr__(tensor, "__class__", cls)
