"""The numbers that micro-batches yield, and their weighted means."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from reknit.errors import UsageError
from reknit.training.rounds import outputs
from reknit.training.tensors import fetch_bytes


class MicroBatchResult(Struct, array_like=True):
    """What one micro-batch yielded. Members exchange these, and each adds them up in the same order."""

    position: int
    samples: int
    weight: float = 0.0
    loss: Any = 0.0
    gradient: Any = 0.0
    """The sum of a little of it, to show whether it is finite."""
    values: dict[str, Any] = {}
    """These, `loss` and `gradient` are floats, or tensors on a GPU until `fetch_results`."""
    output: Any = b""
    """What an adapter of a framework wants every member to have: bytes, or `Unfetched` until `fetch_results`."""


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


def fetch_results(results: list[MicroBatchResult]) -> None:
    """Turn the numbers in `results` into floats and their outputs into bytes, waiting for the GPU once."""
    values = (value for result in results for value in (result.loss, result.gradient, *result.values.values()))
    tensors = [value for value in values if isinstance(value, Tensor)]
    with_output = [result for result in results if isinstance(result.output, outputs.Unfetched)]
    contents = [content for result in with_output for content in result.output.contents]
    fetched = iter(fetch_bytes([torch.stack(tensors).view(torch.uint8), *contents] if tensors else contents))
    if tensors:
        numbers = iter(next(fetched).numpy().view(float).tolist())
        for result in results:
            result.loss = next(numbers) if isinstance(result.loss, Tensor) else result.loss
            result.gradient = next(numbers) if isinstance(result.gradient, Tensor) else result.gradient
            result.values = {key: next(numbers) if isinstance(x, Tensor) else x for key, x in result.values.items()}
    for result, output in zip(with_output, outputs.encode([each.output for each in with_output], fetched), strict=True):
        result.output = output


class RoundMetrics:
    """Totals over all micro-batches of a round. One of weight 0 counts for nothing, even if it yielded a NaN."""

    def __init__(self, results: Iterable[MicroBatchResult]) -> None:
        ordered = sorted(results, key=lambda result: result.position)
        counted = [result for result in ordered if result.weight]
        self.results = ordered
        self.outputs = [result.output for result in ordered]
        self.samples = sum(result.samples for result in ordered)
        self.weight = math.fsum(result.weight for result in counted)
        self.loss = _mean([(result.weight, result.loss) for result in counted])
        self.means = {
            name: _mean([(result.weight, result.values[name]) for result in counted if name in result.values])
            for name in dict.fromkeys(name for result in ordered for name in result.values)
        }


def _mean(terms: list[tuple[float, float]]) -> float:
    if not terms:
        return math.nan
    return sum(weight * value for weight, value in terms) / sum(weight for weight, _ in terms)
