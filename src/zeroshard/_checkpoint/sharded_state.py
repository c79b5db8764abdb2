"""`sharded_state_dict`: the model and its optimizers as torch.distributed.checkpoint saves and loads them.

Both `dcp.save` and `dcp.load` call `state_dict()` on a value at the top of their argument, and `dcp.load` then fills
the result and passes it to `load_state_dict()`. So the shards are written at one known moment, on all ranks, and only
once all has been read.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from zeroshard._checkpoint.boxes import Box
from zeroshard._checkpoint.division import Division
from zeroshard._checkpoint.holdings import Held, HeldOptimizer, Holdings, Models, Optimizers
from zeroshard._checkpoint.optimizers import State
from zeroshard._checkpoint.peers.dcp_listing import Listing, listing_for
from zeroshard._checkpoint.quantised import Format, require_same_formats
from zeroshard._checkpoint.reader import require_same, some
from zeroshard._checkpoint.regions import Region
from zeroshard._checkpoint.regrouping import comparable
from zeroshard._checkpoint.team import Team
from zeroshard._checkpoint.tensors import Unread
from zeroshard._checkpoint.trees import is_wrapper, map_tree
from zeroshard._errors import CheckpointError

_CALL = "sharded_state_dict()"
# The optimizers for which state of zeros is the same as none.
_START_AT_ZERO = {"Adadelta", "Adafactor", "Adam", "Adamax", "AdamW", "Muon", "RAdam", "RMSprop", "SGD"}


def sharded_state_dict(model: Models, optimizer: Optimizers = None) -> dict[str, Any]:
    """What `torch.distributed.checkpoint.save` writes and `.load` fills, with no rank holding a whole tensor.

    It has the keys "model" and, with an optimizer, "optimizer". What is saved under them is what PyTorch's
    `get_state_dict` gives for the same model under FSDP2. The result may be kept: each use sees the state of its time.

    Args:
        model: A sharded model, or a plain one. In a pipeline, this rank's stage module or a list of them.
        optimizer: One optimizer, a list of them, or None.
    """
    optimizers = _Optimizers(model, optimizer)
    state = _Both(model=_Model(model, optimizer, optimizers))
    if Holdings(model, optimizer).optimizers:
        state["optimizer"] = optimizers
    return state


class _Both(dict[str, Any]):
    """It may itself be a value in the argument of `dcp.save`."""

    def state_dict(self) -> dict[str, Any]:
        return {key: value.state_dict() if isinstance(value, _Live) else value for key, value in self.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for key, value in self.items():
            if isinstance(value, _Live):
                value.load_state_dict(state_dict[key])
            else:
                self[key] = state_dict[key]


class _Live:
    def __init__(self, model: Models, optimizer: Optimizers) -> None:
        self._model, self._optimizer = model, optimizer

    def state_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        raise NotImplementedError

    def __reduce__(self) -> NoReturn:
        raise CheckpointError(
            "sharded_state_dict() cannot be pickled, or lie deep inside a state dict. Pass it to dcp.save() or "
            "dcp.load() as the state dict, or as one of its values."
        )


class _Model(_Live):
    """`dcp.load` comes to it first, so it changes nothing until it has seen that the optimizers fit too."""

    def __init__(self, model: Models, optimizer: Optimizers, beside: "_Optimizers") -> None:
        super().__init__(model, optimizer)
        self._beside = beside

    def state_dict(self) -> dict[str, Any]:
        holdings, self._beside.listed = Holdings(self._model), None
        with holdings.meeting(_CALL):
            team = Team(holdings.sharded, _CALL).widen(holdings.meshes)
            team.each(holdings.absorb)
            division = _divide(holdings, team)
        state: dict[str, Any] = {
            name: str(value) if isinstance(value, Format) else value for name, value in holdings.others.items()
        }
        firsts = _firsts(holdings.weights)
        for held in firsts.values():
            with held.piece().lend() as values:
                for name in held.names:  # a tied weight is saved under each name, and loaded from the first
                    piece = state[name] = _Piece.of(held, values, writes=division.writes(held), reads=name == held.name)
                    piece.before_saving = holdings.require_values
        return state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        holdings = Holdings(self._model, self._optimizer)
        require_same_formats(holdings.others, state_dict, "The checkpoint is of another model:")
        if self._beside.listed is not None:
            _match_groups(holdings, self._beside.listed, guessed=self._beside.guessed)
        loaded = {held: state_dict[held.name].loaded for held in holdings.weights}
        pieces = {held: _InMemory.of(values) for held, values in loaded.items() if values is not None}
        holdings.put_weights("dcp.load()", pieces, Team(holdings.sharded, "dcp.load()").each)
        holdings.put_others({name: state_dict[name] for name in holdings.others.keys() & state_dict.keys()})


class _Optimizers(_Live):
    listed: list[dict[str, Any]] | None = None  # the groups of the latest `state_dict()`, which `dcp.load` fills
    guessed = True  # whether that was made without seeing the checkpoint

    def state_dict(self) -> dict[str, Any]:
        """A rank lists the state of the parameters that it has a piece of. The lists are merged in the checkpoint."""
        holdings = Holdings(self._model, self._optimizer)
        states: dict[str, State] = {}
        groups: list[tuple[str, dict[str, Any]]] = []

        listing: Listing | None = None

        def collect() -> None:
            nonlocal listing
            listing = listing_for(self, {held.name for each in holdings.optimizers for held in each.parameters})
            for each in holdings.optimizers:
                if not each.has_only_parameter_state:
                    raise CheckpointError(
                        f"The {each.kind} keeps more than a state for each parameter. Use zeroshard.save for it."
                    )
                for index, (group, members) in enumerate(
                    zip(each.settings()["param_groups"], each.groups, strict=True)
                ):
                    groups.append((f"group {index} of the {each.kind}", group))
                    for held in (held for held in members if held.is_stepped_here and held.name not in states):
                        saved = listing.states.get(held.name, {}) if listing else None
                        states[held.name] = _state(each, group, held, saved, writes=division.writes(held))

        with holdings.meeting(_CALL):
            team = Team(holdings.sharded, _CALL).widen(holdings.meshes)
            division = _divide(holdings, team)
            team.each(collect)
            self.listed = _merge(groups, team) if _is_pipeline(holdings, team) else [group for _, group in groups]
        self.guessed = listing is None
        for index, records in sorted(listing.groups.items()) if listing else ():
            self.listed += [{}] * (index >= len(self.listed))
            self.listed[index] = {key: _blank(record) for key, record in records.items()} | self.listed[index]
        return {"state": states, "param_groups": self.listed}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        holdings = Holdings(self._model, self._optimizer)
        groups = _match_groups(holdings, state_dict["param_groups"], guessed=self.guessed)
        with holdings.meeting("dcp.load()"):
            for each, own in zip(holdings.optimizers, groups, strict=True):
                states = {held: map_tree(state_dict["state"].get(held.name, {}), _filled) for held in each.parameters}
                each.put({"state": {}, "param_groups": own}, states)


def _match_groups(holdings: Holdings, saved: list[dict[str, Any]], *, guessed: bool) -> list[list[dict[str, Any]]]:
    """A meeting. Each optimizer's groups among those that were saved."""
    groups: list[list[dict[str, Any]]] = []

    def match() -> None:
        in_turn = iter(saved)
        for each in holdings.optimizers:
            groups.append([])
            for index, (own, members) in enumerate(zip(each.optimizer.param_groups, each.groups, strict=True)):
                names = [held.name for held in members]
                if _is_pipeline(holdings, team):
                    group = next((group for group in saved if {*names} & {*group["params"]}), {**own, "params": []})
                    group = {**group, "params": [name for name in group["params"] if name in {*names}]}
                else:
                    group = next(in_turn)
                prefix = f"In group {index} of the {each.kind}, the checkpoint differs:"
                require_same(group["params"], names, prefix, "the optimizer")
                if guessed:
                    _require_all_listed(each, members, same_state=_flags(own).keys() == _flags(group).keys())
                groups[-1].append(group)
        if not _is_pipeline(holdings, team) and (surplus := [name for group in in_turn for name in group["params"]]):
            raise CheckpointError(f"The checkpoint has more groups than the optimizer, for {some(surplus)}. Add them.")

    with holdings.meeting("dcp.load()"):
        team = Team(holdings.sharded, "dcp.load()").widen(holdings.meshes)
        team.each(match)
    return groups


def _require_all_listed(each: HeldOptimizer, members: list[Held], *, same_state: bool) -> None:
    for held in members:
        stateless = held.is_stepped_here and held.kind != "trainable" and not each.state_of(held)
        if stateless or not same_state:
            raise CheckpointError(
                f"The checkpoint may hold state for {held.name} that the {each.kind} lacks, and that was not read. "
                "Pass sharded_state_dict() itself to dcp.load(), or use zeroshard.load, which reads the same folder."
            )


def _divide(holdings: Holdings, team: Team) -> Division:
    """The format has one tensor for each name, and a rank can offer it only one."""
    division, firsts = Division(holdings, team).settle(), _firsts(holdings.weights)

    def check() -> None:
        for name in division.unshared:
            raise CheckpointError(f"{name} is not sharded, and differs among the ranks. Use zeroshard.save for it.")
        for held in holdings.weights:
            if firsts[held.name] is not held and held.kind != "buffer":
                raise CheckpointError(f"Two stage modules of one rank each have a {held.name}. Use zeroshard.save.")

    team.each(check)
    return division


def _firsts(weights: list[Held]) -> dict[str, Held]:
    firsts: dict[str, Held] = {}
    for held in weights:
        firsts.setdefault(held.name, held)
    return firsts


def _is_pipeline(holdings: Holdings, team: Team) -> bool:
    return len(team.stages) > 1 or len(holdings.modules) > 1


def _merge(groups: list[tuple[str, dict[str, Any]]], team: Team) -> list[dict[str, Any]]:
    """The groups of all stage modules' optimizers, as those of one optimizer of each class for the whole model."""
    found = team.each_leader(lambda: [[key, group["params"], repr(comparable(group))] for key, group in groups])
    names: dict[str, dict[str, None]] = {}
    settings: dict[str, str] = {}
    for key, listed, theirs in (group for own in found.values() for group in own):
        names.setdefault(key, {}).update(dict.fromkeys(listed))
        if listed and settings.setdefault(key, theirs) != theirs:
            raise CheckpointError(f"The stage modules have different settings in {key}. Use zeroshard.save for them.")
    own = {key: group for key, group in groups if group["params"] or key not in settings}
    return [{**own.get(key, {}), "params": list(listed)} for key, listed in names.items()]


def _state(each: HeldOptimizer, group: dict[str, Any], held: Held, saved: State | None, *, writes: bool) -> State:
    """What the checkpoint has, if that is known. Otherwise a parameter lists the state that it has, or will have."""
    state = each.state_of(held)
    if saved is not None and (each.is_stock or not saved):
        state = {key: _blank(record, None if key == "step" else held) for key, record in saved.items()}
    elif saved and (unknown := sorted(saved.keys() - set(map(str, state)))):
        raise CheckpointError(
            f"The {each.kind} has no {unknown[0]!r} for {held.name} yet, and how it is cut is unknown. Take a step "
            "first, or use zeroshard.load, which reads the same folder."
        )
    elif not state and held.kind == "trainable":
        state = _blank_state(each, group, held)
        writes = writes and each.kind in _START_AT_ZERO and not group.get("dampening")

    def offer(value: Any) -> Any:
        if is_wrapper(value):
            raise CheckpointError(
                f"The state of {held.name} holds a {type(value).__name__}. Use zeroshard.save for it."
            )
        if not isinstance(value, Tensor):
            return value
        return _Piece.of(held if value.shape == held.region.shape else None, value, writes=writes, reads=True)

    return dict(map_tree(state, offer))


def _blank(record: Any, held: Held | None = None) -> Tensor | None:
    """What `dcp.load` can fill from a record. A parameter's state takes no memory, and follows its dtype and cut."""
    if not hasattr(record, "size"):
        return None
    shape, dtype = tuple(record.size), record.properties.dtype
    if held is None:
        return torch.zeros(shape, dtype=dtype, device="cpu")
    dtype = held.dtype if dtype.is_floating_point and (shape or not held.shape) else dtype
    return torch.zeros((), dtype=dtype, device="cpu").expand(held.region.shape if shape == held.shape else shape)


def _flags(group: dict[str, Any]) -> dict[str, Any]:
    """The settings that decide which state one of PyTorch's optimizers keeps."""
    return {key: group[key] for key in ("amsgrad", "centered", "momentum") if group.get(key)}


def _blank_state(each: HeldOptimizer, group: dict[str, Any], held: Held) -> State:
    if not each.is_stock:
        raise CheckpointError(
            f"The {each.kind} has no state for {held.name} yet, and what it will keep is unknown. Take a step first, "
            "or use zeroshard.load, which reads the same folder."
        )
    flags = tuple(_flags(group).items())
    cls: Any = type(each.optimizer)
    blanks = {}
    for key, tried in _tried_state(cls, flags, len(held.shape)).items():
        shape = [size if trial > 1 else 1 for size, trial in zip(held.region.shape, tried.shape, strict=False)]
        dtype = held.dtype if tried.dtype == torch.float16 else tried.dtype
        blanks[key] = torch.zeros((), dtype=dtype, device="cpu").expand(shape)
    return blanks


@functools.lru_cache(maxsize=64)
def _tried_state(cls: Any, flags: tuple[tuple[str, Any], ...], dimensions: int) -> dict[str, Tensor]:
    """The state after a step on a tiny parameter. That is fp16, which shows the tensors that follow its dtype."""
    with torch.inference_mode(False):
        parameter = nn.Parameter(torch.zeros([2] * dimensions, dtype=torch.float16, device="cpu"))
        parameter.grad = torch.ones_like(parameter)
        (optimizer := cls([parameter], **dict(flags))).step()
    return dict(optimizer.state[parameter])


def _filled(value: Any) -> Any:
    return _InMemory.of(value.values if value.loaded is None else value.loaded) if isinstance(value, _Piece) else value


@dataclass(frozen=True, eq=False)
class _InMemory(Unread):
    values: Tensor

    @classmethod
    def of(cls, values: Tensor) -> "_InMemory":
        return cls(values.dtype, tuple(values.shape), values)

    def read_into(self, out: Tensor, start: int = 0) -> None:
        out.copy_(self.values.reshape(-1)[start : start + out.numel()])


class _Piece(Tensor):
    """A region of a tensor, as the boxes that torch.distributed.checkpoint asks for.

    It is a tensor, with the whole shape, only because `dcp.load` drops objects of other classes.
    """

    values: Tensor  # type: ignore[assignment]
    loaded: Tensor | None  # in host memory, once `dcp.load` has read into it
    before_saving: Callable[[], None] = staticmethod(lambda: None)
    _boxes: dict[tuple[int, ...], tuple[Box, int]]  # by their offsets, each with its start in the piece
    _writes: bool
    _reads: bool
    _loading: bool

    @classmethod
    def of(cls, held: Held | None, values: Tensor, *, writes: bool, reads: bool) -> "_Piece":
        """`values` are the rank's piece of a tensor that is cut like `held`, or else all of a tensor."""
        shape, region = (held.shape, held.region) if held else (tuple(values.shape), Region.whole(values.shape))
        piece = torch.empty((), dtype=values.dtype, device="cpu").expand(shape).as_subclass(cls)
        boxes = region.boxes() if all(shape) else [(Box.whole(shape), 0)]
        piece._boxes = {box.offsets: (box, start) for box, start in boxes}
        piece.values, piece.loaded = values.detach(), None
        piece._writes, piece._reads, piece._loading = writes, reads, False
        return piece

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") not in ("__get__", "size", "dim", "numel"):
            raise CheckpointError(
                "The tensors of sharded_state_dict() are only for dcp.save() and dcp.load(). For whole tensors call "
                "state_dict(), and to save in the background zeroshard.save(blocking=False)."
            )
        return super().__torch_function__(function, types, args, kwargs)  # type: ignore[no-untyped-call]

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        # Imported here since it takes a second, and whoever comes here has paid that.
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
        from torch.distributed.checkpoint.planner import TensorWriteData, WriteItem, WriteItemType

        self.before_saving()
        items = []
        for box, _ in self._boxes.values() if self._writes else ():
            chunk = ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes))
            data = TensorWriteData(chunk, TensorProperties(self.dtype), self.shape)
            items.append(WriteItem(MetadataIndex(name, box.offsets), WriteItemType.SHARD, tensor_data=data))
        return items

    def __create_chunk_list__(self) -> list[Any]:
        from torch.distributed.checkpoint.metadata import ChunkStorageMetadata

        self._loading = True
        boxes = [box for box, _ in self._boxes.values() if self._reads and box.numel]
        return [ChunkStorageMetadata(torch.Size(box.offsets), torch.Size(box.sizes)) for box in boxes]

    def __get_tensor_shard__(self, index: Any) -> Tensor:
        if self._loading and self.loaded is None:
            self.loaded = torch.zeros(self.values.shape, dtype=self.dtype, device="cpu")
        box, start = self._boxes[tuple(index.offset)]
        values = self.values if self.loaded is None else self.loaded
        return values.reshape(-1)[start : start + box.numel].view(box.sizes)
