"""Tensors that would share a parameter's memory unsharded, and are copies here. A write to one is refused."""

import weakref

from torch import Tensor

from zeroshard._engine.device import carve, fingerprint, plain
from zeroshard._errors import UnsupportedError
from zeroshard._torch_private import version_counter_of, version_of

_SAMPLES = 1 << 16  # of the elements of a large tensor

IN_STATE_DICT = (
    "The {} of a state_dict() was written to, but that is a copy, so the model has not changed. Pass the dict to "
    "load_state_dict(), or edit a clone(). To load in place with torch.distributed.checkpoint, use "
    "zeroshard.sharded_state_dict()."
)
ASSIGNED = (
    "A tensor whose memory {0} was given has been written to, but sharding copied it, so {0} has not changed. "
    "Write to the parameter itself, or assign the tensor again. If the two need not be one, assign a clone()."
)


class _Watch:
    """It lets the tensor die. A write through `.data` moves no version counter, so it looks at values too."""

    def __init__(self, tensor: Tensor) -> None:
        self.counter = version_counter_of(tensor)
        self.memory = weakref.ref(tensor.untyped_storage())
        self._outline = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._version, self._sample, self._differs, self._checks = version_of(self.counter), _sample(tensor), False, 0

    def look(self, values: Tensor) -> None:
        self._differs |= not _sample(values).equal(self._sample)

    def written(self, *, thorough: bool) -> bool:
        """The values are looked at in checks 1, 2, 4, 8 and so on, so that one which is kept costs next to nothing."""
        self._checks += 1
        if (thorough or self._checks.bit_count() == 1) and (memory := self.memory()) is not None and memory.nbytes():
            with plain():
                self.look(self.counter.new_empty(0).set_(memory, *self._outline))
        return self._differs or version_of(self.counter) != self._version


class Copies:
    """Those of one model: for each parameter, the latest of each kind. A kind is the text of its refusal."""

    def __init__(self) -> None:
        self._watches: dict[tuple[str, str], _Watch] = {}

    def watch(self, name: str, kind: str, tensor: Tensor) -> None:
        with plain():
            self._watches[name, kind] = _Watch(tensor)

    def forget(self, name: str, kind: str) -> None:
        self._watches.pop((name, kind), None)

    def hand_out(self, name: str, values: Tensor) -> Tensor:
        """Contiguous `values`, for a `state_dict()`. Their memory outlasts the user's last reference by one look."""
        self._check((name, IN_STATE_DICT), thorough=True)
        with plain():
            copy = carve(values, 0, values.shape)
            watch = self._watches[name, IN_STATE_DICT] = _Watch(copy)
        weakref.finalize(copy.untyped_storage(), watch.look, values).atexit = False
        return copy

    def refuse_writes(self) -> None:
        for key in list(self._watches):
            self._check(key, thorough=False)

    def _check(self, key: tuple[str, str], *, thorough: bool) -> None:
        if (watch := self._watches.get(key)) is not None:
            gone = watch.memory() is None
            if watch.written(thorough=thorough):
                self._watches.clear()
                raise UnsupportedError(key[1].format(key[0]))
            if gone:
                del self._watches[key]


def _sample(tensor: Tensor) -> Tensor:
    with plain():
        return fingerprint(tensor.reshape(-1)[:: tensor.numel() // _SAMPLES | 1].clone())
