"""The record of one forward and backward pass, taken from a copy of the model that has shapes alone."""

import copy
import functools
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from zeroshard._config import Config
from zeroshard._engine.attach.casts import add_casts
from zeroshard._engine.attach.forward import runs
from zeroshard._engine.attach.recompute import recomputed, recomputing
from zeroshard._engine.device import HOST
from zeroshard._errors import ConfigError
from zeroshard._estimate.batches import Loss
from zeroshard._estimate.shapes import META, on_shapes, with_values_if_small
from zeroshard._plan import DTYPES, Plan, Site
from zeroshard._torch_private import in_backward, storage_number

_Value = TypeVar("_Value")


@dataclass(frozen=True, slots=True)
class Allocate:
    block: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class Free:
    block: int


@dataclass(frozen=True, slots=True)
class Enter:
    """A site's `forward` begins."""

    parameters: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Leave:
    """The innermost one ends."""


@dataclass(frozen=True, slots=True)
class Read:
    """Backward needs a parameter's values."""

    parameter: str


@dataclass(frozen=True, slots=True)
class Arrive:
    """Backward hands over a parameter's gradient, which lies in that block."""

    parameter: str
    block: int


Event = Allocate | Free | Enter | Leave | Read | Arrive


def trace(model: nn.Module, plan: Plan, config: Config, loss: Loss, *, training: bool) -> list[Event]:
    """It depends on the settings that `what_shapes_a_trace` lists, and not on the stage or the number of ranks."""
    dtypes = {entry.name: layout.kind.compute for layout in plan.layouts for entry in layout.entries}
    twins = {id(parameter): shapes_only(parameter, dtypes[name]) for name, parameter in plan.parameters.items()}
    model, sites, kept = copy_without_values((model, plan.sites, plan.kept_in_fp32), twins)
    recorder = _Recorder({name: twins[id(parameter)] for name, parameter in plan.parameters.items()})
    _patch(model.train(training), replace(plan, sites=sites, kept_in_fp32=kept), config, recorder)
    try:
        with warnings.catch_warnings(action="ignore"), torch.inference_mode(False), torch.set_grad_enabled(training):
            recorder.run(model, loss)
    except Exception as error:  # it may come from any code of the user's
        reason = str(error).strip().partition("\n")[0][:300]
        raise ConfigError(
            f"Activations cannot be counted, since the model fails on tensors without values ({type(error).__name__}: "
            f"{reason}). If it takes other inputs, pass loss=, a function that runs it on one batch."
        ) from error
    return recorder.events[:]


def what_shapes_a_trace(config: Config) -> tuple[Any, ...]:
    return config.precision, int(config.activation_checkpointing)


def shapes_only(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    return nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device=META), parameter.requires_grad)


def copy_without_values(value: _Value, twins: dict[int, Tensor]) -> _Value:
    """A deep copy, in which parameters are replaced by their `twins`. The user's model is never run or changed."""
    try:
        with _Hollowing():
            return copy.deepcopy(value, dict(twins))
    except (TypeError, RuntimeError, copy.Error) as error:
        raise ConfigError(f"estimate works on a copy of the model, which copy.deepcopy cannot make: {error}") from error


class _Hollowing(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and args[0].layout == torch.strided:
            return with_values_if_small(args[0].detach())
        return func(*args, **(kwargs or {}))


def _patch(model: nn.Module, plan: Plan, config: Config, recorder: "_Recorder") -> None:
    """As `shard` does, with the engine's own casts and recomputation."""
    added = add_casts(model, plan, DTYPES[config.precision]) if config.precision else ()
    casts = {module: cast for module, cast, _ in added}
    sites = list({site.module: site for site in reversed(plan.sites)}.values())[::-1]
    twice = recomputed(sites, config.activation_checkpointing)
    for site in (site for site in sites if runs(site.module)):
        run = recorder.around(site)
        if (module := site.module) in twice:
            run = recomputing(module, casts[module].around(module, run) if module in casts else run, HOST)
        vars(module)["forward"] = functools.update_wrapper(run, module.forward, updated=())


class _Recorder:
    def __init__(self, parameters: dict[str, Tensor]) -> None:
        self.events: list[Event] = []
        self._parameters = parameters
        self._names = {id(parameter): name for name, parameter in parameters.items()}
        self._weights = {storage_number(parameter): name for name, parameter in parameters.items()}
        self._blocks: dict[int | None, int] = {}  # by the number of a storage, while that lives
        self._numbers = count()
        self._depth = 0

    def around(self, site: Site) -> Callable[..., Any]:
        forward = site.module.forward
        entering = Enter(tuple(self._names[id(s.parameter)] for s in site.slots if id(s.parameter) in self._names))

        def run(*args: Any, **kwargs: Any) -> Any:
            self.events.append(entering)
            self._depth += 1
            try:
                return forward(*args, **kwargs)
            finally:
                self._depth -= 1
                self.events.append(Leave())

        return run

    def run(self, model: nn.Module, loss_of: Loss) -> None:
        resident = {storage_number(tensor) for tensor in (*model.parameters(), *model.buffers())}
        trainable = {name: p for name, p in self._parameters.items() if p.requires_grad and torch.is_grad_enabled()}
        nodes = {name: torch.autograd.graph.get_gradient_edge(p).node for name, p in trainable.items()}
        for name, node in nodes.items():
            node.register_prehook(functools.partial(self._arrive, name))
        with on_shapes(functools.partial(self._watch, resident)):
            loss = loss_of(model)
            if not isinstance(loss, Tensor) or (loss.requires_grad and loss.numel() != 1):
                raise TypeError("loss= should return one number, as a tensor")
            if loss.requires_grad:  # given a tensor, `backward` would recompute outside our mode
                torch.autograd.backward(torch.autograd.graph.get_gradient_edge(loss))

    def _watch(self, resident: set[int | None], inputs: list[Tensor], results: list[Tensor]) -> None:
        if not self._depth and in_backward():
            self.events += (Read(name) for tensor in inputs if (name := self._weights.get(storage_number(tensor))))
        for tensor in results:
            if (number := storage_number(tensor)) not in self._blocks and number not in resident and number is not None:
                storage = tensor.untyped_storage()
                self._blocks[number] = block = next(self._numbers)
                self.events.append(Allocate(block, storage.nbytes()))
                weakref.finalize(storage, self._free, number).atexit = False

    def _free(self, number: int) -> None:
        self.events.append(Free(self._blocks.pop(number)))

    def _arrive(self, name: str, gradients: tuple[Tensor | None, ...]) -> tuple[None]:
        if gradients[0] is not None and (block := self._blocks.get(storage_number(gradients[0]))) is not None:
            self.events.append(Arrive(name, block))
        return (None,)
