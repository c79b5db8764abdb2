"""Train PyTorch models that are too big for one device: add one line, and keep your loop and your results."""

from zeroshard._api import defragment, lockstep, shard, skip_backward
from zeroshard._checkpoint import export, latest, load, save, sharded_state_dict
from zeroshard._config import Config, GradScalerConfig, MemoryOptimizationConfig, OverlapConfig, ZeroStage
from zeroshard._engine import gathered
from zeroshard._errors import (
    CheckpointError,
    ConfigError,
    RankError,
    StorageError,
    UnsupportedError,
    ZeroShardError,
)
from zeroshard._estimate import Estimate, estimate
from zeroshard._handoff import sleep, stream_weights, wake
from zeroshard._lazy import lazy_init
from zeroshard._scaler import ShardedGradScaler
from zeroshard._stats import ZeroStats, stats

__all__ = [
    "CheckpointError",
    "Config",
    "ConfigError",
    "Estimate",
    "GradScalerConfig",
    "MemoryOptimizationConfig",
    "OverlapConfig",
    "RankError",
    "ShardedGradScaler",
    "StorageError",
    "UnsupportedError",
    "ZeroShardError",
    "ZeroStage",
    "ZeroStats",
    "defragment",
    "estimate",
    "export",
    "gathered",
    "latest",
    "lazy_init",
    "load",
    "lockstep",
    "save",
    "shard",
    "sharded_state_dict",
    "skip_backward",
    "sleep",
    "stats",
    "stream_weights",
    "wake",
]
