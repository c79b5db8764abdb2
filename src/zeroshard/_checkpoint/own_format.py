"""Reading what `save` wrote."""

from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from zeroshard._checkpoint.boxes import Box
from zeroshard._checkpoint.division import warn_of_copies
from zeroshard._checkpoint.files import Advance, OpenFile, OpenFiles, understanding
from zeroshard._checkpoint.holdings import Held, HeldOptimizer
from zeroshard._checkpoint.manifest import DATA_FILE, Role, Weight, data_name, read_manifest
from zeroshard._checkpoint.optimizers import Settings, State, has_only_groups
from zeroshard._checkpoint.quantised import Packing
from zeroshard._checkpoint.reader import Check, Entry, Reader, require_same
from zeroshard._checkpoint.regions import Region, rearranged
from zeroshard._checkpoint.regrouping import Regrouping, SavedOptimizer
from zeroshard._checkpoint.states import SavedPiece, fit_state
from zeroshard._checkpoint.tensor_file import TensorFile, checksum_of
from zeroshard._checkpoint.tensors import DTYPES, Unread
from zeroshard._checkpoint.trees import Tree
from zeroshard._errors import CheckpointError


class OwnReader(Reader):
    format = "zeroshard"

    def __init__(self, files: OpenFiles) -> None:
        super().__init__(files)
        self._manifest = manifest = read_manifest(self.folder)
        self.identity, self.saved_at_ns, self.ranks = manifest.token, manifest.saved_at_ns, manifest.ranks
        self.steps, self.optimizers, self.version = manifest.steps, manifest.optimizers, manifest.version
        self._weights = {name: weight for weight in manifest.weights for name in weight.names}
        self._tensor_files: dict[tuple[Role, int], TensorFile] = {}
        self._trees: dict[tuple[Role, int], Tree] = {}
        self._states: dict[int, list[dict[str, State]]] = {}

    def _list_entries(self) -> list[Entry]:
        entries = [Entry(weight.names, weight.shape, weight.dtype, weight.kind) for weight in self._manifest.weights]
        for leader in self._manifest.stages:
            if "base" in (tree := self._tree("model", leader)):
                with understanding(self._tensors("model", leader).path):
                    entries += [Entry(**record, kind="omitted") for record in tree.read("base")]
        return entries

    def checks(self, roles: Collection[Role], rank: int = 0, ranks: int = 1) -> list[Check]:
        # Sorted, they go role by role, so that dealing them out in turn spreads the bytes evenly.
        matches = filter(None, map(DATA_FILE.fullmatch, sorted(self._manifest.files)))
        names = [match[0] for match in matches if match["role"] in roles][rank::ranks]
        return [Check(self._open(name).size, partial(self._verify, name)) for name in names]

    def values(self, entry: Entry, start: int, stop: int) -> Unread:
        weight, region = self._weights[entry.name], Region(Box.whole(entry.shape), start, stop)
        if weight.copies and not start:
            warn_of_copies([weight.name])
        return self._joined(weight, _overlapping(weight, region), region)

    def part(self, entry: Entry, region: Region) -> Unread:
        weight = self._weights[entry.name]
        return self._joined(weight, self._pieces_for(weight, region), region)

    def others(self) -> dict[str, Any]:
        """Where stages have the same name the first one's counts, but on as many ranks each gets its own back."""
        stages = self._manifest.stages
        own = [self.seat.leader] if self.seat.ranks == self.ranks and self.seat.leader in stages[1:] else []
        states = (dict(self._tree("model", leader).read("state_dict")) for leader in [*reversed(stages), *own])
        return {name: value for state in states for name, value in state.items()}

    def packing(self) -> Packing:
        trees = (self._tree("model", leader) for leader in self._manifest.stages)
        with understanding(self.folder):
            return sum((Packing(**tree.read("packing")) for tree in trees if "packing" in tree), Packing())

    def extra(self) -> Any:
        return self._tree("rank", self.seat.rank if self.seat.ranks == self.ranks else 0).read("extra")

    def random_state(self) -> dict[str, Any] | None:
        """A rank that is new keeps its own: with another's it would draw the same batches and masks."""
        return self._tree("rank", self.seat.rank).read("random") if self.seat.rank < self.ranks else None

    def match(self, optimizers: list[HeldOptimizer]) -> list[tuple[dict[str, Any], dict[Held, State]]]:
        in_turn = self.seat.stepped is None and self._manifest.stages == [0]
        matches = self._in_turn(optimizers) if in_turn else self._by_name(optimizers)
        return [
            (
                settings,
                {held: self._state(saved, each, held) for held, saved in sources.items() if self._has_state(held)},
            )
            for each, (settings, sources) in zip(optimizers, matches, strict=True)
        ]

    def _in_turn(self, optimizers: list[HeldOptimizer]) -> list[tuple[Settings, dict[Held, SavedOptimizer]]]:
        if self.optimizers != (given := [each.kind for each in optimizers]):
            raise CheckpointError(
                f"{self.folder} was saved with {' and '.join(self.optimizers) or 'no optimizer'}, not "
                f"{' and '.join(given)}. Leave the optimizer out to load the weights alone."
            )
        matches = []
        for each, saved in zip(optimizers, self._saved_optimizers(0), strict=True):
            layers = [type(layer).__name__ for layer in each.layers]
            if "layers" in self._tree("optimizer", 0) and saved.layers != layers:
                raise CheckpointError(
                    f"{self.folder} was saved with {' round '.join(saved.layers)!r}, not {' round '.join(layers)!r}."
                )
            self._match_groups(each, saved.settings)
            matches.append((saved.settings, dict.fromkeys(each.parameters, saved)))
        return matches

    def _by_name(self, optimizers: list[HeldOptimizer]) -> list[tuple[Settings, dict[Held, SavedOptimizer]]]:
        saved = [each for leader in self._manifest.stages if self.optimizers for each in self._saved_optimizers(leader)]
        regrouping = Regrouping(saved, lambda held: self.by_name[held.name].name, self.folder)
        stepped = self.seat.stepped or {name for each in optimizers for held in each.parameters for name in held.names}
        trainable = {entry.name for entry in self.entries if entry.kind == "trainable"}
        regrouping.require_all_held(trainable, {self.by_name[name].name for name in stepped})
        return [regrouping.match(each) for each in optimizers]

    def _saved_optimizers(self, leader: int) -> list[SavedOptimizer]:
        tree = self._tree("optimizer", leader)
        settings = tree.read("optimizer")
        layers = tree.read("layers") if "layers" in tree else [[kind] for kind in self.optimizers]
        whole = tree.read("whole") if "whole" in tree else [False] * len(settings)
        for group in (group for each in settings for group in each["param_groups"]):
            group.pop("param_names", None)
        return [SavedOptimizer(leader, i, *own) for i, own in enumerate(zip(layers, whole, settings, strict=True))]

    def _match_groups(self, each: HeldOptimizer, settings: Settings) -> None:
        """Parameters go by name, so their order may differ, unless the optimizer has state that may go by position."""
        saved, ordered = settings["param_groups"], not has_only_groups(settings)
        if len(saved) != len(each.groups):
            raise CheckpointError(
                f"The {each.kind} has {len(each.groups)} parameter groups, but {len(saved)} in {self.folder}."
            )
        for index, (group, members) in enumerate(zip(saved, each.groups, strict=True)):
            names = [self.by_name[held.name].name for held in members]
            require_same(
                group["params"], names, f"In group {index} of the {each.kind}, {self.folder} differs:", "the optimizer"
            )
            if ordered and group["params"] != names:
                raise CheckpointError(
                    f"Group {index} of the {each.kind} has its parameters in another order in {self.folder}, and this "
                    "optimizer keeps state that may go by their position. Give it the order that it had then."
                )

    def _has_state(self, held: Held) -> bool:
        return held.is_stepped_here and held.name in self._weights

    def _state(self, saved: SavedOptimizer, each: HeldOptimizer, held: Held) -> State:
        weight, pieces = self._weights[held.name], []
        whole = saved.whole and not weight.copies
        for rank, region in (
            [(saved.leader, Region.whole(weight.shape))] if whole else self._pieces_for(weight, held.region)
        ):
            if rank not in self._states:
                self._states[rank] = self._tree("optimizer", rank).find("state")
            pieces.append(SavedPiece(self._states[rank][saved.index].get(weight.name, {}), region))
        return fit_state(pieces, held, each, DTYPES[weight.dtype])

    def _pieces_for(self, weight: Weight, region: Region) -> list[tuple[int, Region]]:
        if not weight.copies:
            return _overlapping(weight, region)
        if self.seat.ranks != self.ranks or self.seat.rank not in weight.copies or region != Region.whole(weight.shape):
            raise CheckpointError(
                f"{weight.name} was not sharded, and differed among the {self.ranks} ranks that saved {self.folder}. "
                "It loads only on as many ranks, with it under ignore= again."
            )
        return [(self.seat.rank, region)]

    def _joined(self, weight: Weight, pieces: list[tuple[int, Region]], region: Region) -> Unread:
        dtype = DTYPES[weight.stored_as]
        found = [(own, self._tensors("model", rank).find(weight.name, dtype, [own.numel])) for rank, own in pieces]
        return rearranged(found, region)

    def _tree(self, role: Role, rank: int) -> Tree:
        if (role, rank) not in self._trees:
            self._trees[role, rank] = Tree(self._tensors(role, rank))
        return self._trees[role, rank]

    def _tensors(self, role: Role, rank: int) -> TensorFile:
        if (role, rank) not in self._tensor_files:
            self._tensor_files[role, rank] = TensorFile(self._open(data_name(self.identity, role, rank)))
        return self._tensor_files[role, rank]

    def _open(self, name: str) -> OpenFile:
        try:
            file, size = self.files[name], self._manifest.files[name].size
        except CheckpointError as error:
            if self._is_current():
                raise
            raise CheckpointError(
                f"Another job replaced or deleted {self.folder} just as it was being opened. Try again."
            ) from error
        if file.size != size:
            raise CheckpointError(
                f"{file.path} has {file.size} bytes, but was saved with {size}. Copy it again, or use another "
                "checkpoint."
            )
        return file

    def _is_current(self) -> bool:
        with suppress(CheckpointError):
            return read_manifest(self.folder).token == self.identity
        return False

    def _verify(self, name: str, advance: Advance) -> None:
        if checksum_of(self.files[name], advance) != self._manifest.files[name].xxh3_128:
            raise CheckpointError(
                f"{self.folder / name} has changed since it was saved: its checksum does not match. Copy it again, or "
                "use another checkpoint."
            )


def _overlapping(weight: Weight, region: Region) -> list[tuple[int, Region]]:
    """At least one piece, since even a region without elements has a dtype and an optimizer's step count."""
    pieces = weight.regions()
    return [(rank, own) for rank, own in pieces if own.needed_for(region)] or pieces[:1]
