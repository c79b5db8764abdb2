"""Backward passes: taking each gradient from autograd, reducing a unit once it is complete, and the closing meeting."""

import functools
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from zeroshard._coordination import Coordinator
from zeroshard._engine.collector import Collector
from zeroshard._engine.exchange import Exchange
from zeroshard._engine.modes import plain
from zeroshard._engine.registry import engine_of
from zeroshard._engine.settling import settled_meeting
from zeroshard._errors import RankError, UnsupportedError, ZeroShardError
from zeroshard._storage import reuse_heap, spare_heap, trim_large_heap
from zeroshard._torch_private import after_backward, has_accumulation_hooks, in_backward, never_compiled, will_run

if TYPE_CHECKING:
    from zeroshard._engine.engine import Engine
    from zeroshard._engine.unit import Member, Unit

_CALL = "the end of a backward pass"


class _Pass:
    """One call of `backward()`, over however many sharded models it reaches."""

    current: "_Pass | None" = None

    def __init__(self) -> None:
        self.engines: dict[Engine, None] = {}
        self.awaited: dict[Unit, set[Member]] = {}  # the units that have some of their gradients
        self._reached: set[Unit] = set()  # those with an accumulator that has run; others have only deposits

        def end() -> None:
            self._end()

        # Autograd holds the only reference to `end`, and drops it uncalled if the pass raises.
        self._ending = weakref.ref(end, _Pass._dropped)
        after_backward(end)

    @staticmethod
    def _dropped(ending: object) -> None:
        """At once, since the rank may next wait in a collective while others still send it gradients of this pass."""
        if _Pass.current is not None and _Pass.current._ending is ending:
            recover()

    @property
    def abandoned(self) -> bool:
        return self._ending() is None or not in_backward()

    def enter(self, unit: "Unit") -> "set[Member]":
        """A gradient for the unit is at hand. Returns the members that autograd has yet to finish."""
        if (awaited := self.awaited.get(unit)) is None:
            self.engines[unit.engine] = None
            if unit.engine.tends_heap and unit.gradient.total is None:
                spare_heap()
            # A unit with an unused parameter must not keep its buffer for the rest of the pass.
            for other, members in list(self.awaited.items()):
                if other in self._reached and not any(will_run(waiting.accumulator) for waiting in members):
                    self._complete(other)
            unit.gradient.begin()
            awaited = self.awaited[unit] = {other for other in unit.members if other.parameter.requires_grad}
        return awaited

    def take(self, member: "Member", gradient: Tensor | None) -> None:
        unit = member.unit
        awaited = self.awaited.get(unit) or self.enter(unit)
        self._reached.add(unit)
        if gradient is not None:
            unit.gradient.used.add(member.index)
            unit.gradient.collector.add(member, gradient)
        awaited.discard(member)
        if not awaited:
            self._complete(unit)

    def close(self) -> None:
        _Pass.current = None
        if any(engine.tends_heap for engine in self.engines):
            reuse_heap()

    def _complete(self, unit: "Unit") -> None:
        del self.awaited[unit]
        unit.engine.cache.let_go(unit)
        if unit.engine.syncing or unit.engine.config.stage > 1:
            unit.engine.exchange.reduce(unit)
        else:
            unit.gradient.collector.flush()
        if unit.engine.tends_heap and unit.engine.offloaded:
            trim_large_heap()

    def _end(self) -> None:
        self.close()
        with plain():
            for unit in list(self.awaited):
                self._complete(unit)
            for engine in self.engines:
                if not engine.syncing:
                    engine.exchange.drain()
                    engine.cache.rest()
        syncing = sorted((engine for engine in self.engines if engine.syncing), key=lambda e: e.coordinator.names)
        for coordinator in dict.fromkeys(engine.coordinator for engine in syncing):
            _close(coordinator)


def watch(member: "Member") -> None:
    """Take the parameter's gradients just before autograd would put them in `.grad`, after the user's own hooks."""
    parameter = member.parameter
    if not (parameter.is_floating_point() or parameter.is_complex()):
        return
    trainable = parameter.requires_grad  # a frozen one is watched too, as it may be thawed
    with torch.inference_mode(False), torch.enable_grad():
        member.accumulator = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(trainable)
    weak = weakref.ref(member)  # the garbage collector cannot see a cycle that runs through autograd
    member.accumulator.register_prehook(functools.partial(_capture, weak))


def collector_for(member: "Member") -> Collector:
    """Where a node of the running pass puts a gradient of the member, whose accumulator must be yet to run."""
    _running_pass().enter(member.unit)
    member.unit.gradient.used.add(member.index)
    return member.unit.gradient.collector


def recover() -> None:
    """Notice a pass that ended in an exception. What it added stays until the user zeroes the gradients."""
    current = _Pass.current
    if current is not None and current.abandoned:
        current.close()
        with plain(), suppress(ZeroShardError):
            for unit in current.awaited:
                unit.gradient.collector.flush()
        for coordinator in {engine.coordinator for engine in current.engines}:
            with suppress(RankError):  # it stays, and the next call raises it
                coordinator.await_deputy()  # or this pass could add to gradients that the user has zeroed since
            coordinator.abandoned += 1


def skip_backward(model: nn.Module) -> None:
    """Stand in for forward and backward on a rank that has no batch. It then clips and steps as usual.

    The rank adds zero to the sum of gradients, which is still divided by the number of ranks.
    """
    engine = engine_of(model)
    recover()
    if engine.syncing:
        _close(engine.coordinator)


@never_compiled
def _capture(weak: "weakref.ref[Member]", gradients: Sequence[Tensor | None]) -> tuple[None] | None:
    member = weak()
    if member is None or member.unit.engine.released or not member.parameter.requires_grad:
        return None
    gradient = gradients[0]
    if gradient is not None and gradient.requires_grad:
        raise UnsupportedError(
            f"backward(create_graph=True) cannot keep a graph behind the sharded gradient of {member.name}. "
            "Use torch.autograd.grad(..., create_graph=True), and call backward() on the final loss."
        )
    if has_accumulation_hooks(member.parameter):
        raise UnsupportedError(
            f"{member.name} has a post-accumulate-grad hook, but its gradient is not complete until backward has "
            "ended. Remove the hook and work on `.grad` after backward(), or use register_hook()."
        )
    _running_pass().take(member, gradient)
    return (None,)


def _running_pass() -> _Pass:
    if _Pass.current is None:
        _Pass.current = _Pass()
    return _Pass.current


def _close(coordinator: Coordinator) -> None:
    """One meeting for all models, since ranks may have reached different ones."""
    clients = [client for client in list(coordinator.clients.values()) if isinstance(client, Exchange)]
    with settled_meeting([client.engine for client in clients if client.engine.syncing], _CALL):
        pass
