"""Who launches what, in which order, and whether all ranks are well. Nothing here knows of tensors."""

from zeroshard._engine.schedule import reports
from zeroshard._engine.schedule.joining import Card, connect, introduce
from zeroshard._engine.schedule.order import GRACE_SECS
from zeroshard._engine.schedule.protocol import Ask, Key, Request, Response, mask_of, ranks_in
from zeroshard._engine.schedule.session import Meeting, Session

__all__ = [
    "GRACE_SECS",
    "Ask",
    "Card",
    "Key",
    "Meeting",
    "Request",
    "Response",
    "Session",
    "connect",
    "introduce",
    "mask_of",
    "ranks_in",
    "reports",
]
