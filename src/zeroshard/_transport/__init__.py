"""Moving ranges of flat buffers among a group of ranks. Nothing here knows of modules."""

from zeroshard._transport.base import Deliver, Peers, Pending, Transfer, Transport, ranges, sum_into, tag_of
from zeroshard._transport.choice import open_transport, over_network
from zeroshard._transport.compression import Compressor
from zeroshard._transport.lane import Lane
from zeroshard._transport.reducer import Reducer

__all__ = [
    "Compressor",
    "Deliver",
    "Lane",
    "Peers",
    "Pending",
    "Reducer",
    "Transfer",
    "Transport",
    "open_transport",
    "over_network",
    "ranges",
    "sum_into",
    "tag_of",
]
