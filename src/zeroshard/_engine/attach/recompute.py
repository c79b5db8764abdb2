"""`activation_checkpointing`: PyTorch's own, with the second run kept from changing what the first has changed."""

import copy
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from zeroshard._plan import Site
from zeroshard._torch_private import own_buffers, tree_map_only


def blocks_of(sites: list[Site]) -> list[Site]:
    """The outermost blocks, or the other sites if the model has no blocks."""
    outermost: list[Site] = []
    for site in [site for site in sites if site.block] or sites[1:] or sites:
        if not (outermost and site.path.startswith(outermost[-1].path + ".")):
            outermost.append(site)
    return outermost


def recomputed(sites: list[Site], every: bool | int, first: int | None = None) -> set[nn.Module]:
    """Every n-th block, or the first n."""
    return {site.module for site in (blocks_of(sites)[:: int(every)] if every else blocks_of(sites)[: first or 0])}


def recomputing(module: nn.Module, run: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    """`run`, which is the module's forward, keeping no activations."""

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def run_twice(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return run(*args, **kwargs)
        contexts = functools.partial(_recompute_contexts, module)
        # Only the devices of its positional arguments have their random state replayed, so one is always passed.
        marker, tensors = torch.empty(0, device=device), {k: v for k, v in kwargs.items() if isinstance(v, Tensor)}
        again = _rewinding(run, args, {name: value for name, value in kwargs.items() if name not in tensors})
        # Nor are any others seen by the saved-tensor hooks in force, which may offload them.
        passed = (again, list(tensors), marker, *tensors.values(), *args)
        return checkpoint(_as_called, *passed, use_reentrant=False, context_fn=contexts)

    return run_twice  # type: ignore[no-any-return]


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _as_called(run: Callable[..., Any], keywords: list[str], marker: Tensor, *values: Any) -> Any:
    return run(*values[len(keywords) :], **dict(zip(keywords, values, strict=False)))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _rewinding(run: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Callable[..., Any]:
    """`run` with its keywords. A block may change a list or a cache, so later runs get a copy of it as it was."""
    caches = {key: value for key, value in (*enumerate(args), *kwargs.items()) if _may_change(value)}
    if not caches:
        return functools.partial(run, **kwargs)
    before, unused = _copy_but_tensors(caches), [caches]

    @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
    def rewound(*args: Any, **tensors: Tensor) -> Any:
        given = unused.pop() if unused else _copy_but_tensors(before)
        others = {name: given.get(name, value) for name, value in kwargs.items()}
        return run(*(given.get(index, value) for index, value in enumerate(args)), **others, **tensors)

    return rewound  # type: ignore[no-any-return]


def _may_change(value: Any) -> bool:
    return type(value) in (list, dict) or hasattr(value, "get_seq_length")  # transformers' caches have that


class _SameTensors(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _copy_but_tensors(values: dict[Any, Any]) -> dict[Any, Any]:
    with _SameTensors():
        return {key: copy.copy(v) if type(v) in (list, dict) else copy.deepcopy(v) for key, v in values.items()}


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
