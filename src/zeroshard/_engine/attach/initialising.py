"""A model from the meta device, from `shard` until it is known to have values. Meanwhile its parameters are `Blank`."""

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from zeroshard._engine.attach import backward, meshes
from zeroshard._engine.attach.bindings import Binding, Bindings
from zeroshard._engine.attach.blank import Blank, SplitBlank, blank_for, exact_values, is_unset, refuse_unset, unset
from zeroshard._engine.attach.buffers import Buffers
from zeroshard._engine.device import plain
from zeroshard._engine.proxy import class_beside
from zeroshard._engine.runtime import Store
from zeroshard._torch_private import local_of, swap_contents, swap_dtensors

Method = Callable[..., Any]

_CALL = "init_weights()"


class Initialisation:
    def __init__(
        self, model: nn.Module, store: Store, bindings: Bindings, buffers: Buffers, partners: list[dist.ProcessGroup]
    ) -> None:
        self.pending = False  # whether the parameters are `Blank`
        self._model, self._store, self._buffers, self._partners = weakref.ref(model), store, buffers, partners
        self._bindings = bindings
        self._unchecked: dict[Binding, None] = {}  # of the tensors that had no values: those that are sharded,
        self._unsharded: set[str] = set()  # and the others
        self._opened = ExitStack()
        self._inside = 0  # of `init_weights` and `paused`

    def begin(self, model: nn.Module, names: Collection[str]) -> None:
        """`names` are of all the tensors that have no values."""
        self._unchecked = dict.fromkeys(b for b in self._bindings if b.member.name in names and not b.packed)
        self._unsharded = set(names) - {binding.member.name for binding in self._unchecked}
        with plain():
            for name, tensor in chain(model.named_parameters(), model.named_buffers()):
                if name in self._unsharded:
                    _unset_in_memory(tensor, self._store.device.where)
        self._open()

    def require_values(self) -> None:
        """At each use of the model. Any rank may call it, alone."""
        if self.pending:
            if names := list(self._unset()):
                refuse_unset(names)
            self._close()

    def require_values_of(self, bindings: Iterable[Binding]) -> None:
        """For a read, after which initialising may go on."""
        if self.pending and (names := list(self._unset_among(bindings))):
            refuse_unset(names)

    def close_if_filled(self) -> None:
        if self.pending and next(self._unset(), None) is None:
            self._close()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """A context in which the parameters are those of any sharded model, with or without values."""
        pending = self.pending
        self._opened.close()
        self.pending, self._inside = False, self._inside + 1
        try:
            yield
        finally:
            self._inside -= 1
            if pending:
                self._open()

    def before(self, run: Method) -> Method:
        """A site's `forward`, as a use of the model."""
        require_values = torch.compiler.disable(self.require_values)

        @torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
        def checked(*args: Any, **kwargs: Any) -> Any:
            require_values()
            return run(*args, **kwargs)

        return functools.update_wrapper(checked, run, updated=())

    def around(self, init_weights: Method) -> Method:
        """A module's own method. It gives the same weights whenever it is called, and the first rank's buffers."""

        @functools.wraps(init_weights, updated=())
        def initialise(*args: Any, **kwargs: Any) -> Any:
            if self._inside:
                return init_weights(*args, **kwargs)
            with self._store.meetings.meeting(_CALL, transfers=False):
                if not self.pending:
                    self._store.stepper.take_edits(self._store.units)
                    self._open()
            self._inside += 1
            try:
                result = init_weights(*args, **kwargs)
            finally:
                self._inside -= 1
            self._equalize_buffers()
            return result

        return initialise

    def _equalize_buffers(self) -> None:
        store, buffers = self._store, self._buffers
        with plain():
            meshes.equalize(list(buffers), self._partners, store.device.where)
        with store.meetings.meeting(_CALL, buffers.signature()) as meeting:
            buffers.follow_rank_0(meeting.notes, store.broadcast)

    def _open(self) -> None:
        with plain():
            for binding in (binding for binding in self._bindings if not binding.packed):
                self._opened.enter_context(self._blank(binding))
        self.pending = True

    def _close(self) -> None:
        self._opened.close()
        self.pending, self._unsharded = False, set()

    @contextmanager
    def _blank(self, binding: Binding) -> Iterator[None]:
        resting_class, accumulator = binding.resting_class, binding.accumulator
        binding.resting_class = SplitBlank if binding.place else class_beside(Blank, binding.users_class)
        contents = binding.become(blank_for(binding, self._partners))
        backward.watch(binding, self._bindings)
        yield
        with plain():
            binding.resting_class = resting_class
            binding.become(contents)
            binding.accumulator = accumulator

    def _unset(self) -> Iterator[str]:
        """Buffers are looked up anew, since initialising may replace them."""
        yield from self._unset_among(list(self._unchecked))
        for name, tensor in named_tensors(model) if (model := self._model()) is not None else ():
            if name in self._unsharded and (tensor.is_meta or _is_unset(tensor)):
                yield name

    def _unset_among(self, bindings: Iterable[Binding]) -> Iterator[str]:
        for binding in (binding for binding in bindings if binding in self._unchecked):
            if _is_unset(exact_values(binding), binding.parameter):
                yield binding.member.name
            else:
                del self._unchecked[binding]


def named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Its parameters, its buffers, and the tensors that its modules keep in other attributes."""
    attributes = (
        (f"{path}.{name}".lstrip("."), value)
        for path, module in model.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    )
    return chain(model.named_parameters(), model.named_buffers(), attributes)


def replace(tensor: Tensor, values: Tensor) -> None:
    """Make the tensor object hold `values`, on any device, so that ties and optimizers go on referring to it."""
    values = nn.Parameter(values, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else values
    (swap_contents if local_of(tensor) is tensor else swap_dtensors)(tensor, values)


def _unset_in_memory(tensor: Tensor, device: torch.device) -> None:
    values = torch.empty_like(tensor, device=device, memory_format=torch.contiguous_format)
    unset(local_of(values))
    replace(tensor, values)


def _is_unset(values: Tensor, owner: Tensor | None = None) -> bool:
    with plain():
        return is_unset(local_of(values), any_nan=isinstance(values if owner is None else owner, nn.Parameter))
