"""`save`, and `latest` to find what it saved."""

import os
import secrets
import time
from collections.abc import Collection, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, overload

import torch.distributed as dist
from torch import Tensor

from zeroshard._checkpoint import background, folders, randomness
from zeroshard._checkpoint.base import record_base
from zeroshard._checkpoint.division import Division
from zeroshard._checkpoint.folders import StrPath, as_folder
from zeroshard._checkpoint.holdings import Held, Holdings, Models, Optimizers, host_bytes
from zeroshard._checkpoint.manifest import File, Manifest, Role, Weight, data_name, draft_name
from zeroshard._checkpoint.team import BackgroundTeam, Team
from zeroshard._checkpoint.tensor_file import Outgoing, write_file
from zeroshard._checkpoint.trees import Packer
from zeroshard._engine.device import aligned
from zeroshard._errors import CheckpointError, ConfigError

_VISIBLE_WITHIN_SECS = 3.0  # a network file system may take a moment to show another host's new folder


@overload
def save(
    path: StrPath,
    model: Models,
    optimizer: Optimizers = None,
    extra: Any = None,
    blocking: Literal[True] = True,
    *,
    keep: int | None = None,
) -> None: ...


@overload
def save(
    path: StrPath,
    model: Models,
    optimizer: Optimizers = None,
    extra: Any = None,
    blocking: bool = True,
    *,
    keep: int | None = None,
) -> Future[Path] | None: ...


def save(
    path: StrPath,
    model: Models,
    optimizer: Optimizers = None,
    extra: Any = None,
    blocking: bool = True,
    *,
    keep: int | None = None,
) -> Future[Path] | None:
    """Write a checkpoint. All ranks must call it. Whatever happens, `path` holds the whole old one or the whole new.

    Args:
        path: A folder that all ranks can see. Other files in it are left alone.
        model: A sharded model, or a plain one in a single process. In a pipeline, this rank's stage module or a list
            of them.
        optimizer: One optimizer, a list of them, or None.
        extra: Anything made of tensors, arrays, numbers, strings and containers, such as a scheduler's
            `state_dict()`. It may differ by rank.
        blocking: If false, copy the state to host memory, and return a future of the path while it is written.
        keep: Afterwards, keep only this many of the newest checkpoints among `path` and its siblings.
    """
    return _save(path, model, optimizer, extra, blocking, keep, None)


def save_without_base(
    path: StrPath, model: Models, optimizer: Optimizers = None, extra: Any = None, *, also: Collection[Tensor] = ()
) -> None:
    """As `save`, with only checksums of the frozen parameters. `load` refuses a model in which they differ.

    Args:
        also: Frozen parameters to save all the same, such as those of an adapter that is not being trained. One that
            an optimizer has state for is always saved.
    """
    _save(path, model, optimizer, extra, True, None, also)


def _save(
    path: StrPath,
    model: Models,
    optimizer: Optimizers,
    extra: Any,
    blocking: bool,
    keep: int | None,
    frozen_to_save: Collection[Tensor] | None,  # None means all
) -> Future[Path] | None:
    folder = as_folder(path, "path")
    if keep is not None and (type(keep) is not int or keep < 1):
        raise ConfigError(f"keep must be a whole number of at least 1, or None, not {keep!r}.")
    holdings = Holdings(model, optimizer)
    if not holdings.sharded and dist.is_initialized() and dist.get_world_size() > 1:
        kind = type(holdings.modules[0]).__name__
        raise ConfigError(f"This {kind} has not been through shard(), so its ranks cannot save as one.")
    holdings.require_values()
    complaint = background.collect(holdings.session)
    with holdings.meeting("save()"):
        team = Team(holdings.sharded, "save()").widen(holdings.meshes, folder)
        call, kinds = [str(folder), f"blocking={bool(blocking)}"], [each.kind for each in holdings.optimizers]
        tokens, *notes = zip(*team.each(lambda: [secrets.token_hex(8), call, kinds, complaint]), strict=True)
        _check_calls(team, *notes)
        by_stage = [kind for leader in team.stages for kind in notes[1][leader]]
        job = _Job(folder, tokens[0], keep, kinds if len(team.stages) == 1 else list(dict.fromkeys(by_stage)))
        team.each(holdings.absorb)
        _check_whole_states(holdings, team)
        division = Division(holdings, team).settle()
        base = {} if frozen_to_save is None else record_base(holdings, team, division, frozen_to_save)
        team.each(lambda: job.prepare(holdings, team, division, extra, base, snapshot=not blocking))
        job.begin(team)
        if blocking:
            job.finish(team)
            return None
    return background.start(folder, holdings.session, partial(job.finish, BackgroundTeam(team, job.token)))


def latest(folder: StrPath) -> Path | None:
    """The most recently saved whole checkpoint directly inside `folder`, or None. Waits for non-blocking saves."""
    parent = as_folder(folder, "folder")
    background.wait()
    found = folders.checkpoints_in(parent)
    return Path(os.path.expanduser(folder), found[-1].name) if found else None


@dataclass
class _Job:
    """One rank's part in one save. After `prepare` with a snapshot it refers to nothing that training changes."""

    folder: Path
    token: str
    keep: int | None
    optimizers: list[str]  # their classes

    def prepare(
        self, holdings: Holdings, team: Team, division: Division, extra: Any, base: dict[Held, Any], *, snapshot: bool
    ) -> None:
        contents: dict[Role, list[Outgoing]] = {
            "rank": Packer().finish({"extra": extra, "random": randomness.capture(holdings.device)})
        }
        own = [held for held in holdings.weights if division.writes(held) and held not in base]
        if own or team.leads:
            tree: dict[str, Any] = {"state_dict": holdings.others, **({"base": list(base.values())} if base else {})}
            tree |= {"packing": vars(holdings.packing)} if holdings.packing.uncast else {}
            contents["model"] = [*(held.piece() for held in own), *(Packer().finish(tree) if team.leads else [])]
            if self.optimizers:
                contents["optimizer"] = _optimizers(holdings, division, leads=team.leads)
        self._contents = {role: _snapshot(tensors) for role, tensors in contents.items()} if snapshot else contents
        self._weights = division.records(without=base) if team.leads else []
        self._steps = holdings.steps

    def begin(self, team: Team) -> None:
        def make_draft() -> None:
            team.claim(self.token, folders.tokens_in(self.folder), self.folder)
            folders.begin(self.folder, self.token)

        team.first(make_draft)
        try:
            team.each(lambda: self._see_draft(team.rank))
        except CheckpointError:
            team.first(lambda: folders.sweep(self.folder))
            raise

    def finish(self, team: Team) -> None:
        try:
            written = team.each(lambda: [self._write(team.rank), self._weights if team.rank else []])
        except CheckpointError:
            team.first(lambda: folders.sweep(self.folder))
            raise
        finally:
            self._contents = {}
        team.first(lambda: self._commit(written, team))

    def _see_draft(self, rank: int) -> None:
        deadline = time.monotonic() + _VISIBLE_WITHIN_SECS
        while not os.path.exists(self.folder / draft_name(self.token)):
            if time.monotonic() > deadline:
                raise CheckpointError(
                    f"Rank {rank} cannot see the file that rank 0 made in {self.folder}, so their hosts share no file "
                    "system there. Save to a folder that all hosts have mounted."
                )
            time.sleep(0.1)
            for parent in reversed(self.folder.parents):
                with suppress(OSError):
                    os.listdir(parent)  # makes NFS forget that a name was missing

    def _write(self, rank: int) -> dict[str, tuple[int, str]]:
        names = {data_name(self.token, role, rank): tensors for role, tensors in self._contents.items()}
        return {name: write_file(self.folder / name, tensors, {}) for name, tensors in names.items()}

    def _commit(self, written: list[Any], team: Team) -> None:
        """`written` has each rank's files, and the weights of the other stages."""
        try:
            manifest = Manifest(
                token=self.token,
                saved_at_ns=time.time_ns(),
                ranks=team.size,
                steps=self._steps,
                optimizers=self.optimizers,
                files={name: File(size=size, xxh3_128=sum) for own, _ in written for name, (size, sum) in own.items()},
                weights=[Weight(**record) for own in (self._weights, *(w for _, w in written)) for record in own],
                stages=team.stages,
            )
            folders.commit(self.folder, manifest)
        finally:
            folders.sweep(self.folder)
        if self.keep is not None:
            folders.prune(self.folder, self.keep)


def _check_calls(team: Team, calls: Sequence[Any], kinds: Sequence[Any], complaints: Sequence[Any]) -> None:
    if all(complaints):  # it is enough that one rank has asked its future
        raise CheckpointError(f"{complaints[0]} This save was not begun; call save() again to retry.")
    for rank, leader in enumerate(team.leaders):
        counts = (f"{len(kinds[each])} optimizers" for each in (leader, rank))
        for first, ours, theirs in [
            *((0, *pair) for pair in zip(calls[0], calls[rank], strict=True)),
            (leader, *counts),
        ]:
            if ours != theirs:
                raise CheckpointError(
                    f"All ranks must save alike, but rank {first} has {ours} and rank {rank} {theirs}."
                )


def _check_whole_states(holdings: Holdings, team: Team) -> None:
    """One rank alone writes state that is whole. An optimizer that divides its work among the ranks would lose some."""
    whole = [each for each in holdings.optimizers if each.keeps_whole]
    stateful = team.each(lambda: [[each.kind, each.names_with_whole_state()] for each in whole])
    for own, leader in zip(stateful, team.leaders, strict=True):
        for (kind, names), (_, written) in zip(own, stateful[leader], strict=True):
            if lost := sorted({*names} - {*written}):
                raise CheckpointError(
                    f"Only some ranks hold the {kind}'s state for {lost[0]}. Leave the optimizer out, and put its "
                    "state_dict() into `extra`, which is saved for each rank."
                )


def _optimizers(holdings: Holdings, division: Division, *, leads: bool) -> list[Outgoing]:
    states = [
        {held.name: state for held in each.parameters if division.writes(held) and (state := each.state_of(held))}
        for each in holdings.optimizers
    ]
    tree: dict[str, Any] = {"state": states}
    if leads:
        tree["optimizer"] = [each.settings() for each in holdings.optimizers]
        tree["whole"] = [each.keeps_whole for each in holdings.optimizers]
        tree["layers"] = [[type(layer).__name__ for layer in each.layers] for each in holdings.optimizers]
    return Packer(holdings.outgoing_state, subclasses=True).finish(tree)


def _snapshot(tensors: list[Outgoing]) -> list[Outgoing]:
    """Copies in host memory."""
    sizes = [aligned(tensor.nbytes) for tensor in tensors]
    copies = []
    for outgoing, room in zip(tensors, host_bytes(sum(sizes)).split(sizes), strict=True):
        with outgoing.lend() as tensor:
            copy = room[: outgoing.nbytes].view(outgoing.dtype).view(outgoing.shape).copy_(tensor)
        copies.append(Outgoing.of(outgoing.key, copy))
    return copies
