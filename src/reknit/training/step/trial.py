"""What a trial of one micro-batch has given. A trial adds no gradient: it is made to be compared with another."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Trial(NamedTuple):
    inputs: int
    """A checksum of the micro-batch."""
    numbers: list[float]
    """Its loss and its weight."""
    gradient: list[float]
    """Two numbers for each parameter that has one, in the order of their names."""

    def is_like(self, other: "Trial", tolerance: float) -> bool:
        """The inputs do not count, since a batch may hold a time or a path."""
        pairs = [([own], [theirs]) for own, theirs in zip(self.numbers, other.numbers, strict=True)]
        return all(_are_close(*pair, tolerance) for pair in [*pairs, (self.gradient, other.gradient)])


class GradientSketch:
    """Keeps a gradient's norm and its sum, so that a trial needs no memory for the gradient itself."""

    def __init__(self) -> None:
        self._parts: dict[str, Tensor] = {}

    def add(self, name: str, gradient: Tensor) -> None:
        real = torch.view_as_real(gradient.detach().resolve_conj()) if gradient.is_complex() else gradient.detach()
        dtype = torch.promote_types(real.dtype, torch.float32)
        total = real.sum(dtype=dtype) / math.sqrt(real.numel() or 1)
        part = torch.stack([torch.linalg.vector_norm(real, dtype=dtype), total]).double()
        self._parts[name] = self._parts[name] + part if name in self._parts else part

    def numbers(self) -> list[float]:
        parts = [self._parts[name] for name in sorted(self._parts)]
        return torch.cat([each.to(parts[0].device) for each in parts]).tolist() if parts else []


def _are_close(own: list[float], other: list[float], tolerance: float) -> bool:
    """What is not finite is like anything else that is not finite."""
    sizes = [math.hypot(*each) for each in (own, other)]
    if not all(map(math.isfinite, sizes)):
        return not any(map(math.isfinite, sizes))
    return len(own) == len(other) and math.dist(own, other) <= tolerance * max(sizes)
