"""What a sharded model's modules do differently: state dicts, conversions and copies. Their classes are untouched."""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zeroshard._engine.engine import Engine, Lease
from zeroshard._engine.registry import MEMBERS
from zeroshard._engine.standin import StandIn
from zeroshard._engine.unit import Member
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import hook_tables, own_buffers, own_parameters

_MISSING: Any = object()


class Copies:
    """The whole copies that one `state_dict()` or pickle is making, so that tied parameters stay tied in it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._made: weakref.WeakValueDictionary[Member, Tensor] = weakref.WeakValueDictionary()

    def for_state_dict(self, member: Member, destination: dict[str, Any]) -> Tensor:
        unit = member.unit
        if unit.whole is not None and unit.whole.is_cpu and unit.kind.exact == unit.kind.compute:
            return member.parameter.detach()
        earlier = self._made.get(member)
        if earlier is None or len(member.entry.names) == 1 or not any(v is earlier for v in destination.values()):
            self._made[member] = earlier = self._engine.exact_copy(member)
        return earlier

    def for_pickle(self, member: Member) -> Tensor:
        made = _exact_parameter(member)
        if isinstance(earlier := self._made.get(member), nn.Parameter):
            earlier.data = made.data
            return earlier
        self._made[member] = made
        return made


def _exact_parameter(member: Member) -> nn.Parameter:
    engine = member.unit.engine
    return nn.Parameter(engine.exact_copy(member).to(engine.device), member.parameter.requires_grad)


class Patch:
    """All that was added to one module, so that a copy of it can be made without."""

    def __init__(self, module: nn.Module, engine: Engine, lease: Lease, copies: Copies) -> None:
        self._module = module
        self._engine = engine
        self._lease = lease
        self._copies = copies
        self._replaced: dict[str, Any] = {}
        self._hooks: set[int] = set()
        self._save, self._load, self._convert = module._save_to_state_dict, module._load_from_state_dict, module._apply
        self.set("_save_to_state_dict", self._save_whole)
        self.set("_load_from_state_dict", self._load_exactly)
        self.set("_apply", self._refuse_conversion)
        self.set("__deepcopy__", self._deepcopy)
        self.set("__getstate__", self._getstate)

    def set(self, name: str, value: Any) -> None:
        self._replaced.setdefault(name, vars(self._module).get(name, _MISSING))
        vars(self._module)[name] = value

    def keep(self, hook: RemovableHandle) -> None:
        self._hooks.add(hook.id)

    def _members(self) -> dict[str, Member]:
        return {
            name: MEMBERS[id(value)] for name, value in own_parameters(self._module).items() if id(value) in MEMBERS
        }

    def _rounded_members(self) -> dict[str, Member]:
        """Under `precision` a copy of the module gets their exact values, since it has none of the casts."""
        return {name: m for name, m in self._members().items() if m.unit.kind.exact != m.unit.kind.compute}

    def _save_whole(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        self._save(destination, prefix, keep_vars)
        if keep_vars:
            return
        for name, member in self._members().items():
            if prefix + name in destination:
                destination[prefix + name] = self._copies.for_state_dict(member, destination)
        for name in own_buffers(self._module):
            if prefix + name in destination:
                destination[prefix + name] = destination[prefix + name].cpu()

    def _load_exactly(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        """`assign=True` copies too, as the parameters must stay. Master weights get the values unrounded."""
        self._load(state, prefix, {**metadata, "assign_to_params_buffers": False}, *rest)
        for name, member in self._members().items():
            unit, values = member.unit, state.get(prefix + name)
            if unit.whole is not None and unit.master is not None and getattr(values, "shape", None) == member.shape:
                part = member.part_of(values.detach()).clone()  # type: ignore[union-attr]
                target = member.in_shard(unit.master)
                call, place = f"load_state_dict(), at {member.name}", self._engine.optimizer_place
                with self._engine.meeting(call), place.using(target, write=True):
                    target.copy_(part)

    def _refuse_conversion(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> nn.Module:
        """`to()` and its kin may only ask for what the parameters already are."""
        tried = set()
        for parameter in self._module.parameters(recurse):
            if id(parameter) in MEMBERS and parameter.dtype not in tried:
                tried.add(parameter.dtype)
                probe = convert(torch.empty(0, dtype=parameter.dtype, device=parameter.device))
                if (probe.dtype, probe.device) != (parameter.dtype, parameter.device):
                    raise UnsupportedError(
                        f"{MEMBERS[id(parameter)].name} is sharded, so its dtype and device cannot change. Convert "
                        "the model before shard(), pass precision= or device= to it, or convert a copy.deepcopy()."
                    )

        def spare_ours(tensor: Tensor) -> Tensor:
            return tensor if isinstance(tensor, StandIn) or id(tensor) in MEMBERS else convert(tensor)

        return self._convert(spare_ours, recurse)  # type: ignore[no-untyped-call, no-any-return]

    def _deepcopy(self, memo: dict[int, Any]) -> nn.Module:
        for member in self._rounded_members().values():
            if id(member.parameter) not in memo:
                memo[id(member.parameter)] = _exact_parameter(member)
        with self._removed():
            memo.setdefault(id(memo), []).append(dict(vars(self._module)))  # the memo goes by id, so these must live
            return copy.deepcopy(self._module, memo)

    def _getstate(self) -> Any:
        exact = {name: self._copies.for_pickle(member) for name, member in self._rounded_members().items()}
        with self._removed(_parameters={**own_parameters(self._module), **exact}):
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


class RefuseDdp:
    """DistributedDataParallel's first act is to list this attribute of the model."""

    def __iter__(self) -> Iterator[str]:
        raise UnsupportedError(
            "This model is sharded by zeroshard, which already averages its gradients. "
            "Do not wrap it in DistributedDataParallel."
        )
