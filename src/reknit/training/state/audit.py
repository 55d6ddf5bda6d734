"""The audit: checks by checksums that the members hold the same state."""

import itertools
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reknit.errors import ReplicaError, UsageError
from reknit.training.comm.group import Group
from reknit.training.state.serialize import as_python
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import is_plain, pytree

_TIME_SHARE = 1 / 500
"""How much of the training time the periodic comparison of weights may take."""
_ROW_BYTES = 8 * 509
_LIST_TAIL = 16
_SMALL = 1024
"""Tensors of more elements than this are left to that comparison, and are not read in every step."""


class Auditor:
    """Compares a checksum of every tracked weight, buffer and dict entry."""

    def __init__(self, tracked: TrackedObjects) -> None:
        self._tracked = tracked
        self._next = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def compare(self, group: Group, step: int) -> None:
        began = time.monotonic()
        if group.size > 1:
            weights, entries = self.checksums()
            whole = zlib.crc32(repr((weights, sorted(entries.items()))).encode())
            spent_s = time.monotonic() - began
            if len(set(group.exchange("audit", whole, int))) > 1:
                require_same_dicts(group.members, group.exchange("dicts", entries, dict[str, int]), step)
                self._name_difference(group, weights, step)
            self._next = time.monotonic() + max(spent_s, 0.001) / _TIME_SHARE

    def checksums(self) -> tuple[dict[str, int], dict[str, int]]:
        """Of each weight and buffer, and of each entry of a tracked dict."""
        weights = {
            f"{name}.{key}": value
            for name, module in self._tracked.of_type(nn.Module).items()
            for key, value in module.state_dict().items()
            if isinstance(value, Tensor)
        }
        found: dict[str, list[Tensor]] = defaultdict(list)
        texts = {name: _canonical_text(value, found[name]) for name, value in _entries(self._tracked)}
        sums = iter(_checksums([*weights.values(), *itertools.chain(*found.values())]))
        of_weights = {name: next(sums) for name in weights}
        return of_weights, {name: _crc(f"{text}{[next(sums) for _ in found[name]]}") for name, text in texts.items()}

    def _name_difference(self, group: Group, weights: dict[str, int], step: int) -> None:
        name, workers = _first_difference(group.members, group.exchange("weights", weights, dict[str, int])) or ("", "")
        raise ReplicaError(
            f"after step {step}, {name or 'the order of the tracked modules'} differs between {workers or 'members'}. "
            "Every member must change tracked state alike: look for an update under `if job.is_lead`, or one that "
            "uses a rank, a clock or an untracked object. This state was not checkpointed"
        )


def dict_checksums(tracked: TrackedObjects) -> dict[str, int]:
    """A checksum for each entry of each tracked dict, of as much as is cheap to read in every step."""
    return {name: _crc(_canonical_text(value, None)) for name, value in _entries(tracked)}


def require_same_dicts(members: tuple[int, ...], checksums: list[dict[str, int]], step: int) -> None:
    if difference := _first_difference(members, checksums):
        raise UsageError(
            f"at step {step}, the tracked {difference[0]} differs between {difference[1]}. Change tracked dicts only "
            "outside the inner loop and alike on every member, from values such as step.loss and step.metrics"
        )


def _first_difference(members: tuple[int, ...], checksums: list[dict[str, int]]) -> tuple[str, str] | None:
    for name in dict.fromkeys(name for each in checksums for name in each):
        for member, each in zip(members, checksums, strict=True):
            if each.get(name) != checksums[0].get(name):
                return name, f"worker {members[0]} and worker {member}"
    return None


def _entries(tracked: TrackedObjects) -> Iterator[tuple[str, Any]]:
    for name, entries in tracked.of_type(dict).items():
        for key, value in entries.items():
            yield f"{name}[{as_python(key)!r}]", value


def _crc(text: str) -> int:
    return zlib.crc32(text.encode(errors="replace"))


def _canonical_text(value: Any, found: list[Tensor] | None) -> str:
    """Text that is equal for equal values, in whichever process.

    Given `found`, it covers the whole value but for the content of its tensors, which it adds to that list.
    Without it, it covers what is cheap to read. So that no step gets slower, that is only the end of a long list.
    """

    def is_leaf(part: Any) -> bool:
        return type(part) not in (list, tuple) or (found is None and len(part) > _LIST_TAIL)

    def describe(leaf: Any) -> object:
        if isinstance(leaf, Tensor):
            if found is not None:
                found.append(leaf)
            is_cheap = found is None and leaf.is_cpu and leaf.numel() <= _SMALL
            return tuple(leaf.shape), leaf.dtype, is_cheap and _checksums([leaf])
        if isinstance(leaf, Mapping):
            keys = {repr(as_python(key)): key for key in leaf}
            return [(name, _canonical_text(leaf[keys[name]], found)) for name in sorted(keys)]
        if isinstance(leaf, set):
            return sorted(repr(as_python(member)) for member in leaf)
        if isinstance(leaf, list | tuple):
            return len(leaf), _canonical_text(list(leaf[-_LIST_TAIL:] if found is None else leaf), found)
        leaf = as_python(leaf)
        return leaf if isinstance(leaf, int | float | complex | str | bytes | None) else type(leaf).__name__

    return repr(describe(value) if is_leaf(value) else pytree.tree_map(describe, value, is_leaf=is_leaf))


def _checksums(tensors: list[Tensor]) -> list[int]:
    """These take one wait for the GPU in all."""
    digests = list(map(_digest, tensors))
    if on_device := [digest for digest in digests if not digest.is_cpu]:
        together = torch.cat([digest.to(on_device[0].device) for digest in on_device]).cpu()
        fetched = iter(torch.split(together, [len(digest) for digest in on_device]))
        digests = [digest if digest.is_cpu else next(fetched) for digest in digests]
    return [zlib.crc32(digest.numpy().data) for digest in digests]


def _digest(tensor: Tensor) -> Tensor:
    """Bytes, on the tensor's device, that stand for its content and are far fewer if it is large."""
    dense = tensor.detach() if is_plain(tensor) else tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if not dense.numel():
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    octets = dense.contiguous().as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if (rows := len(octets) // _ROW_BYTES) > 1:
        # A table's sums by row and by column tell it from any likely other, and are quick to take on any device.
        aligned = octets.clone() if octets.storage_offset() % 8 else octets
        table = aligned[: rows * _ROW_BYTES].view(torch.int64).view(rows, -1)
        sums = torch.cat([table.sum(0), table.sum(1)])
        octets = torch.cat([sums.view(torch.uint8), octets[rows * _ROW_BYTES :]])
    return octets
