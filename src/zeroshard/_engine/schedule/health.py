"""The coordinator's watch over ranks that are late, stuck or gone, and its reports of them. As pure as it is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from zeroshard._engine.schedule import reports
from zeroshard._engine.schedule.parties import Parties, Party, leading, ranks_of
from zeroshard._engine.schedule.protocol import Ask, Down, Message, Sighting, mask_of, ranks_in

PROBE_SECS = 0.05  # an absent rank is asked where it is after this long, and then ever less often
STUCK_SECS = 5.0  # a rank that has been in a collective of the user's for this long is taken to be blocked in it
_SLOWEST_PROBE_SECS = 0.5
_WARN_SECS = 60.0
_WARNED_RANKS = 4


@dataclass
class _Roll:
    """A call to all monitors, made when a rank has waited too long, to learn whose fault that is."""

    caller: int
    what: str  # what it waits for, or "" if it only suspects that its device waits
    waited: float
    until: float
    answers: dict[int, Sighting] = field(default_factory=dict)


class Health:
    def __init__(
        self, names: list[int], parents: list[int], parties: Parties, send: Callable[[int, Down, Message], None]
    ) -> None:
        self.over = False
        self._names, self._parents, self._parties, self._send = names, parents, parties, send
        self._progress = self._next_probe = 0.0
        self._warned = False
        self._roll: _Roll | None = None

    def progressed(self, now: float) -> None:
        self._progress, self._next_probe, self._warned = now, now, False

    def arrived(self, now: float) -> None:
        """While ranks keep coming, the rest are only slower, and a probe would slow them further."""
        if self._roll is None:
            self._next_probe = max(self._next_probe, now + PROBE_SECS)

    def call_roll(self, ranks: int, what: str, waited: float, until: float) -> None:
        if self._roll is None or (what and not self._roll.what):
            self._roll, self._next_probe = _Roll(ranks, what, waited, until), 0.0

    def answered(self, ranks: int, seen: Sighting) -> None:
        if self._roll is not None:
            self._roll.answers.update(dict.fromkeys(ranks_in(ranks), seen))

    def watch(self, now: float) -> bool:
        """Probe the absent ranks, and speak up about them. Returns whether there is anything to watch."""
        waiting = self._parties.waiting
        idle = waiting + [party for party in self._parties.absent if party.seen.finished]
        if self._roll is not None:
            self._probe(self._parties.everyone, now, _SLOWEST_PROBE_SECS)
            self._judge(self._roll, now)
        elif idle:
            waited = now - max(min(party.since for party in idle), self._progress)
            if waited >= PROBE_SECS:
                self._probe(ranks_of(self._parties.absent), now, min(waited / 2, _SLOWEST_PROBE_SECS))
                self._watch_absent(waiting, waited, now)
        return bool(self._roll or idle)

    def lost(self, ranks: int, reason: str) -> None:
        culprit = ranks & -ranks
        others = {rest: text for mask, text in self._activities().items() if (rest := mask & ~culprit)}
        self.close({"fail": self.report(f"{self.name(culprit).capitalize()} {reason}", "", others)})

    def deadlock(self, parties: list[Party]) -> None:
        strict, stuck = any(party.asked.strict for party in self._parties.waiting), self.name(ranks_of(parties))
        headline = f"Deadlock: {stuck} went on to a collective that the others cannot reach."
        if ended := [party for party in self._parties.waiting if party.asked.ask == Ask.END]:
            headline = f"Deadlock: {self.miss(ended)} will not come to a collective, in which others wait."
        self.fail(headline, reports.BROKEN_PROMISE if strict else reports.MISMATCH)

    def miss(self, ended: list[Party]) -> str:
        """Tell ranks that they have ended too soon, and return their names."""
        self._send(ranks_of(ended), Down.MONITOR, {"missed": True})
        return self.name(ranks_of(ended))

    def fail(self, headline: str, remedy: str = "") -> None:
        self.close({"fail": self.report(headline, remedy)})

    def close(self, message: Message) -> None:
        if not self.over:
            self.over = True
            self._send(self._parties.everyone, Down.LAST, message)

    def name(self, ranks: int) -> str:
        return reports.name_ranks(self._names[rank] for rank in ranks_in(ranks))

    def report(self, headline: str, remedy: str = "", activities: Mapping[int, str] | None = None) -> str:
        activities = self._activities() if activities is None else activities
        by_name = {self._names[rank]: text for ranks, text in activities.items() for rank in ranks_in(ranks)}
        return reports.report(headline, by_name, remedy)

    def _probe(self, ranks: int, now: float, pause: float) -> None:
        if ranks and now >= self._next_probe:
            self._next_probe = now + max(pause, PROBE_SECS)
            self._send(ranks, Down.MONITOR, {"probe": True})

    def _watch_absent(self, waiting: list[Party], waited: float, now: float) -> None:
        needy = [party for party in waiting if party.asked.ask != Ask.END]
        limit = min((party.asked.timeout / 2 for party in needy), default=STUCK_SECS)
        if waited < min(limit, STUCK_SECS):
            return
        # A transfer is served aside once all absent ranks are ahead. A meeting or a strict request is not.
        served = any(p.asked.ask in (Ask.GATHER, Ask.REDUCE, Ask.SKIP) and not p.asked.strict for p in needy)
        still = [party for party in self._parties.absent if now - party.since > STUCK_SECS]
        blocked, finished = [p for p in still if p.seen.blocked], [p for p in still if p.seen.finished]
        if not served and (stuck := [party for party in self._parties.ahead() if party in blocked]):
            self.deadlock(stuck)
        elif finished and (needy or leading(blocked, finished)):
            self.lost(finished[0].ranks, "has left its program, though another of its threads keeps it alive.")
        elif needy and not self._warned and waited > min(limit, _WARN_SECS):
            self._warned = True
            text = self.report(f"Waited {waited:.0f} s for {self.name(ranks_of(self._parties.absent))}.")
            if not any(party.asked.failed for party in needy):
                self._send(mask_of(ranks_in(ranks_of(needy))[:_WARNED_RANKS]), Down.MONITOR, {"warn": text})

    def _judge(self, roll: _Roll, now: float) -> None:
        silent = self._parties.everyone & ~mask_of(roll.answers)
        most = max((seen.launches for seen in roll.answers.values()), default=0)
        behind = mask_of(rank for rank, seen in roll.answers.items() if seen.launches < most)
        if failed := [party for party in self._parties.waiting if party.asked.failed and party.ranks & roll.caller]:
            self.lost(failed[0].ranks, failed[0].asked.doing)
        elif not (roll.what or silent or behind):
            self._roll = None
            self._send(self._parties.everyone, Down.MONITOR, {"well": True})
        elif silent and now > roll.until:
            # A rank cannot answer if the one that relays for it is frozen.
            first = [rank for rank in ranks_in(silent) if not rank or not silent >> self._parents[rank] & 1]
            self.fail(reports.frozen(self._names[rank] for rank in first))
        elif not silent and (roll.what or now > roll.until):
            idle = mask_of(rank for rank, seen in roll.answers.items() if not seen.waiting)
            absent = ranks_of(self._parties.absent)
            late = behind & idle or absent & idle or behind or absent & ~roll.caller or roll.caller
            self.fail(f"Waited {roll.waited:.0f} s for {self.name(late)}.", reports.LATE)

    def _activities(self) -> dict[int, str]:
        def activity(party: Party) -> str:
            if party.request is not None:
                return party.request.doing
            place = f"waiting for {party.seen.waiting}" if party.seen.waiting else "in its own code"
            return f"{place}, at {party.seen.where}" if party.seen.where else place

        return {party.ranks: activity(party) for party in self._parties.all}
