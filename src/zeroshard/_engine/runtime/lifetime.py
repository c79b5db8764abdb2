"""Whether a model's shards can be used."""

import os
import weakref
from collections.abc import Callable
from enum import Enum

from zeroshard._engine.state import Member
from zeroshard._errors import UnsupportedError


class Life(Enum):
    """Each value says why not."""

    AWAKE = ""
    ASLEEP = "is asleep. Call zeroshard.wake(model) on all ranks."
    FORKED = "is sharded, so a forked process cannot use it. Give that a state_dict() or a deep copy."
    RELEASED = (
        "has been deleted, and its shards with it. "
        "Keep a reference to the model, or take a copy with state_dict() or clone() first."
    )


class Lifetime:
    def __init__(self) -> None:
        self.state = Life.AWAKE
        self.lease: Callable[[], object] = lambda: None  # gives what holds the model, until this rank has dropped it
        _ALL.add(self)

    def check(self, member: Member | None = None) -> None:
        if self.state is not Life.AWAKE:
            raise UnsupportedError(f"The model{f' of {member.name}' if member else ''} {self.state.value}")


def _in_forked_child() -> None:
    for lifetime in _ALL:
        if lifetime.state is Life.AWAKE:
            lifetime.state = Life.FORKED


_ALL: weakref.WeakSet[Lifetime] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):  # Windows has none
    os.register_at_fork(after_in_child=_in_forked_child)
