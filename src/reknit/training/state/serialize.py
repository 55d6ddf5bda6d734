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

import msgspec
import numpy as np
import torch
from torch import Tensor

from reknit.training.tensors import identity, is_plain, map_leaves, strides_when_dense

_DTYPES = {str(each): each for each in vars(torch).values() if type(each) is torch.dtype}
_LEAVES = (int, float, complex, str, bytes, np.generic, set)
"""A set is one leaf, since its order may differ when it comes back."""


class _Tagged(msgspec.Struct, array_like=True):
    pass


class _Tuple(_Tagged, tag="tuple"):
    items: "tuple[_Node, ...]"


class _List(_Tagged, tag="list"):
    items: "list[_Node]"


class _Dict(_Tagged, tag="dict"):
    items: "list[tuple[_Node, _Node]]"


class _OrderedDict(_Dict, tag="ordered_dict"):
    attributes: "dict[str, _Node]"
    """A module's state dict keeps its `_metadata` here."""


class _Dense(_Tagged, tag="tensor"):
    number: int
    """Views of the same elements, as tied weights are, have the same."""
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_cuda: bool


class _Saved(_Tagged, tag="torch_save"):
    data: bytes


_Node = bool | int | float | str | _Tuple | _List | _Dict | _OrderedDict | _Dense | _Saved | None
_DECODER = msgspec.msgpack.Decoder(_Node)


def flatten_state(value: Any) -> tuple[bytes, list[Tensor]]:
    """Serialise `value` with a placeholder for each distinct dense tensor, and list those tensors."""
    tensors: dict[object, tuple[int, Tensor]] = {}
    data = msgspec.msgpack.encode(_write(tensors, value))
    return data, [tensor.detach() for _, tensor in tensors.values()]


def unflatten_state(data: bytes, tensors: list[Tensor] | None = None) -> tuple[Any, list[Tensor]]:
    """Rebuild what `flatten_state` was given, around `tensors` or around blank ones, which it lists.

    A blank for a GPU's tensor is on the meta device, so that the caller can choose its memory.
    """
    tensors = tensors or []
    return _read(tensors, _DECODER.decode(data)), tensors


def _write(tensors: dict[object, tuple[int, Tensor]], value: Any) -> _Node:
    if _is_scalar(value):
        return value  # type: ignore[no-any-return]
    if _is_dense(value):
        number, _ = tensors.setdefault(identity(value), (len(tensors), value))
        return _Dense(number, str(value.dtype), tuple(value.shape), strides_when_dense(value), value.is_cuda)
    kind, write = type(value), partial(_write, tensors)
    if kind is tuple:
        return _Tuple(tuple(map(write, value)))
    if kind is list:
        return _List(list(map(write, value)))
    if kind not in (dict, OrderedDict):
        return _Saved(_save(value))
    items = [(write(key), write(item)) for key, item in value.items()]
    if kind is dict:
        return _Dict(items)
    return _OrderedDict(items, {name: write(item) for name, item in vars(value).items()})


def _read(tensors: list[Tensor], node: _Node) -> Any:
    if not isinstance(node, _Tagged):
        return node
    read = partial(_read, tensors)
    match node:
        case _Dense(number, dtype, shape, strides, is_cuda):
            if number == len(tensors):
                device = "meta" if is_cuda else "cpu"
                tensors.append(torch.empty_strided(shape, strides, dtype=_DTYPES[dtype], device=device))
            return tensors[number]
        case _Tuple(items):
            return tuple(map(read, items))
        case _List(items):
            return list(map(read, items))
        case _OrderedDict(items, attributes):
            mapping = OrderedDict((read(key), read(item)) for key, item in items)
            vars(mapping).update({name: read(item) for name, item in attributes.items()})
            return mapping
        case _Dict(items):
            return {read(key): read(item) for key, item in items}
        case _Saved(saved):
            return _load(saved)


def find_unloadable(value: Any, path: str) -> str | None:
    """Describe the part of `value` that `torch.load(weights_only=True)` would refuse, or that would be lost."""
    if _loads(value):
        return None
    for key in value if isinstance(value, Mapping) else ():
        if not _is_key(key):
            return f"{path} has a key that is a {_type_name(key)}"
    parts = value.items() if isinstance(value, Mapping) else enumerate(value) if type(value) in (list, tuple) else ()
    found = (find_unloadable(part, f"{path}[{key!r}]") for key, part in parts)
    return next(filter(None, found), f"{path} is a {_type_name(value)}")


def _type_name(value: Any) -> str:
    return f"{type(value).__module__}.{type(value).__qualname__}"


def _is_key(value: Any) -> bool:
    """A tensor is found by its identity, which does not travel."""
    return not isinstance(value, Tensor) and _loads(value)


def _loads(value: Any) -> bool:
    if _is_scalar(value) or _is_dense(value):
        return True
    if type(value) in (list, tuple):
        return all(map(_loads, value))
    if type(value) in (dict, OrderedDict):
        items = *value.values(), *getattr(value, "__dict__", {}).values()
        return all(map(_is_key, value)) and all(map(_loads, items))
    try:
        with warnings.catch_warnings(action="ignore"):
            _load(_save(value))
    except (pickle.PickleError, TypeError, AttributeError):
        return False
    return True


def _is_scalar(value: Any) -> bool:
    """Whether MessagePack can hold it. A file's name may have lone surrogates, which it cannot."""
    kind = type(value)
    if kind is str:
        return bool(value.isascii() or value.isprintable())
    return kind in (float, bool, NoneType) or (kind is int and value.bit_length() < 64)


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, torch.nn.Parameter) and is_plain(value)


def _save(value: Any) -> bytes:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    return buffer.getvalue()


def _load(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def to_python(state: Any) -> tuple[Any, dict[int, str]]:
    """Replace NumPy's scalars by Python's, and return their types by position. Keys and members of sets lose theirs.

    They can appear in the state at any step, as from a schedule that calls `np.cos`, and `weights_only=True` would
    not load them. The types are kept because a `float32` that came back as a `float` would round differently.
    """
    types: dict[int, str] = {}
    places = itertools.count()

    def convert(leaf: Any) -> Any:
        place = next(places)
        if isinstance(leaf, np.generic):
            types[place] = leaf.dtype.str
        return set(map(as_python, leaf)) if type(leaf) is set else as_python(leaf)

    return map_leaves(convert, state, _LEAVES, change_key=as_python), types


def to_numpy(state: Any, types: dict[int, str]) -> Any:
    places = itertools.count()

    def convert(leaf: Any) -> Any:
        dtype = types.get(next(places))
        return np.array(leaf, dtype)[()] if dtype else leaf

    return map_leaves(convert, state, _LEAVES) if types else state


def as_python(value: Any) -> Any:
    """For a key or a member of a set, which stays equal and keeps its hash."""
    if type(value) is tuple:
        return tuple(map(as_python, value))
    return value.item() if isinstance(value, np.generic) else value
