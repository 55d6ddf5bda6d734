"""Checksums of tensors and nested values, which are equal for equal content in whichever process."""

import enum
import zlib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from reknit.training.state.serialize import as_python
from reknit.training.tensors import fetch_bytes, is_plain, pytree

Key = TypeVar("Key")

MODULUS = 1 << 64
_ROW_BYTES = 8 * 509
_PIECE_ELEMENTS, _COLUMNS = 1 << 22, 256
_LIST_TAIL = 16
_SMALL = 1024
_SHOWN_BY_REPR = (int, float, complex, str, bytes, type(None), range, enum.Enum, torch.dtype)


class LazyChecksums(Mapping[Key, int]):
    """The checksums of values as they were when this was made, which takes no wait for the GPU.

    The first read fetches the checksums of every instance that is still unread, so that they share one wait.
    """

    _unread: ClassVar[WeakValueDictionary[int, "LazyChecksums[Any]"]] = WeakValueDictionary()

    def __init__(self, values: Mapping[Key, Any]) -> None:
        found: dict[Key, list[Tensor]] = {key: [] for key in values}
        self._texts = {key: _canonical_text(value, found[key]) for key, value in values.items()}
        self._digests = {key: list(map(_digest, tensors)) for key, tensors in found.items()}
        self._sums: dict[Key, int] = {}
        if all(digest.is_cpu for digests in self._digests.values() for digest in digests):
            self._finish([self])
        else:
            self._unread[id(self)] = self

    def __getitem__(self, key: Key) -> int:
        if self._digests:
            self._finish(list(self._unread.values()))
        return self._sums[key]

    def __iter__(self) -> Iterator[Key]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)

    @classmethod
    def _finish(cls, due: list["LazyChecksums[Any]"]) -> None:
        fetched = fetch_bytes([digest for each in due for digests in each._digests.values() for digest in digests])
        sums = (zlib.crc32(digest.numpy().data) for digest in fetched)
        for each in due:
            digests = each._digests
            each._digests = {}
            each._sums = {key: _crc(f"{text}{[next(sums) for _ in digests[key]]}") for key, text in each._texts.items()}
            cls._unread.pop(id(each), None)


def checksums(values: Mapping[Key, Any]) -> dict[Key, int]:
    """A checksum of each whole value, for one wait for the GPU in all. Other objects count by their type alone."""
    return dict(LazyChecksums(values))


def checksum(value: Any) -> int:
    return checksums({0: value})[0]


def additive_checksum(tensor: Tensor, dtype: torch.dtype, first: int = 0) -> int:
    """Those of a tensor's pieces add up to that of the whole, modulo `MODULUS`, wherever it was cut.

    `tensor` counts as if cast to `dtype`. It is the piece from element `first` on, which must be a multiple of 8. The
    checksum is the sum of all 64-bit words, each times an odd number that rises with its place.
    """
    total = 0
    flat = tensor.detach().reshape(-1)
    for start in range(0, len(flat), _PIECE_ELEMENTS):
        octets = flat[start : start + _PIECE_ELEMENTS].to("cpu", dtype).view(torch.uint8)
        if len(octets) % (8 * _COLUMNS) or octets.data_ptr() % 8 or octets.storage_offset() % 8:
            octets = torch.cat([octets, octets.new_zeros(-len(octets) % (8 * _COLUMNS))])
        table = octets.view(torch.int64).view(-1, _COLUMNS)
        rows = (first + start) * dtype.itemsize // 8 + _COLUMNS * torch.arange(len(table), device="cpu")
        columns = torch.arange(_COLUMNS, device="cpu")
        total += int((table.sum(1) * 2 * rows).sum()) + int((table.sum(0) * (2 * columns + 1)).sum())
    return total % MODULUS


def quick_checksum(value: Any) -> int:
    """Of as much as is cheap to read in every step: not large tensors, nor those on a GPU."""
    return _crc(_canonical_text(value, None))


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
            return tuple(leaf.shape), leaf.dtype, is_cheap and [zlib.crc32(_digest(leaf).numpy().data)]
        if isinstance(leaf, Mapping):
            keys = {repr(as_python(key)): key for key in leaf}
            return [(name, _canonical_text(leaf[keys[name]], found)) for name in sorted(keys)]
        if isinstance(leaf, set):
            return sorted(repr(as_python(member)) for member in leaf)
        if isinstance(leaf, list | tuple):
            return len(leaf), _canonical_text(list(leaf[-_LIST_TAIL:] if found is None else leaf), found)
        if isinstance(leaf, np.ndarray) and not leaf.dtype.hasobject:
            return leaf.shape, leaf.dtype.str, zlib.crc32(leaf.tobytes())
        leaf = as_python(leaf)
        return leaf if isinstance(leaf, _SHOWN_BY_REPR) else type(leaf).__name__

    return repr(describe(value) if is_leaf(value) else pytree.tree_map(describe, value, is_leaf=is_leaf))


def _digest(tensor: Tensor) -> Tensor:
    """Bytes, on the tensor's device, that stand for its content and are far fewer if it is large."""
    if tensor.layout is not torch.strided and not tensor.is_mkldnn:
        sparse = tensor.detach().to_sparse_coo().coalesce()  # type: ignore[no-untyped-call]
        return torch.cat([_digest(part).to(tensor.device) for part in (sparse.indices(), sparse.values())])
    dense = tensor.detach() if is_plain(tensor) else tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
    if not dense.numel() or dense.is_meta:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    octets = dense.resolve_conj().resolve_neg().contiguous().as_strided((dense.numel(),), (1,)).view(torch.uint8)
    if (rows := len(octets) // _ROW_BYTES) > 1:
        # A table's sums by row and by column tell it from any likely other, and are quick to take on any device.
        aligned = octets.clone() if octets.storage_offset() % 8 else octets
        table = aligned[: rows * _ROW_BYTES].view(torch.int64).view(rows, -1)
        sums = torch.cat([table.sum(0), table.sum(1)])
        return torch.cat([sums.view(torch.uint8), octets[rows * _ROW_BYTES :]])
    # The tensor may change before this is read. Also, memory that NumPy has seen can never be resized again, which a
    # quantization observer does to its buffers.
    return octets.clone()
