"""What `shard` refuses, found before anything is changed."""

from collections.abc import Sequence
from itertools import pairwise, zip_longest

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from zeroshard._config import Config
from zeroshard._engine.attach.bindings import BINDINGS
from zeroshard._engine.attach.optimizers import refuse_split
from zeroshard._engine.attach.registry import MODELS
from zeroshard._engine.attach.views import span_of
from zeroshard._engine.schedule import Session
from zeroshard._errors import ConfigError, UnsupportedError
from zeroshard._plan import Ignored, Plan, Scope, check_scope, find_scope, place_of
from zeroshard._plan.packed import is_packed, is_wrapper
from zeroshard._plan.wrappers import is_optimizer
from zeroshard._torch_private import local_of, steps_in_backward

# A subclass of `nn.Parameter` may add to it, but one that changes what it does is no plain tensor.
_HARMLESS = {"__new__", "__init__", "__repr__", "__deepcopy__", "__doc__", "__module__", "__annotations__"}


def check_model(model: nn.Module, ignored: Ignored) -> None:
    for path, module in model.named_modules():
        if module in ignored.modules:
            continue
        where = f"The model's {path}" if path else "The model"
        if module in MODELS:
            raise UnsupportedError(f"{where} is already sharded. Call shard() once, with all its optimizers.")
        if isinstance(module, DistributedDataParallel | nn.DataParallel):
            raise UnsupportedError(f"{where} is wrapped in {type(module).__name__}. Pass its `.module` to shard().")
        if isinstance(module, torch.jit.ScriptModule):
            raise UnsupportedError(f"{where} is a TorchScript module. Shard the model before it is scripted or traced.")
    spans = []
    for name, parameter in model.named_parameters():
        if id(parameter) in ignored.parameters:
            continue
        if id(parameter) in BINDINGS:
            raise UnsupportedError(f"{name} is already sharded, in another model. Shard the two as one module.")
        if isinstance(parameter, nn.UninitializedParameter):
            raise UnsupportedError(f"{name} has no shape yet. Run one forward pass before shard().")
        if steps_in_backward(parameter):
            raise UnsupportedError(
                f"{name} has an optimizer that steps inside backward, where its gradient is not yet averaged over the "
                "ranks. Use an ordinary optimizer, and pass it to shard()."
            )
        _check_class(name, parameter)
        if not (parameter.is_meta or is_wrapper(parameter)) and (local := local_of(parameter)).numel():
            spans.append((*span_of(local), name))
    spans.sort()
    for (_, end, first), (start, _, second) in pairwise(spans):
        if start < end:
            raise UnsupportedError(
                f"{first} and {second} are two parameters over the same memory, and sharding would part them. "
                "To tie them, assign the same Parameter object to both; otherwise give one a clone()."
            )


def _check_class(name: str, parameter: Tensor) -> None:
    kind = type(parameter).__name__
    if is_packed(parameter):
        if getattr(parameter, "has_fp16_weights", parameter.requires_grad):
            raise UnsupportedError(
                f"{name} is a {kind} that is trained, and only a frozen one can be sharded. Freeze it (for "
                "bitsandbytes, has_fp16_weights=False), or pass it in ignore=."
            )
        return
    local = local_of(parameter)
    known = _is_plain(type(parameter)) if local is parameter else type(local) in (Tensor, nn.Parameter)
    if not known or parameter.is_quantized or parameter.layout != torch.strided:
        kind = "quantised or sparse tensor" if type(parameter) is nn.Parameter else type(local).__name__
        raise UnsupportedError(
            f"{name} is a {kind}. Dense parameters, DTensors and the quantised ones of bitsandbytes and torchao can be "
            "sharded. Pass it in ignore= to leave it alone."
        )


def check_splits(model: nn.Module, ignored: Ignored, optimizers: Sequence[Optimizer], scopes: list[Scope]) -> None:
    for optimizer, scope in zip(optimizers, scopes, strict=True):
        stepped = {id(p) for group in optimizer.param_groups for p in group["params"]} - ignored.parameters.keys()
        for name, parameter in model.named_parameters() if scope != "element" else ():
            if id(parameter) in stepped and (place := place_of(name, parameter)) is not None and place.splits:
                refuse_split(name, optimizer)


def _is_plain(cls: type) -> bool:
    added = {name for each in cls.__mro__ if each not in nn.Parameter.__mro__ for name in vars(each)}
    return issubclass(cls, nn.Parameter) and not any(hasattr(nn.Parameter, name) for name in added - _HARMLESS)


def check_optimizers(
    model: nn.Module, optimizers: Sequence[torch.optim.Optimizer], declared: Scope | None
) -> tuple[list[Scope], dict[int, Scope]]:
    """Each optimizer's scope, and the scope of each parameter by its id."""
    names = {id(parameter): name for name, parameter in model.named_parameters()}
    scopes: list[Scope] = []
    by_parameter: dict[int, Scope] = {}
    if check_scope(declared) == "tensor" and not optimizers:  # for one that will come later
        by_parameter = dict.fromkeys(names, "tensor")
    for number, optimizer in enumerate(optimizers):
        if not is_optimizer(optimizer):
            raise ConfigError(
                f"optimizer must be an Optimizer, a list of them or None, not {type(optimizer).__name__}."
            )
        if any(optimizer is earlier for earlier in optimizers[:number]):
            raise ConfigError(f"The same {type(optimizer).__name__} is in the list of optimizers twice.")
        for index, group in enumerate(optimizer.param_groups):
            if group.get("differentiable"):
                raise ConfigError("An optimizer with differentiable=True cannot be sharded.")
            for position, parameter in enumerate(group["params"]):
                if id(parameter) not in names:
                    raise ConfigError(
                        f"Parameter {position} of group {index} of the {type(optimizer).__name__}, with shape "
                        f"{list(parameter.shape)}, is not in the model. Build the optimizer from this model's "
                        "parameters, or put all that it trains into one module."
                    )
                if any(getattr(value, "is_meta", False) for value in optimizer.state.get(parameter, {}).values()):
                    raise ConfigError(
                        f"The optimizer's state for {names[id(parameter)]} is on the meta device, so it has no "
                        "values. Make this optimizer after shard()."
                    )
        scopes.append(find_scope(optimizer, declared))
        if scopes[-1] == "tensor":
            by_parameter |= {id(p): "tensor" for group in optimizer.param_groups for p in group["params"]}
    return scopes, by_parameter


def check_ranks_agree(
    session: Session,
    config: Config,
    plan: Plan,
    optimizers: Sequence[torch.optim.Optimizer],
    device: torch.device,
) -> None:
    """A meeting."""
    names = {id(parameter): name for name, parameter in plan.parameters.items()}
    settings = config.model_dump(mode="json")
    settings["memory"]["offload_dir"] = settings["memory"]["offload_dir"] and "(set)"  # each host has its own disks
    facts = [f"device {device.type}"]
    for name, value in settings.items():
        fields = {f"{name}.{key}": item for key, item in value.items()} if isinstance(value, dict) else {name: value}
        facts += [f"{key}={item}" for key, item in fields.items()]
    for name, parameter in plan.parameters.items():
        state = "trainable" if parameter.requires_grad else "frozen"
        facts.append(f"{state} parameter {name} of shape {list(parameter.shape)} and {parameter.dtype}")
    for optimizer in optimizers:
        for index, group in enumerate(optimizer.param_groups):
            ours = (names[id(p)] for p in group["params"] if id(p) in names)
            facts += [f"{name} in group {index} of {type(optimizer).__name__}" for name in ours]
    for layout in plan.layouts:
        facts.append(f"unit {layout.name} of {len(layout.entries)} parameters in {layout.kind}")
        facts += [f"ties {entry.names}" for entry in layout.entries if len(entry.names) > 1]
    everyone = session.meet("shard()", facts, timeout=config.overlap.sync_timeout_secs)
    for rank, theirs in enumerate(everyone):
        if theirs is not everyone[0]:
            ours, other = next(pair for pair in zip_longest(everyone[0], theirs) if pair[0] != pair[1])
            raise ConfigError(
                f"All ranks must pass the same model and settings to shard(), but rank {session.names[0]} has "
                f"{ours or 'nothing more'} where rank {session.names[rank]} has {other or 'nothing more'}."
            )
