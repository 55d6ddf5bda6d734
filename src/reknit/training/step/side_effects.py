"""Finds the side effects that `replayed` does not cover, such as `self.correct += n`, and takes them back."""

import inspect
import logging
import re
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from reknit.system import sources
from reknit.training.state.checksums import checksum
from reknit.training.state.objects import has_attributes, is_helper, is_own_class
from reknit.training.state.snapshots import SCALARS
from reknit.training.tensors import is_plain

_CONTAINERS = (list, dict, set, deque)
_NEVER = (*SCALARS, nn.Parameter, Optimizer, DataLoader, Dataset, logging.Logger)
_COPIED_BYTES = 4 << 20
"""A change to a larger array is found, but cannot be taken back."""
_BYTES_PER_ITEM = 1024
"""A checksum of this many takes about as long as a look at one item of a container."""
_FOREIGN_DEPTH, _FOREIGN_ITEMS = 4, 512
"""How far the search goes into a library's objects."""
_APPENDS = r"\.(?:append|extend)\("
_ASKS_FOR_THE_LEAD = re.compile(r"\.(loggers?|is_global_zero|global_rank|local_rank)\b|\brank_zero_")


class _Entry(NamedTuple):
    path: str
    value: Any
    mark: int
    """An array's version or checksum."""
    copy: Any
    """A container's contents, or an array's values unless it is too large."""
    is_own: bool


class SideEffects:
    """Notes how everything stands that can be reached from `roots`, except through the `opaque` classes.

    That includes the project's own classes, modules and closures. A library's object may change by itself, in a thread
    of its own. So it is not *own*, and is never put back.
    """

    def __init__(
        self, roots: Mapping[str, Any], opaque: tuple[type, ...], covered: set[int], max_items: float = float("inf")
    ) -> None:
        """`covered` has the ids of further objects to leave out."""
        self.is_complete = True
        """False if there were more than `max_items` to look at. Nothing can be said then."""
        self._entries: list[_Entry] = []
        self._items_left = max_items
        never: Any = (*_NEVER, *opaque)
        seen = set(covered)
        queue = [(path, each, 0) for path, each in roots.items()]
        for path, value, depth in queue:  # `depth` counts the steps since the first object of a library.
            if not (issubclass(type(value), never) or id(value) in seen or depth > _FOREIGN_DEPTH):
                seen.add(id(value))
                queue += self._note(path, value, depth)
            if not self.is_complete:
                return

    def find(self, *, only_own: bool) -> list[str]:
        """The paths of what has changed."""
        return [each.path for each in self._entries if (each.is_own or not only_own) and _has_changed(each)]

    def take_back(self) -> list[str]:
        """Returns the paths of what could not be."""
        lost = []
        for entry in (each for each in self._entries if each.is_own and _has_changed(each)):
            if entry.copy is None or isinstance(entry.value, type):
                lost.append(entry.path)
            else:
                _put_back(entry.value, entry.copy)
        return lost

    def _note(self, path: str, value: Any, depth: int) -> Iterator[tuple[str, Any, int]]:
        """Yields what `value` leads to."""
        kind, is_own = type(value), depth == 0
        below = 0 if is_own else depth + 1
        if issubclass(kind, Tensor | np.ndarray):
            self._note_array(path, value, is_own=is_own)
        elif issubclass(kind, ModuleType):
            if sources.is_own_module(vars(value)):
                yield value.__name__, vars(value), 0
        elif kind is FunctionType:
            if sources.is_own(value.__code__.co_filename):
                yield value.__module__, value.__globals__, 0
                yield from ((f"a variable of {value.__qualname__}", cell, 0) for cell in value.__closure__ or ())
        elif issubclass(kind, type):
            if is_own_class(value):
                yield from self._note_contents(value.__name__, value, len(vars(value)), 0)
                yield from ((path, base, 0) for base in value.__bases__)
        elif kind is CellType:
            yield from self._note_contents(path, value, 1, below)
        elif issubclass(kind, (*_CONTAINERS, tuple)):
            if is_own or len(value) <= _FOREIGN_ITEMS:
                yield from self._note_contents(path, value, len(value), below)
        elif has_attributes(kind):
            is_the_scripts = issubclass(kind, nn.Module) or is_helper(value) or is_own_class(kind)
            yield path, vars(value), below if is_the_scripts else depth + 1
            yield path, kind, 0

    def _note_contents(self, path: str, container: Any, count: int, depth: int) -> Iterator[tuple[str, Any, int]]:
        if self._afford(count):
            self._entries.append(_Entry(path, container, 0, contents := _contents(container), is_own=depth == 0))
            yield from ((f"{path}.{key}", each, depth) for key, each in contents.items() if type(each) not in SCALARS)

    def _note_array(self, path: str, value: Any, *, is_own: bool) -> None:
        is_tensor = type(value) is Tensor and is_plain(value)
        if not (is_tensor or (type(value) is np.ndarray and value.flags.writeable)):
            return
        if _has_version(value) or self._afford(value.nbytes // _BYTES_PER_ITEM):
            is_small = value.nbytes <= _COPIED_BYTES
            copy = None if not is_small else value.detach().clone() if is_tensor else value.copy()
            self._entries.append(_Entry(path, value, _mark_of(value), copy, is_own))

    def _afford(self, items: int) -> bool:
        self._items_left -= items
        self.is_complete = self._items_left >= 0
        return self.is_complete


def needs_every_batch(step: Callable[..., Any], owner: object) -> bool:
    """Whether the source of `step` does what leaves no trace to find, and goes wrong on a part of the batches.

    That is work for the lead alone, such as logging an image, and a look at a list that the step appends to.
    """
    source = "\n".join(_own_sources(step, owner))
    lists = set(re.findall(rf"self\.(\w+){_APPENDS}", source))
    reads_a_list = any(re.search(rf"self\.{name}\b(?!{_APPENDS})", source) for name in lists)
    return reads_a_list or bool(_ASKS_FOR_THE_LEAD.search(source))


def _own_sources(function: Callable[..., Any], owner: object) -> Iterator[str]:
    """Of `function`, and of the project's functions and the methods of `owner` that it calls by name."""
    found = [inspect.unwrap(getattr(function, "__func__", function))]
    for each in found:
        if isinstance(each, FunctionType) and sources.is_own(each.__code__.co_filename):
            with suppress(OSError):
                yield (source := inspect.getsource(each))
                names = re.findall(r"(\w+)\(", source)
                called = (getattr(type(owner), name, None) or each.__globals__.get(name) for name in names)
                found += {inspect.unwrap(other) for other in called if isinstance(other, FunctionType)} - set(found)


def _contents(container: Any) -> dict[Any, Any]:
    if isinstance(container, CellType):
        with suppress(ValueError):
            return {"value": container.cell_contents}
        return {}
    if isinstance(container, type):
        return {name: each for name, each in vars(container).items() if not name.startswith("__")}
    return dict(container.items() if isinstance(container, dict) else enumerate(container))


def _has_version(array: Any) -> bool:
    return isinstance(array, Tensor) and not array.is_inference()


def _mark_of(array: Any) -> int:
    if _has_version(array):
        return int(array._version)
    return checksum(array) if isinstance(array, Tensor) else zlib.crc32(array.tobytes())


def _has_changed(entry: _Entry) -> bool:
    if isinstance(entry.value, Tensor | np.ndarray):
        return _mark_of(entry.value) != entry.mark
    now = _contents(entry.value)
    return now.keys() != entry.copy.keys() or not all(_is_same(now[key], old) for key, old in entry.copy.items())


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) in SCALARS and type(new) is type(old) and new == old)


def _put_back(value: Any, copy: Any) -> None:
    if isinstance(value, Tensor):
        value.data.copy_(copy)
    elif isinstance(value, np.ndarray):
        value[...] = copy
    elif isinstance(value, CellType):
        value.cell_contents = copy.get("value")
    elif isinstance(value, dict):
        for key in value.keys() - copy.keys():
            del value[key]
        for key, item in copy.items():
            value[key] = item
    else:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(copy.values())
