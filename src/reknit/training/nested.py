"""Tensors inside nested containers: batches and state dicts."""

import copy
import dataclasses
import io
import pickle
import warnings
from collections import OrderedDict
from collections.abc import Callable, Mapping, MutableMapping
from types import NoneType
from typing import Any

import torch
from torch import Tensor


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(change, value, Tensor)


def map_leaves(change: Callable[[Any], Any], value: Any, kind: type | tuple[type, ...]) -> Any:
    """A copy of `value`'s containers, each of its own type, with `change` applied to everything of that `kind`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, Mapping):
        items = {key: map_leaves(change, item, kind) for key, item in value.items()}
        if isinstance(value, dict) or (isinstance(value, MutableMapping) and hasattr(value, "__copy__")):
            return _refilled(value, items)
        try:
            return type(value)(items)  # type: ignore[call-arg]
        except TypeError:
            return items
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_leaves(change, item, kind) for item in value))
    if type(value) in (list, tuple, set):
        return type(value)(map_leaves(change, item, kind) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(clone, field.name, map_leaves(change, getattr(value, field.name), kind))
        return clone
    return value


def _refilled(mapping: MutableMapping[Any, Any], items: dict[Any, Any]) -> Any:
    """A shallow copy keeps what else the mapping carries, such as a state dict's `_metadata`."""
    clone = copy.copy(mapping)
    for key, item in items.items():
        clone[key] = item
    return clone


def map_distinct(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Like `map_tensors`, but tensors that are views of the same elements, as tied weights are, stay one."""
    changed: dict[object, tuple[Tensor, Any]] = {}

    def change_once(tensor: Tensor) -> Any:
        has_memory = tensor.layout is torch.strided and tensor.numel() and not tensor.is_meta
        key = (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if has_memory else id(tensor)
        if key not in changed:
            changed[key] = tensor, change(tensor)
        return changed[key][1]

    return map_tensors(change_once, value)


def outline(value: Any) -> tuple[bytes, list[Tensor]]:
    """Serialise `value` with a placeholder for each distinct dense tensor, and list those tensors."""
    tensors = []

    def set_aside(tensor: Tensor) -> Tensor:
        if not is_plain(tensor):
            return tensor.cpu()
        tensors.append(tensor.detach())
        return torch.empty_like(tensor.detach(), device="meta")

    buffer = io.BytesIO()
    torch.save(map_distinct(set_aside, value), buffer)
    return buffer.getvalue(), tensors


def read_outline(data: bytes) -> tuple[Any, list[Tensor]]:
    """Rebuild what `outline` was given, with the restricted unpickler. The listed tensors are yet to be filled."""
    tensors = []

    def allocate(tensor: Tensor) -> Tensor:
        if not tensor.is_meta:
            return tensor
        tensors.append(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu"))
        return tensors[-1]

    return map_distinct(allocate, torch.load(io.BytesIO(data), weights_only=True)), tensors


def find_unloadable(value: Any, path: str) -> str | None:
    """Describe the part of `value` that `torch.load(weights_only=True)` would refuse, if there is one."""
    if _is_ordinary(value):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.load(io.BytesIO(outline(value)[0]), weights_only=True)
    except (pickle.PickleError, TypeError, AttributeError):
        parts = (
            value.items() if isinstance(value, Mapping) else enumerate(value) if type(value) in (list, tuple) else ()
        )
        found = (find_unloadable(part, f"{path}[{key!r}]") for key, part in parts)
        return next(filter(None, found), f"{path} is a {type(value).__module__}.{type(value).__qualname__}")
    return None


def _is_ordinary(value: Any) -> bool:
    """Whether it is made only of what is known to load, which spares a join or a checkpoint the trial."""
    kind = type(value)
    if kind in (dict, OrderedDict):
        return all(map(_is_ordinary, (*value, *value.values(), *getattr(value, "__dict__", {}).values())))
    if kind in (list, tuple):
        return all(map(_is_ordinary, value))
    if kind in (Tensor, torch.nn.Parameter):
        return is_plain(value)
    return kind in (str, float, bool, NoneType) or (kind is int and value.bit_length() <= 64)


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def memory_of(tensor: Tensor) -> Tensor:
    """A tensor's elements in one dimension, in the order in which `empty_like` would lay them out.

    It is a view if the tensor is dense. Keeping the layout matters: kernels round differently in different ones.
    """
    dense = tensor
    if not tensor.is_contiguous() and torch.empty_like(tensor, device="meta").stride() != tensor.stride():
        dense = torch.empty_like(tensor).copy_(tensor)
    return dense.as_strided((dense.numel(),), (1,))
