"""Which rank writes which piece of each weight, so that each element is written once.

A weight may be on several ranks in three ways: shard groups and a DTensor's mesh replicate it; several stage modules of
a pipeline have its name, as they do a table of positions; or it is under `ignore=`, and each rank has its own.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch

from zeroshard._checkpoint.boxes import Box
from zeroshard._checkpoint.checksums import MODULUS, Summer
from zeroshard._checkpoint.holdings import Held, Holdings
from zeroshard._checkpoint.manifest import Piece, Tile, Weight
from zeroshard._checkpoint.reader import some
from zeroshard._checkpoint.team import Team
from zeroshard._checkpoint.tensors import name_of
from zeroshard._errors import CheckpointError

_log = logging.getLogger("zeroshard")


def warn_of_copies(names: list[str]) -> None:
    _log.warning("Exporting the first rank's %s: what is under ignore= differs among the ranks.", some(names))


class Division:
    """Making one is for the whole team, inside a meeting. Until `settle`, each stage module is taken by itself."""

    def __init__(self, holdings: Holdings, team: Team) -> None:
        self.kept = list(holdings.weights)  # less those that another stage module writes
        self.unshared: dict[str, list[int]] = {}  # the parameters that differ by rank, each with the ranks that have it
        self._holdings, self._team = holdings, team
        self._numbers = {id(held.tensor): number for number, held in enumerate(holdings.weights)}
        self._dropped: set[int] = set()
        self._tiles = self._choose_tiles()
        self._own = {id(held.tensor) for held in holdings.weights if self._has_piece(held)}

    def settle(self) -> "Division":
        """Find the weights that differ by rank, and of those that share a name keep one."""
        self._find_unshared()
        if len(self._team.stages) > 1 or len(self._holdings.modules) > 1:
            self._drop_repeats()
        return self

    def writes(self, held: Held) -> bool:
        """Whether this rank writes its piece of the weight, or of an optimizer's state for it."""
        if held.name in self.unshared:
            return True
        return id(held.tensor) not in self._dropped and (
            id(held.tensor) in self._own if held.is_cut else self._team.leads
        )

    def records(self, without: Collection[Held]) -> list[dict[str, Any]]:
        """The manifest's entries for this rank's stage."""
        return [self._record(held).model_dump(mode="json") for held in self.kept if held not in without]

    def checksums(self, wanted: Mapping[Held, list[torch.dtype]]) -> dict[Held, dict[str, int]]:
        """Of whole weights, rounded to each of these dtypes. It is for the whole team, and each stage gets its own."""

        def own_parts() -> list[Any]:
            summer, own = Summer(), {held: dtypes for held, dtypes in wanted.items() if id(held.tensor) in self._own}
            return [[self._number(h), {name_of(d): summer.of_piece(h, d) for d in dtypes}] for h, dtypes in own.items()]

        totals: defaultdict[int, Counter[str]] = defaultdict(Counter)
        for parts in self._team.in_stage(self._team.each(own_parts)):
            for number, sums in parts:
                totals[number].update(sums)
        return {
            held: {name_of(dtype): totals[self._number(held)][name_of(dtype)] % MODULUS for dtype in dtypes}
            for held, dtypes in wanted.items()
        }

    def _number(self, held: Held) -> int:
        """Equal on all ranks of a stage, whose names need not tell its weights apart."""
        return self._numbers[id(held.tensor)]

    def _choose_tiles(self) -> dict[int, dict[Box, dict[int, Piece]]]:
        """For each DTensor and box, the pieces by their starts, all of one session: two may cut a box differently."""
        team = self._team
        own = [held for held in self._holdings.weights if held.place and held.region.numel]
        offers = team.each(lambda: [[self._number(held), *held.region] for held in own])
        tiles: defaultdict[int, dict[Box, dict[int, Piece]]] = defaultdict(dict)
        sessions: dict[tuple[int, Box], int] = {}
        for rank in team.in_stage(list(range(team.size))):
            for number, (offsets, sizes), start, stop in offers[rank]:
                box = Box(tuple(offsets), tuple(sizes))
                if sessions.setdefault((number, box), team.sessions[rank]) == team.sessions[rank]:
                    tiles[number].setdefault(box, {}).setdefault(start, (rank, start, stop))
        return dict(tiles)

    def _pieces(self, held: Held) -> dict[Box, list[Piece]]:
        """Of a weight that is no DTensor, only the ranks of the leader's session know them."""
        if tiles := self._tiles.get(self._number(held)):
            return {box: [pieces[start] for start in sorted(pieces)] for box, pieces in tiles.items()}
        spans = zip(self._team.own_session, held.spans if held.numel else (), strict=False)
        pieces = [(rank, start, stop) for rank, (start, stop) in spans if start < stop]
        return {Box.whole(held.shape): pieces or [(self._team.leader, 0, held.numel)]}

    def _has_piece(self, held: Held) -> bool:
        team = self._team
        if self._number(held) not in self._tiles and team.sessions[team.rank] != team.leader:
            return False
        return any(rank == team.rank for pieces in self._pieces(held).values() for rank, _, _ in pieces)

    def _record(self, held: Held) -> Weight:
        tiles = self._pieces(held)
        pieces = tiles.pop(Box.whole(held.shape), [])
        return Weight(
            names=held.names,
            shape=list(held.shape),
            dtype=name_of(held.dtype),
            stored_as=name_of(held.stored_as),
            kind=held.kind,
            pieces=pieces,
            boxes=[Tile(offsets=[*box.offsets], sizes=[*box.sizes], pieces=own) for box, own in tiles.items()],
            copies=self.unshared.get(held.name, []),
        )

    def _find_unshared(self) -> None:
        team, summer = self._team, Summer()
        loose = [held for held in self._holdings.weights if held.is_ignored and team.size > 1]
        everyone = team.each(
            lambda: {h.name: [[*h.shape], h.place and str(h.region.box), summer.of_piece(h)] for h in loose}
        )
        checksums: dict[tuple[int, str, str | None], int] = {}  # the first of each stage, name and DTensor's box
        for rank, (own, leader) in enumerate(zip(everyone, team.leaders, strict=True)):
            for name, (shape, box, checksum) in own.items():
                if shape != everyone[leader].get(name, [None])[0]:
                    raise CheckpointError(
                        f"{name} is not sharded, and has another shape on rank {rank} than on rank {leader}. Make it "
                        "a DTensor, or keep it out of the model and put it into `extra`."
                    )
                if checksums.setdefault((leader, name, box), checksum) == checksum or name in self.unshared:
                    continue
                if box:
                    raise CheckpointError(
                        f"The DTensor {name} is under ignore=, and ranks that hold the same part of it have different "
                        "values. Take it out of ignore=, or average its gradients over those ranks."
                    )
                self.unshared[name] = [holder for holder, theirs in enumerate(everyone) if name in theirs]

    def _drop_repeats(self) -> None:
        team, weights = self._team, self._holdings.weights
        listed = team.each_leader(lambda: [name for held in weights for name in held.names])
        counts = Counter(name for names in listed.values() for name in names)
        repeated = [held for held in weights if any(counts[name] > 1 for name in held.names)]
        sums = self.checksums({held: [held.stored_as] for held in repeated})
        found = team.each_leader(lambda: [[self._number(h), h.names, [h.shape, h.kind, sums[h]]] for h in repeated])
        firsts: dict[str, Any] = {}
        for leader, (number, names, facts) in ((leader, entry) for leader, own in found.items() for entry in own):
            if not (name := next((name for name in names if name in firsts), "")):
                firsts |= dict.fromkeys(names, (names, facts))
            elif firsts[name][0] != names or (firsts[name][1] != facts and name not in self.unshared):
                raise CheckpointError(
                    f"Two stage modules of the pipeline have different tensors under the name {name}. Let each keep "
                    "the names of the whole model, as with a ModuleDict of layers, or give each a folder of its own."
                )
            elif leader == team.leader:
                self._dropped.add(id(weights[number].tensor))
        self.kept = [held for held in weights if id(held.tensor) not in self._dropped]
