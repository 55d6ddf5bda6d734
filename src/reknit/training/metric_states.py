"""Joins the states of torchmetrics objects over micro-batches and members. Only this module knows their private names.

Each micro-batch starts from reset metrics, and counts as a rank does in torchmetrics' own synchronisation. Sums are
added in a fixed tree, so that no bit of the result depends on who evaluated what.
"""

import itertools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from reknit.errors import UsageError
from reknit.training.tensors import map_tensors

State = list[dict[str, list[Any]]]
"""For each metric and each of its states, the values of consecutive micro-batches, or one that stands for them all."""

_PAIRWISE: dict[str, Any] = {"dim_zero_sum": torch.add, "dim_zero_max": torch.maximum, "dim_zero_min": torch.minimum}


class MetricStates:
    def __init__(self, metrics: Mapping[str, Any]) -> None:
        if not hasattr(metrics, "items"):
            raise UsageError("give each metric a name, as in metrics={'auc': metric}")
        # Asking a `MetricCollection` for its items would untie the metrics that share a state.
        self._named = {name: metrics[name] for name in metrics} if isinstance(metrics, Mapping) else {"": metrics}
        parts = {id(part): part for name, each in self._named.items() for part in _find_metrics(name, each)}
        self._parts: list[Any] = list(parts.values())

    def reset(self) -> None:
        for metric in self._named.values():
            metric.reset()

    def take(self) -> State:
        """What has been added since `reset`. That empties lists in place, so they are copied."""
        return [
            {key: [map_tensors(Tensor.clone, getattr(part, key))] for key in part._reductions} for part in self._parts
        ]

    def merge(self, left: State, right: State) -> State:
        for part, ours, theirs in zip(self._parts, left, right, strict=True):
            for key, reduce in part._reductions.items():
                fold = _PAIRWISE.get(getattr(reduce, "__name__", "")) if isinstance(ours[key][0], Tensor) else None
                ours[key] = [fold(*ours[key], *theirs[key])] if fold else ours[key] + theirs[key]
        return left

    def compute(self, state: State) -> dict[str, Any]:
        """Leaves that state in the metrics. A tensor of one element becomes a float, and others go to the CPU."""
        self.reset()
        for part, values in zip(self._parts, state, strict=True):
            part._update_count = 1
            for key, reduce in part._reductions.items():
                setattr(part, key, _reduced(values[key], reduce))
        results = {name: metric.compute() for name, metric in self._named.items()}
        return dict(map_tensors(lambda each: each.cpu() if each.dim() else float(each), results.get("", results)))


def _reduced(values: list[Any], reduce: Any) -> Any:
    if isinstance(values[0], Tensor):
        return reduce(torch.stack(values)) if reduce else torch.stack(values)
    items = list(itertools.chain(*values))
    joined = reduce(items) if reduce and items else items
    return [joined] if isinstance(joined, Tensor) else joined  # A list must stay one, for the next `reset`.


def _find_metrics(name: str, metric: Any) -> list[Any]:
    """A collection or a wrapper keeps its states in the metrics inside it."""
    modules: list[Any] = list(metric.modules()) if isinstance(metric, nn.Module) else []
    if not (parts := [part for part in modules if hasattr(part, "_reductions")]):
        raise UsageError(f"metrics[{name!r}] is a {type(metric).__name__}, and not a metric of torchmetrics")
    for part in parts:
        is_stock = type(part).compute.__module__.startswith("torchmetrics.")
        for key, reduce in part._reductions.items():
            # Stock metrics that have such a state expect to find one for each rank.
            if reduce is None and isinstance(getattr(part, key), Tensor) and not is_stock:
                raise UsageError(
                    f"{type(part).__name__} does not say how its state {key!r} is joined over micro-batches. "
                    "Give its add_state a dist_reduce_fx, such as 'sum'"
                )
    return parts
