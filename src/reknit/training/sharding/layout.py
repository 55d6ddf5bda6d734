"""A block's parameters side by side in one flat tensor, of which each member has an equal slice."""

import itertools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

_ALIGNMENT = 32
"""A number of elements. Kernels round alike only for tensors that begin on a cache line."""


class Piece(NamedTuple):
    """What one member's slice has of one parameter."""

    parameter: nn.Parameter
    in_parameter: slice
    in_slice: slice


class Layout:
    def __init__(self, parameters: list[nn.Parameter], dtype: torch.dtype, world_size: int) -> None:
        self.parameters = parameters
        self.dtype = dtype
        *self._starts, length = itertools.accumulate((_aligned(each.numel()) for each in parameters), initial=0)
        self._shapes = [each.shape for each in parameters]
        self.width = _aligned(max(-(-length // world_size), 1))
        self.length = self.width * world_size
        self.pieces: list[list[Piece]] = [[] for _ in range(world_size)]
        """The pieces that each rank owns."""
        for parameter, start, shape in zip(parameters, self._starts, self._shapes, strict=True):
            at = start
            stop = start + shape.numel()
            while at < stop:
                rank, offset = divmod(at, self.width)
                size = min(stop - at, self.width - offset)
                piece = Piece(parameter, slice(at - start, at - start + size), slice(offset, offset + size))
                self.pieces[rank].append(piece)
                at += size

    def views(self, flat: Tensor) -> dict[nn.Parameter, Tensor]:
        places = zip(self.parameters, self._starts, self._shapes, strict=True)
        return {each: flat[start : start + shape.numel()].view(shape) for each, start, shape in places}


def lay_out(
    parameters: Iterable[nn.Parameter], dtype_of: Callable[[nn.Parameter], torch.dtype], world_size: int
) -> list[Layout]:
    """One layout for each dtype."""
    kinds: dict[torch.dtype, list[nn.Parameter]] = {}
    for parameter in parameters:
        kinds.setdefault(dtype_of(parameter), []).append(parameter)
    return [Layout(alike, dtype, world_size) for dtype, alike in kinds.items()]


def _aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT
