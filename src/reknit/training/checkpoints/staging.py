"""Copies the state to host memory, so that a checkpoint can be written while training goes on."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from reknit.training.tensors import is_plain, map_distinct, strides_when_dense

_ALIGNMENT_BYTES = 64


class StagingMemory:
    """Makes each copy in the memory of the one before, since most of a copy's time goes to touching new pages."""

    def __init__(self) -> None:
        self._held: dict[object, list[Tensor]] = {}
        self._pinned_bytes = 0

    def copy(self, value: Any) -> Any:
        """A copy that shares nothing with `value`, good until the next. Tensors from a GPU go to pinned memory."""
        spares = self._held
        self._held = defaultdict(list)
        pinned = self._pinned_bytes
        self._pinned_bytes = 0
        devices = set()
        slabs = _Slabs(lambda: _bytes_on_gpus(value) - pinned)

        def stage(tensor: Tensor) -> Tensor:
            tensor = tensor.detach()
            if type(tensor) is not Tensor or not is_plain(tensor):
                return tensor.to("cpu", copy=True)
            if fitting := spares.get(kind := _kind(tensor)):
                copy = fitting.pop()
            else:
                copy = (
                    slabs.take(tensor) if tensor.is_cuda and tensor.numel() else torch.empty_like(tensor, device="cpu")
                )
            self._held[kind].append(copy)
            if tensor.is_cuda:
                devices.add(tensor.device)
                self._pinned_bytes += tensor.nbytes
            return copy.copy_(tensor, non_blocking=tensor.is_cuda)

        staged = map_distinct(stage, value)
        for device in devices:
            torch.cuda.current_stream(device).synchronize()
        return staged

    def lend(self, value: Any) -> Any:
        """`value` on the host, for a write that training waits for. This spoils the last `copy`.

        Tensors on the CPU are shared. Those from a GPU go into the memory that is held anyway, as far as that fits.
        """
        spares = {kind: list(copies) for kind, copies in self._held.items()}

        def on_host(tensor: Tensor) -> Tensor:
            tensor = tensor.detach()
            if tensor.is_cuda and type(tensor) is Tensor and is_plain(tensor) and spares.get(_kind(tensor)):
                return spares[_kind(tensor)].pop().copy_(tensor)
            return tensor.cpu()

        return map_distinct(on_host, value)


class _Slabs:
    """torch rounds each pinned block up to a power of two, so tensors share a few blocks of such sizes."""

    def __init__(self, estimate: Callable[[], int]) -> None:
        """`estimate` says how many bytes will be taken. It is asked only if any are."""
        self._estimate = estimate
        self._expected: int | None = None
        self._free: list[Tensor] = []

    def take(self, like: Tensor) -> Tensor:
        size = -(-like.nbytes // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
        expected = max(self._estimate() if self._expected is None else self._expected, 1)
        self._expected = expected - like.nbytes
        if all(len(free) < size for free in self._free):
            slab_bytes = 1 << max((size - 1).bit_length(), expected.bit_length() - 1)
            self._free.append(torch.empty(slab_bytes, dtype=torch.uint8, device="cpu", pin_memory=True))
        index = next(index for index, free in enumerate(self._free) if len(free) >= size)
        memory = self._free[index][: like.nbytes]
        self._free[index] = self._free[index][size:]
        # With a storage of its own, since `torch.save` writes the whole storage behind a view.
        flat = torch.frombuffer(memory.numpy(), dtype=like.dtype)
        return flat.as_strided(like.shape, strides_when_dense(like))


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.is_cuda


def _bytes_on_gpus(value: Any) -> int:
    sizes: list[int] = []
    map_distinct(lambda tensor: sizes.append(tensor.nbytes if tensor.is_cuda and is_plain(tensor) else 0), value)
    return sum(sizes)
