"""Notices, within one process, that an attribute has changed, in bounded time however large its value is."""

import enum
import inspect
import itertools
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from reknit.training.state.checksums import LazyChecksums
from reknit.training.tensors import is_plain

Key = TypeVar("Key")

SCALARS = (bool, int, float, str, type(None))
FEW, MANY = 16, 1 << 14
"""How many items of a container are read. Only a few are cheap enough for every step."""
_BY_VALUE = (*SCALARS, np.generic, enum.Enum, range, torch.dtype)
_ELEMENTS_FOR_AN_ITEM = 64
"""An array's are that much cheaper to read than a list's."""


def _kind_of(value: Any) -> object:
    return getattr(value, "__code__", value.__qualname__) if inspect.isroutine(value) else type(value)


@dataclass(frozen=True)
class Glance:
    """Gives a summary of each value. If two summaries differ, so do the values."""

    items: int
    reads_tensors: bool = False
    identify: Callable[[Any], object] = _kind_of
    """For functions and objects of other classes."""

    def __call__(self, values: Mapping[Key, Any]) -> dict[Key, object]:
        return {key: self._summarize(value, self.items) for key, value in values.items()}

    def _summarize(self, value: Any, items: int) -> object:
        """`items` is how many it may read. The items of a container share what is left."""
        if isinstance(value, _BY_VALUE):
            return repr(value)
        if isinstance(value, nn.Parameter):
            return WeakIdRef(value)
        if isinstance(value, Tensor):
            if self.reads_tensors and type(value) is Tensor and is_plain(value) and not value.is_nested:
                return value.shape, LazyChecksums({0: value})  # A write through `.data` does not change the version.
            return WeakIdRef(value), value.is_inference() or value._version
        if isinstance(value, np.ndarray):  # Reading a memory map could mean reading a disk.
            is_readable = type(value) is np.ndarray and value.flags.writeable
            stride = value.size // (items * _ELEMENTS_FOR_AN_ITEM + 1) + 1
            return id(value), value.shape, is_readable and hash(value.flat[::stride].tobytes())
        if isinstance(value, list | tuple | dict | set | deque):
            if type(value) is list or type(value) is tuple:  # A subclass may be a dataset, and take no slices.
                some = value[:: len(value) // items + 1] if items else ()
            else:
                some = tuple(itertools.islice(value.values() if isinstance(value, dict) else value, items))
            return len(value), [self._summarize(item, (items - 1) // len(some)) for item in some]
        return self.identify(value)


def find_changed(before: Mapping[Key, object], after: Mapping[Key, object]) -> list[Key]:
    return [key for key, each in after.items() if each != before.get(key)]
