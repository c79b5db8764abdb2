"""From a batch's size to a step: what a model is called with, and what its loss is."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from zeroshard._errors import ConfigError

Loss = Callable[[nn.Module], Tensor]  # runs the model on one batch


def usual_loss(model: nn.Module, batch_size: int, sequence_length: int | None) -> Loss:
    """A model with an embedding gets tokens, and any other what its first linear layer takes."""
    rows = (batch_size,) if sequence_length is None else (batch_size, sequence_length)
    if any(isinstance(module, nn.Embedding) for module in model.modules()):
        if sequence_length is None:
            raise ConfigError("sequence_length: is needed beside batch_size, since the model takes tokens.")
        return lambda model: _on_tokens(model, torch.ones(rows, dtype=torch.int64))
    first = next((module for module in model.modules() if list(module.parameters(recurse=False))), None)
    attends = isinstance(first, nn.MultiheadAttention)
    if (width := getattr(first, "embed_dim" if attends else "in_features", None)) is None:
        raise ConfigError(
            "batch_size: the model starts with no embedding or linear layer, so its input is not known. Pass a "
            "function in its place, as in loss=lambda model: model(torch.empty(8, 3, 224, 224)).sum()."
        )
    dtype = next((p.dtype for p in model.parameters() if p.is_floating_point()), None)
    return lambda model: _result(model(torch.empty(*rows, width, dtype=dtype))).float().square().mean()


def _on_tokens(model: nn.Module, tokens: Tensor) -> Tensor:
    accepted = _keywords(model)
    if "input_ids" not in accepted:
        logits = _result(model(tokens))
        return nn.functional.cross_entropy(logits.float().flatten(0, -2), tokens.new_zeros(logits.shape[:-1].numel()))
    options: dict[str, Any] = {"input_ids": tokens}
    if "labels" in accepted:
        for_each_row = any("SequenceClassification" in type(module).__name__ for module in model.modules())
        options["labels"] = tokens[:, 0] if for_each_row else tokens
    if getattr(getattr(model, "config", None), "use_cache", False):
        options["use_cache"] = False  # as the Trainer sets it
    return _result(model(**options)).float().mean()


def _keywords(model: nn.Module) -> Collection[str]:
    """A wrapper that names no arguments, as peft's and the compiler's, passes them on to the module inside."""
    parameters = inspect.signature(model.forward).parameters
    passes_on = all(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters.values())
    inner = next(model.children(), None)
    return _keywords(inner) if passes_on and inner is not None else parameters


def _result(output: Any) -> Tensor:
    """transformers puts the loss first."""
    while not isinstance(output, Tensor):
        if not isinstance(output, Mapping | list | tuple) or not output:
            raise ConfigError(f"The model returns a {type(output).__name__}, in which no tensor was found.")
        output = next(iter(output.values() if isinstance(output, Mapping) else output))
    return output
