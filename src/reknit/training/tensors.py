"""Tensors inside nested containers, such as batches and state dicts, and the memory behind them.

All walking of containers is done by torch's pytree. It is a private module, so the others import it from here.
"""

import copy
import dataclasses
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree

pytree = _pytree
_ALIGNMENT_BYTES = 64


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    return map_leaves(change, value, Tensor)


def map_leaves(
    change: Callable[[Any], Any],
    value: Any,
    kind: type | tuple[type, ...],
    change_key: Callable[[Any], Any] | None = None,
) -> Any:
    """A copy of `value`'s containers, each of its own type, with `change` applied to everything of that `kind`."""

    def is_leaf(part: Any) -> bool:
        """pytree opens these containers. It does not know the others, or would drop their attributes."""
        if type(part) is dict:
            return change_key is not None and not all(type(key) in (str, int) for key in part)
        return isinstance(part, kind) or type(part) not in (list, tuple)

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, kind):
            return change(leaf)
        if isinstance(leaf, Mapping):
            values = map_leaves(change, list(leaf.values()), kind, change_key)
            items = dict(zip(map(change_key, leaf) if change_key else leaf, values, strict=True))
            return _refilled(leaf, items, has_new_keys=change_key is not None)
        if isinstance(leaf, tuple) and hasattr(leaf, "_fields"):
            return type(leaf)(*map_leaves(change, list(leaf), kind, change_key))
        if type(leaf) is set:
            return set(map_leaves(change, list(leaf), kind, change_key))
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = copy.copy(leaf)
            for field in dataclasses.fields(leaf):
                object.__setattr__(leaf, field.name, map_leaves(change, getattr(leaf, field.name), kind, change_key))
        return leaf

    return pytree.tree_map(visit, value, is_leaf=is_leaf)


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


def tensors_in(value: Any) -> list[Tensor]:
    tensors: list[Tensor] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(collect, value)
    return tensors


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """On a GPU this takes one launch for dozens of tensors, if all have one dtype and each pair the same strides."""
    torch._foreach_copy_(list(targets), list(sources))


def add_all(targets: Sequence[Tensor], sources: Sequence[Tensor], factor: float) -> None:
    """Add `factor` times each source to its target, in as few launches as `copy_all` takes."""
    torch._foreach_add_(list(targets), list(sources), alpha=factor)


def fetch_bytes(tensors: Sequence[Tensor]) -> list[Tensor]:
    """These runs of bytes on the host, for one wait in all. Those that are there already are not copied."""
    if not (on_device := [each for each in tensors if not each.is_cpu]):
        return list(tensors)
    together = torch.cat([each.to(on_device[0].device) for each in on_device]) if on_device[1:] else on_device[0]
    fetched = iter(torch.split(together.cpu(), list(map(len, on_device))))
    return [each if each.is_cpu else next(fetched) for each in tensors]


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


def empty_in_file(like: Sequence[Tensor], folder: Path | None) -> list[Tensor]:
    """Tensors on the host that the kernel can move to the disk. Their file has no name, and ends with them."""
    sizes = [each.nbytes // _ALIGNMENT_BYTES * _ALIGNMENT_BYTES + _ALIGNMENT_BYTES for each in like]
    with tempfile.NamedTemporaryFile(prefix=".tensors-", dir=folder) as file:
        os.posix_fallocate(file.fileno(), 0, total := sum(sizes) + 1)  # Or a full disk would show as a SIGBUS.
        memory = torch.from_file(file.name, shared=True, size=total, dtype=torch.uint8).numpy()
    tensors = []
    start = 0
    for each, size in zip(like, sizes, strict=True):
        # With a storage of its own, since `torch.save` writes the whole storage behind a view.
        flat = torch.from_numpy(memory[start : start + max(each.nbytes, each.itemsize)]).view(each.dtype)
        tensors.append(flat.as_strided(each.shape, strides_when_dense(each)))
        start += size
    return tensors


def byte_chunks(tensors: Iterable[Tensor], size: int) -> Iterator[list[Tensor]]:
    """Views of the bytes of `tensors`, in lists that each add up to `size` bytes, except for the last."""
    pieces = []
    room = size
    for tensor in filter(Tensor.numel, tensors):
        rest = memory_of(tensor).view(torch.uint8)
        while len(rest):
            pieces.append(rest[:room])
            rest = rest[room:]
            room = room - len(pieces[-1])
            if not room:
                yield pieces
                pieces = []
                room = size
    if pieces:
        yield pieces


def to_device(data: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return data
    return map_leaves(lambda leaf: leaf.to(device, non_blocking=True), data, (torch.Tensor, PackedSequence))
