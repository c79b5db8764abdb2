"""The wrapper around each site's `forward`."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from zeroshard._engine.attach import backward
from zeroshard._engine.attach.bindings import BINDINGS
from zeroshard._engine.attach.copies import Copies
from zeroshard._engine.attach.unsharded import Unsharding
from zeroshard._engine.runtime import Backward, Life, Store
from zeroshard._engine.state import Residence
from zeroshard._plan import Site
from zeroshard._torch_private import in_backward, never_compiled


def wrap_forward(store: Store, gradients: Backward, copies: Copies, site: Site) -> Callable[..., Any]:
    """A wrapper rather than hooks, since libraries call `forward` directly, and it can clean up after an exception."""
    module, session, own = site.module, gradients.session, vars(site.module).get(site.entry)
    bindings = [BINDINGS[id(slot.parameter)] for slot in site.slots]
    first = bindings[0].member if bindings else None
    whole = [binding for binding in bindings if binding.unit.residence is Residence.WHOLE]
    unsharding = Unsharding(site.slots) if len(whole) < len(bindings) else None

    @never_compiled
    def enter(stack: ExitStack) -> None:
        if store.lifetime.state is Life.FORKED and unsharding is None:
            return  # the child has a copy of whole weights, but no voice among the ranks
        store.lifetime.check(first)
        if in_backward():  # a recomputation
            backward.attend(session)
        else:
            begin_pass(stack, store, root=not site.path)
            if not site.path:
                copies.refuse_writes()
            gradients.vacate(announce=torch.is_grad_enabled())
        for binding in whole:
            if binding.edits:
                binding.check_outline()
                binding.refuse_rounded_updates()
        if unsharding is not None:
            stack.enter_context(unsharding.entered())

    # torch.compile skips this frame and compiles the ones inside. That breaks the graph at each site: a graph of the
    # whole model would yield all gradients at once, and need all parameters at once.
    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def run(*args: Any, **kwargs: Any) -> Any:
        with _Stack() as stack:
            enter(stack)
            # The class's is looked up for each call, since kernel libraries replace it.
            return own(*args, **kwargs) if own is not None else type(module).forward(module, *args, **kwargs)

    # Its `__dict__` is left out, since it holds what torch.compile goes by.
    return functools.update_wrapper(run, module.forward, updated=())


def begin_pass(stack: ExitStack, store: Store, *, root: bool = False) -> None:
    """Unless one is open, make all until `stack` closes one forward pass, on whose transfers the ranks agree once."""

    def end(kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, torch.OutOfMemoryError):
            store.meetings.explain(error)
        store.session.end_pass(whole=error is None)
        if error is not None:  # it may have written to a gathered unit
            store.unsharder.empty()
        elif root and not torch.is_grad_enabled():
            store.unsharder.end_forward()

    backward.recover()
    if store.session.begin_pass("train" if torch.is_grad_enabled() else "evaluate"):
        stack.push(end)


def runs(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward


class _Stack(ExitStack):
    __init__ = never_compiled(lambda self: ExitStack.__init__(self))
    __enter__ = never_compiled(lambda self: self)
    __exit__ = never_compiled(lambda self, *exception: ExitStack.__exit__(self, *exception))
