"""Running any code on shapes alone, so that it allocates what it would on an accelerator and computes next to nothing.

Weights and activations are on the meta device. Models also branch on tokens, masks and the choices of a router, which
meta tensors cannot answer. So small tensors that do not come from the weights keep their values, on the CPU, and a
router's choices are made up. The code is told that all of them are on the CPU, so it takes no path for meta tensors.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zeroshard._engine.device import HOST
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import DispatchMode, storage_number, tree_map_only, written_arguments

META = torch.device("meta")
_MOST_VALUES = 1 << 20  # elements of a tensor that keeps its values
# Operators that pick along a dimension, with the place of that argument and its default.
_PICKS = {
    "topk": (2, -1),
    "sort": (1, -1),
    "max": (1, None),
    "min": (1, None),
    "argmax": (1, None),
    "argmin": (1, None),
}
_DEVICE = Tensor.device.__get__
_READS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}

Watch = Callable[[list[Tensor], list[Tensor]], None]  # gets the inputs and the results of an operator


@contextmanager
def on_shapes(watch: Watch) -> Iterator[None]:
    operators = _Operators(watch)
    with torch.random.fork_rng(devices=[]), _Functions(operators), operators:
        yield


def shape_of(tensor: Tensor) -> Tensor:
    """A tensor like this one, without memory."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=META)


def with_values_if_small(tensor: Tensor) -> Tensor:
    """A copy of a buffer or the like."""
    countable = not (tensor.is_meta or tensor.is_floating_point() or tensor.is_complex())
    return tensor.to(HOST, copy=True) if countable and tensor.numel() <= _MOST_VALUES else shape_of(tensor)


class _Operators(DispatchMode):  # type: ignore[misc]
    def __init__(self, watch: Watch) -> None:
        super().__init__()
        self.running = False
        self._watch = watch
        # PyTorch works most shapes out in Python, which is slow, and a model's blocks all ask the same.
        self._known: dict[Any, Callable[[tuple[Any, ...]], Any]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(cls is not Tensor for cls in types):
            return NotImplemented  # a quantised tensor calls operators on the tensors inside it
        self.running = True
        try:
            inputs: list[Tensor] = []
            result = self._run(op, args, kwargs or {}, inputs)
            self._watch(inputs, _tensors_in(result))
            return result
        finally:
            self.running = False

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        key = op, _outline(args, inputs), _outline(tuple(kwargs.items()), inputs)
        if op.is_view:
            return op(*args, **kwargs)
        have_values = all(tensor.is_cpu for tensor in inputs) and kwargs.get("device") != META
        if have_values and (_READS_VALUES.intersection(op.tags) or _writes(op, args, kwargs)):
            return op(*args, **kwargs)
        name = op.overloadpacket.__name__
        if name in _SPECIAL:
            return _SPECIAL[name](op, *args, **kwargs)
        result = self._known[key](args) if key in self._known else self._on_meta(op, args, kwargs, key)
        if have_values and all(_keeps_values(tensor, bool(inputs)) for tensor in _tensors_in(result)):
            real = op(*args, **kwargs | ({"device": HOST} if "device" in kwargs else {}))
            return real.zero_() if "empty" in name else real
        if name in _PICKS and (name not in ("max", "min") or isinstance(result, tuple)):
            return _with_picks(name, result, args, kwargs)
        return result

    def _on_meta(self, op: Any, args: Any, kwargs: dict[str, Any], key: Any) -> Any:
        given, options = tree_map_only(Tensor, _as_meta, (args, kwargs))
        try:
            result = op(*given, **options | ({"device": META} if "device" in options else {}))
        except (NotImplementedError, RuntimeError) as error:
            if _READS_VALUES.intersection(op.tags):
                raise UnsupportedError(f"the result of {op} depends on the values of the weights") from error
            raise
        if _writes(op, args, kwargs):
            if given and result is given[0] and torch.Tag.inplace_view not in op.tags:
                self._known[key] = lambda args: args[0]
                return args[0]
            return result
        made, used = _tensors_in(result), {storage_number(tensor) for tensor in _tensors_in(given)}
        if made and not any(storage_number(tensor) in used for tensor in made):
            self._known[key] = _remaker(result)
        return result


def _outline(value: Any, tensors: list[Tensor]) -> Any:
    """All that the shapes of an operator's results can depend on. The tensors in `value` are added to the list."""
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    if isinstance(value, list | tuple):
        return tuple([_outline(item, tensors) for item in value])
    return type(value), value


def _remaker(result: Any) -> Callable[[tuple[Any, ...]], Any]:
    if isinstance(result, Tensor):
        shape, strides, dtype = result.shape, result.stride(), result.dtype
        return lambda _: torch.empty_strided(shape, strides, dtype=dtype, device=META)
    if isinstance(result, list | tuple):
        parts = [_remaker(item) for item in result]
        container = list if isinstance(result, list) else tuple
        return lambda args: container(part(args) for part in parts)
    return lambda _: result


def _tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _writes(op: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, Tensor) for value in written_arguments(op, args, kwargs))


def _as_meta(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_meta else shape_of(tensor)


def _keeps_values(result: Tensor, computed: bool) -> bool:
    """Floats from a factory have none, since activations are often written into them."""
    return result.numel() <= _MOST_VALUES and (computed or not (result.is_floating_point() or result.is_complex()))


def _with_picks(name: str, result: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result with indices that take turns, so that a router sends each expert equally many tokens."""
    indices, (place, default) = result[1] if isinstance(result, tuple) else result, _PICKS[name]
    if indices.numel() > _MOST_VALUES:
        return result
    dim = args[place] if len(args) > place else kwargs.get("dim", default)
    choices = args[0].numel() if dim is None or not args[0].dim() else args[0].shape[dim]
    picks = torch.arange(indices.numel(), device=HOST).view(indices.shape) % max(choices, 1)
    return (result[0], picks) if isinstance(result, tuple) else picks


def _selected(mask: Tensor) -> int:
    """Where the values are not known, all elements count."""
    return int(mask.count_nonzero()) if mask.is_cpu else mask.numel()


def _index(op: Any, tensor: Tensor, indices: list[Tensor | None]) -> Any:
    places: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype == torch.bool:
            places += [torch.empty(_selected(index), dtype=torch.int64, device=META)] * index.dim()
        else:
            places.append(None if index is None else _as_meta(index))
    return op(_as_meta(tensor), places)


def _scalar(op: Any, tensor: Tensor) -> Any:
    """Such numbers are logged, or tested for NaN. A whole one may well be a size, which must not be guessed."""
    if not (tensor.is_floating_point() or tensor.dtype == torch.bool):
        raise UnsupportedError("it reads a whole number that depends on the values of the weights")
    return 0.0 if tensor.is_floating_point() else False


def _grouped_product(op: Any, left: Tensor, right: Tensor, offs: Tensor | None = None, *_: Any, **__: Any) -> Tensor:
    """PyTorch's rule takes only bf16."""
    groups = left.shape[:1] if left.dim() == right.dim() == 3 else ()
    if left.dim() == right.dim() == 2 and offs is not None:
        groups = offs.shape
    return torch.empty(*groups, left.shape[-2], right.shape[-1], dtype=left.dtype, device=META)


def _histogram(op: Any, tensor: Tensor, bins: int = 100, *limits: Any) -> Any:
    """An accelerator's takes whole numbers too."""
    return op(tensor.double(), bins, *limits).to(tensor.dtype) if tensor.is_cpu else tensor.new_empty(bins)


# What the meta device cannot do.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "index": _index,
    "nonzero": lambda op, mask: torch.empty(_selected(mask), mask.dim(), dtype=torch.int64, device=META),
    "masked_select": lambda op, tensor, mask: _as_meta(tensor).new_empty(_selected(mask.expand_as(tensor))),
    "equal": lambda op, *_: False,
    "histc": _histogram,
    "_local_scalar_dense": _scalar,
    "_grouped_mm": _grouped_product,
}


class _Functions(TorchFunctionMode):
    """Hides the devices, and picks an accelerator's kernels where those save less for backward than the general."""

    def __init__(self, operators: _Operators) -> None:
        super().__init__()
        self._operators = operators

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._operators.running:
            return func(*args, **kwargs)
        if func is nn.functional.multi_head_attention_forward and hasattr(torch.overrides, "redispatch_function"):
            with self:  # so that the attention inside is seen. Before PyTorch 2.13 it counts as unfused
                return torch.overrides.redispatch_function(func, types, args, kwargs)
        # Checkpointing compares what it sees inside a call, where this mode is off, with what it sees outside.
        if func == _DEVICE and sys._getframe(1).f_globals.get("__name__") != "torch.utils.checkpoint":
            return HOST
        if kwargs.get("device") is not None:
            kwargs = {**kwargs, "device": HOST}
        return _REPLACED.get(func, func)(*args, **kwargs)


class _FusedAttention(torch.autograd.Function):
    """It keeps its arguments, its result and one number for each query, but no matrix of scores."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        batch, heads, length, _ = query.shape
        result = query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)
        sums = query.new_empty(batch, heads, length, dtype=torch.float32)
        context.save_for_backward(query, key, value, mask, result, sums)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        *operands, mask = context.saved_tensors[:4]
        gradients = [each.new_empty(each.transpose(1, 2).shape).transpose(1, 2) for each in operands]
        return *gradients, torch.empty_like(mask) if context.needs_input_grad[3] else None


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **kw: Any
) -> Any:
    if query.dim() != 4:
        return nn.functional.scaled_dot_product_attention(query, key, value, attn_mask, *args, **kw)
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = query.new_empty(attn_mask.shape)
    return _FusedAttention.apply(query, key, value, attn_mask)  # type: ignore[no-untyped-call]


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """The fused kernel's mask has one byte for each element."""
    fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if fused else nn.functional.dropout(input, p, training, inplace)


def _converted(tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """`Tensor.to` without the move."""
    dtypes = (each.dtype if isinstance(each, Tensor) else each for each in (*args, *kwargs.values()))
    dtype = next((each for each in dtypes if isinstance(each, torch.dtype)), tensor.dtype)
    return tensor.to(dtype, **{name: kwargs[name] for name in ("copy", "memory_format") if name in kwargs})


def _listed(tensor: Tensor) -> Any:
    if not tensor.is_meta:
        return tensor.tolist()
    return numpy.full(tensor.shape, _scalar(None, tensor)).tolist()


_REPLACED: dict[Any, Callable[..., Any]] = {
    nn.functional.scaled_dot_product_attention: _attention,
    nn.functional.dropout: _dropout,
    Tensor.is_meta.__get__: lambda _: False,  # type: ignore[attr-defined]
    Tensor.to: _converted,
    Tensor.type_as: _converted,
    Tensor.cpu: _converted,
    Tensor.cuda: _converted,
    Tensor.tolist: _listed,
}
