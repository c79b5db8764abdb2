"""The user's own optimizers, unchanged, made to work on shards.

PyTorch's own are stepped through copies, a few units at a time. Any other is called once, while each parameter object
is this rank's piece of it, or with the scope "model" all of it.
"""

import functools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from types import MethodType
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.optim import Optimizer

from zeroshard._engine.attach import rounded
from zeroshard._engine.attach.bindings import BINDINGS, Binding, being
from zeroshard._engine.attach.optimizer_state import Groups, StateView
from zeroshard._engine.attach.stepping import Step, Steps
from zeroshard._engine.attach.stock import stock_job
from zeroshard._engine.device import HOST, plain
from zeroshard._engine.state import Unit
from zeroshard._errors import ConfigError, UnsupportedError
from zeroshard._plan import Scope, is_stock
from zeroshard._plan.scopes import suffices
from zeroshard._plan.wrappers import with_wrapped
from zeroshard._torch_private import class_step, has_own_step, step_hooks_muted, with_step_hooks, without_step_hooks

Method = Callable[..., Any]

_ADOPTED: weakref.WeakValueDictionary[int, "Adopted"] = weakref.WeakValueDictionary()  # by the optimizer's id


def adoption_of(optimizer: Optimizer) -> "Adopted | None":
    return _ADOPTED.get(id(optimizer))


class Adopted:
    """One optimizer of a sharded model. Only the optimizer keeps it alive, through the methods that `_patch` sets."""

    active = 0  # above 0 inside a call of ours, where optimizers that are called in turn are left alone

    def __init__(
        self,
        optimizer: Optimizer,
        scope: Scope,
        steps: Steps,
        siblings: "weakref.WeakSet[Adopted]",
        outer: "Adopted | None" = None,
    ) -> None:
        """Inside a meeting, or before its first step. It joins the model's `siblings`, and its state is cut up."""
        self.optimizer, self.scope = optimizer, scope
        self._steps, self._store, self._siblings = steps, steps.store, siblings
        self.groups()
        self.family: list[Adopted] = outer.family if outer else []  # the outermost optimizer, and all that it wraps
        self.family.append(self)
        self.view = self._take_state()  # None where the state is whole
        self.in_patched_step = False
        self._stock = is_stock(optimizer) and self.view is not None
        self._mode: object = None  # the last call of `train` or `eval`, with its arguments
        self._name = steps.new_name()
        self._patch()
        siblings.add(self)
        _ADOPTED[id(optimizer)] = self
        for inner in with_wrapped(optimizer)[1:] if outer is None else ():
            if adoption_of(inner) is None and all(id(p) in BINDINGS for g in inner.param_groups for p in g["params"]):
                Adopted(inner, scope, steps, siblings, self)

    def groups(self) -> Groups:
        alone = self._steps.alone or ()
        return {self._check(p): g for g in self.optimizer.param_groups for p in g["params"] if id(p) not in alone}

    def handlers(self) -> dict[str, Method]:
        """What takes each of the optimizer's methods besides `step`, as `handler(name, method, *args)`."""
        handlers: dict[str, Method] = {"state_dict": self._with_whole_state, "__getstate__": self._with_whole_state}
        handlers |= {"load_state_dict": self._load, "add_param_group": self._add_group}
        handlers |= {"train": self._switch_mode, "eval": self._switch_mode}
        if self.scope == "model":
            handlers |= {"first_step": self._half_step, "second_step": self._half_step}
        return handlers

    def commit(self) -> None:
        """Inside a meeting: bring the shards of the family's state up to date with what the user has done."""
        for view in self._views():
            view.commit()

    def step(self, own_step: Method, *args: Any, **kwargs: Any) -> Any:
        """`own_step` is the optimizer's, less its hooks."""
        if any(unit.kind.compute != unit.kind.exact for unit in self._store.units):
            self._refuse_rounding_wrappers()
        closure = kwargs.pop("closure", None) or (args[0] if args and callable(args[0]) else None)
        args = args[1:] if args and args[0] is closure else args
        if closure is not None and self.scope == "model":
            return self._step_round_closure(own_step, closure, *args, **kwargs)
        loss = None if closure is None else torch.enable_grad()(closure)()
        if not self._stock:
            with self._opened("step"):
                result = own_step(*args, **kwargs)
            return result if closure is None else loss
        assert self.view is not None
        store, groups, shards = self._store, self.groups(), self.view.shards
        with self._meeting("step", groups, self._views()) as step, ours():
            members = {binding.member: groups[binding] for binding in step.graded}
            job = stock_job(self.optimizer, members, shards, store.device.where, kwargs)
            store.stepper.in_batches(shards, _units(step.graded), job)
        if self._steps.alone:
            self._step_ignored(kwargs)
        return loss

    @contextmanager
    def as_pieces(self) -> Iterator[None]:
        """Inside a meeting: a context in which `state` is an ordinary dict of this rank's pieces."""
        with ExitStack() as stack, ours():
            for view in self._views():
                stack.callback(view.keep, pieces := view.pieces())
                stack.enter_context(self._state_is(view, pieces))
            yield

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Inside a meeting: a context for the optimizer's `load_state_dict`, which casts state like the parameters."""
        views, self._mode = self._views(), None
        where = HOST if views else self._store.device.where
        blanks = {b: torch.empty((), dtype=b.unit.kind.exact, device=where).expand(b.shape) for b in self.groups()}
        with being(blanks), ours(), ExitStack() as stack:
            empties = [defaultdict[Any, Any](dict) for _ in views]
            holders = [stack.enter_context(self._state_is(*pair)) for pair in zip(views, empties, strict=True)]
            yield
            for view, empty, own in zip(views, empties, holders, strict=True):
                loaded = next((table[name] for table, name in own if table[name] is not empty), empty)
                if loaded or loaded is not empty:  # it was filled or replaced
                    view.put(loaded)

    def _meeting(
        self, method: str, groups: Groups, views: list[StateView], *, counts: bool = True
    ) -> AbstractContextManager[Step]:
        optimizers = [each.optimizer for each in self._siblings]
        return self._steps.meeting(self._name.format(method), groups, views, optimizers, counts=counts)

    @contextmanager
    def _opened(self, method: str, *, counts: bool = True) -> Iterator[None]:
        """A meeting in which each parameter object is what the optimizer should step: its piece, or all of it."""
        stepper, groups, views = self._store.stepper, self.groups(), self._views()
        states = [view.shards for view in views]
        with self._meeting(method, groups, views, counts=counts) as step:
            units = _units([*step.graded, *(binding for binding in groups if binding.unit.kind.trainable)])
            with stepper.at_once(states, units) if states else stepper.whole(units) as pieces:
                tensors = {b: pieces[b.member] if b.member in pieces else _idle(b) for b in groups}
                with being(tensors), self.as_pieces(), step_hooks_muted(self.optimizer), torch.enable_grad():
                    yield
                step.keep_gradients(pieces, whole=not states)

    def _step_ignored(self, kwargs: dict[str, Any]) -> None:
        """With this rank's own gradients. Their state is among the view's extras."""
        alone, copy = self._steps.alone, object.__new__(type(self.optimizer))
        groups = [{**g, "params": [p for p in g["params"] if id(p) in alone]} for g in self.optimizer.param_groups]
        vars(copy).update(without_step_hooks(self.optimizer), param_groups=[g for g in groups if g["params"]])
        with ours():
            class_step(self.optimizer)(copy, **kwargs)

    def _refuse_rounding_wrappers(self) -> None:
        """A wrapper that was not adopted with it is a part of the loop, and sees the 16-bit weights."""
        for wrapper in rounded.running("step", "second_step"):
            if adoption_of(wrapper) is None:
                shared = {id(value) for name, value in vars(self.optimizer).items() if name != "param_groups"}
                held = [value for value in vars(wrapper).values() if id(value) not in shared]
                held += [view.uncommitted() for view in self._views()] or [self.optimizer.state]
                for tensor, binding in rounded.rounded_copies(held, self.optimizer):
                    if not rounded.is_blank(tensor):
                        rounded.refuse(wrapper, binding)

    def _step_round_closure(self, own_step: Method, closure: Method, *args: Any, **kwargs: Any) -> Any:
        """It may move the weights before it calls the closure, as sharpness-aware optimizers do."""

        def between_meetings() -> Any:
            grad_mode = torch.is_grad_enabled()
            stack.close()
            with torch.set_grad_enabled(grad_mode):
                loss = closure()
            stack.enter_context(self._opened("step", counts=False))
            torch.set_grad_enabled(grad_mode)  # until the meeting ends
            return loss

        with ExitStack() as stack:
            stack.enter_context(self._opened("step"))
            return own_step(between_meetings, *args, **kwargs)

    def _switch_mode(self, name: str, method: Method, *args: Any, **kwargs: Any) -> Any:
        """A schedule-free optimizer's `train` and `eval` move the weights, so they must get the master weights.

        Trainers call `train` at every step. That does nothing, and needs no meeting.
        """
        repeated, self._mode = self._mode == (name, args, kwargs), (name, args, kwargs)
        if repeated or all(binding.unit.kind.compute == binding.unit.kind.exact for binding in self.groups()):
            return method(*args, **kwargs)
        with self._opened(name, counts=False):
            return method(*args, **kwargs)

    def _half_step(self, name: str, method: Method, *args: Any, **kwargs: Any) -> Any:
        """A sharpness-aware optimizer's `first_step` and `second_step`, which set weights aside and put them back."""
        with self._opened(name, counts=name == "second_step"):
            return method(*args, **kwargs)

    def _with_whole_state(self, name: str, method: Method, *args: Any, **kwargs: Any) -> Any:
        """For `state_dict` and `__getstate__`, which get whole CPU tensors. Any rank may call them, alone."""
        with ExitStack() as stack:
            if self.view is not None and not self.view.hidden:
                self._notice_new_state()
                stack.enter_context(self._state_is(self.view, self.view.whole()))
            result = method(*args, **kwargs)
            if name == "__getstate__" and isinstance(result, dict):  # it may be all of `vars(optimizer)`
                return {key: value for key, value in result.items() if key not in self._patched}
            return result

    def _load(self, name: str, method: Method, state_dict: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Takes what an unsharded optimizer's `state_dict()` gives. A meeting."""
        if self._stock and self.scope == "element":
            _require_shapes(state_dict, self.optimizer)
        meeting = self._store.meetings.meeting("optimizer.load_state_dict()", transfers=False)
        with meeting, self.loading(), ExitStack() as stack:
            if self._stock:  # after the user's hooks, which must see lists
                stack.enter_context(self.optimizer.register_load_state_dict_pre_hook(_indexed))
            return method(state_dict, *args, **kwargs)

    def _add_group(self, name: str, method: Method, *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        try:
            self.groups()
            with ExitStack() as stack, ours():
                for view in self._views():
                    stack.enter_context(self._state_is(view, defaultdict(dict)))
                if not suffices(self.optimizer, self.scope):
                    raise UnsupportedError(
                        f"With this group, {type(self.optimizer).__name__} must see more of the model at once than it "
                        f'was sharded for ("{self.scope}"). Add the group before shard(), frozen if need be.'
                    )
        except UnsupportedError:
            self.optimizer.param_groups.pop()
            raise

    def _patch(self) -> None:
        optimizer, handlers = self.optimizer, self.handlers()
        methods = {name: method for name in handlers if callable(method := getattr(optimizer, name, None))}
        patches = {name: _routed(name, method, handlers[name]) for name, method in methods.items()}
        # What the user has put round `step` is part of the loop. The step inside is met as a late optimizer's is.
        if not has_own_step(optimizer):
            patches["step"] = self._patched_step()
        vars(optimizer).update(patches)
        self._patched = set(patches)

    def _patched_step(self) -> Method:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def sharded_step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            return self.step(MethodType(class_step(optimizer), optimizer), *args, **kwargs)

        hooked = with_step_hooks(sharded_step, self.optimizer)

        def step(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
            if Adopted.active:
                return type(optimizer).step(optimizer, *args, **kwargs)
            try:
                self.in_patched_step = True
                return hooked(optimizer, *args, **kwargs)
            finally:
                self.in_patched_step = False

        vars(step).update(vars(hooked))
        return MethodType(step, self.optimizer)

    def _take_state(self) -> StateView | None:
        state: Any = self.optimizer.state
        if isinstance(state, StateView):  # a wrapper shares it, or the user has taken it from another optimizer
            state.users += [self.groups] * (len(self.family) == 1)
            return state
        if self.scope == "model":
            return None
        view = self._steps.new_state(self.groups)
        with plain():
            view.put(state)
        for table, name in self._holders(state):
            table[name] = view
        return view

    def _notice_new_state(self) -> None:
        """Loops reset the state by assigning a new dict."""
        optimizer: Any = self.optimizer
        if self.view is not None and not self.view.hidden and (state := optimizer.state) is not self.view:
            self.view.clear()
            self.view.update(state)
            optimizer.state = self.view

    def _views(self) -> list[StateView]:
        for each in self.family:
            each._notice_new_state()
        return list({id(each.view): each.view for each in self.family if each.view is not None}.values())

    def _holders(self, state: object) -> list[tuple[dict[str, Any], str]]:
        """All attributes of the family that refer to `state`."""
        tables = map(vars, with_wrapped(self.family[0].optimizer))
        return [(table, name) for table in tables for name, value in table.items() if value is state]

    @contextmanager
    def _state_is(self, view: StateView, state: dict[Any, Any]) -> Iterator[list[tuple[dict[str, Any], str]]]:
        holders = self._holders(view)
        try:
            view.hidden = True
            for table, name in holders:
                table[name] = state
            yield holders
        finally:
            view.hidden = False
            for table, name in holders:
                table[name] = view

    def _check(self, parameter: Tensor) -> Binding:
        binding = BINDINGS.get(id(parameter))
        if binding is None or binding.store is not self._store:
            self._store.lifetime.check()
            what = (
                f"{binding.member.name} of another model" if binding else f"a tensor of shape {list(parameter.shape)}"
            )
            raise UnsupportedError(
                f"The optimizer holds {what}, which was not in the model that it was sharded with. "
                "Make it a parameter of that model before shard()."
            )
        if self.scope != "element" and binding.place is not None and binding.place.splits:
            refuse_split(binding.member.name, self.optimizer)
        if self.scope == "tensor" and binding.unit.kind.scope != "tensor":
            raise UnsupportedError(
                f"{binding.member.name} may be cut across ranks, but {type(self.optimizer).__name__} needs whole "
                "tensors. Put it in the optimizer before shard(), frozen if need be, and pass the optimizer to shard()."
            )
        return binding


@contextmanager
def ours() -> Iterator[None]:
    """A context in which an optimizer's methods are called by us or by its wrapper, and not by the user."""
    Adopted.active += 1
    try:
        yield
    finally:
        Adopted.active -= 1


def refuse_split(name: str, optimizer: Optimizer) -> NoReturn:
    raise UnsupportedError(
        f"{name} is a DTensor that is split over its mesh, but {type(optimizer).__name__} must see whole tensors. "
        "Give it to an optimizer that treats each element on its own, such as AdamW."
    )


def _routed(name: str, method: Method, handler: Method) -> Method:
    def call(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs) if Adopted.active else handler(name, method, *args, **kwargs)

    return functools.update_wrapper(call, method, assigned=("__name__", "__doc__"), updated=())


def _units(bindings: Iterable[Binding]) -> list[Unit]:
    return sorted({binding.unit for binding in bindings}, key=lambda unit: unit.index)


def _idle(binding: Binding) -> Tensor:
    """What an optimizer sees of a parameter that it has nothing to do for on this rank."""
    empty = torch.empty(0, dtype=binding.unit.kind.exact, device=binding.unit.tiers.stepping)
    return empty.requires_grad_(binding.parameter.requires_grad)


def _indexed(_: Optimizer, state_dict: dict[str, Any]) -> dict[str, Any]:
    """PyTorch looks for each parameter among those of each group, which in lists takes quadratic time.

    A group that names a parameter twice keeps its list, since PyTorch compares the lengths.
    """
    groups = [
        {**group, "params": keys} if len(keys := dict.fromkeys(group["params"])) == len(group["params"]) else group
        for group in state_dict["param_groups"]
    ]
    return {**state_dict, "param_groups": groups}


def _require_shapes(state_dict: dict[str, Any], optimizer: Optimizer) -> None:
    """State of another shape would not be cut, and would fail only in the next step."""
    keys = [key for group in state_dict.get("param_groups", ()) for key in group["params"]]
    bindings = (BINDINGS.get(id(p)) for group in optimizer.param_groups for p in group["params"])
    for key, binding in zip(keys, bindings, strict=False):
        for name, value in state_dict["state"].get(key, {}).items():
            if binding and isinstance(value, Tensor) and value.shape not in ((), shape := binding.shape):
                raise ConfigError(f"The {name} of {binding.member.name} is of {value.shape}, not {shape}.")
