"""Finds the objects that decide what a sample is: a dataset, those that it wraps, and their transforms."""

import inspect
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset

from reknit.training.state.carrier import Owners, is_configuration

_MAX_PARTS = 32


def inner_datasets(dataset: Any) -> list[Any]:
    """Those that one of torch's wrappers reads from."""
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, ConcatDataset | StackDataset):
        return list(dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
    return []


def find_parts(**roots: Any) -> Owners:
    """The nearest ones, each by its path from one of `roots`."""
    parts: Owners = {}
    queue = list(roots.items())
    for name, value in queue:
        if type(value) in (list, tuple):
            queue += [(f"{name}[{at}]", item) for at, item in enumerate(value[:_MAX_PARTS]) if _is_part(item)]
        elif _is_part(value) and len(parts) < _MAX_PARTS and not any(value is part for part in parts.values()):
            parts[name] = value
            queue += [(f"{name}.{key}", item) for key, item in vars(value).items()]
    return parts


def _is_part(value: Any) -> bool:
    if not hasattr(value, "__dict__") or isinstance(value, type | Tensor | np.ndarray) or inspect.isroutine(value):
        return False
    return callable(value) or hasattr(type(value), "__getitem__") or is_configuration(value)
