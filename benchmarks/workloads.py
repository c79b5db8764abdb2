"""What is trained, where, and for how long."""

from dataclasses import dataclass, field
from pathlib import Path

BACKENDS = {"cpu": "gloo", "emu": "cpu:gloo,emu:eccl", "cuda": "cpu:gloo,cuda:nccl"}


@dataclass(frozen=True)
class Workload:
    width: int
    blocks: int
    vocabulary: int = 256
    sequences: int = 1
    length: int = 128
    ranks: int = 2
    tensor_parallel: int = 1
    """So many neighbouring ranks work on one batch."""
    device: str = "cpu"
    backend: str | None = None
    """By default, the device's own in `BACKENDS`."""
    block_units: bool = False
    """Each block is a unit. Otherwise zeroshard plans its own, and FSDP2 also wraps the embedding and the head."""
    bf16: bool = False
    clip: bool = False
    optimizer: str = "AdamW"
    rates: dict[str, float] = field(default_factory=dict)
    """Changes to the emulator's cost model."""


@dataclass(frozen=True)
class Options:
    """What the command line gives to each benchmark."""

    steps: int
    tuned_malloc: bool
    scratch: Path
