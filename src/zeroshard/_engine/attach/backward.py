"""Backward passes: taking each gradient from autograd, reducing a unit once it is complete, and the closing meeting."""

import functools
import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from zeroshard._engine.attach.bindings import BINDINGS, Binding, Bindings
from zeroshard._engine.device import HOST, plain
from zeroshard._engine.runtime import Backward, Engine, Life
from zeroshard._engine.schedule import Session
from zeroshard._engine.state import Unit
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import (
    accumulation_hooks,
    after_backward,
    in_backward,
    never_compiled,
    use_count,
    will_reach,
)


class _Pass:
    """One call of `backward()` or `autograd.grad`, over however many sharded models it reaches."""

    current: "_Pass | None" = None

    def __init__(self) -> None:
        self.sessions: dict[Session, bool] = {}  # and whether this is their outermost pass
        self.models: dict[Backward, None] = {}  # those that it has had a gradient for
        self.awaited: dict[Unit, tuple[Backward, set[Binding]]] = {}  # the units that have some of their gradients

        def end() -> None:
            self._end()

        # Autograd holds the only reference to `end`, and drops it uncalled if the pass raises.
        self.ending = weakref.ref(end)
        after_backward(end)

    def attend(self, session: Session) -> None:
        if session not in self.sessions:
            # Not by all the models: when a dropped one goes depends on timing, and a pass's name must not.
            unsynced = tuple(model.number for model in _models(session) if not model.syncing)
            self.sessions[session] = session.begin_pass(unsynced)

    @functools.cached_property
    def reaches_parameters(self) -> bool:
        trainable = (binding for binding in reversed(list(BINDINGS.values())) if binding.leaf.requires_grad)
        return any(binding.accumulator and will_reach(binding.accumulator, if_returned=False) for binding in trainable)

    def take(self, binding: Binding, siblings: Bindings, gradient: Tensor | None) -> None:
        unit = binding.unit
        _, awaited = self.awaited.get(unit) or self._enter(unit, siblings.backward, siblings.of[unit])
        if gradient is not None:
            unit.gradient.add(binding.member.index, gradient, unit.kind.reduce)
        awaited.discard(binding)
        if not awaited:
            self._complete(unit)

    def close(self, *, abandoned: bool) -> None:
        _Pass.current = None
        for session, outermost in self.sessions.items():
            lost = abandoned and any(model.session is session for model in self.models)
            if outermost or lost:
                session.end_pass(whole=not abandoned, abandoned=lost)
            for model in _models(session) if lost else ():
                model.abandon()

    def _enter(self, unit: Unit, model: Backward, bindings: list[Binding]) -> tuple[Backward, set[Binding]]:
        model.lifetime.check(bindings[0].member)
        self.attend(model.session)
        self.models[model] = None
        # A unit with an unused parameter must not keep its gradients for the rest of the pass.
        for other, (_, waiting) in list(self.awaited.items()):
            if not any(will_reach(binding.accumulator, if_returned=False) for binding in waiting):
                self._complete(other)
        model.begin(unit)
        self.awaited[unit] = model, {binding for binding in bindings if binding.leaf.requires_grad}
        return self.awaited[unit]

    def _complete(self, unit: Unit) -> None:
        self.awaited.pop(unit)[0].complete(unit)

    def _end(self) -> None:
        for unit in list(self.awaited):
            self._complete(unit)
        self.close(abandoned=False)
        for model in self.models:
            if not model.syncing:
                model.end_alone()
        for session in sorted({m.session for m in self.models if m.syncing}, key=lambda session: session.names):
            finish(session)


def watch(binding: Binding, bindings: Bindings) -> None:
    """Take the parameter's gradients just before autograd would put them in `.grad`, after the user's own hooks."""
    parameter = binding.parameter
    if parameter.is_floating_point() or parameter.is_complex():
        trainable = parameter.requires_grad  # a frozen one is watched too, as it may be thawed
        with torch.inference_mode(False), torch.enable_grad():
            binding.accumulator = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
            # Weak references, since the garbage collector cannot see a cycle that runs through autograd.
            hook = functools.partial(_capture, weakref.ref(binding), weakref.ref(bindings), _unshared_use_count())
        parameter.requires_grad_(trainable)
        binding.accumulator.register_prehook(hook)


def attend(session: Session) -> bool:
    """Make the running backward pass, if any, the session's pass. Returns whether it adds to any gradient."""
    if not in_backward():
        return False
    (running := _running()).attend(session)
    return bool(running.models) or running.reaches_parameters


def recover() -> None:
    """Notice a pass that ended in an exception. It happens at the next call, since autograd gives no word of it."""
    if (current := _Pass.current) is not None and (current.ending() is None or not in_backward()):
        with plain():
            current.close(abandoned=True)


def finish(session: Session) -> None:
    """The meeting that ends a backward pass."""
    Backward.end_together([model for model in _models(session) if model.syncing and model.lifetime.state is Life.AWAKE])


@never_compiled
def _capture(
    weak: weakref.ref[Binding], bindings: weakref.ref[Bindings], unshared: int, gradients: Sequence[Tensor | None]
) -> tuple[None] | None:
    binding, siblings, gradient = weak(), bindings(), gradients[0]
    if binding is None or siblings is None or binding.accumulator is None or not binding.leaf.requires_grad:
        return None  # a released model has no accumulators
    if accumulation_hooks(binding.parameter):
        raise UnsupportedError(
            f"{binding.member.name} has a post-accumulate-grad hook, but its gradient is not complete until backward "
            "has ended. Remove the hook and work on `.grad` after backward(), or use register_hook()."
        )
    if gradient is not None:
        if gradient.requires_grad:
            raise UnsupportedError(
                f"backward(create_graph=True) cannot keep a graph behind the sharded gradient of {binding.member.name}."
                " Use torch.autograd.grad(..., create_graph=True), and call backward() on the final loss."
            )
        if gradient.layout != torch.strided:
            gradient = gradient.to_dense()
        elif use_count(gradient) > unshared:  # as autograd does: it is another tensor's too, whose hook may edit it
            gradient = gradient.clone()
        if binding.place is not None:
            gradient = binding.place.share_of(gradient, binding.unit.kind.reduce)
    _running().take(binding, siblings, gradient)
    return (None,)


@functools.cache
def _unshared_use_count() -> int:
    counts, leaf = [], torch.ones(1, device=HOST, requires_grad=True)
    loss = (leaf * 2).sum()
    torch.autograd.graph.get_gradient_edge(leaf).node.register_prehook(lambda given: counts.append(use_count(given[0])))
    loss.backward()
    return counts[0]


def _running() -> _Pass:
    if _Pass.current is None or _Pass.current.ending() is None:
        recover()
        _Pass.current = _Pass()
    return _Pass.current


def _models(session: Session) -> list[Backward]:
    return [client.backward for client in list(session.clients.values()) if isinstance(client, Engine)]
