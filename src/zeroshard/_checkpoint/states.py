"""Turning the optimizer state that was saved for pieces of a parameter into that of the piece which this rank owns."""

from dataclasses import dataclass
from typing import Any

import torch

from zeroshard._checkpoint.holdings import Held, HeldOptimizer
from zeroshard._checkpoint.optimizers import State
from zeroshard._checkpoint.regions import Region, rearranged
from zeroshard._checkpoint.tensors import Joined, Unread
from zeroshard._checkpoint.trees import Wrapper, map_tree
from zeroshard._errors import CheckpointError


@dataclass(frozen=True)
class SavedPiece:
    """The state that was saved for a region of a parameter."""

    state: State
    region: Region


def fit_state(pieces: list[SavedPiece], held: Held, optimizer: HeldOptimizer, saved_dtype: torch.dtype) -> State:
    """`pieces` are those that overlap the rank's own, and `saved_dtype` is the parameter's in the checkpoint."""
    if len(pieces) == 1 and pieces[0].region == held.region:
        state = map_tree(pieces[0].state, _found)
    else:
        state = _recut([piece.state for piece in pieces], pieces, held, "state")

    def retype(value: Any) -> Any:
        """State follows its parameter to another dtype, unless the optimizer chose a dtype of its own for it."""
        if not (isinstance(value, Unread) and value.dtype.is_floating_point and held.dtype.is_floating_point):
            return value
        elementwise = value.shape == held.region.shape
        follows = elementwise or value.shape if optimizer.is_stock else elementwise and value.dtype == saved_dtype
        return value.to(held.dtype) if follows and value.dtype != held.dtype else value

    fitted = {key: value if key == "step" else map_tree(value, retype) for key, value in state.items()}
    if optimizer.is_stock and isinstance(fitted.get("step"), int | float):
        fitted["step"] = torch.tensor(float(fitted["step"]), device="cpu")
    return fitted


def _found(value: Any) -> Any:
    """A subclass is built now, since its own code may refuse, and nothing has changed yet."""
    if isinstance(value, Wrapper):
        return value.build("cpu")
    return Joined.of([value.cut(0, value.numel)], value.shape) if isinstance(value, Unread) else value


def _recut(values: list[Any], pieces: list[SavedPiece], held: Held, where: str) -> Any:
    """A tensor with its piece's shape is cut like the parameter. Numbers are alike for all pieces."""
    first = values[0]
    if isinstance(first, dict | list | tuple):
        keys = list(first) if isinstance(first, dict) else range(len(first))
        if any(len(value) != len(first) for value in values):
            raise CheckpointError(f"The ranks that saved the optimizer's {where} of {held.name} disagree about it.")
        items = {key: _recut([value[key] for value in values], pieces, held, f"{where}[{key!r}]") for key in keys}
        return type(first)(items if isinstance(first, dict) else items.values())
    pairs = [(piece.region, value) for piece, value in zip(pieces, values, strict=True)]
    if all(isinstance(value, Unread) and value.shape == region.shape for region, value in pairs):
        return Joined.of([rearranged(pairs, held.region)], held.region.shape)

    def shared(value: Any) -> Any:
        if isinstance(value, Wrapper) or (isinstance(value, Unread) and value.numel > 1):
            raise CheckpointError(
                f"The optimizer's {where} of {held.name} is not a plain tensor with a value for each element, so it "
                "cannot be cut where these ranks cut the parameter. Save and load such an optimizer with "
                'optimizer_scope="tensor", which keeps each parameter whole.'
            )
        return _found(value)

    return map_tree(first, shared)
