"""A copy of an optimizer that holds toy tensors in place of the model's, and shares nothing with it that can change."""

import copy
import functools
import types
import weakref
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from zeroshard._plan.wrappers import is_optimizer
from zeroshard._torch_private import hooked_by

# An optimizer may refer to a whole trainer and its data. Copying gives up after this many objects.
_MOST_OBJECTS = 200_000
# Up to this many elements, a tensor that belongs to no parameter is copied: a table of codes, or a schedule.
_LARGEST_COPIED = 1 << 20
PLAIN = (type(None), bool, int, float, complex, str, bytes, torch.dtype)

Path = tuple[Any, ...]


class CopyError(Exception):
    """The optimizer holds something that cannot be copied safely."""


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return list({id(p): p for group in optimizer.param_groups for p in group["params"]}.values())


class Replica:
    """The optimizer as one rank would hold it. Parameters are known by their position in `parameters_of`.

    `copy.deepcopy` would not do: it copies the model, drops all attributes of an optimizer but three, and leaves
    closures, such as the one that a scheduler puts around `step`, pointing at the original.

    Args:
        wholes: Each parameter's toy values. Tensors that the optimizer keeps outside `state` get these shapes.
        cut: Makes this rank's piece of a parameter's whole tensor. Toys and the tensors in `state` pass through it.
        keep_state: Whether to carry over state that holds tensors, which some optimizers make only in `__init__`.
    """

    def __init__(
        self, optimizer: Optimizer, wholes: Sequence[Tensor], cut: Callable[[int, Tensor], Tensor], *, keep_state: bool
    ) -> None:
        self._originals = parameters_of(optimizer)
        self._wholes, self._cut, self._keep_state = wholes, cut, keep_state
        self._positions = {id(parameter): index for index, parameter in enumerate(self._originals)}
        self._by_shape: defaultdict[torch.Size, list[int]] = defaultdict(list)
        for index, parameter in enumerate(self._originals):
            self._by_shape[parameter.shape].append(index)
        self._met: Counter[torch.Size] = Counter()
        self._states: set[int] = set()
        self._budget = _MOST_OBJECTS + 20 * len(wholes)
        self.toys = [_toy(parameter, cut(index, wholes[index])) for index, parameter in enumerate(self._originals)]
        self._copies: dict[int, Any] = dict(zip(self._positions, self.toys, strict=True))
        self.optimizers: list[Any] = []  # the copy, then those that it wraps
        self.optimizer = self._copy(optimizer)
        for index, (parameter, toy) in enumerate(zip(self._originals, self.toys, strict=True)):
            # A private attribute that is not a plain flag is part of a tensor subclass, not something of the user's.
            kept = {k: v for k, v in vars(parameter).items() if isinstance(v, PLAIN) or not k.startswith("_")}
            vars(toy).update({name: self._copy(value, index) for name, value in kept.items()})

    def contents(self) -> dict[int | None, dict[Path, Any]]:
        """All numbers and tensors that it holds: under its position each parameter's `state`, under None the rest."""
        found: defaultdict[int | None, dict[Path, Any]] = defaultdict(dict)
        positions = {id(toy): index for index, toy in enumerate(self.toys)}
        states = {id(optimizer.state) for optimizer in self.optimizers}
        copies, seen = {id(each) for each in self._copies.values()}, set()

        def visit(value: Any, owner: int | None, path: Path) -> None:
            if id(value) in positions:
                found[owner][path] = ("parameter", positions[id(value)])
            elif isinstance(value, bool):  # such as "has warned", which only a rank with a gradient sets
                return
            elif isinstance(value, (*PLAIN, Tensor)):
                found[owner][path] = value
                for name, part in getattr(value, "__dict__", {}).items():  # as a quantized tensor's codes
                    visit(part, owner, (*path, name))
            elif (owner, id(value)) not in seen and (owner is not None or id(value) in copies or _is_container(value)):
                seen.add((owner, id(value)))
                for key, part in _parts(value):
                    if isinstance(key, Tensor) and id(value) in states and id(key) in positions:
                        visit(part, positions[id(key)], path)
                    else:
                        name = positions.get(id(key)) if isinstance(key, Tensor) else positions.get(key, key)
                        visit(part, owner, (*path, name))

        visit(self.optimizer, None, ())
        for index, toy in enumerate(self.toys):
            visit(vars(toy), None, ("attributes", index))
        return found

    def _copy(self, value: Any, owner: int | None = None, in_state: bool = False) -> Any:
        """`owner` is the parameter under which the value is filed, if that is known."""
        if type(value) is int and value in self._positions:  # tables are also keyed by `id(parameter)`
            return id(self._copies[value])
        if isinstance(value, (*PLAIN, type, types.ModuleType, types.BuiltinFunctionType)):
            return value
        if id(value) not in self._copies:
            self._budget -= 1
            if self._budget < 0 or _is_ours(value):
                raise CopyError("it refers to too much else")
            self._copies[id(value)] = self._copy_new(value, owner, in_state)
        return self._copies[id(value)]

    def _copy_new(self, value: Any, owner: int | None, in_state: bool) -> Any:
        inner = functools.partial(self._copy, owner=owner, in_state=in_state)
        match value:
            case Tensor():
                return self._copy_tensor(value, owner, in_state)
            case _ if is_optimizer(value):
                return self._copy_optimizer(value)
            case dict() | weakref.WeakKeyDictionary():
                return self._copy_table(value, owner, in_state)
            case list() | deque():
                items = self._copies[id(value)] = copy.copy(value)
                items.clear()
                items.extend(map(inner, value))
                return items
            case tuple() | set() | frozenset():
                return getattr(type(value), "_make", type(value))(list(map(inner, value)))
            case weakref.ref():
                return value if value() is None else weakref.ref(self._copy(value()))
            case types.MethodType():
                return types.MethodType(self._copy(value.__func__), self._copy(value.__self__))
            case functools.partial():
                return functools.partial(inner(value.func), *inner(value.args), **inner(value.keywords))
            case types.FunctionType():
                return self._copy_function(value)
        return self._copy_object(value, inner)

    def _copy_optimizer(self, optimizer: Optimizer) -> Optimizer:
        if hasattr(optimizer, "__del__"):
            raise CopyError("a copy would free what the original holds outside Python")
        new = self._copies[id(optimizer)] = object.__new__(type(optimizer))
        self.optimizers.append(new)
        self._states.add(id(optimizer.state))
        for name, value in vars(optimizer).items():
            self._met.clear()
            if method := hooked_by(name):
                # The outermost optimizer's hooks see whole tensors. An inner one's run in the middle of the step.
                inside = new is not self.optimizers[0] and method == "step"
                if inside and not all(map(_is_ours, value.values())):
                    raise CopyError("an optimizer inside it has step hooks")
                vars(new)[name] = type(value)()
            elif not _is_ours(value):
                vars(new)[name] = self._copy(value)
        return new

    def _copy_table(self, table: Any, owner: int | None, in_state: bool) -> Any:
        new = self._copies[id(table)] = copy.copy(table)
        new.clear()
        for key, value in table.items():
            index = self._positions.get(key if type(key) is int else id(key))
            is_state = index is not None and id(table) in self._states
            # The state of earlier steps has the real shapes built in, so the copy starts afresh where it can.
            if not is_state or self._keep_state or not any(isinstance(part, Tensor) for _, part in _parts(value)):
                new[self._copy(key)] = self._copy(value, owner if index is None else index, in_state or is_state)
        return new

    def _copy_tensor(self, tensor: Tensor, owner: int | None, in_state: bool) -> Tensor:
        if owner is None and tensor.dim() and (alike := self._by_shape.get(tensor.shape)):
            owner = alike[self._met[tensor.shape] % len(alike)]  # a list that runs parallel to the parameters
            self._met[tensor.shape] += 1
        if owner is not None and tensor.dim() and tensor.shape == self._originals[owner].shape:
            values = self._wholes[owner].abs().to(tensor.dtype)  # not negative, since it may be a variance
            return self._cut(owner, values) if in_state else values
        device = self._wholes[0].device
        if type(tensor) is Tensor and not tensor.is_meta and tensor.numel() <= _LARGEST_COPIED:
            return tensor.detach().to(device if tensor.dim() else "cpu", copy=True)
        return torch.ones((1,) * tensor.dim(), dtype=tensor.dtype, device=device)

    def _copy_function(self, function: types.FunctionType) -> types.FunctionType:
        cells = tuple(types.CellType() for _ in function.__closure__ or ())
        scope = dict(function.__globals__)
        new = types.FunctionType(function.__code__, scope, function.__name__, None, cells)
        self._copies[id(function)] = new
        new.__defaults__, new.__kwdefaults__ = self._copy(function.__defaults__), self._copy(function.__kwdefaults__)
        vars(new).update(vars(function))
        for cell, original in zip(cells, function.__closure__ or (), strict=True):
            cell.cell_contents = self._copy(original.cell_contents)
        for name in function.__code__.co_names:  # a script's own wrapper around `step` finds the rest in its globals
            if isinstance(value := scope.get(name), Optimizer | nn.Module | types.MethodType | list):
                scope[name] = self._copy(value)
        return new

    def _copy_object(self, value: Any, inner: Callable[[Any], Any]) -> Any:
        if hasattr(value, "__del__"):
            return value
        try:
            new = copy.copy(value) if hasattr(value, "__dict__") else copy.deepcopy(value, self._copies)
        except TypeError:  # a lock or a process group, which holds no state of the optimizer's
            return value
        if new is not value and hasattr(value, "__dict__"):
            self._copies[id(value)] = new
            new.__dict__ = {name: inner(part) for name, part in vars(value).items()}
        return new


def _toy(parameter: Tensor, values: Tensor) -> Tensor:
    """A subclass that only marks parameters is kept. One that redefines operators needs more than values."""
    cls = type(parameter)
    overrides = ("__torch_function__", "__torch_dispatch__")
    marks = issubclass(cls, nn.Parameter) and all(getattr(cls, n) is getattr(nn.Parameter, n) for n in overrides)
    toy = values.as_subclass(cls if marks else nn.Parameter)
    return toy.requires_grad_(toy.is_floating_point() or toy.is_complex())


def _is_ours(value: Any) -> bool:
    """Whether `shard` put it there."""
    return str(getattr(value, "__module__", "")).startswith("zeroshard.")


def _is_container(value: Any) -> bool:
    return isinstance(value, Mapping | list | tuple | deque)


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return iter(value.items())
    return enumerate(value) if _is_container(value) else iter(getattr(value, "__dict__", {}).items())
