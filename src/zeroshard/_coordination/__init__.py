"""Agreement among ranks on what happens next. Nothing here knows what the transferred bytes mean.

want     What a rank asks for: a gather, a fetch, a reduction, a meeting, or to end.
verdict  The arbiter's answer. All ranks get verdicts in one order, which is the one launch order that NCCL needs.
parked   A rank that is waiting for a verdict. Its own thread can take part in other ranks' transfers.
away     A rank that is in the user's code. Its service thread stands in for it, over the side path.
deputy   A thread that asks and transfers for a CPU rank, in the order of its wants, while the user's thread goes on.
ahead    A rank that has issued a collective of the user's which another has not. It cannot come until that one has.
"""

from zeroshard._coordination import reports
from zeroshard._coordination.coordinator import Client, Coordinator, Meeting, any_failure, coordinator_for
from zeroshard._coordination.protocol import Ask, Verdict, Want
from zeroshard._coordination.wire import Wire

__all__ = [
    "Ask",
    "Client",
    "Coordinator",
    "Meeting",
    "Verdict",
    "Want",
    "Wire",
    "any_failure",
    "coordinator_for",
    "reports",
]
