"""Gradients laid out side by side in flat tensors, so that one collective sums many of them with no copy."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from reknit.training.tensors import strides_when_dense

_FIRST_BUCKET_BYTES = 1 << 20
"""Small, so that the first collective starts early in the backward pass."""
_BUCKET_BYTES = 25 << 20
_TAPER = 8
_ALIGNMENT_BYTES = 64


class ParameterSpec(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    is_optimized: bool
    """A tracked optimizer updates it."""

    @property
    def nbytes(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class Bucket:
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        self.spare = 0
        """The elements that `memory` is to have beyond the gradients."""
        *others, last = parameters
        self._length = sum(map(_padded, others)) + last.numel()
        self.filled = [False] * len(parameters)
        """Whose view holds a gradient. The rest hold leftovers."""
        self.awaited = 0
        """Gradients that the last backward pass has yet to deliver."""

    @cached_property
    def memory(self) -> Tensor:
        first = self.parameters[0]
        return torch.zeros(self._length + self.spare, dtype=first.dtype, device=first.device)

    @cached_property
    def flat(self) -> Tensor:
        return self.memory[: self._length]

    @cached_property
    def views(self) -> list[Tensor]:
        """One for each parameter, with the strides that autograd would give its gradient."""
        views = []
        offset = 0
        for parameter in self.parameters:
            views.append(self.flat.as_strided(parameter.shape, strides_when_dense(parameter), offset))
            offset += _padded(parameter)
        return views

    def zero_leftovers(self) -> None:
        if not any(self.filled):
            self.flat.zero_()
        elif not all(self.filled):
            for view, filled in zip(self.views, self.filled, strict=True):
                if not filled:
                    view.zero_()


def plan_buckets(specs: Sequence[ParameterSpec], *, tapers: bool = False) -> list[list[int]]:
    """The bucket layout: for each bucket, the indices of its parameters. It depends on the arguments alone.

    A bucket has one dtype and device. Those of optimized parameters come first, in the order in which they fill: the
    backward pass tends to visit parameters in the reverse of the order in which they were defined.

    With `tapers`, buckets shrink toward both ends. That takes more collectives, but a slow link gets work early, and
    has little left to do when the backward pass ends.
    """
    layout: list[list[int]] = []
    for is_optimized in (True, False):
        filling: dict[object, list[int]] = {}
        sizes: Counter[object] = Counter()
        limit = _FIRST_BUCKET_BYTES
        done = 0
        total = sum(spec.nbytes for spec in specs if spec.is_optimized == is_optimized)
        for index in reversed(range(len(specs))):
            if (spec := specs[index]).is_optimized == is_optimized:
                kind = spec.dtype, spec.device
                filling.setdefault(kind, []).append(index)
                sizes[kind] = sizes[kind] + spec.nbytes
                done = done + spec.nbytes
                if sizes[kind] >= limit:
                    layout.append(filling.pop(kind))
                    tapered = max(min(done, total - done) // _TAPER, _FIRST_BUCKET_BYTES)
                    sizes[kind] = 0
                    limit = min(tapered, _BUCKET_BYTES) if tapers else _BUCKET_BYTES
        layout += filling.values()
    return layout


def _padded(parameter: nn.Parameter) -> int:
    per_line = max(_ALIGNMENT_BYTES // parameter.element_size(), 1)
    return -(-parameter.numel() // per_line) * per_line
