"""Recorded passes, which let the ranks agree once on many transfers.

A *pass* is an outermost forward or backward. Each rank records the transfers that it wants in one. When a pass follows
its record, the next request offers the rest. If all ranks offer the same, it is *granted*, and then binds them: each
launches those transfers in that order with no further message, as a bystander where it turns out not to want one.
So nothing is ever revoked, and no sum depends on timing.

A collective of the user's among all ranks is a mark in the record. A rank launches all that comes before the mark, then
the collective, and only then what follows. One that the record lacks takes the place of the next mark, or of the end.

The ranks may be divided into groups, as for experts, whose collectives are marks too. Other groups go on past such a
mark, so a group that has no collective for it must skip it, which its ranks do together or not at all.
"""

import hashlib
from collections import Counter, deque
from collections.abc import Hashable
from dataclasses import dataclass, field
from enum import Enum

from zeroshard._engine.schedule.protocol import Key

_TOLD_APART = 2  # so many like passes after a meeting have records of their own; later ones share one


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


@dataclass
class _Record:
    entries: list[Entry]
    trusted: bool  # a wrong grant costs transfers, so a record that has just changed must first come true again
    runs: dict[int, Run] = field(default_factory=dict)

    def run_after(self, place: int) -> Run:
        if place not in self.runs:
            first, entries = self.entries[place], list[Entry]()
            for entry in self.entries[place + 1 :]:
                # Whether a timed request is granted depends on timing, so nothing firm may ride on it.
                if entry is Break.CUT or (
                    isinstance(entry, tuple) and isinstance(first, tuple) and entry[1] > first[1]
                ):
                    break
                entries.append(entry)
            while entries and isinstance(entries[-1], Break):
                entries.pop()
            digest = hashlib.blake2b(repr(entries).encode(), digest_size=8).hexdigest() if entries else ""
            self.runs[place] = Run(entries, digest, {entry[0][0] for entry in entries if isinstance(entry, tuple)})
        return self.runs[place]


@dataclass
class _Pass:
    kind: Hashable
    label: Hashable  # tells apart passes that begin alike, as a pipeline's do
    name: Hashable = None  # known at its first transfer
    record: _Record | None = None
    entries: list[Entry] = field(default_factory=list)
    following: bool = True
    typical: bool = True  # whether the next such pass may be expected to be the same


class Recorder:
    def __init__(self) -> None:
        self.current: _Pass | None = None
        self._records: dict[Hashable, _Record] = {}
        self._seen: Counter[Hashable] = Counter()

    def begin(self, kind: Hashable, label: Hashable = None) -> None:
        self.current = _Pass(kind, label)

    def add(self, entry: Entry) -> None:
        if (current := self.current) is None or not (current.entries or isinstance(entry, tuple)):
            return
        if not current.entries:
            current.name = current.kind, current.label, entry, min(self._seen[current.kind, entry], _TOLD_APART)
            current.record = self._records.get(current.name)
            self._seen[current.kind, entry] += 1
        place = len(current.entries)
        current.following &= current.record is not None and current.record.entries[place : place + 1] == [entry]
        current.entries.append(entry)

    def expected(self) -> Run | None:
        """What should follow the entry that was added last, if the pass keeps to a trusted record."""
        current = self.current
        if current is None or current.record is None or not (current.following and current.record.trusted):
            return None
        return current.record.run_after(len(current.entries) - 1)

    def end(self, *, whole: bool) -> None:
        """A pass that ended in an exception leaves the record as it was."""
        current, self.current = self.current, None
        if current is None or not (whole and current.entries):
            return
        if not current.typical:
            self._records.pop(current.name, None)
        elif current.record is not None and current.record.entries == current.entries:
            current.record.trusted = True
        else:
            self._records[current.name] = _Record(current.entries, trusted=current.record is None)

    def met(self) -> None:
        self._seen.clear()

    def forget(self, client: int) -> None:
        for name, record in list(self._records.items()):
            if any(isinstance(entry, tuple) and entry[0][0] == client for entry in record.entries):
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
