"""The record of one forward and backward pass, taken from a copy of the model that has shapes alone."""

import copy
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import count
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from zeroshard._config import Config
from zeroshard._engine.attach.casts import add_casts
from zeroshard._engine.attach.forward import runs
from zeroshard._engine.attach.recompute import blocks_of, recomputed, recomputing
from zeroshard._engine.device import HOST
from zeroshard._errors import ConfigError
from zeroshard._estimate.adapters import packed_forward
from zeroshard._estimate.batches import Loss
from zeroshard._estimate.leaving import Leaving
from zeroshard._estimate.shapes import META, on_shapes, with_values_if_small
from zeroshard._plan import DTYPES, Plan, Site
from zeroshard._plan.packed import is_wrapper
from zeroshard._torch_private import count_as_parameter, in_backward, storage_number, uncompiled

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


@dataclass(frozen=True)
class Trace:
    events: list[Event]
    host_bytes: int  # of the activations that are offloaded


def trace(model: nn.Module, plan: Plan, config: Config, loss: Loss, *, training: bool) -> Trace:
    """It depends on the settings that `what_shapes_a_trace` lists, and not on the stage or the number of ranks."""
    dtypes = {entry.name: layout.kind.compute for layout in plan.layouts for entry in layout.entries}
    twins = {id(parameter): shapes_only(parameter, parameter.dtype) for parameter in model.parameters()}
    twins |= {id(parameter): shapes_only(parameter, dtypes[name]) for name, parameter in plan.parameters.items()}
    parts = {id(whole): [twins[id(part.parameter)] for part in own] for whole, own in plan.packed}
    twins |= {
        id(whole): _wrapper_around(whole, iter(parts[id(whole)])) for whole, _ in plan.packed if is_wrapper(whole)
    }
    unpacking = {id(twins[id(whole)]): parts[id(whole)] for whole, _ in plan.packed if not is_wrapper(whole)}
    model, sites, kept = copy_without_values((model, plan.sites, plan.kept_in_fp32), twins)
    recorder = _Recorder({name: twins[id(parameter)] for name, parameter in plan.parameters.items()}, model)
    for module in model.modules():
        if isinstance(module, nn.Linear) and id(module.weight) in unpacking:  # bitsandbytes' kernels need values
            vars(module)["forward"] = functools.partial(packed_forward, module, unpacking[id(module.weight)])
    leaving = _patch(model.train(training), replace(plan, sites=sites, kept_in_fp32=kept), config, recorder)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            torch.compiler.set_stance("force_eager"),
            torch.inference_mode(False),
            torch.set_grad_enabled(training),
        ):
            recorder.run(model, loss, leaving)
    except Exception as error:  # it may come from any code of the user's
        reason = str(error).strip().partition("\n")[0][:300]
        raise ConfigError(
            f"Activations cannot be counted, since the model fails on tensors without values ({type(error).__name__}: "
            f"{reason}). If it takes other inputs, pass loss=, a function that runs it on one batch."
        ) from error
    return Trace(recorder.events[:], leaving.host_bytes if leaving else 0)


def what_shapes_a_trace(config: Config) -> tuple[Any, ...]:
    recomputation = int(config.activation_checkpointing), config.recomputed_blocks
    return config.precision, recomputation, config.memory.activation_offloading


def shapes_only(parameter: Tensor, dtype: torch.dtype) -> Tensor:
    return nn.Parameter(torch.empty(parameter.shape, dtype=dtype, device=META), parameter.requires_grad)


def _wrapper_around(wrapper: Any, parts: Iterator[Tensor]) -> Tensor:
    """A tensor of torchao's, or the like, that is made of these parts."""
    names, settings = wrapper.__tensor_flatten__()
    inner = {
        name: _wrapper_around(old, parts) if is_wrapper(old := getattr(wrapper, name)) else next(parts)
        for name in names
    }
    made: Tensor = type(wrapper).__tensor_unflatten__(inner, settings, wrapper.shape, wrapper.stride())
    count_as_parameter(made)
    return made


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


def _patch(model: nn.Module, plan: Plan, config: Config, recorder: "_Recorder") -> Leaving | None:
    """As `shard` does, with the engine's own casts and recomputation."""
    added = add_casts(model, plan, DTYPES[config.precision]) if config.precision else ()
    casts = {module: cast for module, cast, _ in added}
    sites = list({site.module: site for site in reversed(plan.sites)}.values())[::-1]
    twice = recomputed(sites, config.activation_checkpointing, config.recomputed_blocks)
    blocks = {site.module: number for number, site in enumerate(blocks_of(sites))}
    share = config.memory.activation_offloading
    leaving = Leaving(share, len(blocks), recorder.resident) if share else None
    for site in (site for site in sites if runs(uncompiled(site.module))):
        run = recorder.around(site)
        if (module := site.module) in twice:
            run = recomputing(module, casts[module].around(module, run) if module in casts else run, HOST)
        if leaving is not None and module in blocks:
            run = functools.partial(_as_block, leaving, blocks[module], blocks[module] + 1 == len(blocks), run)
        vars(module)["forward"] = functools.update_wrapper(run, module.forward, updated=())
    return leaving


def _as_block(leaving: Leaving, number: int, last: bool, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if first_run := not in_backward():
        leaving.begin(number)
    result = run(*args, **kwargs)
    if first_run and last:
        leaving.begin(number + 1)
    return result


class _Recorder:
    def __init__(self, parameters: dict[str, Tensor], model: nn.Module) -> None:
        self.events: list[Event] = []
        self.resident = {storage_number(tensor) for tensor in (*parameters.values(), *model.buffers())}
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

    def run(self, model: nn.Module, loss_of: Loss, leaving: Leaving | None) -> None:
        trainable = {name: p for name, p in self._parameters.items() if p.requires_grad and torch.is_grad_enabled()}
        nodes = {name: get_gradient_edge(p).node for name, p in trainable.items()}
        for name, node in nodes.items():
            node.register_prehook(functools.partial(self._arrive, name))
        with on_shapes(self._watch):
            with saved_tensors_hooks(leaving.pack, leaving.unpack) if leaving else nullcontext():
                loss = loss_of(model)
            if not isinstance(loss, Tensor) or (loss.requires_grad and loss.numel() != 1):
                raise TypeError("loss= should return one number, as a tensor")
            if loss.requires_grad:  # given a tensor, `backward` would recompute outside our mode
                torch.autograd.backward(get_gradient_edge(loss))

    def _watch(self, inputs: list[Tensor], results: list[Tensor]) -> None:
        if not self._depth and in_backward():
            self.events += (Read(name) for tensor in inputs if (name := self._weights.get(storage_number(tensor))))
        for tensor in results:
            if (number := storage_number(tensor)) not in self._blocks and number not in self.resident and number:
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
