"""Finds the side effects that `replayed` does not cover, such as `self.correct += n`, and takes them back."""

import logging
from collections import deque
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from reknit.training.state.objects import has_attributes, is_helper, is_own_class
from reknit.training.state.snapshots import SCALARS
from reknit.training.tensors import is_plain

_CONTAINERS = (list, dict, set, deque)
_NEVER = (*SCALARS, nn.Parameter, Optimizer, DataLoader, Dataset, logging.Logger, type, ModuleType, FunctionType)
_SEARCHED_ITEMS, _COPIED_ITEMS, _COPIED_BYTES = 512, 1 << 14, 4 << 20
_FOREIGN_DEPTH = 4


class _Entry(NamedTuple):
    path: str
    value: Any
    mark: int
    """A container's length, or a tensor's version."""
    copy: Any
    """None if the value is too large."""
    is_own: bool


class SideEffects:
    """Notes how everything stands that can be reached from `roots`, except through the `opaque` classes.

    A library's object may change by itself, in a thread of its own. So it is not *own*, and is never put back.
    """

    def __init__(self, roots: Mapping[str, Any], opaque: tuple[type, ...], covered: set[int]) -> None:
        """`covered` has the ids of further objects to leave out."""
        self._entries: list[_Entry] = []
        never: Any = (*_NEVER, *opaque)
        seen = set(covered)
        queue = [(path, each, 0) for path, each in roots.items()]
        for path, value, depth in queue:  # `depth` counts the steps since the first object of a library.
            kind = type(value)
            if issubclass(kind, never) or id(value) in seen or depth > _FOREIGN_DEPTH:
                continue
            seen.add(id(value))
            if issubclass(kind, Tensor | np.ndarray):
                self._note_array(path, value, is_own=not depth)
            elif issubclass(kind, (*_CONTAINERS, tuple)):
                self._entries.append(_Entry(path, value, len(value), items := _items(value), not depth))
                if items and len(value) <= _SEARCHED_ITEMS:
                    names = items[::2] if isinstance(value, dict) else range(len(items))
                    values = items[1::2] if isinstance(value, dict) else items
                    further = (each for each in zip(names, values, strict=True) if type(each[1]) not in SCALARS)
                    queue += [(f"{path}.{name}", each, depth + bool(depth)) for name, each in further]
            elif has_attributes(kind):
                is_own = issubclass(kind, nn.Module) or is_helper(value) or is_own_class(kind)
                queue.append((path, vars(value), depth + (bool(depth) or not is_own)))

    def find(self, *, only_own: bool) -> list[str]:
        """The paths of what has changed."""
        return [each.path for each in self._entries if (each.is_own or not only_own) and _has_changed(each)]

    def take_back(self) -> list[str]:
        """Returns the paths of what was too large for that."""
        lost = []
        for entry in (each for each in self._entries if each.is_own and _has_changed(each)):
            if entry.copy is None:
                lost.append(entry.path)
            else:
                _put_back(entry.value, entry.copy)
        return lost

    def _note_array(self, path: str, value: Any, *, is_own: bool) -> None:
        if isinstance(value, Tensor) and type(value) is Tensor and is_plain(value):
            copy = value.detach().clone() if value.nbytes <= _COPIED_BYTES else None
            self._entries.append(_Entry(path, value, 0 if value.is_inference() else value._version, copy, is_own))
        elif type(value) is np.ndarray and value.nbytes <= _COPIED_BYTES:
            self._entries.append(_Entry(path, value, 0, value.copy(), is_own))


def _items(container: Any) -> list[Any] | None:
    """Those of a dict are its keys and its values in turn."""
    if len(container) > _COPIED_ITEMS:
        return None
    return [each for pair in list(container.items()) for each in pair] if isinstance(container, dict) else [*container]


def _has_changed(entry: _Entry) -> bool:
    _, value, mark, copy, _ = entry
    if isinstance(value, Tensor):  # One that was made in inference mode has no version.
        return (copy is not None and not value.equal(copy)) if value.is_inference() else value._version != mark
    if isinstance(value, np.ndarray):
        return bool(value.tobytes() != copy.tobytes())
    return len(value) != mark or (bool(copy) and not all(map(_is_same, _items(value) or (), copy)))


def _is_same(new: Any, old: Any) -> bool:
    return new is old or (type(new) in SCALARS and type(new) is type(old) and new == old)


def _put_back(value: Any, copy: Any) -> None:
    if isinstance(value, Tensor):
        value.data.copy_(copy)
    elif isinstance(value, np.ndarray):
        value[...] = copy
    elif isinstance(value, dict):
        before = dict(zip(copy[::2], copy[1::2], strict=True))
        for key in value.keys() - before.keys():
            del value[key]
        for key, item in before.items():
            value[key] = item
    else:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(copy)
