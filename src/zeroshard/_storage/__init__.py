"""Where a shard rests, and where transfer buffers come from. Nothing here knows of ranks."""

from zeroshard._storage.arena import Arena
from zeroshard._storage.heap import Trimmer, reuse_heap, spare_heap, trim_heap, trim_large_heap
from zeroshard._storage.memory import allocate, carve
from zeroshard._storage.places import FilePlace, HostPlace, Place, choose_place
from zeroshard._storage.pool import Pool

__all__ = [
    "Arena",
    "FilePlace",
    "HostPlace",
    "Place",
    "Pool",
    "Trimmer",
    "allocate",
    "carve",
    "choose_place",
    "reuse_heap",
    "spare_heap",
    "trim_heap",
    "trim_large_heap",
]
