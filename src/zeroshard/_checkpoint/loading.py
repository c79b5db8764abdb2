"""`load`: all is checked and looked up first, on every rank, and only then is anything changed."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from zeroshard._checkpoint import background, randomness
from zeroshard._checkpoint.folders import StrPath, as_folder
from zeroshard._checkpoint.holdings import Held, HeldOptimizer, Holdings, Optimizers
from zeroshard._checkpoint.manifest import Role
from zeroshard._checkpoint.reader import Reader, Run
from zeroshard._checkpoint.team import Team
from zeroshard._checkpoint.tensor_file import DTYPES, Stored
from zeroshard._checkpoint.trees import unpack
from zeroshard._engine import Member, OptimizerState, Unit
from zeroshard._errors import CheckpointError
from zeroshard._torch_private import tree_map_only

_States = dict[Held, dict[str, Any]]


def load(path: StrPath, model: nn.Module, optimizer: Optimizers = None) -> Any:
    """Load a checkpoint, whatever ranks and settings saved it, and return its `extra`. All ranks must call it.

    A checkpoint that is damaged or does not fit raises the same `CheckpointError` on all ranks, and changes nothing.

    Args:
        path: The folder that was given to `save`.
        model: A sharded model, or a plain one.
        optimizer: As given to `save`. With None only the weights are loaded, and the random state is left alone.

    Returns:
        This rank's `extra` if as many ranks saved as are loading, and otherwise rank 0's.
    """
    folder, holdings = as_folder(path, "path"), Holdings(model, optimizer)
    team = Team(holdings.engine, "load()")
    job = _Job(folder, holdings, team)
    background.wait()
    with holdings.meeting("load()", writes=True):
        opened = team.each(job.open)
        for rank, theirs in enumerate(opened):
            if theirs != opened[0]:
                raise CheckpointError(
                    f"Rank {rank} is not loading what rank 0 is: all must pass the same checkpoint and optimizers."
                )
        team.each(job.verify)
        team.each(job.plan)
        team.each(job.apply)
    if job.others:  # outside the meeting, since the user's code runs in it
        model.load_state_dict({holdings.keys[name]: value for name, value in job.others.items()}, strict=False)
    return job.extra


class _Job:
    """One rank's part in one load."""

    def __init__(self, folder: Path, holdings: Holdings, team: Team) -> None:
        self._folder = folder
        self._holdings = holdings
        self._team = team

    def open(self) -> list[Any]:
        self._reader = Reader(self._folder)
        return [self._reader.manifest.token, len(self._holdings.optimizers)]

    def verify(self) -> None:
        """Each file is checked once, by one rank."""
        roles: list[Role] = ["model", "rank", "optimizer"] if self._holdings.optimizers else ["model", "rank"]
        self._reader.verify(self._reader.names(*roles)[self._team.rank :: self._team.size])

    def plan(self) -> None:
        reader, holdings, team = self._reader, self._holdings, self._team
        self.others: dict[str, Any] = unpack(reader.file("model", 0), "state_dict")
        self._match_model()
        self._values = {held: reader.values(reader.weights[held.name], *held.span) for held in holdings.weights}
        self._optimizers = self._plan_optimizers() if holdings.optimizers else []
        same = reader.manifest.ranks == team.size
        self.extra = unpack(reader.file("rank", team.rank if same else 0), "extra")
        # A rank that is new keeps its own: with another's it would draw the same batches and masks.
        resumes = holdings.optimizers and team.rank < reader.manifest.ranks
        self._random = unpack(reader.file("rank", team.rank), "random") if resumes else None

    def apply(self) -> None:
        holdings = self._holdings
        for held, settings, states in self._optimizers:
            if held.sharded is None:
                _put_plain(held, settings, states)
            else:
                _put_sharded(held.sharded, settings, states)
        self._put_weights()
        if holdings.engine is not None and holdings.optimizers:
            holdings.engine.steps = self._reader.manifest.steps
        if self._random is not None:
            randomness.restore(self._random, holdings.device)

    def _match_model(self) -> None:
        saved, holdings = self._reader.weights, self._holdings
        misfit = f"{self._folder} is of another model:"
        _require_same([*saved, *self.others], holdings.keys, misfit, "the model")
        _require_same(self.others, holdings.others, f"{misfit} as extra state,", "the model")
        for held in holdings.weights:
            weight = saved[held.name]
            if weight.shape != list(held.tensor.shape):
                raise CheckpointError(
                    f"{misfit} {held.name} has shape {weight.shape} in it, and {list(held.tensor.shape)} in the model."
                )
            if not torch.can_cast(DTYPES[weight.dtype], held.tensor.dtype):
                raise CheckpointError(f"{misfit} {held.name} is {weight.dtype} in it, and {held.tensor.dtype} here.")
            if untied := [name for name in held.names if name not in weight.names]:
                raise CheckpointError(f"{misfit} {held.name} and {untied[0]} are tied in the model, but not in it.")

    def _plan_optimizers(self) -> list[tuple[HeldOptimizer, dict[str, Any], _States]]:
        reader, optimizers = self._reader, self._holdings.optimizers
        saved, given = reader.manifest.optimizers, [each.kind for each in optimizers]
        if saved != given:
            raise CheckpointError(
                f"{self._folder} was saved with {' and '.join(saved) or 'no optimizer'}, not {' and '.join(given)}. "
                "Leave the optimizer out to load the weights alone."
            )
        plans = []
        for index, settings in enumerate(unpack(reader.file("optimizer", 0), "optimizer")):
            each = optimizers[index]
            settings["param_groups"] = self._match_groups(each, settings["param_groups"])
            states = {
                held: reader.state(index, reader.weights[held.name], *held.span)
                for group in each.groups
                for held in group
                if held.member is None or held.member.owns_part or not held.member.numel
            }
            plans.append((each, settings, states))
        return plans

    def _match_groups(self, each: HeldOptimizer, saved: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """The saved groups, numbered as `load_state_dict` wants. Parameters go by name, so their order may differ."""
        if len(saved) != len(each.groups):
            raise CheckpointError(
                f"The {each.kind} has {len(each.groups)} parameter groups, but {len(saved)} in {self._folder}."
            )
        groups, count = [], 0
        for index, (group, members) in enumerate(zip(saved, each.groups, strict=True)):
            names = [self._reader.weights[held.name].name for held in members]
            _require_same(
                group["params"], names, f"In group {index} of the {each.kind}, {self._folder} differs:", "the optimizer"
            )
            group.pop("param_names", None)
            groups.append({**group, "params": list(range(count, count := count + len(members)))})
        return groups

    def _put_weights(self) -> None:
        units: defaultdict[Unit, dict[Member, Run]] = defaultdict(dict)
        stepped = {held for each in self._holdings.optimizers for group in each.groups for held in group}
        for held, run in self._values.items():
            if held.member is None:
                _put_whole(held.tensor, run)
                continue
            unit = held.member.unit
            units[unit][held.member] = run
            if held in stepped and DTYPES[self._reader.weights[held.name].stored_as] != unit.kind.compute:
                unit.ensure_master()  # it may have been frozen at first here, and trained since in the checkpoint
        for unit, runs in units.items():
            with unit.editing() as exact:
                for member, run in runs.items():
                    if member.owns_part:
                        run.read_into(member.in_shard(exact))


def _require_same(saved: Collection[str], given: Collection[str], prefix: str, holder: str) -> None:
    lacking, surplus = sorted({*given} - {*saved}), sorted({*saved} - {*given})
    faults = [f"the checkpoint lacks {_some(lacking)}"] * bool(lacking)
    faults += [f"{holder} lacks {_some(surplus)}"] * bool(surplus)
    if faults:
        raise CheckpointError(f"{prefix} {', and '.join(faults)}.")


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _put_whole(tensor: Tensor, run: Run) -> None:
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        if tensor.is_contiguous() and type(tensor) in (Tensor, nn.Parameter):
            run.read_into(tensor.detach())
            torch.autograd.graph.increment_version(tensor)
            return
        target, values = tensor.detach(), run.read(tensor.shape)
        for dim in range(tensor.dim()):
            if tensor.stride(dim) == 0 and tensor.numel():  # expanded
                target, values = target.narrow(dim, 0, 1), values.narrow(dim, 0, 1)
        target.copy_(values)


def _read(state: Any, shape: tuple[int, ...]) -> Any:
    """With all that is still on disk read."""
    if isinstance(state, dict):
        return {key: _read(value, shape) for key, value in state.items()}
    if isinstance(state, list | tuple):
        return type(state)(_read(value, shape) for value in state)
    return state.read(shape) if isinstance(state, Run) else state.read() if isinstance(state, Stored) else state


def _put_plain(each: HeldOptimizer, settings: dict[str, Any], states: _States) -> None:
    each.optimizer.state.clear()  # makes room
    numbered = {index: _read(state, held.piece_shape) for index, (held, state) in enumerate(states.items()) if state}
    each.optimizer.load_state_dict({**settings, "state": {**settings["state"], **numbered}})


def _put_sharded(sharded: OptimizerState, settings: dict[str, Any], states: _States) -> None:
    """The large tensors are put as blanks that take no memory, and then read straight into their resting place."""
    sharded.put_groups(settings["param_groups"], **{k: v for k, v in settings.items() if k != "param_groups"})
    sharded.pieces.update(settings["state"])
    by_member = {held.member: state for held, state in states.items()}
    engine = sharded.engine
    for unit in engine.units:
        own = {member: by_member[member] for member in unit.members if member in by_member}
        sharded.put(unit, {member: _blanks(member, state) for member, state in own.items()})
        with engine.optimizer_place.using(*sharded.tensors(unit), write=True):
            for member, state in own.items():
                for key, value in state.items():
                    if isinstance(value, Run):
                        value.read_into(sharded.pieces[member.parameter][key])


def _blanks(member: Member, state: dict[str, Any]) -> dict[str, Any]:
    shape, device = member.piece_shape, member.unit.engine.optimizer_place.device
    blanks = {}
    for key, value in state.items():
        if isinstance(value, Run):
            blanks[key] = torch.zeros((), dtype=value.dtype, device=device).expand(shape)
        elif isinstance(value, Stored):
            blanks[key] = value.read()
        else:
            blanks[key] = tree_map_only(Tensor, lambda tensor: tensor.to(device), _read(value, shape))
    return blanks
