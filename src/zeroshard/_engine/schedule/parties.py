"""What the coordinator knows of the ranks. Ranks that are alike form one party, so its work does not grow with them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from zeroshard._engine.schedule.protocol import ON_DEVICE, Counts, Request, Sighting, members_of


@dataclass(eq=False)
class Party:
    ranks: int
    seen: Sighting = field(default_factory=Sighting)  # exact if the ranks wait, else a lower bound
    request: Request | None = None
    since: float = 0.0  # when it asked, or was first seen as it is now
    missed: float = 0.0  # how long a gather has waited for it in vain, if it has not come since

    @property
    def asked(self) -> Request:
        assert self.request is not None
        return self.request


class Parties:
    """Each rank is in exactly one."""

    def __init__(self, size: int) -> None:
        self.everyone = (1 << size) - 1
        self.all = [Party(self.everyone)]

    @property
    def waiting(self) -> list[Party]:
        return [party for party in self.all if party.request is not None]

    @property
    def absent(self) -> list[Party]:
        return [party for party in self.all if party.request is None]

    def ask(self, ranks: int, request: Request, now: float) -> None:
        self._put(Party(ranks, Sighting(counts=request.counts, abandoned=request.abandoned), request, now))

    def see(self, ranks: int, seen: Sighting, now: float) -> None:
        for party in self.absent:
            if party.ranks & ranks and party.seen != seen:
                self._put(replace(party, ranks=party.ranks & ranks, seen=seen, since=now))

    def reset(self) -> None:
        self.all = [Party(self.everyone)]

    def ahead(self) -> list[Party]:
        """The absent parties that have issued a collective which a waiting one has not, or one of themselves."""
        held, ahead = self.waiting, list[Party]()
        while more := [party for party in leading(self.absent, held + ahead) if party not in ahead]:
            ahead += more
        return ahead

    def _put(self, new: Party) -> None:
        for party in self.all:
            party.ranks &= ~new.ranks
        self.all = [party for party in self.all if party.ranks]
        for party in self.all:
            if (party.request, party.seen, party.missed) == (new.request, new.seen, new.missed):
                party.ranks |= new.ranks
                party.since = party.since if party.request else new.since
                return
        self.all.append(new)


def ranks_of(parties: Iterable[Party]) -> int:
    return sum(party.ranks for party in parties)


def leading(parties: list[Party], others: list[Party], *, on_device: bool = False) -> list[Party]:
    """Those of `parties` that have issued a collective of the user's that one of `others` has yet to issue."""
    least: Counts = {}
    for group in {group for party in parties for group in party.seen.counts}:
        members = members_of(group)
        counts = [other.seen.counts.get(group, 0) for other in others if other.ranks & members]
        if counts and (group.endswith(ON_DEVICE) or not on_device):
            least[group] = min(counts)
    return [party for party in parties if any(n > least.get(group, n) for group, n in party.seen.counts.items())]
