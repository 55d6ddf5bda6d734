"""Notices, within one process, that a value has changed, in bounded time however large or odd the value is."""

import enum
import inspect
import itertools
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from reknit.training.rng import GENERATORS, generator_state
from reknit.training.state.checksums import LazyChecksums
from reknit.training.tensors import is_plain

Key = TypeVar("Key")

SCALARS = (bool, int, float, str, type(None))
EVERY_STEP, THOROUGH = 16, 1 << 14
"""How many items of a container are sampled. Only a few are cheap enough for every step."""
_BY_VALUE = (*SCALARS, bytes, complex, np.generic, enum.Enum, range, torch.dtype)
_ELEMENTS_FOR_AN_ITEM = 64
"""An array's elements are this much cheaper to read than a list's items."""
_DEPTH = 8


@dataclass(frozen=True)
class Snapshots:
    """Takes a snapshot: a summary of each value, from a sample of it. If two summaries differ, so do the values."""

    items: int
    reads_tensors: bool = False
    by_identity: bool = False
    """Whether a function or an object counts as changed when another of its kind takes its place."""

    def __call__(self, values: Mapping[Key, Any]) -> dict[Key, object]:
        return {key: self._summarize_safely(value) for key, value in values.items()}

    def _summarize_safely(self, value: Any) -> object:
        try:
            return self._summarize(value, self.items, _DEPTH)
        except Exception:  # The script's objects may raise anything when they are merely looked at.
            return id(value)

    def _summarize(self, value: Any, items: int, depth: int) -> object:
        """The items of a container share the budget of `items`."""
        if isinstance(value, _BY_VALUE):
            return repr(value)
        if isinstance(value, nn.Parameter) or (isinstance(value, Tensor) and value.is_meta):
            return id(value)  # These get their values by `swap_tensors`, which a weak reference would prevent.
        if isinstance(value, Tensor):
            if self.reads_tensors and type(value) is Tensor and is_plain(value) and not value.is_nested:
                return value.shape, LazyChecksums({0: value})  # A write through `.data` does not change the version.
            return WeakIdRef(value), value.is_inference() or value._version
        if isinstance(value, np.ndarray):  # Reading a memory map could mean reading a disk.
            is_readable = type(value) is np.ndarray and value.flags.writeable
            stride = value.size // (items * _ELEMENTS_FOR_AN_ITEM + 1) + 1
            return id(value), value.shape, is_readable and hash(value.flat[::stride].tobytes())
        if isinstance(value, list | tuple | dict | set | deque):
            some = _sample(value, items) if items > 0 and depth else ()
            return len(value), [self._summarize(item, (items - 1) // len(some), depth - 1) for item in some]
        if type(value) in GENERATORS:
            return hash(generator_state(value))
        if self.by_identity:
            return id(value)
        return (
            getattr(value, "__code__", getattr(value, "__qualname__", "")) if inspect.isroutine(value) else type(value)
        )


def find_changed(before: Mapping[Key, object], after: Mapping[Key, object]) -> list[Key]:
    return [key for key, each in after.items() if each != before.get(key)]


def _sample(container: Any, items: int) -> Any:
    if type(container) in (list, tuple):  # A subclass may be a dataset, and take no slices.
        return container[:: len(container) // items + 1]
    if isinstance(container, dict):
        return [*itertools.islice(container.values(), items), *itertools.islice(container, items)]
    return tuple(itertools.islice(container, items))
