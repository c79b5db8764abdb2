"""Where each of a model's tensors gets its first values: checked before `shard` changes anything, and read after."""

import zlib
from itertools import chain

import torch
from torch import Tensor, nn

from zeroshard._config import Config
from zeroshard._config.messages import log_once_per_job, plain
from zeroshard._engine import BINDINGS
from zeroshard._engine.attach.initialising import named_tensors, replace
from zeroshard._engine.runtime import Engine
from zeroshard._engine.schedule import Session
from zeroshard._errors import CheckpointError, ConfigError
from zeroshard._lazy.building import in_file, is_hollowed, is_lazy
from zeroshard._lazy.sources import Boxed, LazyTensor, Weights, open_weights, read_range, shape_of
from zeroshard._plan import Ignored, Place, place_of
from zeroshard._plan.packed import is_packed
from zeroshard._torch_private import local_of, uncompiled_name

_NAMES_SHOWN = 20


class Loader:
    """Making one is a meeting, which raises on all ranks if any tensor would be left without a way to get values."""

    def __init__(
        self, model: nn.Module, weights: Weights | None, config: Config, session: Session, ignored: Ignored
    ) -> None:
        self._model = model
        self._tensors: dict[str, Tensor] = dict(chain(model.named_parameters(), model.named_buffers()))
        # Rank 0 cannot hand these to the others.
        apart = any(local_of(t) is not t or id(t) in ignored.parameters for t in self._tensors.values())
        self._lazily = config.memory.lazy_parameter_init is not False or (apart and weights is not None)
        self._reads = self._lazily or session.rank == 0
        self._found: dict[str, LazyTensor] = {}  # by the tensor's first name
        with session.meeting("shard()", None, config.overlap.sync_timeout_secs) as meeting:
            if self._reads and weights is not None:
                self._find(weights)
            valueless = self._valueless() if session.rank == 0 else {}
            # The user may initialise what the user has built on the meta device.
            awaited = weights is not None or any(is_hollowed(t) or is_packed(t) for t in valueless.values())
            digest = zlib.crc32(repr(sorted(self._found)).encode())
            meeting.result = [list(valueless), awaited, digest, is_lazy(model)]
        assert meeting.results is not None
        unfilled, refused, digests, lazy = zip(*meeting.results, strict=True)
        self.unset = set(unfilled[0])  # the names of the tensors that are left to the user
        if self.unset and refused[0]:
            raise ConfigError(
                f"These are on the meta device on rank {session.names[0]}, and nothing gives them values: "
                f"{_listed(unfilled[0])}. Pass weights= with all of them to shard(), or build the model in "
                'zeroshard.lazy_init(), or under torch.device("meta") and call its init_weights() after shard().'
            )
        if self._lazily and len(set(digests)) > 1:
            raise ConfigError(
                "The ranks were given different weights, and each reads its own shards. Pass the same weights= on all, "
                "or set memory.lazy_parameter_init=False to have rank 0 read them all."
            )
        if config.memory.lazy_parameter_init and not any(lazy):
            log_once_per_job(
                "memory.lazy_parameter_init does nothing, since the model is in memory already. "
                "Build it in zeroshard.lazy_init()."
            )

    def before_sharding(self) -> set[str]:
        """Returns the names that `after_sharding` will fill. With lazy initialisation off, rank 0 reads all now."""
        if not self._lazily and self._reads:
            for name, tensor in self._tensors.items():
                if name in self._found:
                    replace(tensor, _read_whole(self._found.pop(name), tensor))
                elif in_file(tensor):
                    replace(tensor, tensor.detach().clone())
        return set(self._found)

    def after_sharding(self, engine: Engine) -> None:
        """A meeting, if there is anything to read. Each rank reads only the rows that it owns."""
        if not self._found:
            return
        units = [unit for unit in engine.units if any(member.name in self._found for member in unit.members)]
        with engine.writing("shard()", units):
            for unit in units:
                with unit.editing() as exact:
                    for member in unit.members:
                        if member.owns_part and (lazy := self._found.get(member.name)) is not None:
                            rows = _in_box(lazy, BINDINGS[id(self._tensors[member.name])].place)
                            member.in_shard(exact).copy_(read_range(rows, member.shape, member.start, member.stop))
            for name, tensor in chain(self._model.named_parameters(), self._model.named_buffers()):
                if name in self._found and id(tensor) not in BINDINGS:
                    values = _read_whole(_in_box(self._found[name], place := place_of(name, tensor)), local_of(tensor))
                    values = values.to(engine.device.where if tensor.is_meta else tensor.device)
                    replace(tensor, values if place is None else place.around(values))

    def _find(self, weights: Weights) -> None:
        source, names = open_weights(weights), _names(self._model)
        required = set(map(id, self._model.state_dict(keep_vars=True).values()))
        missing, misshapen = [], []
        for name, tensor in self._tensors.items():
            lazy = next((source[key] for key in names[id(tensor)] if key in source), None)
            if lazy is None:
                missing += [name] * (id(tensor) in required)
            elif is_packed(tensor):
                raise ConfigError(f"{name} is quantised, so weights= cannot fill it. Load it before shard().")
            elif (shape := shape_of(lazy)) != tuple(tensor.shape):
                found = "not a tensor" if shape is None else list(shape)
                misshapen.append(f"{name} is {found} and should be {list(tensor.shape)}")
            else:
                self._found[name] = lazy
        unknown = sorted(
            map(str, source.keys() - {name for each in self._tensors.values() for name in names[id(each)]})
        )
        if missing or misshapen:
            faults = {"Missing": missing, "Of the wrong shape": misshapen, "Not in the model": unknown}
            lines = [f"{fault}: {_listed(which)}." for fault, which in faults.items() if which]
            raise CheckpointError("\n".join(["The weights do not fit the model.", *lines]))
        if unknown:
            log_once_per_job(
                f"The weights hold tensors that are not loaded, being no parameter or buffer: {_listed(unknown)}."
            )

    def _valueless(self) -> dict[str, Tensor]:
        everything = named_tensors(self._model)
        return {name: t for name, t in everything if t.is_meta and t.numel() and name not in self._found}


def _names(model: nn.Module) -> dict[int, list[str]]:
    """By a tensor's id, all that a file may call it: its ties' names too, and those without `torch.compile`'s mark."""
    names: dict[int, list[str]] = {}
    for name, tensor in chain(
        model.state_dict(keep_vars=True).items(),
        model.named_parameters(remove_duplicate=False),
        model.named_buffers(remove_duplicate=False),
    ):
        names.setdefault(id(tensor), []).extend([name, uncompiled_name(name)])
    return names


def _in_box(lazy: LazyTensor, place: Place | None) -> LazyTensor:
    return lazy if place is None or not place.shape else Boxed(lazy, place.offsets, place.local_shape)


def _read_whole(lazy: LazyTensor, like: Tensor) -> Tensor:
    values = torch.empty(like.shape, dtype=like.dtype, device="cpu")
    if like.numel():
        values.view(-1).copy_(read_range(lazy, tuple(like.shape), 0, like.numel()).detach())
    return values


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(plain(name[:300]) for name in names[:_NAMES_SHOWN]) + f" and {more} more" * (more > 0)
