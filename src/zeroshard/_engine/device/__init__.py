"""Streams, memory and tiers. The only layer that asks whether the device is a CPU; it knows nothing of sharding."""

from zeroshard._engine.device.arena import Arena
from zeroshard._engine.device.devices import Device, Stream, Work, open_device, usable_cores
from zeroshard._engine.device.heap import keep_heap, trim_heap
from zeroshard._engine.device.memory import HOST, aligned, allocate, carve, fingerprint, plain
from zeroshard._engine.device.pool import Pool
from zeroshard._engine.device.tiers import FileTier, PinnedTier, Tier, choose_tier, pinned_blocks
from zeroshard._engine.device.waits import Cause
from zeroshard._engine.device.worker import Watch, Worker, finish

__all__ = [
    "HOST",
    "Arena",
    "Cause",
    "Device",
    "FileTier",
    "PinnedTier",
    "Pool",
    "Stream",
    "Tier",
    "Watch",
    "Work",
    "Worker",
    "aligned",
    "allocate",
    "carve",
    "choose_tier",
    "fingerprint",
    "finish",
    "keep_heap",
    "open_device",
    "pinned_blocks",
    "plain",
    "trim_heap",
    "usable_cores",
]
