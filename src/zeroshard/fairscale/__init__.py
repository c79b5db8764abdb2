"""FairScale's sharding interface over zeroshard's engine: change the imports, and the script runs."""

from zeroshard.fairscale._fsdp import FullyShardedDataParallel
from zeroshard.fairscale._oss import OSS, ShardedDataParallel
from zeroshard.fairscale._recompute import checkpoint_wrapper
from zeroshard.fairscale._scaler import ShardedGradScaler
from zeroshard.fairscale._wrap import auto_wrap, config_auto_wrap_policy, default_auto_wrap_policy, enable_wrap, wrap

__all__ = [
    "OSS",
    "FullyShardedDataParallel",
    "ShardedDataParallel",
    "ShardedGradScaler",
    "auto_wrap",
    "checkpoint_wrapper",
    "config_auto_wrap_policy",
    "default_auto_wrap_policy",
    "enable_wrap",
    "wrap",
]
