"""Recorded passes, which let the ranks agree once on many transfers.

A *pass* is an outermost forward or backward. Each rank records the transfers that it wants in one. A request offers
what came next in the recent passes that began as this one has, as far as they agree. If all ranks offer the same, it is
*granted*, and then binds them: each launches those transfers in that order with no further message, as a bystander
where it turns out not to want one. So nothing is ever revoked, and no sum depends on timing.

A collective of the user's among all ranks is a mark in the record. A rank launches all that comes before the mark, then
the collective, and only then what follows. One that the record lacks takes the place of the next mark, or of the end.

The ranks may be divided into groups, as for experts, whose collectives are marks too. Other groups go on past such a
mark, so a group that has no collective for it must skip it, which its ranks do together or not at all.
"""

import hashlib
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from enum import Enum
from itertools import chain, takewhile

from zeroshard._engine.schedule.protocol import Key

_TOLD_APART = 2  # so many like passes after a meeting have records of their own; later ones share theirs
_MOST_RECORDS = 16  # under one name: enough for a loop that takes turns among eight kinds of pass


class Break(Enum):
    MARK = "a collective of all ranks"
    GROUP_MARK = "a collective of this rank's group"
    CUT = "anything else that waits for another rank"  # no grant reaches across it


Entry = tuple[Key, bool] | Break  # a transfer, and whether it is firm


@dataclass
class Run:
    """What may be granted from some place in a record on."""

    entries: list[Entry]
    digest: str  # "" if there is nothing
    clients: set[int]


def _run_after(first: Entry, shared: Iterable[Entry]) -> Run:
    entries = list[Entry]()
    for entry in shared:
        # Whether a timed request is granted depends on timing, so nothing firm may ride on it.
        if entry is Break.CUT or (isinstance(entry, tuple) and isinstance(first, tuple) and entry[1] > first[1]):
            break
        entries.append(entry)
    while entries and isinstance(entries[-1], Break):
        entries.pop()
    digest = hashlib.blake2b(repr(entries).encode(), digest_size=8).hexdigest() if entries else ""
    return Run(entries, digest, {entry[0][0] for entry in entries if isinstance(entry, tuple)})


@dataclass
class _Pass:
    kind: Hashable
    label: Hashable  # tells apart passes that begin alike, as a pipeline's do
    name: Hashable = None  # known at its first transfer
    entries: list[Entry] = field(default_factory=list)
    typical: bool = True  # whether the next such pass may be expected to be the same


class Recorder:
    def __init__(self) -> None:
        self.current: _Pass | None = None
        self._records: dict[Hashable, list[list[Entry]]] = {}  # of the latest passes of each name
        self._seen: Counter[Hashable] = Counter()

    def begin(self, kind: Hashable, label: Hashable = None) -> None:
        self.current = _Pass(kind, label)

    def add(self, entry: Entry) -> None:
        if (current := self.current) is None or not (current.entries or isinstance(entry, tuple)):
            return
        if not current.entries:
            current.name = current.kind, current.label, entry, min(self._seen[current.kind, entry], _TOLD_APART)
            self._seen[current.kind, entry] += 1
        current.entries.append(entry)

    def expected(self) -> Run | None:
        """What should follow the entry that was added last. A wrong grant costs transfers, so it takes two records."""
        if (current := self.current) is None or not (records := self._records.get(current.name)):
            return None
        done = len(current.entries)
        rests = [record[done:] for record in records if record[:done] == current.entries]
        if len(rests) < min(len(records), 2):
            return None
        if rests[-2:-1] == rests[-1:]:  # the loop has settled
            rests = rests[-1:]
        elif any(rests.count(rest) > 1 for rest in rests):  # then one odd pass counts only while it is the latest
            rests = [rest for rest in rests if rest is rests[-1] or rests.count(rest) > 1]
        columns = takewhile(lambda column: column.count(column[0]) == len(column), zip(*rests, strict=False))
        return _run_after(current.entries[-1], (column[0] for column in columns))

    def end(self, *, whole: bool) -> None:
        """A pass that ended in an exception leaves no record. An untypical one only casts doubt on the others."""
        current, self.current = self.current, None
        if current is not None and whole and current.entries and (current.typical or current.name in self._records):
            self._records[current.name] = [*self._records.get(current.name, ()), current.entries][-_MOST_RECORDS:]

    def met(self) -> None:
        self._seen.clear()

    def forget(self, client: int) -> None:
        for name, records in list(self._records.items()):
            if any(isinstance(entry, tuple) and entry[0][0] == client for entry in chain(*records)):
                self._records.pop(name, None)


class Grant:
    """The transfers that this rank is bound to launch."""

    def __init__(self, run: Run | None = None, *, firm: bool = False, within: object = None) -> None:
        self.entries = deque(run.entries if run else ())
        self.firm = firm
        self.within = within  # the pass in which it was granted
        self.failed = False  # whether that pass has ended in an exception
        self.void = False  # whether what is left of it must be thrown away

    def holds(self, key: Key) -> bool:
        """Whether it comes before the next mark. What a failed pass has left is of no use to another."""
        for entry in () if self.failed else self.entries:
            if not isinstance(entry, tuple):
                break
            if entry[0] == key:
                return True
        return False

    def due(self) -> Key | None:
        """The next transfer, unless a mark comes first."""
        return entry[0] if self.entries and isinstance(entry := self.entries[0], tuple) else None

    def at(self, mark: Break) -> bool:
        return bool(self.entries) and self.entries[0] is mark

    def advance(self) -> None:
        if self.entries:
            self.entries.popleft()
