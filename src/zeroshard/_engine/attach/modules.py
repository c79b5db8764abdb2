"""What a sharded model's modules do differently: state dicts, conversions and copies. Their classes are untouched."""

import copy
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zeroshard._engine.attach.bindings import BINDINGS, Binding, Lease
from zeroshard._engine.attach.copies import IN_STATE_DICT
from zeroshard._engine.attach.initialising import Initialisation
from zeroshard._engine.attach.optimizers import Adopted
from zeroshard._engine.device import HOST
from zeroshard._engine.proxy import StandIn, as_parameter
from zeroshard._engine.state import Residence
from zeroshard._engine.state.optimizer import map_tensors
from zeroshard._errors import UnsupportedError
from zeroshard._plan.packed import is_packed, with_parts
from zeroshard._torch_private import (
    hook_tables,
    local_of,
    own_buffers,
    own_parameters,
    take_over_state,
    with_parameters,
)

_MISSING: Any = object()
# Each parameter's latest copy, so that tied ones stay tied in a `state_dict()` or pickle.
_COPIES: weakref.WeakValueDictionary[Binding, Tensor] = weakref.WeakValueDictionary()
# While it is set, `state_dict()` gathers nothing: it takes from this what stands for a tensor's copy on a device.
DEFER: ContextVar[Callable[[Tensor, torch.device], Tensor] | None] = ContextVar("DEFER", default=None)


class Patch:
    """All that was added to one module, so that a copy of it can be made without."""

    def __init__(
        self, module: nn.Module, initialisation: Initialisation, optimizers: Iterable[Adopted], lease: Lease
    ) -> None:
        self._module, self._initialisation, self._optimizers, self._lease = module, initialisation, optimizers, lease
        self._replaced: dict[str, Any] = {}
        self._hooks: set[int] = set()
        ours = self._save_whole, self._load_exactly, self._refuse_conversion
        self._save, self._load, self._convert = take_over_state(module, self.set, *ours)
        self.set("__deepcopy__", self._deepcopy)
        self.set("__getstate__", self._getstate)

    def set(self, name: str, value: Any) -> None:
        self._replaced.setdefault(name, vars(self._module).get(name, _MISSING))
        vars(self._module)[name] = value

    def keep(self, hooks: list[RemovableHandle]) -> None:
        self._hooks.update(hook.id for hook in hooks)

    def _bindings(self) -> dict[str, Binding]:
        return {
            name: BINDINGS[id(value)] for name, value in own_parameters(self._module).items() if id(value) in BINDINGS
        }

    def _rounded_bindings(self) -> dict[str, Binding]:
        """Under `precision` a copy of the module gets their exact values, since it has none of the casts."""
        blank = self._initialisation.pending
        return {name: b for name, b in self._bindings().items() if blank or b.unit.kind.exact != b.unit.kind.compute}

    def _save_whole(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        defer, earlier, bindings = DEFER.get(), len(destination), self._bindings()
        if keep_vars and defer is None:
            self._save(destination, prefix, True)
            return
        if defer is None:
            self._initialisation.require_values_of(bindings.values())
        packed = any(map(is_packed, filter(torch.is_tensor, own_parameters(self._module).values())))
        if packed or not bindings or getattr(self._save, "__module__", None) == nn.Module.__module__:
            self._save(destination, prefix, defer is not None)
            unchanged = {prefix + name: binding for name, binding in bindings.items() if prefix + name in destination}
        else:
            unchanged = self._save_its_own_way(destination, prefix)
        if packed and defer is None:
            for key in (key for key in list(destination)[earlier:] if key not in unchanged):  # with the scales
                destination[key] = map_tensors(lambda part: part.detach().to("cpu", copy=True), destination[key])
        for key, binding in unchanged.items():
            if defer is None:
                destination[key] = _for_state_dict(binding, destination)
            elif not is_packed(binding.parameter):
                destination[key] = defer(binding.parameter, HOST)
        for key in (prefix + name for name in own_buffers(self._module) if prefix + name in destination):
            if defer is None:
                destination[key] = destination[key].cpu()
            elif type(buffer := destination[key]) is Tensor and buffer.layout == torch.strided:
                destination[key] = buffer if buffer.is_quantized else defer(buffer, HOST)

    def _save_its_own_way(self, destination: dict[str, Any], prefix: str) -> dict[str, Binding]:
        """A class that overrides saving works on the exact values. Returns the entries in which it changed nothing."""
        defer, earlier, table, bindings = DEFER.get(), len(destination), own_parameters(self._module), self._bindings()
        originals, given = {name: table[name] for name in bindings}, {}
        try:
            for name, binding in bindings.items():
                parameter, device = binding.parameter, binding.store.device.where
                table[name] = defer(parameter, device) if defer else as_parameter(binding.exact_copy(device), parameter)
                given[binding] = table[name]
            with torch.no_grad():
                self._save(destination, prefix, True)
        finally:
            table.update(originals)
        added = {key: destination[key] for key in list(destination)[earlier:]}
        unchanged = {key: b for key, value in added.items() for b, exact in given.items() if _is_alias(value, exact)}
        for key, value in added.items():
            if key not in unchanged and isinstance(value, Tensor) and not (defer and _is_own(self._module, value)):
                destination[key] = value.detach().cpu()
        return unchanged

    def _load_exactly(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        """`assign=True` copies too, as the parameters must stay. Master weights get the values unrounded."""
        if metadata.get("assign_to_params_buffers"):
            for name, binding in self._bindings().items():
                self._check_assignment(binding, state.get(prefix + name))
        for name, binding in self._bindings().items():
            values = state.get(prefix + name)
            if binding.place is not None and isinstance(values, Tensor) and values.shape == binding.shape:
                local = binding.place.cut(values.detach()).to(binding.store.device.where).contiguous()
                state[prefix + name] = binding.place.around(local)
        self._load(state, prefix, {**metadata, "assign_to_params_buffers": False}, *rest)
        for name, binding in self._bindings().items():
            unit, member, values = binding.unit, binding.member, state.get(prefix + name)
            if isinstance(values, Tensor) and values.shape == binding.shape:
                binding.copies.forget(member.name, IN_STATE_DICT)
                if binding.loses_updates:
                    binding.mark_unedited()
                if unit.residence is Residence.WHOLE and unit.exact()[0].dtype != unit.kind.compute:
                    part = member.part_of(local_of(values).detach()).clone()
                    call = f"load_state_dict(), at {member.name}"
                    with binding.store.meetings.meeting(call), unit.editing() as exact:
                        member.in_shard(exact).copy_(part)

    def _check_assignment(self, binding: Binding, values: object) -> None:
        """Unsharded, `assign=True` makes a new parameter. A copy will do only where that makes no difference."""
        if not isinstance(values, Tensor):
            return
        groups = [group for each in self._optimizers for group in getattr(each.optimizer, "param_groups", ())]
        effects = {
            "change its dtype": values.dtype not in (binding.unit.kind.compute, binding.unit.kind.exact),
            "untie it": len(binding.member.entry.names) > 1 and binding.parameter.requires_grad,
            "take it from its optimizer": any(p is binding.parameter for group in groups for p in group["params"]),
        }
        if effect := next((effect for effect, applies in effects.items() if applies), None):
            raise UnsupportedError(
                f"{binding.member.name} is sharded, so load_state_dict(assign=True) cannot {effect}. "
                "Leave out assign=True, or load before shard()."
            )

    def _refuse_conversion(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """`to()` and its kin may only ask for what the parameters already are."""
        tried = set()
        for parameter in self._module.parameters(recurse):
            if (binding := _binding_in(parameter)) is not None and parameter.dtype not in tried:
                tried.add(parameter.dtype)
                probe = convert(torch.empty(0, dtype=parameter.dtype, device=parameter.device))
                if not _is_like(probe, parameter):
                    raise UnsupportedError(
                        f"{binding.member.name} is sharded, so its dtype and device cannot change. "
                        "Convert the model before shard(), pass precision= or device=, or convert a copy.deepcopy()."
                    )

        def spare_ours(tensor: Tensor) -> Tensor:
            if isinstance(tensor, StandIn) or id(tensor) in BINDINGS:
                return tensor
            converted = convert(tensor)
            # `to_empty()` would wipe out what shows that a buffer has no values yet.
            return tensor if self._initialisation.pending and _is_like(converted, tensor) else converted

        # PyTorch would swap a DTensor or another wrapper for a new one, even where nothing changes.
        table = own_parameters(self._module)
        wrappers = {name: p for name, p in table.items() if hasattr(p, "__tensor_flatten__") and _binding_in(p)}
        table.update(dict.fromkeys(wrappers))
        try:
            return self._convert(spare_ours, recurse)  # type: ignore[no-any-return]
        finally:
            table.update(wrappers)

    def _deepcopy(self, memo: dict[int, Any]) -> nn.Module:
        for binding in self._rounded_bindings().values():
            if id(binding.parameter) not in memo:
                memo[id(binding.parameter)] = _exact_parameter(binding)
        with self._removed():
            memo.setdefault(id(memo), []).append(dict(vars(self._module)))  # the memo goes by id, so these must live
            return copy.deepcopy(self._module, memo)

    def _getstate(self) -> Any:
        exact = {name: _for_pickle(binding) for name, binding in self._rounded_bindings().items()}
        with self._removed(**with_parameters(self._module, exact)):
            return self._module.__getstate__()

    @contextmanager
    def _removed(self, **instead: Any) -> Iterator[None]:
        attributes = vars(self._module)
        plain = {**self._replaced, **instead}
        for name, table in hook_tables(self._module).items():
            plain[name] = type(table)((key, hook) for key, hook in table.items() if key not in self._hooks)
        patched = {name: attributes.pop(name) for name in plain if name in attributes}
        attributes.update({name: value for name, value in plain.items() if value is not _MISSING})
        try:
            yield
        finally:
            attributes.update(patched)


def patch_of(module: nn.Module) -> Patch:
    """That of a module of a sharded model."""
    patch: Patch = vars(module)["__deepcopy__"].__self__
    return patch


def _is_alias(value: object, tensor: Tensor) -> bool:
    if type(value) is not Tensor or not isinstance(tensor, nn.Parameter):
        return value is tensor
    first, second = ((each.data_ptr(), each.shape, each.stride(), each.dtype) for each in (value, tensor))
    return first == second


def _is_own(module: nn.Module, tensor: Tensor) -> bool:
    return any(tensor is own for own in (*own_parameters(module).values(), *own_buffers(module).values()))


def _is_like(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device)


def _binding_in(parameter: Tensor) -> Binding | None:
    return next((BINDINGS[id(each)] for each in with_parts(parameter) if id(each) in BINDINGS), None)


def _for_state_dict(binding: Binding, destination: dict[str, Any]) -> Tensor:
    unit = binding.unit
    ordinary = binding.memory is not None and binding.place is None
    if ordinary and unit.whole.is_cpu and unit.kind.exact == unit.kind.compute:
        return binding.parameter.detach()
    made = _COPIES.get(binding)
    if made is None or len(binding.member.entry.names) == 1 or not any(v is made for v in destination.values()):
        _COPIES[binding] = made = binding.copies.hand_out(binding.member.name, binding.exact_copy())
    return made


def _for_pickle(binding: Binding) -> Tensor:
    made = _exact_parameter(binding)
    if isinstance(earlier := _COPIES.get(binding), nn.Parameter):
        earlier.data = made.data
        return earlier
    _COPIES[binding] = made
    return made


def _exact_parameter(binding: Binding) -> nn.Parameter:
    values, place = binding.exact_local(binding.store.device.where), binding.place
    if place is not None:
        return nn.Parameter(place.around(values), binding.parameter.requires_grad)
    return as_parameter(values, binding.parameter)


class RefuseDdp:
    """DistributedDataParallel's first act is to list this attribute of the model."""

    def __iter__(self) -> Iterator[str]:
        raise UnsupportedError(
            "This model is sharded by zeroshard, which already averages its gradients. "
            "Do not wrap it in DistributedDataParallel."
        )
