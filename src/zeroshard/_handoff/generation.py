"""The wrapper around each module's `generate`, inside which stage 3 gathers a unit once and not for every token."""

import functools
import inspect
from collections.abc import Callable, Generator
from contextlib import closing
from types import MethodType
from typing import Any

from torch import nn

from zeroshard._engine import MODELS, Sharded, patch_of
from zeroshard._handoff.keeper import Keeper, keeps_gathered


def wrap_generate(sharded: Sharded, model: nn.Module) -> None:
    """PEFT's wrappers, TRL and the Trainer all end in the `generate` of one of the model's own modules."""
    if keeps_gathered(sharded):
        for module in filter(MODELS.__contains__, model.modules()):  # not those that are ignored
            if callable(stock := vars(module).get("generate") or getattr(type(module), "generate", None)):
                patch_of(module).set("generate", _wrapped(sharded, module, stock))


def _wrapped(sharded: Sharded, module: nn.Module, stock: Callable[..., Any]) -> Callable[..., Any]:
    own = vars(module).get("generate")

    def generate(*args: Any, **kwargs: Any) -> Any:
        # The class's is looked up for each call, as it is without the wrapper.
        method = own or inspect.getattr_static(type(module), "generate").__get__(module, type(module))
        if sharded.engine.unsharder.keeper is not None:  # inside another `generate`
            return method(*args, **kwargs)
        _free_cleared_gradients(sharded)
        with closing(Keeper(sharded)) as keeper, keeper.keeping():
            result = method(*args, **kwargs)
        return _streamed(sharded, result) if inspect.isgenerator(result) else result

    if own is not None or not inspect.ismethod(module.generate):
        return functools.update_wrapper(generate, stock, updated=())
    return MethodType(functools.wraps(stock)(lambda _, /, *args, **kwargs: generate(*args, **kwargs)), module)


def _free_cleared_gradients(sharded: Sharded) -> None:
    """After `zero_grad()` their memory is for the weights and the cache. Before it, the next training pass looks."""
    engine = sharded.engine
    engine.check_alive()
    for unit in engine.units:
        sharded.bindings.notice(unit)
    if not any(unit.gradient.present for unit in engine.units):
        engine.vacate(announce=True)


def _streamed(sharded: Sharded, tokens: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
    """For a `generate` that yields. Units stay between its turns, until it ends or the model is put to another use."""
    resume: Callable[[], Any] = tokens.__next__
    with closing(Keeper(sharded)) as keeper, closing(tokens):
        while True:
            try:
                with keeper.keeping():
                    token = resume()
            except StopIteration as end:
                return end.value
            try:
                resume = functools.partial(tokens.send, (yield token))
            except Exception as error:
                resume = functools.partial(tokens.throw, error)
