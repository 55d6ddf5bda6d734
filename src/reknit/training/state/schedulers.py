"""Finds the learning-rate schedulers of the tracked optimizers, which are tracked with them unasked."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reknit.training.state.objects import contents_of, has_attributes
from reknit.training.state.tracked import TrackedObjects

_NAME = re.compile(r"Schedule|LR$|Warmup", re.IGNORECASE)
_SEARCHED_ITEMS = 64


def is_scheduler_of(scheduler: Any, optimizer: Optimizer) -> bool:
    """The scheduler may know the optimizer through wrappers, such as Accelerate's."""
    inner = vars(scheduler).get("optimizer")
    return inner is optimizer or (has_attributes(type(inner)) and is_scheduler_of(inner, optimizer))


def find_untracked(tracked: TrackedObjects, values: Iterable[Any]) -> dict[str, Any]:
    """Those among `values` that are in no tracked object and in no other scheduler, by names that checkpoints store."""
    found = list(filter(_is_scheduler, values))
    holders = [each for each in tracked.objects.values() if not isinstance(each, nn.Module)]
    covered = set(map(id, _reachable([*holders, *(part for each in found for part in _schedulers_in(each))])))
    named: dict[str, Any] = {}
    for name, optimizer in tracked.of_type(Optimizer).items():
        own = (each for each in found if id(each) not in covered and is_scheduler_of(each, optimizer))
        named |= {f"{name}'s scheduler{f' {number + 1}' * bool(number)}": each for number, each in enumerate(own)}
    return named


def _is_scheduler(value: Any) -> bool:
    """One of torch's, or one that looks like it, as timm's do."""
    kind = type(value)
    has_state = hasattr(kind, "state_dict") and hasattr(kind, "load_state_dict") and has_attributes(kind)
    is_named_so = not issubclass(kind, nn.Module | Optimizer) and _NAME.search(kind.__name__) is not None
    return has_state and (issubclass(kind, LRScheduler) or is_named_so)


def _schedulers_in(scheduler: Any) -> Iterator[Any]:
    return (each for each in _reachable([scheduler], 2) if each is not scheduler and _is_scheduler(each))


def _reachable(values: list[Any], depth: int = 4) -> Iterator[Any]:
    """Through attributes, lists and dicts, which is how a wrapper or a `SequentialLR` holds its schedulers."""
    for value in values:
        yield value
        if depth and not issubclass(type(value), Tensor | nn.Module | Optimizer):
            yield from _reachable(list(itertools.islice(contents_of(value), _SEARCHED_ITEMS)), depth - 1)
