"""Notices, within one process, that an attribute has changed, in bounded time however large its value is."""

import enum
import inspect
import itertools
from collections import deque
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdRef

from reknit.training.state.checksums import checksum
from reknit.training.tensors import is_plain

Key = TypeVar("Key")

SCALARS = (bool, int, float, str, type(None))
_BY_VALUE = (*SCALARS, np.generic, enum.Enum, range, torch.dtype)
_FEW, _MANY = 16, 1 << 14


def glances(values: Mapping[Key, Any], *, thorough: bool) -> dict[Key, object]:
    """A quick glance, fit for every step, takes in a few items of each container. A thorough one reads tensors."""
    return {key: _glance(value, _MANY if thorough else _FEW, thorough) for key, value in values.items()}


def find_changed(before: Mapping[Key, object], after: Mapping[Key, object]) -> list[Key]:
    return [key for key, each in after.items() if each != before.get(key)]


def _glance(value: Any, items: int, thorough: bool) -> object:
    """`items` is how many it may read. The items of a container share what is left."""
    if isinstance(value, _BY_VALUE):
        return repr(value)
    if isinstance(value, nn.Parameter):
        return WeakIdRef(value)
    if isinstance(value, Tensor):
        if thorough and type(value) is Tensor and is_plain(value) and not value.is_nested:
            return value.shape, checksum(value)  # A write through `.data` leaves the version as it was.
        return WeakIdRef(value), value.is_inference() or value._version
    if isinstance(value, np.ndarray):  # Reading a memory map could mean reading a disk.
        is_readable = type(value) is np.ndarray and value.flags.writeable
        return id(value), value.shape, is_readable and value.flat[:: value.size // (items + 1) + 1].tobytes()
    if isinstance(value, list | tuple | dict | set | deque):
        if isinstance(value, list | tuple):
            some = value[:: len(value) // items + 1] if items else ()
        else:
            some = tuple(itertools.islice(value.values() if isinstance(value, dict) else value, items))
        return len(value), [_glance(item, (items - 1) // len(some), thorough) for item in some]
    return getattr(value, "__code__", value.__qualname__) if inspect.isroutine(value) else type(value)
