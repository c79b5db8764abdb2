"""Whether a model's shards can be used."""

from enum import Enum, auto

from zeroshard._engine.schedule import Session
from zeroshard._engine.state import Member
from zeroshard._errors import UnsupportedError


class Life(Enum):
    AWAKE = auto()
    ASLEEP = auto()  # from sleep() until wake(): the state has left the device
    RELEASED = auto()  # all ranks have dropped the model, and its memory is gone


class Lifetime:
    def __init__(self, session: Session) -> None:
        self.state = Life.AWAKE
        self._session = session

    def check(self, member: Member | None = None) -> None:
        if self.state is Life.RELEASED:
            raise UnsupportedError(
                f"The sharded model{f' of {member.name}' if member else ''} has been deleted, and its shards with it. "
                "Keep a reference to the model, or take a copy with state_dict() or clone() first."
            )
        if self.state is Life.ASLEEP:
            raise UnsupportedError(
                f"The model{f' of {member.name}' if member else ''} is asleep. Call zeroshard.wake(model) on all ranks."
            )
        self._session.check_process(member.name if member else "The model")
