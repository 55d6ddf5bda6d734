"""The numbers that micro-batches yield, and their weighted means."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from reknit.errors import UsageError


class Entry(Struct, array_like=True):
    """What one micro-batch yielded. Members exchange these, and each adds them up in the same order."""

    position: int
    samples: int
    weight: float = 0.0
    loss: Any = 0.0
    values: dict[str, Any] = {}
    """These and `loss` are floats, or tensors on a GPU until `fetch_numbers`."""


def as_number(name: str, value: Any) -> float | Tensor:
    """A float, or a tensor that it would take a wait for the GPU to read."""
    if isinstance(value, Tensor):
        if value.numel() == 1:
            return float(value.detach()) if value.is_cpu else value.detach().reshape(()).double()
        raise UsageError(f"{name} must be one number, not a tensor of shape {tuple(value.shape)}: take its mean")
    if isinstance(value, str | bytes) or not hasattr(value, "__float__"):
        raise UsageError(f"{name} must be a number, not a {type(value).__name__}")
    return float(value)


def as_weight(value: Any) -> float:
    weight = float(as_number("weight", value))
    if not (math.isfinite(weight) and weight >= 0):
        raise UsageError(f"weight must be finite and not negative, but it is {weight}")
    return weight


def as_numbers(values: Mapping[str, Any]) -> dict[str, float | Tensor]:
    return {str(name): as_number(name, value) for name, value in values.items()}


def fetch_numbers(entries: list[Entry]) -> None:
    """Turn every tensor in `entries` into a float, waiting for the GPU once."""
    tensors = [
        value for entry in entries for value in (entry.loss, *entry.values.values()) if isinstance(value, Tensor)
    ]
    if tensors:
        numbers = iter(torch.stack(tensors).tolist())
        for entry in entries:
            entry.loss = next(numbers) if isinstance(entry.loss, Tensor) else entry.loss
            entry.values = {key: next(numbers) if isinstance(x, Tensor) else x for key, x in entry.values.items()}


class Tally:
    """Totals over all micro-batches of a round. One of weight 0 counts for nothing, even if it yielded a NaN."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        ordered = sorted(entries, key=lambda entry: entry.position)
        counted = [entry for entry in ordered if entry.weight]
        self.samples = sum(entry.samples for entry in ordered)
        self.weight = math.fsum(entry.weight for entry in counted)
        self.loss = _mean([(entry.weight, entry.loss) for entry in counted])
        self.means = {
            name: _mean([(entry.weight, entry.values[name]) for entry in counted if name in entry.values])
            for name in dict.fromkeys(name for entry in ordered for name in entry.values)
        }


def _mean(terms: list[tuple[float, float]]) -> float:
    if not terms:
        return math.nan
    return sum(weight * value for weight, value in terms) / sum(weight for weight, _ in terms)
