"""Joins the states of torchmetrics objects over micro-batches and members. Only this module knows their private names.

Each micro-batch starts from reset metrics, and counts as a rank does in torchmetrics' own synchronisation. Sums are
added in a fixed tree, so that no bit of the result depends on who evaluated what.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from reknit.errors import UsageError
from reknit.training.tensors import map_tensors

State = list[dict[str, list[Any]]]
"""For each metric and each of its states, the values of consecutive micro-batches, or one that stands for them all."""

_UPDATES = "_update_count"
_PAIRWISE: dict[str, Any] = {"dim_zero_sum": torch.add, "dim_zero_max": torch.maximum, "dim_zero_min": torch.minimum}


class MetricStates:
    def __init__(self, metrics: Mapping[str, Any]) -> None:
        if not hasattr(metrics, "items"):
            raise UsageError("give each metric a name, as in metrics={'auc': metric}")
        # Asking a `MetricCollection` for its items would untie the metrics that share a state.
        self._named = {name: metrics[name] for name in metrics} if isinstance(metrics, Mapping) else {"": metrics}
        self.names = sorted(map(str, metrics))
        # States travel by position, and a dict that was built from a set has another order on each member.
        in_order = sorted(self._named, key=str)
        parts = {id(part): part for name in in_order for part in _find_metrics(name, self._named[name])}
        self._parts: list[Any] = list(parts.values())

    @contextmanager
    def unsynchronised(self) -> Iterator[None]:
        """Keeps the metrics from looking for a process group, which would earn the script a warning."""
        before = [part.distributed_available_fn for part in self._parts]
        for part in self._parts:
            part.distributed_available_fn = None
        try:
            yield
        finally:
            for part, is_available in zip(self._parts, before, strict=True):
                part.distributed_available_fn = is_available

    def reset(self) -> None:
        for metric in self._named.values():
            metric.reset()

    def take(self) -> State:
        """What has been added since `reset`. That empties lists in place, so they are copied."""
        return [
            {key: [map_tensors(Tensor.clone, getattr(part, key))] for key in (*part._reductions, _UPDATES)}
            for part in self._parts
        ]

    def merge(self, left: State, right: State) -> State:
        for part, ours, theirs in zip(self._parts, left, right, strict=True):
            ours[_UPDATES] = [sum(ours[_UPDATES] + theirs[_UPDATES])]
            for key, reduce in part._reductions.items():
                fold = _PAIRWISE.get(getattr(reduce, "__name__", "")) if isinstance(ours[key][0], Tensor) else None
                ours[key] = [fold(*ours[key], *theirs[key])] if fold else ours[key] + theirs[key]
        return left

    def compute(self, state: State) -> dict[str, Any]:
        """Leaves that state in the metrics. A tensor of one element becomes a float, and others go to the CPU."""
        self.reset()
        for part, values in zip(self._parts, state, strict=True):
            (part._update_count,) = values[_UPDATES]  # If it is 0, torchmetrics warns that the value means nothing.
            for key, reduce in part._reductions.items():
                setattr(part, key, _reduced(values[key], reduce))
        with self.unsynchronised():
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
    if not (parts := [part for part in modules if _is_metric(part)]):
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


class RunningMetrics:
    """Metrics that a training step updates, and that go on from step to step. They are `Replayed`."""

    def __init__(self, module: nn.Module) -> None:
        self.parts: dict[str, Any] = {name: each for name, each in module.named_modules() if _is_metric(each)}
        for name, part in self.parts.items():
            _find_metrics(name, part)

    @contextmanager
    def set_aside(self) -> Iterator[dict[str, Any]]:
        """The block finds the metrics reset."""
        updates: dict[str, Any] = {}
        before = {name: dict(vars(part)) for name, part in self.parts.items()}
        for part in self.parts.values():
            fresh: dict[str, Any] = {
                key: [] if isinstance(each, list) else each.clone() for key, each in part._defaults.items()
            }
            vars(part).update(fresh, _update_count=0, _computed=None, _forward_cache=None)
        try:
            yield updates
            for name, part in self.parts.items():
                if part._update_count:
                    updates[name] = {key: getattr(part, key) for key in part._defaults}, part._forward_cache
        finally:
            for name, part in self.parts.items():
                vars(part).update(before[name])

    def add(self, updates: list[dict[str, Any]]) -> None:
        """What `forward` last returned becomes the mean over the micro-batches."""
        for name, part in self.parts.items():
            own = [each[name] for each in updates if name in each]
            for state, _ in own:
                vars(part).update({key: _added(part, key, value) for key, value in state.items()}, _computed=None)
                part._update_count += 1
            if values := [value for _, value in own if isinstance(value, Tensor)]:
                is_alike = all(value.shape == values[0].shape for value in values)
                part._forward_cache = sum(values) / len(values) if is_alike else values[0]


def _added(metric: Any, key: str, new: Any) -> Any:
    old = getattr(metric, key)
    reduce = metric._reductions[key]
    count = metric._update_count
    kind = getattr(reduce, "__name__", "")
    if isinstance(old, list):
        return old + new
    if not count:
        return new
    if kind in _PAIRWISE:
        return _PAIRWISE[kind](old, new)
    if kind == "dim_zero_mean":
        return (old * count + new) / (count + 1)
    if reduce is None:
        return torch.cat([old.reshape(count, *new.shape), new[None]])
    return reduce([old, new] if kind == "dim_zero_cat" else torch.stack([old, new]))


def _is_metric(module: nn.Module) -> bool:
    return hasattr(module, "_reductions")
