"""Settings, their checks, and the files that they are read from. Nothing here knows of tensors."""

from zeroshard._config.loading import resolve
from zeroshard._config.settings import (
    Config,
    GradScalerConfig,
    MemoryOptimizationConfig,
    OverlapConfig,
    ZeroStage,
    offloads_optimizer,
    offloads_parameters,
)

__all__ = [
    "Config",
    "GradScalerConfig",
    "MemoryOptimizationConfig",
    "OverlapConfig",
    "ZeroStage",
    "offloads_optimizer",
    "offloads_parameters",
    "resolve",
]
