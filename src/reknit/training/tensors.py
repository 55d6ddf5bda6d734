"""Tensors inside nested containers: batches and state dicts."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import torch
from torch import Tensor


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(change, value, Tensor)


def map_leaves(
    change: Callable[[Any], Any],
    value: Any,
    kind: type | tuple[type, ...],
    change_key: Callable[[Any], Any] | None = None,
) -> Any:
    """A copy of `value`'s containers, each of its own type, with `change` applied to everything of that `kind`."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, Mapping):
        keys = map(change_key, value) if change_key else value
        items = {
            key: map_leaves(change, item, kind, change_key) for key, item in zip(keys, value.values(), strict=True)
        }
        return _refilled(value, items, has_new_keys=change_key is not None)
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return type(value)(*(map_leaves(change, item, kind, change_key) for item in value))
    if type(value) in (list, tuple, set):
        return type(value)(map_leaves(change, item, kind, change_key) for item in value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        clone = copy.copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(clone, field.name, map_leaves(change, getattr(value, field.name), kind, change_key))
        return clone
    return value


def _refilled(mapping: Mapping[Any, Any], items: dict[Any, Any], *, has_new_keys: bool) -> Any:
    if isinstance(mapping, dict) or (isinstance(mapping, MutableMapping) and hasattr(mapping, "__copy__")):
        clone = copy.copy(mapping)  # It keeps what else the mapping carries, such as a state dict's `_metadata`.
        if has_new_keys:
            clone.clear()
        for key, item in items.items():
            clone[key] = item
        return clone
    try:
        return type(mapping)(items)  # type: ignore[call-arg]
    except TypeError:
        return items


def map_distinct(change: Callable[[Tensor], Any], value: Any) -> Any:
    """Like `map_tensors`, but tensors that are views of the same elements, as tied weights are, stay one."""
    changed: dict[object, tuple[Tensor, Any]] = {}

    def change_once(tensor: Tensor) -> Any:
        if (key := identity(tensor)) not in changed:
            changed[key] = tensor, change(tensor)
        return changed[key][1]

    return map_tensors(change_once, value)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """On a GPU this takes one launch for dozens of tensors, if all have one dtype and each pair the same strides."""
    torch._foreach_copy_(list(targets), list(sources))


def identity(tensor: Tensor) -> object:
    """Equal for views of the same elements, for as long as they live."""
    has_memory = tensor.layout is torch.strided and tensor.numel() and not tensor.is_meta
    return (tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()) if has_memory else id(tensor)


def is_plain(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_quantized


def strides_when_dense(tensor: Tensor) -> tuple[int, ...]:
    """Those that `empty_like` would give it, which takes far longer to ask."""
    return tensor.stride() if tensor.is_contiguous() else torch.empty_like(tensor, device="meta").stride()


def memory_of(tensor: Tensor) -> Tensor:
    """A tensor's elements in one dimension, in the order in which `empty_like` would lay them out.

    It is a view if the tensor is dense. Keeping the layout matters: kernels round differently in different ones.
    """
    dense = tensor if strides_when_dense(tensor) == tensor.stride() else torch.empty_like(tensor).copy_(tensor)
    return dense.as_strided((dense.numel(),), (1,))
