"""Moving ranges of flat buffers among a group of ranks. Nothing here knows of modules, or decides when."""

from zeroshard._engine.comm.choice import Meet, open_transport, over_network, subgroup
from zeroshard._engine.comm.chunks import chunk_columns, reduce_in_chunks, take_mean
from zeroshard._engine.comm.collective import broadcast
from zeroshard._engine.comm.reduction import Reducer
from zeroshard._engine.comm.transport import Peers, Transport, ranges
from zeroshard._engine.comm.wire import Wire, gloo_probe

__all__ = [
    "Meet",
    "Peers",
    "Reducer",
    "Transport",
    "Wire",
    "broadcast",
    "chunk_columns",
    "gloo_probe",
    "open_transport",
    "over_network",
    "ranges",
    "reduce_in_chunks",
    "subgroup",
    "take_mean",
]
