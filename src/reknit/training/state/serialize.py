"""State with its dense tensors taken out, so that those can be sent one by one from where they live.

Plain containers, numbers and strings travel as MessagePack. Anything else goes through `torch.save`, and comes back
through torch's restricted unpickler, which is too slow for the thousands of entries of an optimizer's state.
"""

import io
import itertools
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from functools import partial
from types import NoneType
from typing import Any

import numpy as np
import torch
from msgspec import msgpack
from torch import Tensor

from reknit.training.tensors import identity, is_plain, map_leaves, pytree, strides_when_dense

DTYPES = {str(each): each for each in vars(torch).values() if type(each) is torch.dtype}
_EXT_TENSOR, _EXT_TUPLE, _EXT_DICT, _EXT_ORDERED_DICT, _EXT_TORCH_SAVE = 1, 2, 3, 4, 5
"""The codes of MessagePack extensions, for what it cannot hold itself."""
_LEAVES = (int, float, complex, str, bytes, np.generic, set)
"""The types that `to_python` counts as leaves. A set is one, since its order may differ when it comes back."""


def flatten_state(value: Any) -> tuple[bytes, list[Tensor]]:
    """Serialise `value` with a placeholder for each distinct dense tensor, and list those tensors."""
    tensors: dict[object, tuple[int, Tensor]] = {}
    return _encode(tensors, value), [tensor.detach() for _, tensor in tensors.values()]


def unflatten_state(data: bytes | bytearray, tensors: list[Tensor] | None = None) -> tuple[Any, list[Tensor]]:
    """Rebuild what `flatten_state` was given, around `tensors` or around blank ones, which it lists.

    A blank for a GPU's tensor is on the meta device, so that the caller can choose its memory.
    """
    tensors = tensors or []
    return msgpack.decode(data, ext_hook=partial(_decode_leaf, tensors)), tensors


def find_unloadable(value: Any, path: str) -> str | None:
    """Describe the part of `value` that `torch.load(weights_only=True)` would refuse, or that would be lost."""
    for keys, leaf in pytree.tree_leaves_with_path(value, _is_leaf):
        if _is_scalar(leaf) or _is_dense(leaf):
            continue
        where = path + pytree.keystr(keys)
        for key in leaf if isinstance(leaf, Mapping) else ():
            if isinstance(key, Tensor) or find_unloadable(key, ""):  # A tensor's identity does not travel.
                return f"{where} has a key that is a {_type_name(key)}"
        is_container = type(leaf) in (tuple, dict, OrderedDict)
        if not is_container and _survives_loading(leaf):
            continue
        items = leaf.items() if isinstance(leaf, Mapping) else enumerate(leaf) if is_container else ()
        for key, item in [*items, *(getattr(leaf, "__dict__", {}).items() if is_container else ())]:
            if not _is_dense(item) and (problem := find_unloadable(item, f"{where}[{key!r}]")):
                return problem
        if not is_container:
            return f"{where} is a {_type_name(leaf)}"
    return None


def to_python(state: Any) -> tuple[Any, dict[int, str]]:
    """Replace NumPy's scalars by Python's, and return their types by position. Keys and members of sets lose theirs.

    They can appear in the state at any step, as from a schedule that calls `np.cos`, and `weights_only=True` would
    not load them. The types are kept because a `float32` that came back as a `float` would round differently.
    """
    types: dict[int, str] = {}
    numbers = itertools.count()

    def convert(leaf: Any) -> Any:
        number = next(numbers)
        if isinstance(leaf, np.generic):
            types[number] = leaf.dtype.str
        return set(map(as_python, leaf)) if type(leaf) is set else as_python(leaf)

    return map_leaves(convert, state, _LEAVES, change_key=as_python), types


def to_numpy(state: Any, types: dict[int, str]) -> Any:
    numbers = itertools.count()

    def convert(leaf: Any) -> Any:
        dtype = types.get(next(numbers))
        return np.array(leaf, dtype)[()] if dtype else leaf

    return map_leaves(convert, state, _LEAVES) if types else state


def as_python(value: Any) -> Any:
    """For a key or a member of a set, which stays equal and keeps its hash."""
    if type(value) is tuple:
        return tuple(map(as_python, value))
    return value.item() if isinstance(value, np.generic) else value


def _encode(tensors: dict[object, tuple[int, Tensor]], value: Any) -> bytes:
    return msgpack.encode(pytree.tree_map(partial(_encode_leaf, tensors), value, is_leaf=_is_leaf))


def _encode_leaf(tensors: dict[object, tuple[int, Tensor]], value: Any) -> Any:
    if _is_scalar(value) or type(value) is bytes:
        return value
    if _is_dense(value):
        number, _ = tensors.setdefault(identity(value), (len(tensors), value))  # Tied weights get the same number.
        fields = number, str(value.dtype), tuple(value.shape), strides_when_dense(value), value.is_cuda
        return msgpack.Ext(_EXT_TENSOR, msgpack.encode(fields))
    if type(value) is tuple:
        return msgpack.Ext(_EXT_TUPLE, _encode(tensors, list(value)))
    if type(value) in (dict, OrderedDict):
        attributes = getattr(value, "__dict__", {})  # A module's state dict keeps its `_metadata` here.
        code = _EXT_DICT if type(value) is dict else _EXT_ORDERED_DICT
        return msgpack.Ext(code, _encode(tensors, [list(value), list(value.values()), attributes]))
    return msgpack.Ext(_EXT_TORCH_SAVE, _save(value))


def _decode_leaf(tensors: list[Tensor], code: int, data: memoryview) -> Any:
    if code == _EXT_TORCH_SAVE:
        return _load(bytes(data))
    fields = msgpack.decode(data, ext_hook=partial(_decode_leaf, tensors))
    if code == _EXT_TUPLE:
        return tuple(fields)
    if code == _EXT_TENSOR:
        number, dtype, shape, strides, is_cuda = fields
        if number == len(tensors):
            tensors.append(
                torch.empty_strided(shape, strides, dtype=DTYPES[dtype], device="meta" if is_cuda else "cpu")
            )
        return tensors[number]
    keys, values, attributes = fields
    mapping = (dict if code == _EXT_DICT else OrderedDict)(zip(keys, values, strict=True))
    getattr(mapping, "__dict__", {}).update(attributes)
    return mapping


def _is_leaf(value: Any) -> bool:
    """Whether it is anything but a container that MessagePack gives back as it was."""
    return not (type(value) is list or (type(value) is dict and all(map(_is_scalar, value))))


def _is_scalar(value: Any) -> bool:
    """Whether MessagePack can hold it. A file's name may have lone surrogates, which it cannot."""
    kind = type(value)
    if kind is str:
        return bool(value.isascii() or value.isprintable())
    return kind in (float, bool, NoneType) or (kind is int and value.bit_length() < 64)


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and is_plain(value)


def _type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _survives_loading(value: Any) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            _load(_save(value))
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def _save(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
