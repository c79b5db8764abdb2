"""Wrapping a model's parts while it is built (`wrap`), or afterwards by a policy (`auto_wrap`)."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from torch import nn

from zeroshard import ConfigError
from zeroshard.fairscale._wrapper import refusal

Policy = Callable[..., bool]


@dataclass(frozen=True)
class _Wrapping:
    policy: Policy
    wrapper: Callable[..., nn.Module]
    arguments: dict[str, Any]


_current: ContextVar[_Wrapping | None] = ContextVar("wrapping", default=None)


def default_auto_wrap_policy(
    module: nn.Module,
    recurse: bool,
    unwrapped_params: int,
    module_is_root: bool,
    min_num_params: int = 10**8,
    force_leaf_modules: Collection[type[nn.Module]] | None = None,
    exclude_wrap_modules: Collection[type[nn.Module]] | None = None,
    skip_params_check_for_root: bool = False,
) -> bool:
    """Whether to look into a module (`recurse`) or else to wrap it: yes, from `min_num_params` elements up."""
    if recurse:
        spared = default_auto_wrap_policy.FORCE_LEAF_MODULES if force_leaf_modules is None else force_leaf_modules  # type: ignore[attr-defined]
    else:
        spared = default_auto_wrap_policy.EXCLUDE_WRAP_MODULES if exclude_wrap_modules is None else exclude_wrap_modules  # type: ignore[attr-defined]
    if isinstance(module, tuple(spared)):
        return False
    return unwrapped_params >= min_num_params or (skip_params_check_for_root and module_is_root and not recurse)


# Scripts extend these two sets.
vars(default_auto_wrap_policy).update(
    FORCE_LEAF_MODULES={nn.MultiheadAttention}, EXCLUDE_WRAP_MODULES={nn.ModuleList, nn.ModuleDict}
)


def config_auto_wrap_policy(module: nn.Module, recurse: bool, unwrapped_params: int, module_is_root: bool) -> bool:
    """Wrap the modules that carry a `wrapper_config`."""
    return recurse or hasattr(module, "wrapper_config")


@contextmanager
def enable_wrap(auto_wrap_policy: Policy | None = None, **wrapper_kwargs: Any) -> Iterator[None]:
    """Inside, `wrap` and `auto_wrap` apply `wrapper_cls` with the other keywords. Outside, they change nothing."""
    if wrapper_kwargs.pop("move_module_cuda_half", False):
        raise refusal("move_module_cuda_half", True, "build the model in half precision, or inside lazy_init().")
    if "wrapper_cls" not in wrapper_kwargs:
        raise ConfigError("enable_wrap needs wrapper_cls, as in enable_wrap(wrapper_cls=FullyShardedDataParallel).")
    wrapper = wrapper_kwargs.pop("wrapper_cls")
    token = _current.set(_Wrapping(auto_wrap_policy or default_auto_wrap_policy, wrapper, wrapper_kwargs))
    try:
        yield
    finally:
        _current.reset(token)


def wrap(module: nn.Module, **wrap_overrides: Any) -> nn.Module:
    """The keywords override the module's `wrapper_config`, which overrides those of `enable_wrap`."""
    if (wrapping := _current.get()) is None:
        return module
    return wrapping.wrapper(module, **wrapping.arguments | getattr(module, "wrapper_config", {}) | wrap_overrides)


def auto_wrap(module: nn.Module, auto_wrap_policy: Policy | None = None, **kwargs: Any) -> nn.Module:
    """Wrap what the policy picks, from the leaves up. It is told how many elements no inner wrapper has taken."""
    if (wrapping := _current.get()) is None:
        return module
    policy = auto_wrap_policy or wrapping.policy

    def visit(node: nn.Module) -> tuple[nn.Module, int]:
        """The node or its wrapper, and how many of its elements are now inside a wrapper."""
        size, taken = sum(parameter.numel() for parameter in node.parameters()), 0
        if not policy(module=node, recurse=True, unwrapped_params=size, module_is_root=node is module):
            return node, 0
        for name, child in list(node.named_children()):
            replacement, count = visit(child)
            setattr(node, name, replacement)
            taken += count
        if policy(module=node, recurse=False, unwrapped_params=size - taken, module_is_root=node is module):
            return wrap(node, **kwargs), size
        return node, taken

    return visit(module)[0]
