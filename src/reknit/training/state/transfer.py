"""Copies the state from one member to the joiners, in little more memory than the state itself needs.

The structure goes first, then the tensors on the CPU one by one, then those on the GPU. These are packed into chunks,
broadcast, and unpacked straight into the places where they will be used.
"""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from reknit.core.effects import StateInfo
from reknit.errors import UsageError
from reknit.system import sources
from reknit.training import failpoints, tuning
from reknit.training.checks import same_data
from reknit.training.checks.same_code import require_same_code
from reknit.training.comm.group import Group
from reknit.training.crashes import MismatchNote
from reknit.training.failpoints import Failpoint
from reknit.training.state.compatibility import first_difference
from reknit.training.state.manager import StateManager
from reknit.training.state.serialize import flatten_state, unflatten_state
from reknit.training.tensors import byte_chunks, copy_all, memory_of

_CHUNK_BYTES, _PIECE_BYTES = 64 << 20, 1 << 20
_QUICK_S = 0.1
_COPIES_AT_A_JOIN = 8
"""Of the weights: what arrives, with an optimizer's moments, and then a step's gradients and temporaries."""


def copy_state(
    group: Group, state: StateManager, source: int, joiners: tuple[int, ...], info: StateInfo
) -> StateInfo | None:
    """Every member calls this. A joiner gets back the `info` of the source."""
    transfer, worker = _Transfer(group, source, joiners), group.members[group.rank]
    if worker == source:
        code = sources.note_imported() | group.welcome.sources
        transfer.send(state.capture(info) | {"settings": state.run_settings, "due": int(info.due), "sources": code})
    elif worker in joiners:
        # On a CPU the number of threads changes the bits of an update, and replicas must not drift.
        return state.restore(transfer.receive(state), same_threads=state.device.type == "cpu")
    else:
        transfer.stand_by()
    return None


def warm_up(state: StateManager) -> None:
    """For a joiner. Code and memory are several times slower at their first use, for which members would wait."""
    _, tensors = unflatten_state(flatten_state(state.capture(StateInfo()))[0])
    if state.device.type == "cpu":
        tuning.touch_memory(_COPIES_AT_A_JOIN * sum(tensor.nbytes for tensor in tensors))


class _Sizes(NamedTuple):
    """In bytes."""

    structure: int = 0
    on_host: int = 0
    on_device: int = 0


class _Transfer:
    def __init__(self, group: Group, source: int, joiners: tuple[int, ...]) -> None:
        self._group, self._source = group, group.members.index(source)
        self._receivers = list(map(group.members.index, joiners))

    def send(self, content: dict[str, Any]) -> None:
        structure, tensors = flatten_state(content)
        on_device = [tensor for tensor in tensors if tensor.is_cuda]
        device_bytes = sum(tensor.nbytes for tensor in on_device)
        host_bytes = sum(tensor.nbytes for tensor in tensors) - device_bytes
        self._share_sizes(_Sizes(len(structure), host_bytes, device_bytes))
        self._move(torch.frombuffer(bytearray(structure), dtype=torch.uint8), wait=True)
        self._move_on_host(tensors, host_bytes)
        for chunk, pieces in zip(self._chunks(device_bytes), byte_chunks(on_device, _CHUNK_BYTES), strict=True):
            copy_all(torch.split(chunk, list(map(len, pieces))), pieces)
            self._move(chunk, wait=True)

    def receive(self, state: StateManager) -> dict[str, Any]:
        structure_bytes, host_bytes, device_bytes = self._share_sizes()
        structure = bytearray(structure_bytes)
        self._move(torch.frombuffer(structure, dtype=torch.uint8), wait=True)
        content, blanks = unflatten_state(structure)
        self._require_same_settings(state, content)
        # If the source dies, a job that has yet to train may start from this worker's own state.
        content, tensors = state.allocate(structure, content, blanks, free_old=content["round"] > 0)
        self._move_on_host(tensors, host_bytes)
        on_device = [tensor for tensor in tensors if tensor.is_cuda]
        for chunk, pieces in zip(self._chunks(device_bytes), byte_chunks(on_device, _CHUNK_BYTES), strict=True):
            self._move(chunk, wait=True)  # Only after the wait is it known not to be garbage.
            copy_all(pieces, torch.split(chunk, list(map(len, pieces))))
        return content

    def stand_by(self) -> None:
        """A member that neither sends nor receives still has its part in a broadcast."""
        sizes = self._share_sizes()
        self._move_on_host([], sizes.on_host)
        for chunk in self._chunks(sizes.on_device):
            self._move(chunk, wait=True)

    def _require_same_settings(self, state: StateManager, content: dict[str, Any]) -> None:
        own, theirs = state.fixed_settings | state.run_settings, content["fixed"] | content["settings"]
        there = f"on worker {self._group.members[self._source]}"
        if not (self._group.welcome.is_initial or self._group.welcome.sources):  # Its node is new to the job.
            require_same_code(content["sources"])
        try:
            if difference := first_difference(own, theirs, there):
                raise UsageError(difference)
            same_data.require_same(state.data_fingerprint, content["data_fingerprint"], there, state.warn)
        except UsageError as error:
            error.add_note(MismatchNote("Every worker must run the same script with the same settings and data."))
            raise

    def _share_sizes(self, sizes: _Sizes | None = None) -> _Sizes:
        return self._group.exchange("transfer", sizes or _Sizes(), _Sizes)[self._source]

    def _move_on_host(self, tensors: list[Tensor], size: int) -> None:
        """All members meet after each stretch, so that a slow link is no hang, and no bystander's wait times out."""
        on_host = (memory_of(tensor).cpu() for tensor in tensors if tensor.numel() and not tensor.is_cuda)
        pieces = (piece for flat in on_host for piece in torch.split(flat, _PIECE_BYTES // flat.element_size()))
        moved, stretch = 0, _PIECE_BYTES
        while moved < size:
            began, goal = time.monotonic(), moved + stretch
            while moved < goal and (piece := next(pieces, None)) is not None:
                self._move(piece, wait=False)
                moved += piece.nbytes
            self._group.wait()
            is_quick = time.monotonic() - began < _QUICK_S
            # Tensors that are not dense are sent from copies, which add up. So a stretch has a limit.
            wish = min(4 * stretch, _CHUNK_BYTES) if is_quick else max(stretch // 2, _PIECE_BYTES)
            moved_by_rank, wishes = zip(*self._group.exchange("stretch", (moved, wish), tuple[int, int]), strict=True)
            moved, stretch = moved_by_rank[self._source], min(wishes)
            self._group.on_progress()

    def _move(self, tensor: Tensor, *, wait: bool) -> None:
        self._group.copy_to(tensor, self._source, self._receivers)
        failpoints.reach(Failpoint.TRANSFER, tensor)
        if wait:
            self._group.wait()
            self._group.on_progress()

    def _chunks(self, size: int) -> Iterator[Tensor]:
        """The same memory again and again, until it has added up to `size` bytes."""
        memory = torch.empty(min(size, _CHUNK_BYTES), dtype=torch.uint8, device=self._group.device)
        for start in range(0, size, _CHUNK_BYTES):
            yield memory[: size - start]
