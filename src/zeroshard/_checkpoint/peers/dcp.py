"""A folder of torch.distributed.checkpoint's, or Accelerate's folder of one for the model and one for each optimizer.

`.metadata` is a pickle. It lists the leaves of the nested state dict that was saved, each with its path of keys. A
tensor is cut into boxes. Each box, and each leaf that is no tensor, is a `torch.save` archive inside a data file.
"""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

import xxhash
from torch import Tensor

from zeroshard._checkpoint.boxes import Box, cover_once
from zeroshard._checkpoint.files import Advance, OpenFiles, naming, understanding
from zeroshard._checkpoint.manifest import Role
from zeroshard._checkpoint.optimizers import State
from zeroshard._checkpoint.peers.archives import Archive
from zeroshard._checkpoint.peers.peer import PeerReader, SavedGroup
from zeroshard._checkpoint.peers.pickles import LARGEST_PICKLE, plain_values, unpickle
from zeroshard._checkpoint.reader import Check, Entry, Kind, some
from zeroshard._checkpoint.regions import Tiled
from zeroshard._checkpoint.tensors import Joined, Unread, name_of
from zeroshard._checkpoint.trees import DEEPEST, read_tree
from zeroshard._errors import CheckpointError
from zeroshard._torch_private import uncompiled_name

_log = logging.getLogger("zeroshard")

_METADATA = ".metadata"
_ACCELERATE_MODEL = "pytorch_model_fsdp_0"
_ACCELERATE_OPTIMIZER = re.compile(r"optimizer_[0-9]+")
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,18}")
_MODEL_KEYS = ("model", "module", "state_dict", "model_state", "model_state_dict")
_EXTRA_STATE = "_extra_state"
_CLASSES = "Metadata MetadataIndex StorageMeta BytesStorageMetadata ChunkStorageMetadata TensorStorageMetadata"
_RECORDS = {
    *(f"torch.distributed.checkpoint.metadata.{name}" for name in _CLASSES.split()),
    "torch.distributed.checkpoint.metadata.TensorProperties",
    "torch.distributed.checkpoint.metadata._MEM_FORMAT_ENCODING",
    "torch.distributed.checkpoint.filesystem._StorageInfo",
    "torch.serialization._get_layout",
}

_Keys = tuple[Any, ...]  # the path to a leaf


@dataclass(eq=False)
class _Part:
    """One archive in a data file."""

    files: OpenFiles
    name: str
    offset: int
    length: int

    def archive(self) -> Archive:
        return Archive(self.files[self.name], self.offset, self.length)

    @cached_property
    def contents(self) -> Any:
        return plain_values(self.archive().load(), self.files.folder / self.name)


@dataclass(frozen=True, eq=False)
class _Tiled(Unread):
    """A tensor whose archives are opened only when a range of it is asked for."""

    tiles: Mapping[Box, _Part]

    def cut(self, start: int, stop: int) -> Unread:
        extents = {box: box.extent(self.shape) for box in self.tiles}
        needed = {box: self.tiles[box] for box, (first, last) in extents.items() if max(start, first) < min(stop, last)}
        for box, part in needed.items():
            tile = part.contents
            if not (isinstance(tile, Unread) and (tile.dtype, tile.shape) == (self.dtype, box.sizes)):
                raise CheckpointError(
                    f"{part.files.folder / part.name} does not hold the tensors that {_METADATA} lists. Is it of "
                    "another save?"
                )
        return Tiled(self.dtype, self.shape, {box: part.contents for box, part in needed.items()}).cut(start, stop)

    def read_into(self, out: Tensor, start: int = 0) -> None:
        self.cut(start, start + out.numel()).read_into(out)


_Leaf = _Tiled | _Part


class DcpReader(PeerReader):
    format = "torch.distributed.checkpoint"

    @staticmethod
    def recognises(folder: Path) -> bool:
        return any(os.path.lexists(path) for path in (folder / _METADATA, folder / _ACCELERATE_MODEL))

    def __init__(self, files: OpenFiles) -> None:
        super().__init__(files)
        leaves: dict[_Keys, _Leaf] = {}
        checksum = xxhash.xxh3_128()
        for subfolder in self._subfolders():
            file = files[os.path.join(subfolder, _METADATA)]
            checksum.update(data := file.read_all(LARGEST_PICKLE))
            with understanding(file.path):
                leaves |= self._leaves(unpickle(data, file.path, _RECORDS).state, subfolder)
        self.identity, self.saved_at_ns = checksum.hexdigest(), file.modified_ns
        self.ranks = len({Path(part.name).name.rpartition("_")[0] for part in _parts(leaves.values())})
        self._states: defaultdict[Any, dict[_Keys, _Leaf]] = defaultdict(dict)
        with understanding(self.folder / _METADATA):
            optimizers = dict.fromkeys(root for keys in leaves if (root := _optimizer_root(keys)) is not None)
            self._optimizer_leaves = {root: _take(leaves, root, _is_optimizers) for root in optimizers}
            self._set_groups([group for own in self._optimizer_leaves.values() for group in self._read_groups(own)])
            root = self._model_root(leaves)
            model = _take(leaves, root, _is_models if not root else lambda *_: True)
            self._model, self._extra = {(uncompiled_name(k[0]), *k[1:]): leaf for k, leaf in model.items()}, leaves
            steps = (state["step",] for state in self._states.values() if ("step",) in state)
            self.steps = next((int(read_tree(_found(step))) for step in steps), 0)

    def _list_entries(self) -> list[Entry]:
        in_groups = {name for group in self._groups for name in group.parameters}
        trained = in_groups & self._states.keys() or in_groups
        entries = []
        for (name, *inner), leaf in self._model.items():
            if isinstance(leaf, _Tiled) and not inner and not name.endswith(_EXTRA_STATE):
                kind: Kind = "trainable" if name in trained else "unknown"
                entries.append(Entry([name], [*leaf.shape], name_of(leaf.dtype), kind))
        return entries

    def checks(self, roles: Collection[Role], rank: int = 0, ranks: int = 1) -> list[Check]:
        optimizers = [leaf for own in self._optimizer_leaves.values() for leaf in own.values()]
        leaves = {"model": self._model.values(), "optimizer": optimizers, "rank": self._extra.values()}
        by_file: defaultdict[str, list[_Part]] = defaultdict(list)
        for part in _parts(leaf for role in roles for leaf in leaves[role]):
            by_file[part.name].append(part)
        own = [part for name in sorted(by_file)[rank::ranks] for part in by_file[name]]
        for part in own:
            self.files[part.name].require_length(part.offset + part.length)
        return [Check(part.length, partial(_verify, part)) for part in own]

    def values(self, entry: Entry, start: int, stop: int) -> Unread:
        leaf = self._model[entry.name,]
        assert isinstance(leaf, _Tiled)
        return leaf.cut(start, stop)

    def others(self) -> dict[str, Any]:
        return dict(read_tree(self._nest({k: leaf for k, leaf in self._model.items() if k[0] not in self.by_name})))

    def extra(self) -> Any:
        """All else that was saved, but for sharded tensors: they may be as large as the model, as its average is."""
        sharded = {keys for keys, leaf in self._extra.items() if isinstance(leaf, _Tiled) and len(leaf.tiles) > 1}
        if sharded and self.seat.rank == 0:
            _log.warning("Not loading %s of %s.", some(sorted(".".join(map(str, k)) for k in sharded)), self.folder)
        rest = {keys: leaf for keys, leaf in self._extra.items() if keys not in sharded}
        return _with_integer_keys(read_tree(self._nest(rest))) or None

    def _state(self, parameter: Any) -> State:
        return self._nest(self._states.get(str(parameter), {}), finds=False)

    def _subfolders(self) -> list[str]:
        if os.path.lexists(self.folder / _METADATA):
            return [""]
        with naming(self.folder, "read"):
            names = sorted(os.listdir(self.folder))
        if "pytorch_model_fsdp_1" in names:
            raise CheckpointError(f"{self.folder} holds several models. Pass one of its pytorch_model_fsdp_* folders.")
        return [_ACCELERATE_MODEL, *filter(_ACCELERATE_OPTIMIZER.fullmatch, names)]

    def _leaves(self, metadata: dict[str, Any], subfolder: str) -> dict[_Keys, _Leaf]:
        parts = {}
        for index, place in metadata["storage_data"].items():
            name, offset, length = (place.state[key] for key in ("relative_path", "offset", "length"))
            if name.startswith("/") or ".." in PurePosixPath(name).parts or not name.isprintable():
                raise ValueError(f"{name[:200]!r} is not a file inside its folder")
            if place.state.get("transform_descriptors"):
                raise CheckpointError(f"{self.folder} is compressed or encrypted. Save it again without extensions.")
            if not all(type(number) is int and number >= 0 for number in (offset, length)):
                raise ValueError(f"a place in {name[:200]!r} is impossible")
            part = _Part(self.files, os.path.join(subfolder, name), offset, length)
            parts[index.state["fqn"], tuple(index.state.get("offset") or ())] = part
        leaves: dict[_Keys, _Leaf] = {}
        for name, record in metadata["state_dict_metadata"].items():
            keys = tuple(metadata["planner_data"][name]) if metadata["planner_data"] else (name,)
            if ".".join(map(str, keys)) != name or not name.isprintable() or len(keys) > DEEPEST:
                raise ValueError(f"{name[:200]!r} is not the name of its path, or is more than {DEEPEST} deep")
            keys = (subfolder, *keys) if subfolder else keys
            if type(record).__name__ == "BytesStorageMetadata":
                leaves[keys] = parts[name, ()]
                continue
            shape, dtype = tuple(record.state["size"]), record.state["properties"].state[0]
            chunks = (
                Box(tuple(chunk.state["offsets"]), tuple(chunk.state["sizes"])) for chunk in record.state["chunks"]
            )
            boxes = [box for box in chunks if box.numel]
            if len(shape) > 64 or not cover_once(boxes, shape):
                raise ValueError(f"the chunks of {name} do not make up its shape")
            leaves[keys] = _Tiled(dtype, shape, {box: parts[name, box.offsets] for box in boxes})
        return leaves

    def _read_groups(self, leaves: dict[_Keys, _Leaf]) -> list[SavedGroup]:
        """Also notes where each parameter's state is."""
        if not any(keys[0] == "param_groups" for keys in leaves):
            leaves = _unflatten(leaves)
        groups = read_tree(self._nest({keys: leaf for keys, leaf in leaves.items() if keys[0] == "param_groups"}))
        states: defaultdict[str, dict[_Keys, _Leaf]] = defaultdict(dict)
        for (section, name, *inner), leaf in leaves.items():
            if section == "state":
                states[uncompiled_name(name)][tuple(inner)] = leaf
        if shared := sorted(states.keys() & self._states.keys()):
            raise CheckpointError(f"{self.folder} has the state of several optimizers under {some(shared)}.")
        self._states.update(states)
        if isinstance(groups := groups["param_groups"], dict):  # one for each parameter
            return [SavedGroup(settings, [uncompiled_name(name)]) for name, settings in groups.items()]
        return [
            SavedGroup(g, [uncompiled_name(key) if type(key) is str else key for key in g["params"]]) for g in groups
        ]

    def _model_root(self, leaves: dict[_Keys, _Leaf]) -> _Keys:
        """The path of the model's state dict: the one with a model's usual key, or else the largest."""
        sizes: Counter[_Keys] = Counter()
        for keys, leaf in leaves.items():
            if isinstance(leaf, _Tiled) and isinstance(keys[-1], str):
                sizes[keys[:-1]] += leaf.numel
        scores = {root: (bool(root) and root[-1] in _MODEL_KEYS, size) for root, size in sizes.items()}
        if not scores:
            raise CheckpointError(f"{self.folder} holds no model's weights.")
        top = max(scores.values())
        if len(best := [root for root, score in scores.items() if score == top]) > 1:
            names = some([".".join(map(str, root)) for root in best])
            raise CheckpointError(f'Each of {names} in {self.folder} may be the model. Save it under the key "model".')
        return best[0]

    def _nest(self, leaves: dict[_Keys, _Leaf], *, finds: bool = True) -> dict[Any, Any]:
        """The containers that these paths describe. A number is an index into a list, and any other key a string."""

        def build(own: dict[_Keys, _Leaf]) -> Any:
            if () in own:
                return _found(leaf) if isinstance(leaf := own[()], _Part) or finds else leaf
            children: defaultdict[Any, dict[_Keys, _Leaf]] = defaultdict(dict)
            for keys, child in own.items():
                children[keys[0]][keys[1:]] = child
            if children and all(type(key) is int for key in children):
                return [build(children[key]) for key in sorted(children)]
            return {key: build(child) for key, child in children.items()}

        return dict(build(leaves))


def _found(leaf: _Leaf) -> Any:
    return leaf.contents if isinstance(leaf, _Part) else Joined.of([leaf.cut(0, leaf.numel)], leaf.shape)


def _with_integer_keys(tree: Any) -> Any:
    """The format makes a string of every key. A `MultiStepLR` would pass over milestones such as "30"."""
    if type(tree) is list:
        return list(map(_with_integer_keys, tree))
    if type(tree) is not dict:
        return tree
    numbered = all(type(key) is str and _INTEGER.fullmatch(key) for key in tree)
    return {int(key) if numbered else key: _with_integer_keys(value) for key, value in tree.items()}


def _parts(leaves: Iterable[_Leaf]) -> Iterable[_Part]:
    return (part for leaf in leaves for part in (leaf.tiles.values() if isinstance(leaf, _Tiled) else [leaf]))


def _verify(part: _Part, advance: Advance) -> None:
    part.archive().verify(advance)


def _take(leaves: dict[_Keys, _Leaf], root: _Keys, belongs: Callable[[_Keys, _Leaf], bool]) -> dict[_Keys, _Leaf]:
    """Remove those under `root` that belong, and return them by their paths from there."""
    under = [keys for keys in leaves if keys[: len(root)] == root and belongs(keys[len(root) :], leaves[keys])]
    return {keys[len(root) :]: leaves.pop(keys) for keys in under}


def _optimizer_root(keys: _Keys) -> _Keys | None:
    for depth, key in enumerate(keys):
        if str(key).startswith("param_groups.") or (key == "param_groups" and keys[depth + 1 : depth + 2] == (0,)):
            return keys[:depth]
    return None


def _is_optimizers(keys: _Keys, _: _Leaf) -> bool:
    return str(keys[0]).partition(".")[0] in ("state", "param_groups")


def _is_models(keys: _Keys, leaf: _Leaf) -> bool:
    """For a model whose entries lie among others, at the top."""
    return keys[0].endswith(_EXTRA_STATE) or (len(keys) == 1 and isinstance(leaf, _Tiled))


def _unflatten(leaves: dict[_Keys, _Leaf]) -> dict[_Keys, _Leaf]:
    """`flatten_optimizer_state_dict` makes keys such as "state.head.weight.step" and "param_groups.head.weight.lr"."""
    nested = {}
    for (key, *inner), leaf in leaves.items():
        section, _, rest = key.partition(".")
        name, _, field = rest.rpartition(".")
        nested[section, name, field, *inner] = leaf
    return nested
