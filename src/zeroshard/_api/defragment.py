"""Giving back what is idle."""

import torch
from torch import nn

from zeroshard._engine import engine_of
from zeroshard._storage import trim_heap


def defragment(model: nn.Module) -> int:
    """Give this rank's idle memory back to the system or the device, and return the bytes freed.

    They are those of the transfer buffers, which the next step takes again, and of the accelerator's cache. The free
    pages of the C heap go back too, but are not counted.
    """
    engine = engine_of(model)
    freed = engine.release_idle()
    if engine.device.type != "cpu":
        reserved = torch.accelerator.memory_reserved(engine.device)
        torch.accelerator.empty_cache()
        freed += reserved - torch.accelerator.memory_reserved(engine.device)
    trim_heap()
    return freed
