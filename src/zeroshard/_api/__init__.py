"""The front door."""

from zeroshard._api.defragment import defragment
from zeroshard._api.lockstep import lockstep, skip_backward
from zeroshard._api.shard import shard

__all__ = ["defragment", "lockstep", "shard", "skip_backward"]
