"""Gradients laid out side by side in flat tensors, so that one collective sums many of them with no copy."""

from collections.abc import Iterable
from functools import cached_property

import torch
from torch import Tensor, nn

from reknit.training.tensors import strides_when_dense

_FIRST_BUCKET_BYTES = 1 << 20
"""Small, so that the first collective starts early in the backward pass."""
_BUCKET_BYTES = 25 << 20
_ALIGNMENT_BYTES = 64


class Bucket:
    def __init__(self, parameters: list[nn.Parameter]) -> None:
        self.parameters = parameters
        self.filled = [False] * len(parameters)
        """Whose view holds a gradient. The rest hold leftovers."""
        self.awaited = 0
        """Gradients that the last backward pass has yet to deliver."""

    @cached_property
    def flat(self) -> Tensor:
        first = self.parameters[0]
        return torch.zeros(sum(map(_padded, self.parameters)), dtype=first.dtype, device=first.device)

    @cached_property
    def views(self) -> list[Tensor]:
        """One for each parameter, with the strides that autograd would give its gradient."""
        views, offset = [], 0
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


def make_buckets(parameters: Iterable[nn.Parameter]) -> list[Bucket]:
    """Cut `parameters` into buckets of one dtype and device each, listed in the order in which they fill."""
    done: list[list[nn.Parameter]] = []
    filling: dict[object, list[nn.Parameter]] = {}
    sizes: dict[object, int] = {}
    for parameter in parameters:
        kind = parameter.dtype, parameter.device
        filling.setdefault(kind, []).append(parameter)
        sizes[kind] = sizes.get(kind, 0) + parameter.nbytes
        if sizes[kind] >= (_BUCKET_BYTES if done else _FIRST_BUCKET_BYTES):
            done.append(filling.pop(kind))
            del sizes[kind]
    return [Bucket(each) for each in [*done, *filling.values()]]


def _padded(parameter: nn.Parameter) -> int:
    per_line = max(_ALIGNMENT_BYTES // parameter.element_size(), 1)
    return -(-parameter.numel() // per_line) * per_line
