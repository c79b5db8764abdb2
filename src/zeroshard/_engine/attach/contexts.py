"""One context for each set of processes that models are sharded over, and the watch on the user's collectives."""

import functools
import multiprocessing.util
import threading
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext

import torch.distributed as dist

from zeroshard._engine.attach import backward
from zeroshard._engine.comm import gloo_probe
from zeroshard._engine.runtime import Context
from zeroshard._engine.schedule import Session, connect, introduce, mask_of
from zeroshard._torch_private import (
    in_backward,
    outside_batches,
    store_of,
    watch_batches,
    watch_collectives,
    watch_new_groups,
)

_CONTEXTS: dict[tuple[str, ...], Context] = {}  # by the processes, so that a new group of the same ones costs nothing
_SESSIONS: list[Session] = []
_BY_GROUP: weakref.WeakKeyDictionary[dist.ProcessGroup, Context] = weakref.WeakKeyDictionary()
_RANKS: weakref.WeakKeyDictionary[dist.ProcessGroup, list[int]] = weakref.WeakKeyDictionary()
_BATCHING: set[int] = set()  # the threads that are inside a batch of collectives
_NOTING: dict[object, tuple[int, list[dist.ProcessGroup]]] = {}  # each open `noting_groups`: its thread and its list


def context_for(group: dist.ProcessGroup, timeout: float) -> Context:
    """The first call for a group must be made by all its ranks."""
    if group not in _BY_GROUP:
        rank, names = group.rank(), dist.get_process_group_ranks(group)
        for session in _SESSIONS:
            session.catch_up()
        failures = sum(session.failure is not None for session in _SESSIONS)
        with gloo_probe(group) as broken:
            cards, trade = introduce(store_of(group), rank, names, timeout, broken, failures)
        if (processes := tuple(card.process for card in cards)) not in _CONTEXTS:
            link = connect(cards, rank, names, trade, timeout) if len(names) > 1 else None
            _CONTEXTS[processes] = Context(session := Session(rank, names, link, _SESSIONS), cards)
            session.recover = backward.recover
            # Unlike atexit, this also runs in ranks that `multiprocessing` started, and never in their children.
            multiprocessing.util.Finalize(None, _CONTEXTS[processes].end, exitpriority=0)
            if link is not None:
                _SESSIONS.append(session)
                _watch_collectives()
        _BY_GROUP[group] = _CONTEXTS[processes]
        _BY_GROUP[group].session.names[:] = names
    return _BY_GROUP[group]


def any_failure() -> bool:
    return any(session.failure for session in _SESSIONS)


@contextmanager
def noting_groups(groups: list[dist.ProcessGroup]) -> Iterator[None]:
    """A context that adds to `groups` each one on which this thread launches a collective of the user's."""
    _watch_collectives()
    _NOTING[key := object()] = threading.get_ident(), groups
    try:
        yield
    finally:
        del _NOTING[key]


@functools.cache
def _watch_collectives() -> object:
    watch_batches(_at_batch)
    watch_new_groups(_before_new_group)
    return watch_collectives(_around)


def _at_batch(group: dist.ProcessGroup, opening: bool) -> None:
    """A transfer that was launched inside a batch would become a part of it. So all that is due goes first."""
    if opening:
        with _around(group, False, -1):
            _BATCHING.add(threading.get_ident())
    else:
        _BATCHING.discard(threading.get_ident())


def _before_new_group() -> None:
    """Others may come to it only after transfers that this rank owes."""
    if (world := dist.group.WORLD) is not None:
        with _around(world, False, -1):
            pass


def _around(group: dist.ProcessGroup, on_device: bool, peer: int | None) -> AbstractContextManager[None]:
    """Ours, those inside a meeting, and those of the user's other threads have no place among the passes' transfers."""
    if busy := [session for session in _SESSIONS if session.exchanging or session.in_meeting]:
        for session in busy:
            session.issued += 1
        return nullcontext()
    for thread, groups in list(_NOTING.values()):
        if thread == threading.get_ident() and group not in groups:
            groups.append(group)
    sessions = [session for session in _SESSIONS if session.thread == threading.get_ident() or in_backward()]
    return _noticed(sessions, group, on_device, peer) if sessions else nullcontext()


@contextmanager
def _noticed(sessions: list[Session], group: dist.ProcessGroup, on_device: bool, peer: int | None) -> Iterator[None]:
    if group not in _RANKS:
        try:
            _RANKS[group] = dist.get_process_group_ranks(group)
        except (KeyError, ValueError):  # one that PyTorch does not list
            _RANKS[group] = []
    names = _RANKS[group] if peer is None or peer < 0 else [dist.get_rank(), *_RANKS[group][peer : peer + 1]]
    on_device, single = on_device and peer is None, peer is None and threading.get_ident() not in _BATCHING
    with outside_batches(), ExitStack() as stack:
        for session in sessions:
            ranks = _mask(tuple(session.names), tuple(names))
            if ranks.bit_count() > 1 and not session.failure:  # others, as those of tensor parallelism, cost nothing
                counted = ranks if peer != -1 else 0
                stack.enter_context(session.users_collective(counted, on_device=on_device, single=single))
        yield


@functools.lru_cache(maxsize=256)
def _mask(names: tuple[int, ...], members: tuple[int, ...]) -> int:
    return mask_of(rank for rank, name in enumerate(names) if name in set(members))
