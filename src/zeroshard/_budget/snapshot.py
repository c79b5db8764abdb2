"""What Python objects hold at one time, so that they can hold it again for a while."""

import argparse
import functools
import inspect
import operator
import sys
from collections import OrderedDict, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

from torch import Tensor, nn

_MOST_VALUES = 4096  # the nearest count. What lies beyond, such as a data set, is taken not to change
_CLOSED = sys.stdlib_module_names | {"torch", "numpy", "zeroshard"}  # packages whose objects are not looked into
_RECORDS = (SimpleNamespace, argparse.Namespace, UserDict, UserList)


class _Part(NamedTuple):
    """One way in which an object holds values."""

    read: Callable[[Any], list[Any]]
    write: Callable[[Any, list[Any]], None] | None


class Snapshot:
    """Of containers and the user's own objects, and of those that they hold in turn. Not of modules."""

    def __init__(self, roots: Iterable[Any], kept: Callable[[Any], Any] = lambda value: value) -> None:
        """`kept` gives what to remember in place of a value."""
        self.leaves: list[Any] = []  # the values that were not looked into
        self._contents: list[tuple[Any, _Part, list[Any]]] = []
        waiting, seen, room = deque(roots), set[int](), _MOST_VALUES
        while waiting:
            if not (parts := _parts_of(type(value := waiting.popleft()))):  # type: ignore[arg-type]
                self.leaves.append(value)
            elif id(value) not in seen:
                seen.add(id(value))
                for part in parts:
                    if len(values := part.read(value)) <= room:
                        room -= len(values)
                        waiting += values
                        self._contents += [(value, part, [*map(kept, values)])] if part.write else []

    def add_tables(self, tables: Iterable[dict[Any, Any]]) -> None:
        """These count whatever their size, and their values are not looked into."""
        for table in tables:
            (part,) = _parts_of(type(table))
            self._contents.append((table, part, part.read(table)))

    @contextmanager
    def again(self) -> Iterator[None]:
        current = [(value, part, part.read(value)) for value, part, _ in self._contents]
        try:
            _fill(self._contents)
            yield
        finally:
            _fill(current)


def _fill(contents: list[tuple[Any, _Part, list[Any]]]) -> None:
    for value, (read, write), wanted in contents:
        if write is not None and (len(now := read(value)) != len(wanted) or any(map(operator.is_not, now, wanted))):
            write(value, wanted)


@functools.lru_cache(maxsize=1024)
def _parts_of(cls: type) -> list[_Part]:
    # The engine copies transformers' caches, which have `get_seq_length`.
    if issubclass(cls, Tensor | nn.Module | type) or hasattr(cls, "get_seq_length"):
        return []
    parts = [_items_of(base) for base in (OrderedDict, dict, list, deque, set, tuple) if issubclass(cls, base)][:1]
    if cls in _RECORDS or str(cls.__module__).partition(".")[0] not in _CLOSED:
        table = _items_of(dict)
        if cls.__dictoffset__:
            parts.append(
                _Part(lambda value: table.read(vars(value)), lambda value, new: _refill(dict, vars(value), new))
            )
        classes = [each for each in cls.__mro__ if "__slots__" in vars(each)]
        parts += [_slot(slot) for each in classes for slot in vars(each).values() if inspect.ismemberdescriptor(slot)]
    return parts


def _items_of(base: Any) -> _Part:
    """By the methods of the built-in class, since a subclass's may refuse, or do more."""
    if issubclass(base, dict):
        return _Part(lambda value: [*base.keys(value), *base.values(value)], functools.partial(_refill, base))
    return _Part(lambda value: [*base.__iter__(value)], None if base is tuple else functools.partial(_refill, base))


def _refill(base: Any, container: Any, values: list[Any]) -> None:
    base.clear(container)
    if issubclass(base, dict):
        for key, value in zip(values, values[len(values) // 2 :], strict=False):
            base.__setitem__(container, key, value)
    else:
        (set.update if base is set else base.extend)(container, values)


def _slot(slot: Any) -> _Part:
    def read(value: Any) -> list[Any]:
        try:
            return [slot.__get__(value)]
        except AttributeError:
            return []

    return _Part(read, lambda value, new: slot.__set__(value, *new) if new else slot.__delete__(value))
