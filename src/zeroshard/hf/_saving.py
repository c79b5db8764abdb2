"""What `Accelerator.save_state` needs besides checkpoints: who has called it, and weights for the user's hooks."""

import time
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn

from zeroshard._engine import sharded_in
from zeroshard._torch_private import store_of

PATIENCE_SECS = 10.0


def is_left_to_rank_0(model: nn.Module, folder: object) -> bool:
    """Whether no other rank has come to save in time. Scripts for DDP may save on the main process only.

    All ranks that come get the same answer, however late. It decides the files' form, and no number.
    """
    session = sharded_in(model)[0].engine.session
    if session.size == 1:
        return False
    if dist.group.WORLD is None:  # `end_training()` has destroyed it
        return False
    store, key = store_of(), f"zeroshard/save_state/{session.meetings}/{folder}"
    deadline = time.monotonic() + PATIENCE_SECS
    while session.rank == 0 and not store.check([key]) and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(store.compare_set(key, "", "together" if session.rank else "alone") == b"alone")


def _gathering(name: str) -> Callable[..., Any]:
    def method(self: "WeightsOnDemand", *args: Any, **kwargs: Any) -> Any:
        if (model := vars(self).pop("_model", None)) is not None:
            self.update(model.state_dict())
        return getattr(OrderedDict, name)(self, *args, **kwargs)

    return method


class WeightsOnDemand(OrderedDict[str, Any]):
    """A sharded model's entry in the `weights` that a hook gets. Most hooks never read it, so it is gathered late."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model

    def copy(self) -> Any:
        return OrderedDict(self.items())

    def __reduce__(self) -> Any:
        return self.copy().__reduce__()

    def __or__(self, other: Any) -> Any:
        return self.copy() | other

    def __ror__(self, other: Any) -> Any:
        return other | self.copy()


for _name in "getitem setitem delitem contains iter reversed len eq ne ior repr".split():  # noqa: SIM905
    setattr(WeightsOnDemand, f"__{_name}__", _gathering(f"__{_name}__"))
for _name in "get keys values items pop popitem setdefault update clear move_to_end".split():  # noqa: SIM905
    setattr(WeightsOnDemand, _name, _gathering(_name))
