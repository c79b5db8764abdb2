"""The rules that turn the ranks' wants into verdicts. A pure state machine: no sockets, threads or clock."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal

from zeroshard._coordination import reports
from zeroshard._coordination.protocol import Ask, Message, Sighting, Verdict, Want, enqueued

Thread = Literal["main", "service"]
Send = Callable[[Iterable[int], Thread, Message], None]

_PROBE_SECS = 0.05  # an absent rank is asked where it is after this long, and then ever less often
_HASTE_SECS = 0.01
_STUCK_SECS = 5.0  # a rank that has been in a collective of the user's for this long is taken to be blocked in it
_WARN_SECS = 60.0
_WARNED_RANKS = 4


@dataclass
class _Rank:
    wants: deque[Want] = field(default_factory=deque)  # more than one only if they are promised
    asked: int = 0
    since: float = 0.0  # when it asked, or when any rank last got a verdict
    counts: dict[str, int] = field(default_factory=dict)  # exact if it is parked, else a lower bound
    abandoned: int = 0  # likewise
    where: str = ""  # the line that it was last seen at
    in_collective_since: float | None = None
    idle: bool = False  # a gather has waited for it in vain, and it has not come since
    gathers: int = 0  # served since the last meeting


class Arbiter:
    """Ranks are numbered from 0 here; `names` gives the numbers that users know them by."""

    def __init__(self, names: list[int], send: Send) -> None:
        self.over = False
        self.urgent = False  # something has arrived that may need a verdict though some ranks are absent
        self._in_step = True
        self._names = names
        self._send = send
        self._ranks = [_Rank() for _ in names]
        self._all = range(len(names))
        self._wanting: dict[int, Want] = {}
        self._dropped: dict[int, set[int]] = {}
        self._cleared: dict[int, tuple[int, set[int]]] = {}  # for each client, the latest turn and who reported it
        self._side = 0
        self._progress = self._next_probe = 0.0
        self._warned = False

    def want(self, rank: int, want: Want, now: float) -> None:
        state = self._ranks[rank]
        state.wants.append(want)
        state.asked += 1
        state.since, state.counts, state.idle, state.in_collective_since = now, want.counts, False, None
        state.abandoned, state.where = want.abandoned, ""
        first = next(iter(self._wanting.values()), want)
        self._wanting.setdefault(rank, want)
        # Ranks that were in step a moment ago are most likely just arriving one after another.
        arriving = self._in_step and want.ask in (Ask.REDUCE, Ask.MEET) and want.key == first.key
        self.urgent |= not arriving

    def seen(self, rank: int, sighting: Sighting, now: float) -> None:
        """A service thread's answer to a probe. One that crossed a want of its rank is out of date."""
        state = self._ranks[rank]
        if sighting.asked != state.asked or state.wants:
            return
        if not sighting.in_collective:
            state.in_collective_since = None
        elif state.in_collective_since is None or (sighting.counts, sighting.where) != (state.counts, state.where):
            state.in_collective_since = now
        self.urgent = True
        state.counts, state.where, state.abandoned = sighting.counts, sighting.where, sighting.abandoned

    def dropped(self, rank: int, client: int) -> None:
        """A rank has no more use for a model. It serves its shards until no rank has."""
        self._dropped.setdefault(client, set()).add(rank)
        if len(self._dropped[client]) == len(self._all):
            del self._dropped[client]
            self._cleared.pop(client, None)
            self._send(self._all, "service", {"release": client})

    def cleared(self, rank: int, client: int, turn: int) -> None:
        if turn > self._cleared.get(client, (-1,))[0]:
            self._cleared[client] = turn, set()
        latest, ranks = self._cleared[client]
        if turn == latest:
            ranks.add(rank)
            if len(ranks) == len(self._all):
                self._send(self._all, "service", {"cleared": [client, turn]})

    def lost(self, rank: int, reason: str) -> None:
        others = {other: activity for other, activity in self._activities().items() if other != self._names[rank]}
        self._fail(reports.report(f"Rank {self._names[rank]} {reason}", others))

    @property
    def complete(self) -> bool:
        """Whether every rank wants something, so that a verdict needs no waiting."""
        return len(self._wanting) == len(self._all)

    def next_look(self, now: float) -> float:
        """When to call `decide` again if nothing arrives. Each call takes time from rank 0's own work."""
        if self.urgent:
            return now + _HASTE_SECS
        return max(self._next_probe, now + _PROBE_SECS) if self._wanting else math.inf

    def decide(self, now: float) -> None:
        """Give every verdict that is due."""
        self.urgent = False
        while not self.over and self._wanting and self._decide_one(now):
            self._progress, self._next_probe, self._warned = now, now, False
        if not self.over and self._wanting:
            self._watch(now)

    def _decide_one(self, now: float) -> bool:
        by_ask: dict[Ask, dict[int, Want]] = {ask: {} for ask in Ask}
        promised: dict[int, Want] = {}
        for rank, want in self._wanting.items():
            (promised if want.promised else by_ask[want.ask])[rank] = want
        met = enqueued(self._least(by_ask[Ask.MEET]))
        ahead = [rank for rank in self._wanting if self._exceeds(rank, met)] if met else []
        if ahead and not any(want.failed for want in self._wanting.values()):
            self._deadlock(ahead, reports.MISMATCH)  # a launch inside the meeting would be paired with theirs
            return False
        if fetches := by_ask[Ask.FETCH]:
            return self._transfer(fetches, min(fetches), together=False)
        if by_ask[Ask.GATHER]:
            return self._gather(by_ask[Ask.GATHER], parked=not (promised or by_ask[Ask.END]), now=now)
        if promised:
            return self._confirm()
        if by_ask[Ask.END]:
            return self._end(by_ask[Ask.END])
        if by_ask[Ask.REDUCE]:
            return self._reduce(by_ask[Ask.REDUCE])
        return self._meet()

    def _gather(self, wants: dict[int, Want], parked: bool, now: float) -> bool:
        # Serving the rank that has had the fewest lets it catch up, after which the ranks share their gathers again.
        first = min(wants, key=lambda rank: (self._ranks[rank].gathers, rank))
        absent = self._absent()
        if absent and parked:
            hopeless = any(self._ranks[rank].idle for rank in absent) or self._ahead(self._wanting)
            if not hopeless and now - min(self._ranks[rank].since for rank in wants) < wants[first].patience:
                return False
            for rank in absent:
                self._ranks[rank].idle = True
        usable = not any(want.aside for want in self._wanting.values())
        return self._transfer(wants, first, together=usable and parked and not absent and self._level())

    def _reduce(self, wants: dict[int, Want]) -> bool:
        """Decided only when no rank can still come, and by the wants alone, so that timing never changes a sum."""
        if not self.complete and len(self._wanting) + len(self._ahead(self._wanting)) < len(self._all):
            return False
        latest = max(state.abandoned for state in self._ranks)
        if late := [rank for rank, want in wants.items() if want.abandoned < latest]:
            return self._answer(Verdict(Ask.REDUCE, wants[late[0]].key, late, void=True), late)
        level = self._level()
        if not level:
            # Those that are ahead wait: the others may not have seen them arrive, had the timing been different.
            least = self._least(wants)
            wants = {rank: want for rank, want in wants.items() if not self._exceeds(rank, least)} or wants
        # Backward meets units from last to first, so the highest key is the rank that has furthest to go.
        return self._transfer(wants, max(wants, key=lambda rank: wants[rank].key), together=self.complete and level)

    def _transfer(self, wants: dict[int, Want], first: int, together: bool) -> bool:
        chosen = wants[first]
        ranks = sorted(rank for rank, want in wants.items() if want.key == chosen.key)
        for rank in ranks:
            self._ranks[rank].gathers += chosen.ask == Ask.GATHER
        verdict = Verdict(chosen.ask, chosen.key, ranks if len(ranks) < len(self._all) else None)
        if together:
            return self._answer(verdict, self._all)
        verdict.side = self._side = self._side + 1
        self._send(self._all, "service", {"serve": vars(verdict)})
        return self._answer(verdict, ranks)

    def _confirm(self) -> bool:
        if not self.complete:
            return False
        first = self._wanting[0]
        if any((want.ask, want.key) != (first.ask, first.key) for want in self._wanting.values()):
            self._fail(reports.report("Ranks used different parameters.", self._activities(), reports.BROKEN_PROMISE))
            return False
        return self._answer(Verdict(first.ask, first.key), self._all)

    def _end(self, ended: dict[int, Want]) -> bool:
        others = [rank for rank in self._wanting if rank not in ended]
        if others:
            headline = f"This call needs all ranks, and {self._name(ended)} will not come."
            return self._refuse(reports.report(headline, self._activities(), reports.MISMATCH), others)
        if self.complete:
            self._close({"bye": True})
        return False

    def _meet(self) -> bool:
        wants = list(self._wanting.values())
        if not self.complete:
            return False
        if any(want.key != wants[0].key for want in wants):
            text = reports.report("Ranks are in different calls.", self._activities(), reports.MISMATCH)
            return self._refuse(text, list(self._all))
        if any(want.abandoned != wants[0].abandoned for want in wants):
            passes = {
                self._names[r]: f"abandoned {want.abandoned} backward passes" for r, want in self._wanting.items()
            }
            text = reports.report("The ranks' gradients are not of the same passes.", passes, reports.ABANDONED)
            return self._refuse(text, list(self._all))
        # Notes are mostly equal. Sending each distinct one once keeps a verdict from growing with the ranks.
        distinct: dict[str, int] = {}
        authors = [distinct.setdefault(json.dumps(self._wanting[rank].note), len(distinct)) for rank in self._all]
        notes: list[Any] = [json.loads(note) for note in distinct]
        for state in self._ranks:
            state.gathers, state.counts, state.abandoned = 0, {}, 0
        verdict = Verdict(Ask.MEET, wants[0].key, side=self._side, notes=notes, authors=authors * (len(notes) > 1))
        return self._answer(verdict, self._all)

    def _watch(self, now: float) -> None:
        """Probe the absent ranks, and speak up when waiting for them has gone on too long."""
        waiting = {rank: want for rank, want in self._wanting.items() if want.ask != Ask.END}
        if not waiting:
            return self._watch_for_ended(now)
        waits = {rank: now - max(self._ranks[rank].since, self._progress) for rank in waiting}
        waited, absent = max(waits.values()), self._absent()
        if waited >= _PROBE_SECS and now >= self._next_probe:
            self._next_probe = now + min(max(waited / 2, _PROBE_SECS), 0.5)
            self._send(absent, "service", {"probe": True})
        if waited < min(_STUCK_SECS, *(want.timeout / 2 for want in waiting.values())):
            return
        stuck = self._stuck(now)
        late = f"Waited {waited:.0f} s for {self._name(absent)}."
        if stuck and not any(want.ask == Ask.REDUCE and not want.promised for want in waiting.values()):
            promised = any(want.promised for want in waiting.values())
            self._deadlock(stuck, reports.BROKEN_PROMISE if promised else reports.MISMATCH)
        elif overdue := [rank for rank, want in waiting.items() if waits[rank] > want.timeout]:
            if waiting[overdue[0]].failed:
                self.lost(overdue[0], waiting[overdue[0]].doing)
            else:
                self._fail(reports.report(late, self._activities(), reports.LATE))
        elif any(want.failed for want in waiting.values()):
            return
        elif not self._warned and waited > min(_WARN_SECS, *(want.timeout / 2 for want in waiting.values())):
            self._warned = True
            self._send(sorted(waiting)[:_WARNED_RANKS], "service", {"warn": reports.report(late, self._activities())})

    def _watch_for_ended(self, now: float) -> None:
        """A rank that has ended stays to serve, so a collective that it will never join does not fail by itself."""
        if now >= self._next_probe:
            self._next_probe = now + 0.5
            self._send(self._absent(), "service", {"probe": True})
        if stuck := self._stuck(now):
            self._deadlock(stuck)

    def _deadlock(self, ranks: list[int], remedy: str = "") -> None:
        headline = f"Deadlock: {self._name(ranks)} went on to a collective that the others cannot reach."
        self._fail(reports.report(headline, self._activities(), remedy))

    def _stuck(self, now: float) -> list[int]:
        since = {rank: self._ranks[rank].in_collective_since for rank in self._ahead(self._wanting)}
        return [rank for rank, start in since.items() if start is not None and now - start > _STUCK_SECS]

    def _absent(self) -> list[int]:
        return [rank for rank in self._all if rank not in self._wanting]

    def _ahead(self, held: Iterable[int]) -> set[int]:
        """The absent ranks that are ahead of one of `held`, or of a rank that is."""
        held, ahead = set(held), set[int]()
        while True:
            least = self._least(held | ahead)
            more = {rank for rank in self._absent() if rank not in ahead and self._exceeds(rank, least)}
            if not more:
                return ahead
            ahead |= more

    def _level(self) -> bool:
        """Whether the parked ranks have issued equally many collectives of the user's, group by group."""
        least = self._least(self._wanting)
        return not any(self._exceeds(rank, least) for rank in self._wanting)

    def _least(self, ranks: Iterable[int]) -> dict[str, int]:
        least: dict[str, int] = {}
        for rank in ranks:
            for group, count in self._ranks[rank].counts.items():
                least[group] = min(count, least.get(group, count))
        return least

    def _exceeds(self, rank: int, least: dict[str, int]) -> bool:
        return any(count > least.get(group, count) for group, count in self._ranks[rank].counts.items())

    def _activities(self) -> dict[int, str]:
        away = {rank: f"in its own code, at {self._ranks[rank].where}".removesuffix(", at ") for rank in self._absent()}
        present = {rank: want.doing for rank, want in self._wanting.items()}
        return {self._names[rank]: activity for rank, activity in (away | present).items()}

    def _name(self, ranks: Iterable[int]) -> str:
        return reports.name_ranks(self._names[rank] for rank in ranks)

    def _answer(self, verdict: Verdict, to: Iterable[int]) -> bool:
        self._send(to, "main", {"verdict": vars(verdict)})
        self._in_step = verdict.ranks is None
        for rank in self._all if verdict.ranks is None else verdict.ranks:
            wants = self._ranks[rank].wants
            wants.popleft()
            del self._wanting[rank]
            if wants:
                self._wanting[rank] = wants[0]
        return True

    def _refuse(self, text: str, ranks: list[int]) -> bool:
        """An error after which the ranks are still in step, so that they may catch it and go on."""
        for rank in ranks:
            self._ranks[rank].abandoned = 0
        return self._answer(Verdict(Ask.MEET, [], ranks, error=text), ranks)

    def _fail(self, text: str) -> None:
        self._close({"fail": text})

    def _close(self, message: Message) -> None:
        if not self.over:
            self.over = True
            # Rank 0 hosts the arbiter and may exit as soon as it hears, so it is told last.
            self._send(self._all, "service", message)
            self._send(reversed(self._all), "main", message)
