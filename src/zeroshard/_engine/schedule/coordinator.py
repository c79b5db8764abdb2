"""The rules that turn the ranks' requests into responses. A pure state machine: no sockets, threads or clock."""

import math
from collections import Counter
from collections.abc import Callable
from typing import Any

from zeroshard._engine.schedule import reports
from zeroshard._engine.schedule.health import PROBE_SECS, Health
from zeroshard._engine.schedule.parties import Parties, Party, leading, ranks_of
from zeroshard._engine.schedule.protocol import (
    Ask,
    Down,
    Message,
    Request,
    Response,
    Sighting,
    busiest_group,
    encode,
    ranks_in,
)

Send = Callable[[int, Down, Message], None]


class Coordinator:
    """Ranks are numbered from 0 here; `names` gives the numbers that users know them by."""

    def __init__(self, names: list[int], parents: list[int], send: Send) -> None:
        self._send = send
        self._parties = Parties(len(names))
        self._everyone = self._parties.everyone
        self._health = Health(names, parents, self._parties, send)
        self._announced: dict[tuple[int, str], tuple[int, int]] = {}  # the latest turn, and who has announced it
        self._side = self._meetings = 0

    @property
    def over(self) -> bool:
        return self._health.over

    @property
    def complete(self) -> bool:
        """Whether every rank waits for a response."""
        return not self._parties.absent

    def receive(self, ranks: int, message: Message, now: float) -> None:
        match message:
            case {"request": fields}:
                self._parties.ask(ranks, Request(**fields), now)
                self._health.arrived(now)
            case {"seen": fields}:
                self._health.answered(ranks, seen := Sighting(**fields))
                if seen.meetings == self._meetings:  # counts may start anew at a meeting
                    self._parties.see(ranks, seen, now)
            case {"announce": [client, event, turn]}:
                self._announce(ranks, client, event, turn)
            case {"overdue": [what, waited, patience]}:
                self._health.call_roll(ranks, what, waited, now + patience)
            case {"failed": reason}:
                self._health.lost(ranks, reason)
            case {"pass on": text}:
                self._health.close({"fail": text})

    def decide(self, now: float) -> float:
        """Give every response that is due. Returns when to call again if nothing arrives."""
        while not self.over and self._parties.waiting and self._decide_one(now):
            self._health.progressed(now)
        busy = not self.over and self._health.watch(now)
        return now + PROBE_SECS if busy else math.inf

    def _announce(self, ranks: int, client: int, event: str, turn: int) -> None:
        """Tell all ranks once all have said the same. An older turn counts for nothing."""
        latest, earlier = self._announced.get((client, event), (turn, 0))
        if turn >= latest:
            self._announced[client, event] = turn, (ranks := ranks | earlier * (turn == latest))
            if ranks == self._everyone:
                del self._announced[client, event]
                self._send(ranks, Down.MONITOR, {"all": [client, event, turn]})

    def _decide_one(self, now: float) -> bool:
        waiting = self._parties.waiting
        by_ask = {ask: [party for party in waiting if party.asked.ask == ask] for ask in Ask}
        ahead = leading(waiting, by_ask[Ask.MEET], on_device=True)
        if ahead and not any(party.asked.failed for party in waiting):
            self._health.deadlock(ahead)  # a launch inside the meeting would be paired with their collective
            return False
        if any(map(self._skip, by_ask[Ask.SKIP])):
            return True
        if fetches := by_ask[Ask.FETCH]:
            return self._transfer(fetches, fetches[0], together=False)
        ended, transfers = by_ask[Ask.END], by_ask[Ask.GATHER] + by_ask[Ask.REDUCE]
        if any(party.asked.strict for party in transfers):
            return self._strictly(transfers)
        if gathers := [party for party in by_ask[Ask.GATHER] if ended or party.asked.patience is not None]:
            return self._timed(gathers, now) if not ended else self._transfer(gathers, gathers[0], together=False)
        if ended:
            return self._end(ended)
        return self._firmly(transfers) if transfers else self._meet()

    def _skip(self, party: Party) -> bool:
        """Passing a group's mark counts as a collective of all ranks, so the counts tell who has."""
        (group,), marks = party.asked.key, f"{self._everyone:x}"
        mates = [other for other in self._parties.all if other.ranks & group]
        leads = [mate.seen.counts.get(marks, 0) - party.seen.counts.get(marks, 0) for mate in mates]
        if max(leads) > 0:
            return self._answer(Response(Ask.SKIP, (), party.ranks), party.ranks)
        agreed = not any(leads) and all(mate.request and mate.asked.ask == Ask.SKIP for mate in mates)
        return agreed and self._answer(Response(Ask.SKIP, (), group, granted=True), group)

    def _timed(self, gathers: list[Party], now: float) -> bool:
        first, absent = _neediest(gathers), self._parties.absent
        patience = min(party.asked.patience or 0.0 for party in gathers)
        hopeless = any(party.missed >= patience for party in absent) or self._parties.ahead()
        if absent and not hopeless:
            if now - min(party.since for party in gathers) < patience:
                return False
            for party in absent:
                party.missed = patience
        return self._transfer(gathers, first, together=True)

    def _firmly(self, transfers: list[Party]) -> bool:
        """Decided only when no rank can still come, and by the requests alone."""
        if len(self._parties.ahead()) < len(self._parties.absent):
            return False
        latest = max(party.seen.abandoned for party in self._parties.all)
        if late := [party for party in transfers if party.asked.ask == Ask.REDUCE and party.seen.abandoned < latest]:
            return self._answer(Response(Ask.REDUCE, late[0].asked.key, late[0].ranks, void=True), late[0].ranks)
        # Those that are ahead wait: the others might not have seen them arrive, had the timing been different.
        ahead = leading(transfers, transfers)
        transfers = [party for party in transfers if party not in ahead] or transfers
        if gathers := [party for party in transfers if party.asked.ask == Ask.GATHER]:
            return self._transfer(transfers, _neediest(gathers), together=True)
        # Backward meets units from last to first, so the highest key is the rank that has furthest to go.
        return self._transfer(transfers, max(transfers, key=lambda party: party.asked.key), together=True)

    def _strictly(self, transfers: list[Party]) -> bool:
        if not self.complete:
            return False
        if any(party.asked.key != transfers[0].asked.key for party in self._parties.all):
            self._health.fail("Ranks used different parameters.", reports.BROKEN_PROMISE)
            return False
        return self._transfer(transfers, transfers[0], together=True)

    def _transfer(self, candidates: list[Party], first: Party, *, together: bool) -> bool:
        """`together` has all ranks launch it, if all are here and at the same point among the user's collectives."""
        request, waiting = first.asked, self._parties.waiting
        ranks = ranks_of(party for party in candidates if party.asked.key == request.key)
        response = Response(request.ask, request.key, ranks, firm=request.patience is None)
        usable = together and self.complete and not any(party.asked.aside for party in waiting)
        if usable and not leading(waiting, waiting):
            offers = {party.asked.offer for party in waiting}
            response.granted = ranks == self._everyone and offers == {request.offer} != {""}
            response.after = self._side
            return self._answer(response, self._everyone)
        self._side += 1
        response.side, response.meetings = self._side, self._meetings
        self._send(self._everyone, Down.MONITOR, {"serve": vars(response)})
        return self._answer(response, ranks)

    def _end(self, ended: list[Party]) -> bool:
        needy = (party for party in self._parties.waiting if party.asked.ask != Ask.SKIP or self.complete)
        if others := ranks_of(needy) & ~ranks_of(ended):
            headline = f"This call needs all ranks, and {self._health.miss(ended)} will not come."
            return self._refuse(self._health.report(headline, reports.MISMATCH), others)
        if self.complete:
            self._health.close({"bye": True})
        return False

    def _meet(self) -> bool:
        if not self.complete:
            return False
        parties, first = self._parties.all, self._parties.all[0].asked
        if any(party.asked.key != first.key for party in parties):
            return self._refuse(self._health.report("Ranks are in different calls.", reports.MISMATCH), self._everyone)
        if any(party.seen.abandoned != first.abandoned for party in parties):
            passes = {party.ranks: f"abandoned {party.seen.abandoned} backward passes" for party in parties}
            headline = "The ranks' gradients are not of the same passes."
            return self._refuse(self._health.report(headline, reports.ABANDONED, passes), self._everyone)
        notes: dict[bytes, list[Any]] = {}
        groups = Counter[int]()  # each with the ranks whose busiest it is
        for party in sorted(parties, key=_lowest_rank):
            notes.setdefault(encode({"": party.asked.note}), [0, party.asked.note])[0] |= party.ranks
            groups[busiest_group(party.asked.counts, self._everyone)] |= party.ranks
        self._meetings += 1
        response = Response(Ask.MEET, first.key, self._everyone, after=self._side)
        response.notes = [(ranks, note) for ranks, note in notes.values()]
        response.grouped = all(group == ranks for group, ranks in groups.items())
        self._answer(response, self._everyone)
        self._parties.reset()
        return True

    def _refuse(self, text: str, ranks: int) -> bool:
        """An error after which the ranks are still in step, so that they may catch it and go on."""
        for party in self._parties.waiting:
            party.seen.abandoned *= not party.ranks & ranks
        return self._answer(Response(Ask.MEET, (), ranks, error=text), ranks)

    def _answer(self, response: Response, to: int) -> bool:
        self._send(to, Down.MAIN, {"response": vars(response)})
        for party in self._parties.waiting:
            if party.ranks & response.ranks:
                party.request = None
        return True


def _neediest(gathers: list[Party]) -> Party:
    """Serving the rank that has had the fewest lets it catch up, after which the ranks share their gathers again."""
    return min(gathers, key=lambda party: (party.asked.served, _lowest_rank(party)))


def _lowest_rank(party: Party) -> int:
    return ranks_in(party.ranks & -party.ranks)[0]
