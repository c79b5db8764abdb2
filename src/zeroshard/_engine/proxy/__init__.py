"""The stand-in tensor and its operators. They know the engine only as a `Store`."""

from zeroshard._engine.proxy.source import Source, Store
from zeroshard._engine.proxy.split import Partners, Split, SplitStandIn
from zeroshard._engine.proxy.standin import StandIn, as_parameter, class_beside, turn_into

__all__ = [
    "Partners",
    "Source",
    "Split",
    "SplitStandIn",
    "StandIn",
    "Store",
    "as_parameter",
    "class_beside",
    "turn_into",
]
