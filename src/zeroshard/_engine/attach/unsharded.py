"""Stage 3 inside a site's `forward`: each parameter object is, for the while, its gathered values."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from zeroshard._engine.attach import saved
from zeroshard._engine.attach.bindings import BINDINGS, Binding
from zeroshard._engine.device import plain
from zeroshard._engine.proxy import as_parameter, class_beside
from zeroshard._engine.state import Residence, Unit
from zeroshard._errors import UnsupportedError
from zeroshard._plan import Slot
from zeroshard._torch_private import (
    local_of,
    no_torch_function,
    own_parameters,
    run_when_ready,
    set_local,
    swap_values,
    version_of,
)

_WRITE_IN_FORWARD = (
    "was written to inside forward(), where stage 3 has only a passing copy of it. "
    "Write to it between steps, make it a buffer, or use stage 2."
)

# Each unit's gathered buffers that something still refers to, and the meeting whose values they have.
_BUFFERS: WeakKeyDictionary[Unit, WeakKeyDictionary[torch.UntypedStorage, int]] = WeakKeyDictionary()


def _of_the_leaf(name: str) -> Callable[..., Any]:
    """A method that is called on the parameter as it rests."""

    def method(self: Tensor, *args: Any) -> Any:
        with _resting(BINDINGS[id(self)]):
            return getattr(self, name)(*args)

    return method


class Unsharded(Tensor):
    """To operators it is an ordinary tensor, one step from the leaf in autograd's graph. To Python it is the leaf."""

    __torch_function__ = no_torch_function
    is_leaf = True
    grad_fn = None
    grad_dtype = property(lambda self: self.dtype)
    register_hook = _of_the_leaf("register_hook")
    register_post_accumulate_grad_hook = _of_the_leaf("register_post_accumulate_grad_hook")

    def retain_grad(self) -> None:
        """A leaf does anyway."""

    @property
    def grad(self) -> Tensor | None:
        return None if torch.compiler.is_compiling() else BINDINGS[id(self)].leaf.grad

    @grad.setter
    def grad(self, value: Tensor | None) -> None:
        BINDINGS[id(self)].leaf.grad = value

    @property
    def data(self) -> Tensor:
        return self.detach()  # so that a write through it is seen, like any other

    @data.setter
    def data(self, values: Tensor) -> NoReturn:
        raise UnsupportedError(f"{BINDINGS[id(self)].member.name} {_WRITE_IN_FORWARD}")

    def requires_grad_(self, mode: bool = True) -> Tensor:
        if (binding := BINDINGS[id(self)]).leaf.requires_grad != mode:
            with plain(), binding.unit.gradient.lock:
                values = self.detach()
                _reshard([binding])
                self.requires_grad = mode
                _unshard({binding: values})
        return self

    def set_(self, *args: Any, **kwargs: Any) -> Tensor:
        """`register_parametrization`, which PEFT calls in each pass, sets a weight to itself. That is no write."""
        return self if len(args) == 1 and args[0] is self else super().set_(*args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        self.requires_grad_(value) if name == "requires_grad" else super().__setattr__(name, value)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return as_parameter(self.detach().clone(), self)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


class Unsharding:
    """Does that for one site's parameters."""

    def __init__(self, slots: list[Slot]) -> None:
        self._slots = [(own_parameters(slot.module), slot.attribute, BINDINGS[id(slot.parameter)]) for slot in slots]
        # In `x + p` the parameter's gradient is the tensor that `x` gets too, and that its hooks may then write to.
        # So it must not wait for its unit's other gradients. PyTorch's layers make no such sums.
        for slot, (_, _, binding) in zip(slots, self._slots, strict=True):
            binding.apart |= not _is_stock_layer(slot.module)
        self._first = self._slots[0][2]
        self._first.store.unsharder.used_together({binding.unit for _, _, binding in self._slots})
        # A quantised parameter stays a stand-in, and a DTensor only gets another local tensor.
        self._packed = list(dict.fromkeys(binding.unit for _, _, binding in self._slots if binding.packed))
        self._split = list(dict.fromkeys(binding for _, _, binding in self._slots if binding.place is not None))
        self._slots = [slot for slot in self._slots if not slot[2].packed and slot[2].place is None]

    @contextmanager
    def entered(self) -> Iterator[None]:
        split = [b for b in self._split if b.memory is None and local_of(b.parameter) is b.local]
        units: dict[Unit, dict[Binding, None]] = {unit: {} for unit in (*self._packed, *(b.unit for b in split))}
        for table, name, binding in self._slots:
            # A slot may hold `functional_call`'s tensor, and a site further out may have seen to the parameter.
            if table.get(name) is binding.parameter is binding.leaf and binding.unit.residence is not Residence.WHOLE:
                units.setdefault(binding.unit, {})[binding] = None
        store, entered, passing = self._first.store, list[Binding](), False
        try:
            for unit, bindings in units.items():
                flat = store.unsharder.parameters(unit)
                if unit.residence is Residence.SHARDED:
                    _refresh_kept_views(unit, flat, store.version)
                    if passing := store.policy.reshard_after_forward:
                        saved.register(flat, store, unit)
                linked = not torch.is_inference_mode_enabled()
                with plain(), unit.gradient.lock:
                    entered += bindings
                    values = {binding: binding.member.counted(binding.member.in_whole(flat)) for binding in bindings}
                    for binding in (binding for binding in bindings if binding.apart):
                        _unshard({binding: values.pop(binding)}, linked=linked)
                    _unshard(values, linked=linked)
                    for binding in (binding for binding in split if binding.unit is unit):
                        set_local(binding.parameter, binding.member.counted(binding.member.in_whole(flat)))
            counters = [binding.member.counter for binding in entered] + [binding.parameter for binding in split]
            versions = list(map(version_of, counters))
            with saved.without_weights(next(iter(units)) if passing else None, store.device.where):
                yield
        finally:
            for unit, bindings in units.items():
                with unit.gradient.lock:
                    _reshard([binding for binding in bindings if binding.leaf is not binding.parameter])
            for binding in split:
                set_local(binding.parameter, binding.local)
        for binding, counter, version in zip(entered + split, counters, versions, strict=True):
            if version_of(counter) != version:
                store.unsharder.empty()
                raise UnsupportedError(f"{binding.member.name} {_WRITE_IN_FORWARD}")


def _refresh_kept_views(unit: Unit, flat: Tensor, meeting: int) -> None:
    """A module may keep `self.weight.T` from an earlier call, and expect it to follow the weight."""
    buffers = _BUFFERS.get(unit) or _BUFFERS.setdefault(unit, WeakKeyDictionary())
    buffers[flat.untyped_storage()] = meeting
    for memory in [memory for memory, known in buffers.items() if known != meeting]:
        with plain():
            flat.new_empty(0).set_(memory, 0, flat.shape).copy_(flat)  # type: ignore[call-overload]
        buffers[memory] = meeting


class _Link(torch.autograd.Function):
    """Makes gathered values the parameters' own in autograd's eyes, so that their gradients flow on to them."""

    @staticmethod
    def forward(context: Any, values: dict[Binding, Tensor], *parameters: Tensor) -> Any:
        context.set_materialize_grads(False)  # an unused parameter must keep `grad is None`
        for binding in values:
            binding.replaced = [] if binding.replaced is None else binding.replaced
        context.linked_parameters = [(binding, binding.replaced, len(binding.replaced or ())) for binding in values]
        return tuple(values.values())

    @staticmethod
    def backward(context: Any, *gradients: Tensor | None) -> Any:
        for binding, replaced, earlier in context.linked_parameters:
            binding.replaced = None
            # Unsharded, some operators would see the old values and some the new. Putting the old ones back is fine.
            if len(replaced) > earlier and not replaced[earlier].equal(binding.fingerprint()):
                raise UnsupportedError(
                    f"{binding.member.name} was given new `.data` between forward and backward, and stage 3 keeps no "
                    "old values. Put them back before backward(), or use stage 2."
                )
        return None, *gradients


def leaf_behind(tensor: Any) -> Any:
    """The parameter, if this is what one call of `forward` had for it."""
    linked = getattr(getattr(tensor, "grad_fn", None), "linked_parameters", None)
    return linked[tensor.output_nr][0].leaf if linked else tensor


def _is_stock_layer(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn") and type(module).forward is not nn.Module.forward


def _unshard(values: dict[Binding, Tensor], *, linked: bool = True) -> None:
    trainable = {binding: tensor for binding, tensor in values.items() if binding.parameter.requires_grad}
    if trainable and linked:
        with torch.enable_grad():  # under no_grad too, since `forward` may turn autograd on again
            outputs = _Link.apply(trainable, *(binding.parameter for binding in trainable))  # type: ignore[no-untyped-call]
        run_when_ready(outputs[0].grad_fn)
        values.update(zip(trainable, outputs, strict=True))
    for binding, other in values.items():
        _swap(binding, other)


def _swap(binding: Binding, other: Tensor) -> None:
    swap_values(binding.parameter, other)
    binding.leaf = other
    _set_class(binding.parameter, class_beside(Unsharded, binding.users_class))


def _reshard(bindings: list[Binding]) -> None:
    for binding in bindings:
        swap_values(binding.parameter, binding.leaf)
        binding.leaf = binding.parameter
        _set_class(binding.parameter, binding.resting_class)


def _set_class(tensor: Tensor, cls: type) -> None:
    object.__setattr__(tensor, "__class__", cls)


@contextmanager
def _resting(binding: Binding) -> Iterator[None]:
    with binding.unit.gradient.lock:
        other = binding.leaf
        _reshard([binding])
        try:
            yield
        finally:
            _swap(binding, other)
