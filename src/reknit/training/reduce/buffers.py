"""Module buffers, such as BatchNorm's statistics, within a step.

Every micro-batch starts from the step's initial buffers, and the step keeps those that its first one leaves. Buffers
that are not persistent are taken to be caches, and left alone.
"""

import torch
from torch import Tensor

from reknit.errors import UsageError
from reknit.training.comm.group import Group
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import copy_all


class Buffers:
    def __init__(self, tracked: TrackedObjects) -> None:
        self._homes = tracked.index().buffers
        self._shapes = [buffer.shape for buffer in self._current()]
        self._initial = self._pack()
        self._first: list[Tensor] | None = None
        self._is_changed = False

    def begin(self) -> None:
        """Begin an attempt at the step."""
        self._first = None

    def before_micro_batch(self) -> None:
        self.rewind()
        self._is_changed = True

    def after_micro_batch(self) -> None:
        if self._first is None:
            self._first = self._pack()

    def share(self, group: Group, owner: int) -> None:
        """Begin to hand out what the first micro-batch of the member of rank `owner` left."""
        if self._first is None:
            self._first = [torch.empty_like(flat) for flat in self._initial]
        for flat in self._first:
            group.broadcast(flat, owner)

    def publish(self) -> None:
        self._unpack(self._first or self._initial)

    def rewind(self) -> None:
        if self._is_changed:
            self._unpack(self._initial)
            self._is_changed = False

    def _current(self) -> list[Tensor]:
        """Looked up each time, since a module may replace a buffer where others update it in place."""
        return [getattr(module, key) for module, key in self._homes]

    def _by_kind(self) -> list[list[Tensor]]:
        kinds: dict[object, list[Tensor]] = {}
        for buffer, shape, name in zip(self._current(), self._shapes, self._homes.values(), strict=True):
            if buffer.shape != shape:
                raise UsageError(f"the buffer {name} changed its shape: if it is a cache, pass persistent=False")
            if buffer.numel():
                kinds.setdefault((buffer.dtype, buffer.device), []).append(buffer.detach())
        return list(kinds.values())

    def _pack(self) -> list[Tensor]:
        return [torch.cat([buffer.reshape(-1) for buffer in buffers]) for buffers in self._by_kind()]

    def _unpack(self, flats: list[Tensor]) -> None:
        for buffers, flat in zip(self._by_kind(), flats, strict=True):
            parts = torch.split(flat, [buffer.numel() for buffer in buffers])
            copy_all(buffers, [part.view_as(buffer) for buffer, part in zip(buffers, parts, strict=True)])
