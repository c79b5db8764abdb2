"""The order in which a model's units were needed the last time, by which they are prefetched."""

from collections import Counter
from collections.abc import Iterator

from zeroshard._engine.state import Unit

_MOST_VISITS = 64  # to one place that are told apart

# The last two units that were needed, which tell forward from backward, and whether autograd has recorded.
_Place = tuple[Unit | None, Unit | None, bool]
_START: _Place = (None, None, False)


class Habit:
    """A place may be visited several times, with another unit after each: a loop may run forward twice, then back."""

    def __init__(self) -> None:
        self._followers: dict[_Place, list[Unit | None]] = {}  # at each visit; None where it was the end
        self._place, self._visits = _START, Counter[_Place]()

    @property
    def begun(self) -> bool:
        return self._place != _START

    @property
    def recording(self) -> bool:
        return self._place[2]

    def arrive(self, unit: Unit, recording: bool) -> bool:
        """Returns whether this is new ground, where nothing could have been predicted."""
        new = self._note(unit) and self.begun
        self._place = self._place[1], unit, recording or self.recording
        return new

    def ahead(self) -> Iterator[Unit]:
        """It may go round for ever."""
        place = self._place
        while (known := self._followers.get(place)) and (unit := known[min(self._visits[place], len(known) - 1)]):
            yield unit
            place = place[1], unit, place[2]

    def end(self) -> None:
        if self.begun:
            self._note(None)
            self.restart()

    def restart(self) -> None:
        self._place = _START
        self._visits.clear()

    def _note(self, follower: Unit | None) -> bool:
        known, visit = self._followers.setdefault(self._place, []), min(self._visits[self._place], _MOST_VISITS)
        new = visit == len(known)
        known[visit : visit + 1] = [follower]
        self._visits[self._place] += 1
        return new
