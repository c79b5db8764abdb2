"""The wrapper around each site's `forward`, and the casts that `precision` needs."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from zeroshard._engine import backward
from zeroshard._engine.engine import Engine
from zeroshard._engine.lending import Lender
from zeroshard._plan import Site
from zeroshard._torch_private import own_buffers, tree_map_only


def wrap_forward(engine: Engine, site: Site, recompute: bool) -> Callable[..., Any]:
    """A wrapper rather than hooks, since libraries call `forward` directly, and it can clean up after an exception."""
    module, inner = site.module, site.module.forward
    lender = Lender(site.slots) if engine.config.stage == 3 and site.slots else None
    is_root = not site.path

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def enter() -> Any:
        backward.recover()
        loan = nullcontext() if lender is None else lender.lent()
        loan.__enter__()
        return loan

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def leave(loan: Any, error: BaseException | None) -> None:
        loan.__exit__(error and type(error), error, None)
        if is_root and (error is not None or not torch.is_grad_enabled()):
            engine.cache.rest()

    # torch.compile skips this frame and compiles the ones inside. That breaks the graph at each site: a graph of the
    # whole model would yield all gradients at once, and need all parameters at once.
    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def run(*args: Any, **kwargs: Any) -> Any:
        loan = enter()
        try:
            result = inner(*args, **kwargs)
        except BaseException as error:
            leave(loan, error)
            raise
        leave(loan, None)
        return result

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def run_twice(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return run(*args, **kwargs)
        contexts = functools.partial(_recompute_contexts, module)
        return checkpoint(functools.partial(run, **kwargs), *args, use_reentrant=False, context_fn=contexts)

    # Its `__dict__` is left out, since it holds what torch.compile goes by.
    return functools.update_wrapper(run_twice if recompute else run, inner, updated=())


def _recompute_contexts(module: nn.Module) -> tuple[Any, Any]:
    """The second run works on copies of the buffers as they were, so that BatchNorm counts a batch once."""
    tables = [table for table in map(own_buffers, module.modules()) if table]
    before = [{name: None if value is None else value.clone() for name, value in table.items()} for table in tables]
    return nullcontext(), _Reusable(lambda: _swapped(tables, before))


@contextmanager
def _swapped(tables: list[dict[str, Any]], contents: list[dict[str, Any]]) -> Iterator[None]:
    current = [dict(table) for table in tables]
    for table, values in zip(tables, contents, strict=True):
        table.update(tree_map_only(Tensor, Tensor.clone, values))
    try:
        yield
    finally:
        for table, values in zip(tables, current, strict=True):
            table.update(values)


class _Reusable:
    """A context that can be entered again, as it is when a retained graph goes backward twice."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make = make

    def __enter__(self) -> None:
        self._context = self._make()
        self._context.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._context.__exit__(*exception)


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, value)


def cast_inputs(dtype: torch.dtype) -> Callable[..., Any]:
    """A forward pre-hook."""
    return lambda module, args, kwargs: cast_floats((args, kwargs), dtype)


def cast_outputs(dtype: torch.dtype) -> Callable[..., Any]:
    """A forward hook."""
    return lambda module, args, result: cast_floats(result, dtype)
