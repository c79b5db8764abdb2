"""On a CPU, backward computes a large weight's gradient straight into its unit's buffer.

Autograd would allocate it, and we would then copy it: a further pass over the model's bytes, and a heap that holds the
largest gradients for good. On an accelerator that copy costs less than the Python here would.

Only the three operators that make most such gradients are covered. Whenever anyone else could see the gradient (a hook,
`autograd.grad`, a second derivative) it is handed to autograd as usual.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from zeroshard._engine import backward
from zeroshard._engine.lending import others_hook_saved_tensors, twin_is_watched
from zeroshard._engine.registry import MEMBERS
from zeroshard._engine.standin import StandIn
from zeroshard._engine.unit import Member
from zeroshard._torch_private import (
    gradient_is_watched,
    in_plain_autograd,
    never_compiled,
    own_children,
    own_parameters,
    will_reach,
)

_LEAST_ELEMENTS = 1 << 18  # a smaller gradient is copied sooner than a call into Python returns


def depositing(module: nn.Module) -> Callable[..., Any] | None:
    """A `forward` for the module, if it is a layer with such a weight."""
    member = MEMBERS.get(id(own_parameters(module).get("weight")))
    if member is None or own_children(module) or len(member.shape) != 2 or member.numel < _LEAST_ELEMENTS:
        return None
    kind, inner = member.unit.kind, module.forward
    if member.unit.engine.device.type != "cpu" or not kind.compute == kind.reduce == torch.float32:
        return None
    stock = getattr(inner, "__func__", None) is nn.Linear.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not (member.parameter.requires_grad and in_plain_autograd()):
            return inner(*args, **kwargs)
        if stock and len(args) == 1 and _fits(member, args[0], module.weight, module.bias):  # a mode costs more
            return _Product.apply(member, False, args[0], module.weight, module.bias)  # type: ignore[no-untyped-call]
        with _Diverting(member):
            return inner(*args, **kwargs)

    return functools.update_wrapper(forward, inner, updated=())


class _Diverting(TorchFunctionMode):
    """Diverts the plain calls that take the member as their weight."""

    def __init__(self, member: Member) -> None:
        super().__init__()
        self._member = member

    @never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        member, kwargs = self._member, kwargs or {}
        if func not in (F.linear, torch.addmm, F.embedding) or not in_plain_autograd():
            return func(*args, **kwargs)
        if func is F.linear and not kwargs and _fits(member, *args):
            return _Product.apply(member, False, *(*args, None)[:3])  # type: ignore[no-untyped-call]
        if func is torch.addmm and not kwargs and len(args) == 3 and _fits(member, args[1], args[2], args[0]):
            return _Product.apply(member, True, args[1], args[2], args[0])  # type: ignore[no-untyped-call]
        if func is F.embedding and _fits(member, *args):
            plain = kwargs["max_norm"] is None and not kwargs["scale_grad_by_freq"] and not kwargs["sparse"]
            if plain:
                return _Lookup.apply(member, *args, kwargs["padding_idx"])  # type: ignore[no-untyped-call]
        return func(*args, **kwargs)


def _fits(member: Member, inputs: Any, weight: Any, bias: Any = None) -> bool:
    return (
        isinstance(weight, Tensor)
        and weight is (member.parameter if member.unit.whole is not None else member.twin)
        and not others_hook_saved_tensors()  # checkpointing needs its two runs to save the same, diverted or not
        and type(inputs) is Tensor
        and inputs.layout == torch.strided
        and not inputs.is_nested
        and (bias is None or (not isinstance(bias, StandIn) and bias.dim() == 1 and bias.numel() > 1))
    )


class _Product(torch.autograd.Function):
    """`F.linear`, or with `flipped` the same for a weight of shape (in, out), as GPT-2 has."""

    @staticmethod
    def forward(
        context: Any, member: Member, flipped: bool, inputs: Tensor, weight: Tensor, bias: Tensor | None
    ) -> Tensor:
        context.member, context.flipped = weakref.ref(member), flipped
        context.set_materialize_grads(False)
        context.save_for_backward(inputs, weight if inputs.requires_grad else None)
        result = torch.addmm(bias, inputs, weight) if flipped else F.linear(inputs, weight, bias)  # type: ignore[arg-type]
        return result.detach()  # it may be a view, which the model could then not change in place

    @staticmethod
    @never_compiled
    def backward(context: Any, gradient: Tensor | None) -> Any:
        of_inputs = of_weight = of_bias = None
        if gradient is not None:
            inputs, weight = context.saved_tensors
            rows, columns = gradient.reshape(-1, gradient.shape[-1]), inputs.reshape(-1, inputs.shape[-1])
            left, right = (columns.t(), rows) if context.flipped else (rows.t(), columns)
            if (member := _depositor(context)) is not None:
                backward.collector_for(member).add(member, left, right)
            elif will_reach(context.next_functions[1][0], if_returned=True):
                of_weight = left.mm(right)
            if context.needs_input_grad[4]:
                of_bias = rows.sum(0)
            if weight is not None:  # last, since it empties the caches that the Python above needs
                of_inputs = gradient.matmul(weight.t() if context.flipped else weight)
        return None, None, of_inputs, of_weight, of_bias


class _Lookup(torch.autograd.Function):
    """`F.embedding`."""

    @staticmethod
    def forward(context: Any, member: Member, indices: Tensor, weight: Tensor, padding: int | None) -> Tensor:
        result = F.embedding(indices, weight, padding)
        context.member, context.shape = weakref.ref(member), weight.shape
        context.padding = None if padding is None else padding % len(weight)
        context.set_materialize_grads(False)
        context.save_for_backward(indices)
        return result.detach()

    @staticmethod
    @never_compiled
    def backward(context: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None, None
        indices, rows = context.saved_tensors[0].reshape(-1), gradient.reshape(-1, gradient.shape[-1])
        if context.padding is not None:
            rows = rows.masked_fill((indices == context.padding)[:, None], 0)
        if (member := _depositor(context)) is None:
            return None, None, rows.new_zeros(context.shape).index_add(0, indices, rows), None
        backward.collector_for(member).add_rows(member, indices, rows)
        return None, None, None, None


def _depositor(context: Any) -> Member | None:
    """The member, if this gradient would go to its `.grad` and nowhere else."""
    member: Member | None = context.member()
    if member is None or member.unit.engine.released or torch.is_grad_enabled():
        return None
    parameter = member.parameter
    if not parameter.requires_grad or gradient_is_watched(parameter) or twin_is_watched(context.next_functions[1][0]):
        return None
    return member if will_reach(member.accumulator, if_returned=False) else None
