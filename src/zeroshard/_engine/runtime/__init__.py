"""When a model's weights are gathered, its gradients reduced and its shards stepped. It sees no user's object."""

from zeroshard._engine.runtime.assembly import equip
from zeroshard._engine.runtime.backward import Backward
from zeroshard._engine.runtime.context import Context
from zeroshard._engine.runtime.engine import Engine
from zeroshard._engine.runtime.lifetime import Life
from zeroshard._engine.runtime.reductions import IN_FLIGHT_BYTES, Surface
from zeroshard._engine.runtime.stepper import Pieces
from zeroshard._engine.runtime.store import Store

__all__ = [
    "IN_FLIGHT_BYTES",
    "Backward",
    "Context",
    "Engine",
    "Life",
    "Pieces",
    "Store",
    "Surface",
    "equip",
]
