"""Finds the objects that decide what a sample is: a dataset, those that it wraps, their transforms and helpers."""

import inspect
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset

from reknit.training.state.objects import Owners, find_owners, has_attributes, is_configuration, is_helper

_MAX_PARTS = 64
"""Their attributes are read twice in every step."""


def inner_datasets(dataset: Any) -> list[Any]:
    """The datasets that one of torch's wrappers reads from."""
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, ConcatDataset | StackDataset):
        return list(dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
    return []


def find_parts(**roots: Any) -> Owners:
    """The nearest parts, each by its path from one of `roots`."""
    found = find_owners(roots, lambda each: makes_samples(each) or is_helper(each), _MAX_PARTS)
    return {name: each for name, each in roots.items() if makes_samples(each)} | found


def makes_samples(value: Any) -> bool:
    """Whether this is a dataset, a transform or a configuration."""
    kind = type(value)
    if not has_attributes(kind) or issubclass(kind, Tensor | np.ndarray) or inspect.isroutine(value):
        return False
    return callable(value) or hasattr(kind, "__getitem__") or is_configuration(value)
