"""A dataset of fixed-length windows over a file of token ids."""

import operator
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch.utils.data import Dataset

from reknit.core.scaling import require_count
from reknit.errors import UsageError


class TokenWindows(Dataset[torch.Tensor]):
    """The complete, non-overlapping windows of `length` tokens in a memory-mapped file, as int64 tensors.

    The file holds bare integers of `dtype` (uint16 unless given), or is a `.npy` file, which names its own.
    Tokens after the last complete window are left out.
    """

    def __init__(self, path: str | os.PathLike[str], length: int, dtype: DTypeLike | torch.dtype | None = None) -> None:
        require_count("length", length)
        self.path = Path(path).absolute()
        self.length = length
        self._tokens = _map(self.path, None if dtype is None else _numpy_dtype(dtype))
        self.dtype = self._tokens.dtype
        if len(self._tokens) < length:
            raise UsageError(f"{self.path} holds {len(self._tokens)} tokens, too few for one window of {length}")

    def __len__(self) -> int:
        return len(self._tokens) // self.length

    def __getitem__(self, index: int) -> torch.Tensor:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"there is no window {index}: {self.path} has {len(self)}")
        start = index % len(self) * self.length
        return torch.from_numpy(np.array(self._tokens[start : start + self.length], dtype=np.int64))

    # A pickled memory map would carry the whole file to each loader process, so the copy maps it again.
    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_tokens"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._tokens = _map(self.path, self.dtype)


def _numpy_dtype(dtype: DTypeLike | torch.dtype) -> np.dtype[Any]:
    try:
        return np.dtype(str(dtype).removeprefix("torch.") if isinstance(dtype, torch.dtype) else dtype)
    except TypeError:
        raise UsageError(f"dtype must be an integer type such as 'uint16', got {dtype!r}") from None


def _map(path: Path, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    try:
        with path.open("rb") as file:
            is_npy = file.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
        tokens = _map_npy(path, dtype) if is_npy else _map_bare(path, np.dtype("uint16") if dtype is None else dtype)
    except OSError as error:
        raise UsageError(f"cannot read the token file {path}: {error.strerror}") from None
    except ValueError as error:
        raise UsageError(f"cannot map the token file {path}: {error}") from None
    if tokens.dtype.kind not in "iu":
        raise UsageError(f"token ids must be integers, but {path} would be read as {tokens.dtype}")
    return tokens


def _map_bare(path: Path, dtype: np.dtype[Any]) -> NDArray[Any]:
    size = path.stat().st_size
    if dtype.itemsize == 0 or size % dtype.itemsize:
        raise UsageError(f"{path} has {size} bytes, which is not a whole number of {dtype} tokens. Check `dtype`.")
    return np.memmap(path, dtype, mode="r")


def _map_npy(path: Path, dtype: np.dtype[Any] | None) -> NDArray[Any]:
    tokens: NDArray[Any] = np.load(path, mmap_mode="r", allow_pickle=False)
    if dtype is not None and dtype != tokens.dtype:
        raise UsageError(f"{path} holds {tokens.dtype}, not {dtype}. Leave out `dtype` for a .npy file.")
    if tokens.ndim != 1:
        raise UsageError(f"{path} holds an array of shape {tokens.shape}. Save the tokens as one flat array.")
    return tokens
