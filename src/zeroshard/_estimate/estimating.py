"""`estimate`: its arguments, and the search for settings that fit."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from zeroshard._config import Config, resolve
from zeroshard._config.messages import show
from zeroshard._config.sizes import byte_count
from zeroshard._config.translation import merged
from zeroshard._errors import ConfigError
from zeroshard._estimate.adapters import adapt
from zeroshard._estimate.batches import Loss, usual_loss
from zeroshard._estimate.estimator import Estimate, Estimator
from zeroshard._estimate.holdings import Probe
from zeroshard._estimate.trace import copy_without_values, shapes_only
from zeroshard._plan import Kept, Scope, Selection
from zeroshard._plan.packed import is_packed

_MOST = 1 << 20  # ranks, rows of a batch, and so on
_LONGEST_SEQUENCE = 1 << 24


def estimate(
    model: nn.Module,
    world_size: int,
    config: Config | Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    optimizer: Callable[..., Optimizer] | Optimizer | None = torch.optim.Adam,
    batch_size: int | None = None,
    sequence_length: int | None = None,
    loss: Loss | None = None,
    accumulation_steps: int = 1,
    lora_rank: int | None = None,
    weight_bits: int | None = None,
    device_memory: int | str | None = None,
    units: Selection | None = None,
    keep_fp32: Kept | None = None,
    optimizer_scope: Scope | None = None,
    **settings: Any,
) -> Estimate:
    """The bytes that each of `world_size` ranks would hold after `shard` and a step, and at the step's peak.

    Args:
        model: It may be on the meta device, or built in `lazy_init`. It is neither run nor changed.
        optimizer: What trains the trainable parameters: a class, a function of parameters that makes an optimizer, or
            an optimizer whose class and defaults are meant. None for a model that only runs forward.
        batch_size: Of one rank, in one forward pass. With it activations are counted, by running a copy of the model on
            tensors without values. One with an embedding gets tokens, and a cross-entropy loss unless it has its own.
        sequence_length: Of each row of that batch.
        loss: In place of those two, for any other input: a function that gets the copy, runs it on one batch, and
            returns the loss.
        accumulation_steps: Above 1, a pass finds the gradients of the one before in memory.
        lora_rank: Count the model as frozen, with adapters of this rank on each linear layer of its blocks.
        weight_bits: Count those layers as frozen and quantised to 4 or 8 bits. A model that already has adapters or
            quantised weights needs neither argument.
        device_memory: Bytes, or a text such as "24GiB". The result then says whether the job fits, and what would.

    The other arguments are those of `shard`. All counts as it would on an accelerator.
    """
    config = resolve(config, settings)
    if not isinstance(model, nn.Module):
        raise ConfigError(f"The model must be a torch.nn.Module, not {type(model).__name__}.")
    _check_count("world_size", world_size)
    _check_count("accumulation_steps", accumulation_steps)
    if config.memory_budget is not None:
        raise ConfigError("memory_budget: chooses as training runs. Pass device_memory= to learn what would fit.")
    limit = None if device_memory is None else _memory(device_memory)
    if lora_rank is not None or weight_bits is not None:
        model, units, keep_fp32 = adapted(model, lora_rank, weight_bits, units, keep_fp32)
    probe = None if optimizer is None else Probe(optimizer, optimizer_scope)
    loss = loss_for(model, batch_size, sequence_length, loss)
    estimator = Estimator(
        model, world_size, probe, _reusable(units), _reusable(keep_fp32), loss, accumulation_steps > 1
    )
    found = estimator.under(config)
    if limit is None:
        return found
    fitting = _fastest(estimator, config, limit)
    return dataclasses.replace(found, fits=found.needed_bytes <= limit, fitting_settings=fitting)


def adapted(model: nn.Module, lora_rank: int | None, weight_bits: int | None, *selections: Any) -> tuple[Any, ...]:
    """A changed copy of the model, and the selections of modules as they name those of the copy."""
    if lora_rank is not None:
        _check_count("lora_rank", lora_rank)
    if weight_bits is not None and (type(weight_bits) is not int or weight_bits not in (4, 8)):
        raise ConfigError(f"weight_bits: should be 4 or 8; got {show(weight_bits)}.")
    if any(map(is_packed, model.parameters())):
        raise ConfigError(
            "The model is quantised already, so add its adapters too, in place of lora_rank or weight_bits."
        )
    twins = {id(parameter): shapes_only(parameter, parameter.dtype) for parameter in model.parameters()}
    copies = copy_without_values((model, *map(_reusable, selections)), twins)
    adapt(copies[0], lora_rank, weight_bits)
    return copies


def loss_for(model: nn.Module, batch_size: int | None, sequence_length: int | None, loss: Loss | None) -> Loss | None:
    if loss is not None and (not callable(loss) or batch_size is not None or sequence_length is not None):
        raise ConfigError("loss: should be a function of the model, in place of batch_size and sequence_length.")
    if batch_size is None and sequence_length is not None:
        raise ConfigError("batch_size: is needed beside sequence_length.")
    if batch_size is None:
        return loss
    _check_count("batch_size", batch_size)
    if sequence_length is not None:
        _check_count("sequence_length", sequence_length, _LONGEST_SEQUENCE)
    return usual_loss(model, batch_size, sequence_length)


def _fastest(estimator: Estimator, config: Config, limit: int) -> dict[str, Any] | None:
    given = config.model_dump(mode="json", exclude_unset=True)
    for remedy in estimator.remedies():
        try:
            candidate = resolve(None, settings := merged(remedy, given))
        except ConfigError:  # it contradicts a setting of the user's
            continue
        if estimator.under(candidate).needed_bytes <= limit:
            return settings
    return None


def _reusable(selection: Any) -> Any:
    """Each plan goes through it again."""
    return list(selection) if hasattr(selection, "__next__") else selection


def _check_count(name: str, value: object, most: int = _MOST) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise ConfigError(f"{name}: should be a whole number from 1 to {most}; got {show(value)}.")


def _memory(value: object) -> int:
    nbytes = byte_count(value) if isinstance(value, str) else value
    if type(nbytes) is not int or nbytes < 1:
        raise ConfigError(f'device_memory: should be bytes, or a size such as "24GiB"; got {show(value)}.')
    return nbytes
