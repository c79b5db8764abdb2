"""A checkpoint of DeepSpeed's ZeRO, at stages 1 to 3.

Each rank's `optim_states` file holds its partition of some flat tensors: the master weights, and the optimizer's state
for them. `model_states` says which parameters each flat tensor holds, and has the buffers and frozen parameters.

Stages 1 and 2  A flat tensor is all its parameters, one after the other, and is then cut into equal partitions.
Stage 3         Each parameter is cut into equal parts, and a rank's partition is its part of each. Every rank has a
                `model_states` file, with its part of the frozen parameters.
"""

import math
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zeroshard._checkpoint.files import OpenFile, OpenFiles, understanding
from zeroshard._checkpoint.manifest import Role
from zeroshard._checkpoint.optimizers import State
from zeroshard._checkpoint.peers.archives import Archive
from zeroshard._checkpoint.peers.peer import PeerReader, SavedGroup
from zeroshard._checkpoint.peers.pickles import plain_values
from zeroshard._checkpoint.reader import Check, Entry, Kind
from zeroshard._checkpoint.tensor_file import Stored
from zeroshard._checkpoint.tensors import Joined, Unread, name_of
from zeroshard._checkpoint.trees import read_tree
from zeroshard._errors import CheckpointError
from zeroshard._torch_private import uncompiled_name

_FILE = re.compile(r"(bf16_)?(zero_pp_rank_[0-9]+_)?mp_rank_[0-9]+_(model|optim)_states\.pt")
_MODEL_PARALLEL_FILE = re.compile(r"(.*mp_rank_(?!00_)|layer_|expp_rank_).*_states\.pt")
_LONGEST_TAG = 4096
_LOSS_SCALER = "LossScaler DynamicLossScaler LossScaleConfig LossScaleProfile"
_RECORDS = {
    *(f"deepspeed.runtime.fp16.loss_scaler.{name}" for name in _LOSS_SCALER.split()),
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.runtime.zero.offload_config.OffloadDeviceEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
}
# Of `model_states`. All else in it is `extra`: the scheduler's state, the counts of steps, and the client's state.
_INTERNAL = {
    *("module", "optimizer", "buffer_names", "param_shapes", "shared_params", "sparse_tensor_module_names"),
    *("frozen_param_shapes", "frozen_param_fragments", "ds_config", "dp_world_size", "mp_world_size"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info"),
}


@dataclass(frozen=True)
class _Place:
    """Where a trained parameter lies."""

    flat: int  # the number of its flat tensor
    offset: int  # in the whole flat tensor, or at stage 3 in each rank's partition
    shape: tuple[int, ...]


class DeepSpeedReader(PeerReader):
    format = "DeepSpeed"

    @staticmethod
    def locate(folder: Path) -> Path | None:
        """The folder with the files: this one, the tag that `latest` names, or the only tag."""
        if _has_files(folder):
            return folder
        if os.path.isfile(folder / "latest"):
            with closing(OpenFile(folder / "latest")) as file, understanding(file.path):
                tag = file.read_all(_LONGEST_TAG).decode("utf-8-sig").strip()
            if not tag.isprintable() or tag.startswith("/") or ".." in tag.split("/") or not _has_files(folder / tag):
                raise CheckpointError(
                    f"{file.path} names {tag[:200]!r}, but that is no DeepSpeed checkpoint beside it."
                )
            return folder / tag
        tags = [name for name in _names(folder) if _has_files(folder / name)]
        if len(tags) > 1:
            raise CheckpointError(f"{folder} has {len(tags)} DeepSpeed tags and no `latest`. Pass one, as {tags[0]!r}.")
        return folder / tags[0] if tags else None

    def __init__(self, files: OpenFiles) -> None:
        super().__init__(files)
        names = _names(self.folder)
        if parallel := next(filter(_MODEL_PARALLEL_FILE.fullmatch, names), None):
            raise CheckpointError(
                f"{self.folder} was saved with tensor, pipeline or expert parallelism, as {parallel!r} shows. Only "
                "DeepSpeed's data-parallel checkpoints can be read."
            )
        self._archives: dict[str, Archive] = {}
        prefix = "bf16_" if any(name.startswith("bf16_zero_pp_rank_") for name in names) else ""
        with understanding(self.folder):
            self._read_partitions(f"{prefix}zero_pp_rank_{{}}_mp_rank_00_optim_states.pt")
            self._read_model()
            self._set_groups(self._read_groups())
        first = next(iter(files.by_name.values()))
        self.identity, self.saved_at_ns = f"{self.folder.name} {self.steps} {first.size}", first.modified_ns

    def _list_entries(self) -> list[Entry]:
        with understanding(self.folder):
            aliases = defaultdict(list)
            for alias, name in self._aliases.items():
                aliases[name].append(alias)
            entries = []
            for name in self._module:
                if name not in self._aliases and not self._is_other(name):
                    whole = self._whole(name)
                    kind: Kind = "trainable" if name in self._where else "buffer" if name in self._buffers else "frozen"
                    entries.append(Entry([name, *aliases[name]], [*whole.shape], name_of(whole.dtype), kind))
            if not all(name.isprintable() for name in self._module):
                raise ValueError("a tensor's name is not printable")
            return entries

    def checks(self, roles: Collection[Role], rank: int = 0, ranks: int = 1) -> list[Check]:
        """All files, whatever the roles: the weights lie beside the optimizer's state."""
        own = list(self._archives.items())[rank::ranks]
        return [Check(self.files[name].size, archive.verify) for name, archive in own]

    def values(self, entry: Entry, start: int, stop: int) -> Unread:
        return self._whole(entry.name).cut(start, stop)

    def others(self) -> dict[str, Any]:
        return dict(self._values({name: value for name, value in self._module.items() if self._is_other(name)}))

    def extra(self) -> Any:
        rank, ranks = self.seat.rank, self.seat.ranks
        model = self._load(self._model_files[rank]) if ranks == len(self._model_files) and rank else self._model
        extra = {key: value for key, value in model.items() if key not in _INTERNAL}
        with understanding(self.folder):
            if (scaler := self._partitions[0].get("loss_scaler")) is not None:
                extra.setdefault("loss_scale", scaler.state["cur_scale"])
        return self._values(extra)

    def _state(self, parameter: Any) -> State:
        place = self._where[parameter]
        return {
            key: self._gather(value, place) if is_flat else value
            for key, (is_flat, value) in self._flat_states[place.flat].items()
        }

    def _read_partitions(self, pattern: str) -> None:
        first = self._load(pattern.format(0))["optimizer_state_dict"]
        count = first["partition_count"]
        (self.ranks,) = set(count) if isinstance(count, list) else [count]
        rest = (self._load(pattern.format(rank))["optimizer_state_dict"] for rank in range(1, self.ranks))
        self._partitions = [first, *rest]
        self._stage_3 = "fp32_flat_groups" in first
        key = "fp32_flat_groups" if self._stage_3 else "single_partition_of_fp32_groups"
        for rank, partition in enumerate(self._partitions):
            if key not in partition or partition["partition_count"] != count:
                raise CheckpointError(f"{self.folder / pattern.format(rank)} is of another save than rank 0's file.")
        self._masters: list[Sequence[Unread]] = list(zip(*(own[key] for own in self._partitions), strict=True))

    def _read_model(self) -> None:
        names = [f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(self.ranks)]
        self._model_files = names if self._stage_3 else ["mp_rank_00_model_states.pt"]
        for name in self._model_files:
            self._archive(name)
        self._model = model = self._load(self._model_files[0])
        self.steps = int(model["global_steps"])
        self._module = _by_name(model["module"])
        self._buffers = set(map(_key, model["buffer_names"]))
        self._frozen = _by_name(model.get("frozen_param_shapes") or {}) if self._stage_3 else {}
        models = [model, *map(self._load, self._model_files[1:] if self._frozen else ())]
        self._fragments = [_by_name(own.get("frozen_param_fragments") or {}) for own in models]
        self._where = self._place_parameters()
        self._aliases = self._find_aliases()
        self.may_lack_frozen = model.get("frozen_param_shapes") is None and all(
            name in self._where or name in self._buffers or name in self._aliases or self._is_other(name)
            for name in self._module
        )

    def _find_aliases(self) -> dict[str, str]:
        """Each further name of a tied parameter, with its first. Those of one that was left out are dropped."""
        listed = {_key(alias): _key(name) for alias, name in (self._model.get("shared_params") or {}).items()}
        # The list passes over a module that one parent holds twice, but its tensors lie at one place in the file.
        places = {name: (t.offset, t.shape) for name, t in self._module.items() if isinstance(t, Stored)}
        known = defaultdict(list)
        for name in (name for name in places if name in self._where or name in self._frozen):
            known[places[name]].append(name)
        for alias in places.keys() - {*self._where, *self._frozen, *self._buffers, *listed}:
            if len(names := known[places[alias]]) == 1:
                listed[alias] = names[0]
        for alias in [alias for alias, name in listed.items() if name not in self._module and name not in self._where]:
            has_values = bool(getattr(self._module.get(alias), "numel", False))
            if alias not in self._where and (self._stage_3 or has_values):
                self._module.pop(alias, None)
        # Before stage 3 DeepSpeed finds tied parameters by their address, which all empty ones share.
        tied = (alias for alias in self._module if listed.get(alias) in self._module)
        return {alias: listed[alias] for alias in tied if self._stage_3 or self._module[alias].numel}

    def _place_parameters(self) -> dict[str, _Place]:
        paddings = self._partitions[0].get("param_alignment_paddings")
        places = {}
        for flat, (shapes, partitions) in enumerate(zip(self._model["param_shapes"], self._masters, strict=True)):
            offset = 0
            for index, (name, shape) in enumerate(shapes.items()):
                places[_key(name)] = _Place(flat, offset, tuple(shape))
                padding = paddings[flat][index] if paddings else 0
                offset += self._share(shape) if self._stage_3 else math.prod(shape) + padding
            sizes = [partition.numel for partition in partitions]
            if not (set(sizes) == {offset} if self._stage_3 else 0 <= sum(sizes) - offset < 2 * self.ranks):
                raise CheckpointError(
                    f"The master weights in {self.folder} do not have the size of its parameters. Its files are of "
                    "different saves, or the weights were offloaded to NVMe, which cannot be read."
                )
        return places

    def _read_groups(self) -> list[SavedGroup]:
        """The optimizer that DeepSpeed wraps has the flat tensors for its parameters, in their order."""
        inner = [own["optimizer_state_dict" if self._stage_3 else "base_optimizer_state"] for own in self._partitions]
        if not isinstance(inner[0], dict):  # `elastic_checkpoint` saves no groups
            return []
        flats = [(group, key) for group in inner[0]["param_groups"] for key in group["params"]]
        groups, self._flat_states = [], []
        for (group, key), shapes, masters in zip(flats, self._model["param_shapes"], self._masters, strict=True):
            settings = {**self._decay(), **self._values(group)}
            state = self._join([plain_values(own["state"].get(key, {}), self.folder) for own in inner], masters)
            if (step := settings.pop("step", None)) is not None and state:  # where Apex's optimizers count
                state.setdefault("step", (False, step))
            self._flat_states.append(state)
            groups.append(SavedGroup(settings, [_key(name) for name in shapes]))
        return groups

    def _decay(self) -> dict[str, bool]:
        """Whether DeepSpeed's own Adam is AdamW is not among its groups' settings."""
        config = self._model["ds_config"] if isinstance(self._model.get("ds_config"), dict) else {}
        optimizer = config.get("optimizer") or {}
        if (kind := str(optimizer.get("type")).lower()) not in ("adam", "adamw"):
            return {}
        return {"decoupled_weight_decay": kind == "adamw" or bool(optimizer.get("params", {}).get("adam_w_mode", True))}

    def _join(self, states: list[State], masters: Sequence[Unread]) -> dict[Any, tuple[bool, Any]]:
        """Each entry of a flat tensor's state: whether it is flat too, and then its partitions, or else its value."""
        joined: dict[Any, tuple[bool, Any]] = {}
        for key, first in states[0].items():
            values = [state[key] for state in states]
            if isinstance(first, Unread) and first.shape:
                if first.numel < masters[0].numel or any(value.shape != (first.numel,) for value in values):
                    raise CheckpointError(f"The optimizer's {key!r} in {self.folder} is not a value for each element.")
                joined[key] = True, values
            elif key == "step" and len({float(read_tree(value)) for value in values}) > 1:
                raise CheckpointError(f"The ranks' files in {self.folder} were saved after different steps.")
            else:
                joined[key] = False, first
        return joined

    def _is_other(self, name: str) -> bool:
        return name.endswith("_extra_state") or not isinstance(self._module[name], Unread)

    def _whole(self, name: str) -> Unread:
        if name in self._where:
            return self._gather(self._masters[self._where[name].flat], self._where[name])
        if name in self._frozen:
            return self._gather([own[name] for own in self._fragments], _Place(0, 0, tuple(self._frozen[name])))
        if self._stage_3 and name not in self._buffers and not self._module[name].numel:
            raise CheckpointError(f"{self.folder} has no values for {name}, which was neither trained nor frozen.")
        whole: Unread = self._module[name]
        return whole

    def _gather(self, partitions: Sequence[Unread], place: _Place) -> Unread:
        numel, share = math.prod(place.shape), self._share(place.shape)
        if self._stage_3:
            if any(partition.numel < place.offset + share for partition in partitions):
                raise CheckpointError(f"A rank's part of a tensor in {self.folder} is too short.")
            parts = [(partition, place.offset, place.offset + share) for partition in partitions]
            flat = Joined(partitions[0].dtype, (share * self.ranks,), parts).cut(0, numel)
        else:
            flat = Joined.of(partitions, [sum(own.numel for own in partitions)]).cut(place.offset, place.offset + numel)
        return Joined.of([flat], place.shape)

    def _share(self, shape: Sequence[int]) -> int:
        return -(-math.prod(shape) // self.ranks)

    def _archive(self, name: str) -> Archive:
        if name not in self._archives:
            self._archives[name] = Archive(self.files[name], 0, self.files[name].size)
        return self._archives[name]

    def _load(self, name: str) -> Any:
        return self._archive(name).load(_RECORDS)

    def _values(self, tree: Any) -> Any:
        return read_tree(plain_values(tree, self.folder))


def _key(name: str) -> str:
    """DeepSpeed lists the names of `named_parameters()`, which unlike a state dict's show `checkpoint_wrapper`."""
    return uncompiled_name(name).replace("_checkpoint_wrapped_module.", "")


def _by_name(entries: dict[str, Any]) -> dict[str, Any]:
    return {_key(name): value for name, value in entries.items()}


def _names(folder: Path) -> list[str]:
    """Empty for what is not a folder that can be listed."""
    with suppress(OSError):
        return sorted(os.listdir(folder))
    return []


def _has_files(folder: Path) -> bool:
    return any(map(_FILE.fullmatch, _names(folder)))
