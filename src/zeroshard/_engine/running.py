"""The wrapper around each site's `forward`."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch

from zeroshard._engine import backward
from zeroshard._engine.engine import Engine
from zeroshard._engine.lending import Lender
from zeroshard._engine.recompute import recomputing
from zeroshard._plan import Site
from zeroshard._storage import reuse_heap, spare_heap


def wrap_forward(engine: Engine, site: Site, recompute: bool) -> Callable[..., Any]:
    """A wrapper rather than hooks, since libraries call `forward` directly, and it can clean up after an exception."""
    module, inner = site.module, site.module.forward
    lender = Lender(site.slots) if engine.config.stage == 3 and site.slots else None
    is_root, first = not site.path, engine.tends_heap

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter(args: tuple[Any, ...]) -> Any:
        backward.recover()
        if engine.vacancy.due and torch.is_grad_enabled():
            engine.vacancy.report()
        if engine.tends_heap and args and type(args[0]) is torch.Tensor and not args[0].is_nested:
            engine.trimmer.shapes.add(args[0].shape)
        if first:
            spare_heap()
        loan = nullcontext() if lender is None else lender.lent()
        loan.__enter__()
        return loan

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(loan: Any, error: BaseException | None) -> None:
        nonlocal first
        if first:
            first = False
            reuse_heap()
        loan.__exit__(error and type(error), error, None)
        if is_root and (error is not None or not torch.is_grad_enabled()):
            engine.cache.rest()

    # torch.compile skips this frame and compiles the ones inside. That breaks the graph at each site: a graph of the
    # whole model would yield all gradients at once, and need all parameters at once.
    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def run(*args: Any, **kwargs: Any) -> Any:
        loan = enter(args)
        try:
            result = inner(*args, **kwargs)
        except BaseException as error:
            leave(loan, error)
            raise
        leave(loan, None)
        return result

    # Its `__dict__` is left out, since it holds what torch.compile goes by.
    return functools.update_wrapper(recomputing(module, run, engine.device) if recompute else run, inner, updated=())
