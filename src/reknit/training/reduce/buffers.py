"""Module buffers, such as BatchNorm's statistics, within a step.

Every micro-batch starts from the step's initial buffers, and the step keeps those that its first one leaves. Buffers
that are not persistent are taken to be caches, and left alone.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from reknit.errors import UsageError
from reknit.training.comm.group import Group
from reknit.training.state.checksums import LazyChecksums
from reknit.training.state.module_index import ModuleIndex
from reknit.training.tensors import copy_all
from reknit.wording import Message

Shapes = dict[str, tuple[int, ...]]


class _Copy(NamedTuple):
    flats: list[Tensor]
    """There is one flat tensor for each dtype and device."""
    resized: Shapes
    """The shapes that are not the step's initial ones."""


class Buffers:
    def __init__(self, index: ModuleIndex) -> None:
        self._homes = index.buffers
        self.layout_checksum = index.buffers_checksum
        self._shapes = {name: buffer.shape for name, buffer in self._current().items()}
        self._dtypes = {name: buffer.dtype for name, buffer in self._current().items()}
        self._initial = self._pack()
        self._first: _Copy | None = None
        self._is_changed = False

    @property
    def resized(self) -> Shapes:
        """The buffers that this member's first micro-batch has resized."""
        return self._first.resized if self._first else {}

    def begin(self) -> None:
        """Begin an attempt at the step."""
        self._first = None

    def before_micro_batch(self) -> None:
        self.rewind()
        self._is_changed = True

    def after_micro_batch(self) -> None:
        if self._first is None:
            self._first = self._pack()

    def checksums(self) -> tuple[LazyChecksums[str], LazyChecksums[str]]:
        """Those of the buffers before this member's last micro-batch, and those after it."""
        return LazyChecksums(self._views(self._initial)), LazyChecksums(self._current())

    def share(self, group: Group, owner: int, resized: Shapes) -> None:
        """Begin to hand out what the first micro-batch of the member of rank `owner` left."""
        if self._first is None or self._first.resized != resized:
            self._resize(resized)
            self._first = self._pack()
            self._is_changed = True
        for flat in self._first.flats:
            if flat.numel():
                group.broadcast(flat, owner)

    def publish(self) -> None:
        self._unpack(self._first or self._initial)

    def rewind(self) -> None:
        if self._is_changed:
            self._unpack(self._initial)
            self._is_changed = False

    def _current(self) -> dict[str, Tensor]:
        """Looked up each time, since a module may replace a buffer where others update it in place."""
        return {name: getattr(module, key) for (module, key), name in self._homes.items()}

    def _find_resized(self) -> Shapes:
        resized = {
            name: tuple(each.shape) for name, each in self._current().items() if each.shape != self._shapes[name]
        }
        for name in resized:
            # A placeholder may take its size from the first batch, as a quantization observer's does. A cache that
            # grows usually has its length in an attribute, which would be wrong once the buffer is rewound.
            if self._shapes[name].numel() > 1:
                raise UsageError(
                    Message(
                        "resized-buffer",
                        "the buffer {name} changed its shape in {inner_loop}",
                        "if it is a cache, pass persistent=False. If it is a queue, give it its full size from the "
                        "start",
                        name=name,
                    )
                )
        return resized

    def _resize(self, resized: Shapes) -> None:
        if self._find_resized() != resized:
            for (module, key), name in self._homes.items():
                if (buffer := getattr(module, key)).shape != (shape := resized.get(name, self._shapes[name])):
                    setattr(module, key, buffer.new_empty(shape))

    def _by_kind(self) -> list[dict[str, Tensor]]:
        kinds: dict[object, dict[str, Tensor]] = {}
        for name, buffer in self._current().items():
            if buffer.dtype != self._dtypes[name]:
                raise UsageError(
                    Message(
                        "cast-buffer",
                        "the buffer {name} went from {old} to {new} in {inner_loop}",
                        "Register it with the type that it will have, or write into it with copy_()",
                        name=name,
                        old=self._dtypes[name],
                        new=buffer.dtype,
                    )
                )
            kinds.setdefault((buffer.dtype, buffer.device), {})[name] = buffer.detach()
        return list(kinds.values())

    def _pack(self) -> _Copy:
        if not self._homes:
            return _Copy([], {})
        flats = [torch.cat([buffer.reshape(-1) for buffer in kind.values()]) for kind in self._by_kind()]
        return _Copy(flats, self._find_resized())

    def _views(self, copy: _Copy) -> dict[str, Tensor]:
        views: dict[str, Tensor] = {}
        for kind, flat in zip(self._by_kind(), copy.flats, strict=True):
            shapes = {name: torch.Size(copy.resized.get(name, self._shapes[name])) for name in kind}
            parts = torch.split(flat, [shape.numel() for shape in shapes.values()])
            views |= {name: part.view(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}
        return views

    def _unpack(self, copy: _Copy) -> None:
        if not self._homes:
            return
        self._resize(copy.resized)
        views = self._views(copy)
        for kind in self._by_kind():
            copy_all(list(kind.values()), [views[name] for name in kind])
