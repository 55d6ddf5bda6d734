"""Checks that members hold the same state."""

import time
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reknit.errors import ReplicaError, UsageError
from reknit.training.group import Group
from reknit.training.nested import is_plain
from reknit.training.numpy_scalars import as_python
from reknit.training.tracked import Tracked

_TIME_SHARE = 1 / 500
"""How much of the training time the periodic comparison of weights may take."""
_ROW_BYTES = 8 * 509
_SMALL = 1024
"""Tensors of more elements than this are left to that comparison, and are not read in every step."""


class Auditor:
    """Compares a checksum of every tracked weight, buffer and dict entry."""

    def __init__(self, tracked: Tracked) -> None:
        self._tracked = tracked
        self._next = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._next

    def compare(self, group: Group, step: int) -> None:
        began = time.monotonic()
        if group.size > 1:
            weights, entries = self.checksum_weights(), dict_checksums(self._tracked, thorough=True)
            whole = zlib.crc32(repr((weights, sorted(entries.items()))).encode())
            spent_s = time.monotonic() - began
            if len(set(group.exchange("audit", whole, int))) > 1:
                require_same_dicts(group.members, group.exchange("dicts", entries, dict[str, int]), step)
                self._name_difference(group, weights, step)
            self._next = time.monotonic() + max(spent_s, 0.001) / _TIME_SHARE

    def checksum_weights(self) -> dict[str, int]:
        return {
            f"{name}.{key}": _checksum(value)
            for name, module in self._tracked.of_type(nn.Module).items()
            for key, value in module.state_dict().items()
            if isinstance(value, Tensor)
        }

    def _name_difference(self, group: Group, weights: dict[str, int], step: int) -> None:
        name, workers = _first_difference(group.members, group.exchange("weights", weights, dict[str, int])) or ("", "")
        raise ReplicaError(
            f"after step {step}, {name or 'the order of the tracked modules'} differs between {workers or 'members'}. "
            "Every member must change tracked state alike: look for an update under `if job.is_lead`, or one that "
            "uses a rank, a clock or an untracked object. This state was not checkpointed"
        )


def dict_checksums(tracked: Tracked, *, thorough: bool = False) -> dict[str, int]:
    """A checksum for each entry of each tracked dict."""
    return {
        f"{name}[{as_python(key)!r}]": zlib.crc32(_spell(value, thorough).encode(errors="replace"))
        for name, entries in tracked.of_type(dict).items()
        for key, value in entries.items()
    }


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


def _spell(value: Any, thorough: bool) -> str:
    """Text that is equal for equal values, in whichever process."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Tensor):
        is_cheap = value.is_cpu and value.numel() <= _SMALL
        return f"{tuple(value.shape)}{value.dtype}{_checksum(value) if thorough else is_cheap and _checksum(value)}"
    if isinstance(value, Mapping):
        return str(sorted((repr(as_python(key)), _spell(item, thorough)) for key, item in value.items()))
    if isinstance(value, set):
        return str(sorted(repr(as_python(member)) for member in value))
    if isinstance(value, list | tuple):
        # A history that grows with every step is read only at its end, so that no step gets slower.
        return f"{len(value)}{[_spell(item, thorough) for item in (value if thorough else value[-16:])]}"
    return repr(value) if isinstance(value, int | float | complex | str | bytes | None) else type(value).__name__


def _checksum(tensor: Tensor) -> int:
    dense = tensor.detach() if is_plain(tensor) else tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if not dense.numel():
        return 0
    octets = dense.contiguous().as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if (rows := len(octets) // _ROW_BYTES) > 1:
        # A table's sums by row and by column tell it from any likely other, and are quick to take on any device.
        aligned = octets.clone() if octets.storage_offset() % 8 else octets
        table = aligned[: rows * _ROW_BYTES].view(torch.int64).view(rows, -1)
        sums = torch.cat([table.sum(0), table.sum(1)])
        octets = torch.cat([sums.view(torch.uint8), octets[rows * _ROW_BYTES :]])
    return zlib.crc32(octets.cpu().numpy().data)
