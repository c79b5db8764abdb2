"""The casts of activations that `precision` needs."""

import inspect
import logging
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from zeroshard._plan import Plan
from zeroshard._torch_private import hook_tables, tree_map_only, uncompiled, version_of

_log = logging.getLogger("zeroshard")


@dataclass
class _Call:
    casts: list[tuple[Tensor, Tensor, int]] = field(default_factory=list)  # an argument, its cast, the cast's version
    edits: list[tuple[Any, Any, Any]] = field(default_factory=list)  # its containers, what they held, and now hold


class InputCasts:
    """Those of one module. A list or dict stays the caller's object, and a write to a cast reaches its tensor."""

    def __init__(self, path: str, module: nn.Module, dtype: torch.dtype, uncast: set[str]) -> None:
        self._path, self._dtype, self._uncast = path, dtype, uncast
        parameters = inspect.signature(uncompiled(module).forward).parameters.values()
        self._names = [each.name for each in parameters if each.kind <= inspect.Parameter.POSITIONAL_OR_KEYWORD]
        self._calls: list[_Call] = []  # that have not returned
        self._first = not type(module).__module__.startswith("torch.nn")

    def before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._calls.append(call := _Call())
        names = self._names + [f"argument {index + 1}" for index in range(len(self._names), len(args))]
        args = tuple(self._cast(value, name, call) for value, name in zip(args, names, strict=False))
        kwargs = {name: self._cast(value, name, call) for name, value in kwargs.items()}
        if not torch.compiler.is_compiling():
            self._first = False
        return args, kwargs

    def after(self, *_: Any) -> None:
        call = self._calls.pop() if self._calls else _Call()
        for container, original, cast in reversed(call.edits):
            for key, value in _items(container):
                if value is cast:
                    container[key] = original
        for original, cast, version in call.casts:
            if version_of(cast) != version:  # a cache or a running total. What was not written to stays unrounded.
                original.copy_(cast if cast.requires_grad else cast.where(cast != original.to(cast.dtype), original))

    def around(self, module: nn.Module, run: Callable[..., Any]) -> Callable[..., Any]:
        """For a recomputation, which runs no hooks."""

        @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
        def cast_and_run(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = self.before(module, args, kwargs)
            try:
                return run(*args, **kwargs)
            finally:
                self.after()

        return cast_and_run  # type: ignore[no-any-return]

    def _cast(self, value: Any, name: str, call: _Call) -> Any:
        if name in self._uncast:
            return value
        if isinstance(value, Tensor):
            if value.dtype == self._dtype or not value.is_floating_point():
                return value
            return value.to(self._dtype) if torch.compiler.is_compiling() else self._watched_cast(value, name, call)
        if isinstance(value, tuple):
            items = [self._cast(item, name, call) for item in value]
            if all(new is old for new, old in zip(items, value, strict=True)):
                return value
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if isinstance(value, list | deque | dict):
            for key, item in _items(value):
                if (cast := self._cast(item, name, call)) is not item:
                    value[key] = cast
                    call.edits.append((value, item, cast))
        return value

    def _watched_cast(self, value: Tensor, name: str, call: _Call) -> Tensor:
        if (earlier := next((cast for original, cast, _ in call.casts if original is value), None)) is not None:
            return earlier  # attention asks whether `query is key`
        if self._first:
            self._warn_if_rounded(value, name)
        if torch.is_inference_mode_enabled():  # whose tensors count no writes
            with torch.inference_mode(False), torch.no_grad():
                cast = value.to(self._dtype)
        else:
            cast = value.to(self._dtype)
        call.casts.append((value, cast, version_of(cast)))
        return cast

    def _warn_if_rounded(self, value: Tensor, name: str) -> None:
        """Time steps and positions are whole numbers, or one number for each sample. Only a first call is looked at."""
        exact = (
            not value.requires_grad and type(value) is Tensor and value.layout == torch.strided and not value.is_nested
        )
        large = exact and value.abs().gt(256).any() and (value.dim() <= 1 or value.equal(value.round()))
        if large and not value.equal(value.to(self._dtype).to(value.dtype)):
            _log.warning(
                "precision rounds the large numbers in `%s` of %s to %s. If they are time steps or positions, pass "
                'keep_fp32=["%s"] to shard().',
                *(name, f"{self._path or 'model'}.forward()", self._dtype, name),
            )


def _items(container: Any) -> list[tuple[Any, Any]]:
    return list(container.items() if isinstance(container, dict) else enumerate(container))


def add_casts(
    model: nn.Module, plan: Plan, dtype: torch.dtype
) -> Iterator[tuple[nn.Module, InputCasts, list[RemovableHandle]]]:
    """Each module with weights casts its own inputs: adding an fp32 buffer has often widened them on the way."""
    inside_kept = {inner for module in plan.kept_in_fp32 for inner in module.modules() if inner is not module}
    sites = {site.module for site in plan.sites}

    def narrow(module: nn.Module, args: Any, result: Any) -> Any:
        return tree_map_only(Tensor, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, result)

    for path, module in model.named_modules():
        kept = module in plan.kept_in_fp32
        own = kept or module in sites or any(p.dtype == dtype for p in module.parameters(recurse=False))
        if own and module not in inside_kept:
            casts = InputCasts(path, module, torch.float32 if kept else dtype, plan.uncast)
            hooks = [module.register_forward_pre_hook(casts.before, with_kwargs=True)]
            hooks.append(module.register_forward_hook(casts.after, always_call=True))
            hooks += [module.register_forward_hook(narrow)] if kept else []
            _number_alike(module, hooks)
            yield module, casts, hooks


def _number_alike(module: nn.Module, hooks: list[RemovableHandle]) -> None:
    """torch.compile guards on the ids of hooks. With ids of their own, no two blocks could share a graph."""
    for number, hook in enumerate(hooks, 1):
        for table in hook_tables(module).values():
            if hook.id in table:
                table[-number] = table.pop(hook.id)
        hook.id = -number
