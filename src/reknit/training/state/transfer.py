"""Moves the state from one member to its joiners, in little more memory than the state itself needs.

The outline goes first, then the tensors on the CPU one by one, then those on the GPU. These are packed into chunks,
broadcast, and unpacked straight into the places where they will be used.
"""

import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reknit.training.comm.group import Group
from reknit.training.state.serialize import flatten_state, unflatten_state
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import copy_all, memory_of

_CHUNK_BYTES = 64 << 20


def send(group: Group, content: dict[str, Any], receivers: list[int]) -> None:
    data, tensors = flatten_state(content)
    on_device = [tensor for tensor in tensors if tensor.is_cuda]
    sizes = len(data), sum(tensor.nbytes for tensor in on_device)
    group.exchange("transfer", sizes, tuple[int, int])
    group.send_to(torch.frombuffer(bytearray(data), dtype=torch.uint8), group.rank, receivers)
    _move_on_host(group, tensors, group.rank, receivers)
    for chunk, pieces in zip(_chunks(sizes[1], group.device), _pieces(on_device), strict=True):
        copy_all(chunk.split([len(piece) for piece in pieces]), pieces)  # type: ignore[no-untyped-call]
        _move_chunk(group, chunk, group.rank, receivers)


def stand_by(group: Group, source: int, receivers: list[int]) -> None:
    """For a member that neither sends nor receives. It still has its part in a broadcast."""
    _, device_bytes = _hear_sizes(group, source)
    for chunk in _chunks(device_bytes, group.device):
        _move_chunk(group, chunk, source, receivers)


class Incoming:
    """State whose outline has arrived. The tensors in `content` are blank until `receive` returns."""

    def __init__(self, group: Group, source: int, receivers: list[int]) -> None:
        self._group, self._source, self._receivers = group, source, receivers
        structure_bytes, self._device_bytes = _hear_sizes(group, source)
        data = bytearray(structure_bytes)
        group.send_to(torch.frombuffer(data, dtype=torch.uint8), source, receivers)
        group.wait()
        self._structure = bytes(data)
        self.content, self._tensors = unflatten_state(self._structure)

    def receive(self, tracked: TrackedObjects, *, replaces_all: bool) -> dict[str, Any]:
        """`replaces_all` is as for `TrackedObjects.make_room`."""
        group, content, tensors = self._group, self.content, self._tensors
        if any(tensor.is_meta for tensor in tensors):
            places = tracked.make_room(content, replaces_all=replaces_all)
            content, tensors = unflatten_state(self._structure, _placed(tensors, places, group.device))
        _move_on_host(group, tensors, self._source, self._receivers)
        on_device = [tensor for tensor in tensors if tensor.is_cuda]
        for chunk, pieces in zip(_chunks(self._device_bytes, group.device), _pieces(on_device), strict=True):
            _move_chunk(group, chunk, self._source, self._receivers)  # Only then is it known not to be garbage.
            copy_all(pieces, chunk.split([len(piece) for piece in pieces]))  # type: ignore[no-untyped-call]
        return content  # type: ignore[no-any-return]


class Backup:
    """A copy of the state, to be put back once. The GPU has no room for one, so its part waits in a file."""

    def __init__(self, content: dict[str, Any], folder: Path | None) -> None:
        self._structure, tensors = flatten_state(content)
        self._tensors = [torch.empty_like(each, device="meta") if each.is_cuda else each.clone() for each in tensors]
        where = str(folder) if folder else None
        self._file = tempfile.SpooledTemporaryFile(_CHUNK_BYTES // 2, dir=where)  # noqa: SIM115 (`take` closes it)
        for pieces in _pieces(tensor for tensor in tensors if tensor.is_cuda):
            for piece in pieces:
                self._file.write(piece.cpu().numpy().data)

    def take(self, tracked: TrackedObjects, device: torch.device) -> dict[str, Any]:
        content, tensors = unflatten_state(self._structure, self._tensors)
        if any(tensor.is_meta for tensor in tensors):
            places = tracked.make_room(content, replaces_all=True)
            content, tensors = unflatten_state(self._structure, _placed(tensors, places, device))
        with self._file as file:
            file.seek(0)
            for pieces in _pieces(tensor for tensor in tensors if tensor.is_cuda):
                for piece in pieces:
                    file.readinto((on_host := torch.empty_like(piece, device="cpu")).numpy().data)
                    piece.copy_(on_host)
        return content  # type: ignore[no-any-return]


def _hear_sizes(group: Group, source: int) -> tuple[int, int]:
    """The bytes of the outline, and of the tensors on the GPU."""
    return group.exchange("transfer", (0, 0), tuple[int, int])[source]


def _placed(tensors: list[Tensor], places: dict[Tensor, Tensor], device: torch.device) -> list[Tensor]:
    return [
        places[tensor] if tensor in places else torch.empty_like(tensor, device=device) if tensor.is_meta else tensor
        for tensor in tensors
    ]


def _move_on_host(group: Group, tensors: list[Tensor], source: int, receivers: list[int]) -> None:
    in_flight = 0
    for tensor in tensors:
        if tensor.numel() and not tensor.is_cuda:
            group.send_to(memory_of(tensor).cpu(), source, receivers)
            in_flight += tensor.nbytes
        if in_flight >= _CHUNK_BYTES:  # Tensors that are not dense are sent from copies.
            group.wait()
            in_flight = 0
    group.wait()


def _move_chunk(group: Group, chunk: Tensor, source: int, receivers: list[int]) -> None:
    group.send_to(chunk, source, receivers)
    group.wait()


def _chunks(size: int, device: torch.device) -> Iterator[Tensor]:
    """The same memory again and again, until it has added up to `size` bytes."""
    memory = torch.empty(min(size, _CHUNK_BYTES), dtype=torch.uint8, device=device)
    for start in range(0, size, _CHUNK_BYTES):
        yield memory[: size - start]


def _pieces(tensors: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    """For each chunk, views of the bytes of `tensors` that belong in it."""
    pieces, room = [], _CHUNK_BYTES
    for tensor in filter(Tensor.numel, tensors):
        rest = memory_of(tensor).view(torch.uint8)
        while len(rest):
            pieces.append(rest[:room])
            rest, room = rest[room:], room - len(pieces[-1])
            if not room:
                yield pieces
                pieces, room = [], _CHUNK_BYTES
    if pieces:
        yield pieces
