"""`load`: all is checked, looked up and opened first, on every rank, and only then is anything changed."""

import logging
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from zeroshard._checkpoint import background, randomness
from zeroshard._checkpoint.base import require_same_base
from zeroshard._checkpoint.files import ignore
from zeroshard._checkpoint.folders import StrPath, as_folder
from zeroshard._checkpoint.formats import open_checkpoint
from zeroshard._checkpoint.holdings import Held, Holdings, Models, Optimizers
from zeroshard._checkpoint.manifest import Role
from zeroshard._checkpoint.quantised import require_same_formats
from zeroshard._checkpoint.reader import Entry, Seat, require_same, some
from zeroshard._checkpoint.team import Team
from zeroshard._checkpoint.tensors import DTYPES
from zeroshard._errors import CheckpointError

_log = logging.getLogger("zeroshard")

_PIPELINE_HINT = " If other ranks hold the rest, pass mesh= to shard(), or make the PipelineStage before load()."


def load(path: StrPath, model: Models, optimizer: Optimizers = None) -> Any:
    """Load a checkpoint, whatever ranks and settings saved it, and return its `extra`. All ranks must call it.

    A checkpoint that is damaged or does not fit raises the same `CheckpointError` on all ranks, and changes nothing.

    Args:
        path: The folder that was given to `save`.
        model: A sharded model, or a plain one. In a pipeline, this rank's stage module or a list of them.
        optimizer: As given to `save`. With None only the weights are loaded, and the random state is left alone.

    Returns:
        This rank's `extra` if as many ranks saved as are loading, and otherwise rank 0's.
    """
    return _load(path, model, optimizer, strict=True)


def load_what_fits(path: StrPath, model: Models, optimizer: Optimizers = None) -> Any:
    """As `load`, passing over the entries that the model or the checkpoint lacks, as `strict=False` does."""
    return _load(path, model, optimizer, strict=False)


def _load(path: StrPath, model: Models, optimizer: Optimizers, *, strict: bool) -> Any:
    folder, holdings = as_folder(path, "path"), Holdings(model, optimizer)
    background.wait()
    with ExitStack() as stack:
        with holdings.meeting("load()"):
            team = Team(holdings.sharded, "load()").widen(holdings.meshes, folder)
            job = _Job(holdings, team, strict)
            job.agree(team.each(lambda: job.open(folder, stack)))
            team.each(job.verify)
            team.each(job.plan)
            job.check_base()
        try:
            team.each(job.apply)
        except CheckpointError as error:
            raise CheckpointError(f"{error} The model is now partly loaded: load a checkpoint again.") from error
    holdings.put_others(job.others)
    return job.extra


class _Job:
    """One rank's part in one load."""

    def __init__(self, holdings: Holdings, team: Team, strict: bool) -> None:
        self._holdings = holdings
        self._team = team
        self._strict = strict

    def open(self, folder: Path, stack: ExitStack) -> list[Any]:
        self._reader = stack.enter_context(open_checkpoint(folder))
        self._weights = [held for held in self._holdings.weights if not self._keeps(held)]
        return [self._reader.identity, len(self._holdings.optimizers)]

    def agree(self, opened: list[Any]) -> None:
        """Also learns what the other stages hold."""
        team, holdings = self._team, self._holdings
        for rank, (identity, optimizers) in enumerate(opened):
            if (identity, optimizers) != (opened[0][0], opened[team.leaders[rank]][1]):
                raise CheckpointError(
                    f"Rank {rank} is not loading what rank 0 is: all must pass the same checkpoint and optimizers. If "
                    "another job has just saved over it, try again."
                )
        self._resumes = any(optimizers for _, optimizers in opened)
        own = [
            [*holdings.keys],
            [n for e in holdings.optimizers for h in e.parameters for n in h.names],
            [name for held in holdings.weights if self._keeps(held) for name in held.names],
        ]
        stages = list(team.each_leader(lambda: own).values()) if len(team.stages) > 1 else [own]
        unions = (frozenset().union(*names) for names in zip(*stages, strict=True))
        self._names, stepped, self._kept = unions
        several = len(stages) > 1 or len(holdings.modules) > 1
        self._reader.seat = Seat(team.rank, team.size, team.leader, stepped if several else None)

    def verify(self) -> None:
        """Each byte is checked once, by one rank."""
        roles: list[Role] = ["model", "rank", "optimizer"] if self._resumes else ["model", "rank"]
        for check in self._reader.checks(roles, self._team.rank, self._team.size):
            check.run(ignore)

    def plan(self) -> None:
        reader, holdings = self._reader, self._holdings
        self.others = reader.others()
        self._leave_to_load_state_dict()
        self._match_model()
        for name in holdings.others.keys() & reader.by_name.keys():  # a hook's, which a peer saves as any other weight
            entry = reader.by_name[name]
            self.others[name] = reader.values(entry, 0, entry.numel).read().view(entry.shape)
        entries = {held: self._entries(held)[0] for held in self._weights}
        self._base = [held for held, entry in entries.items() if entry.kind == "omitted"]
        self._values = {held: reader.part(e, held.region) for held, e in entries.items() if e.kind != "omitted"}
        self._optimizers = reader.match(holdings.optimizers) if holdings.optimizers else []
        self.extra = reader.extra()
        self._random = reader.random_state() if self._resumes else None
        reader.files.require_unchanged()

    def check_base(self) -> None:
        if any(entry.kind == "omitted" for entry in self._reader.entries):
            self._holdings.take_edits()
            require_same_base(self._reader, self._base, self._holdings, self._team)

    def apply(self) -> None:
        """Stages may hold different numbers of sharded models, so each session has these meetings by itself."""
        holdings, session = self._holdings, Team(self._holdings.sharded, "load()")
        with holdings.meeting("load()"):
            session.each(self._put_optimizers)
        holdings.put_weights("load()", self._values, session.each)
        if self._kept and self._strict and self._team.rank == 0:
            _log.warning(
                "%s holds no frozen weights, so the model keeps its own %s. They must be those that the run had.",
                *(self._reader.folder, some(sorted(self._kept))),
            )
        if self._random is not None:
            randomness.restore(self._random, holdings.device)
        self._reader.files.require_unchanged()

    def _keeps(self, held: Held) -> bool:
        """Whether the checkpoint lacks it, and may: DeepSpeed's of a LoRA run leave out the frozen parameters."""
        optional = not self._strict or (self._reader.may_lack_frozen and held.kind == "frozen")
        return optional and not self._entries(held)

    def _entries(self, held: Held) -> list[Entry]:
        return [self._reader.by_name[name] for name in held.names if name in self._reader.by_name]

    def _put_optimizers(self) -> None:
        for each, (settings, states) in zip(self._holdings.optimizers, self._optimizers, strict=True):
            each.put(settings, states)
        if self._resumes:
            self._holdings.put_steps(self._reader.steps)

    def _leave_to_load_state_dict(self) -> None:
        """The first release saved a weight that a hook had detached as extra state."""
        for held in self._holdings.weights:
            if held.name in self.others and getattr(self.others[held.name], "shape", None) != tuple(held.shape):
                raise CheckpointError(f"{self._reader.folder} is of another model: {held.name} is extra state in it.")
        self._weights = [held for held in self._weights if self._entries(held) or held.name not in self.others]

    def _match_model(self) -> None:
        saved, holdings = self._reader.by_name, self._holdings
        misfit = f"{self._reader.folder} is of another model:"
        hint = _PIPELINE_HINT * (
            bool(holdings.sharded) and dist.is_initialized() and self._team.size < dist.get_world_size()
        )
        require_same_formats(holdings.others, self.others, misfit)
        if self._strict:
            require_same([*saved, *self.others], self._names - self._kept, misfit, "the model", hint)
        for name in holdings.others.keys() & saved.keys():
            if saved[name].kind == "omitted" or saved[name].shape != [*getattr(holdings.others[name], "shape", [-1])]:
                raise CheckpointError(f"{misfit} {name} is a weight of shape {saved[name].shape} in it, and not here.")
        for held in self._weights:
            entry, *tied = self._entries(held)
            if entry.shape != list(held.shape):
                raise CheckpointError(
                    f"{misfit} {held.name} has shape {entry.shape} in it, and {list(held.shape)} in the model."
                )
            if not torch.can_cast(DTYPES[entry.dtype], held.tensor.dtype):
                raise CheckpointError(f"{misfit} {held.name} is {entry.dtype} in it, and {held.tensor.dtype} here.")
            for other in tied:
                if other is not entry and not self._are_copies(held, entry, other):
                    name = next(name for name in held.names if saved.get(name) is other)
                    raise CheckpointError(f"{misfit} {held.name} and {name} are tied in the model, but not in it.")

    def _are_copies(self, held: Held, first: Entry, second: Entry) -> bool:
        """torch.distributed.checkpoint saves a tied weight once for each of its names."""
        if (first.shape, first.dtype) != (second.shape, second.dtype) or "omitted" in (first.kind, second.kind):
            return False
        pieces = (self._reader.part(entry, held.region).read().view(torch.uint8) for entry in (first, second))
        return torch.equal(*pieces)
