"""Follows a map-style dataset through the loop: its epoch, and what the script changes in it.

Loader processes have copies of the dataset, and a joiner has a new one. Both must see what the script's own sees.
"""

import inspect
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, StackDataset, Subset

from reknit.core.sampling import Purpose, derive_seed
from reknit.training.data.loader import fork_rng, seed_all
from reknit.training.state.attributes import Attributes, Key, Owners, is_configuration, read_attributes
from reknit.training.state.glance import SCALARS, find_changed, glances
from reknit.training.state.serialize import find_unloadable, to_python
from reknit.training.tensors import tensors_in
from reknit.training.warn import WarnOnce

_MAX_PARTS = 32
_MAX_CARRIED_BYTES = 64 << 20


def inner_datasets(dataset: Any) -> list[Any]:
    """Those that one of torch's wrappers reads from."""
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, ConcatDataset | StackDataset):
        return list(dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets)
    return []


def find_parts(**roots: Any) -> Owners:
    """The objects that decide what a sample is: the dataset, those that it wraps, and their transforms."""
    parts: Owners = {}
    queue = list(roots.items())
    for name, value in queue:
        if isinstance(value, list | tuple):
            queue += [(f"{name}[{at}]", item) for at, item in enumerate(value[:_MAX_PARTS]) if _is_part(item)]
        elif _is_part(value) and len(parts) < _MAX_PARTS and not any(value is part for part in parts.values()):
            parts[name] = value
            queue += [(f"{name}.{key}", item) for key, item in vars(value).items()]
    return parts


def _is_part(value: Any) -> bool:
    if isinstance(value, type | Tensor | np.ndarray | _SetEpoch) or inspect.isroutine(value):
        return False
    is_active = callable(value) or hasattr(type(value), "__getitem__") or is_configuration(value)
    return is_active and hasattr(value, "__dict__")


class _SetEpoch:
    """Stands in for a dataset's `set_epoch` during the loop, to notice when the script calls it."""

    def __init__(self, dataset: Any) -> None:
        self.dataset, self.epoch = dataset, -1
        self.scripts_call: Any = None
        """The arguments of the script's last call."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.scripts_call = args, kwargs
        return type(self.dataset).set_epoch(self.dataset, *args, **kwargs)


class Epochs:
    """Tells a dataset the epoch of the samples that are about to be read, unless the script does that itself."""

    def __init__(self, dataset: Any, seed: int) -> None:
        self._seed, self._methods = seed, [_SetEpoch(each) for each in _find_takers(dataset)]

    def __bool__(self) -> bool:
        return any(method.scripts_call is None for method in self._methods)

    def set(self, epoch: int) -> None:
        for method in self._methods:
            if method.scripts_call is None and method.epoch != epoch:
                with fork_rng():
                    seed_all(derive_seed(self._seed, Purpose.EPOCH, epoch))
                    method.dataset.set_epoch(epoch)
                method.epoch, method.scripts_call = epoch, None

    def scripts_calls(self) -> list[Any]:
        return [method.scripts_call for method in self._methods]

    def repeat(self, calls: list[Any]) -> None:
        for method, call in zip(self._methods, calls, strict=False):
            if call is not None:
                method(*call[0], **call[1])

    def install(self) -> None:
        for method in self._methods:
            is_method = inspect.isfunction(inspect.getattr_static(method.dataset, "set_epoch", None))
            if is_method and hasattr(method.dataset, "__dict__") and "set_epoch" not in vars(method.dataset):
                vars(method.dataset)["set_epoch"] = method

    def uninstall(self) -> None:
        for method in self._methods:
            if getattr(method.dataset, "__dict__", {}).get("set_epoch") is method:
                del vars(method.dataset)["set_epoch"]


def _find_takers(dataset: Any) -> list[Any]:
    if callable(getattr(dataset, "set_epoch", None)):
        return [dataset]
    return list({id(each): each for inner in inner_datasets(dataset) for each in _find_takers(inner)}.values())


class DatasetChanges:
    """Reading may change a dataset too, as by filling a cache. So only changes between reads count as the script's."""

    def __init__(self, dataset: Any, collate_fn: Any, seed: int, warn: WarnOnce) -> None:
        """Make it when the loop starts."""
        self.epochs, self._warn = Epochs(dataset, seed), warn
        self._parts = find_parts(dataset=dataset, collate_fn=collate_fn)
        values = self._read()
        self._attributes, self._seen = Attributes(values, warn), glances(values, thorough=False)
        self._calls = repr(self.epochs.scripts_calls())
        self._changed: dict[Key, None] = {}
        self._is_reading = False
        self._count = 0

    def count(self) -> int:
        """A number that goes up when the script has changed the dataset."""
        if not self._is_reading:
            seen, calls = glances(self._read(), thorough=False), repr(self.epochs.scripts_calls())
            changed = find_changed(self._seen, seen)
            self._count += bool(changed) or calls != self._calls
            self._changed |= dict.fromkeys(changed)
            self._seen, self._calls = seen, calls
        return self._count

    def begin_reading(self) -> None:
        self.count()
        self._is_reading = True

    def end_reading(self) -> None:
        self._seen, self._is_reading = glances(self._read(), thorough=False), False

    @contextmanager
    def reading(self) -> Iterator[None]:
        was_reading = self._is_reading
        self.begin_reading()
        try:
            yield
        finally:
            if not was_reading:
                self.end_reading()

    def capture(self) -> dict[str, Any]:
        self.count()
        values = self._read()
        changed = {key: values[key] for key in self._changed if key in values}
        for key, value in list(changed.items()):
            if (
                sum(each.nbytes for each in ([value] if isinstance(value, np.ndarray) else tensors_in(value)))
                > _MAX_CARRIED_BYTES
            ):
                del changed[key]
                self._warn(
                    f"{'.'.join(key)} has changed in the loop, and is too large to be carried along unasked. "
                    "Put it in a tracked dict, or a joiner and a resume get it as it was when the loop began"
                )
        calls = [None if find_unloadable(call, "") else call for call in to_python(self.epochs.scripts_calls())[0]]
        return {"attributes": self._attributes.capture(self._parts, changed), "set_epoch": calls}

    def restore(self, captured: dict[str, Any], device: torch.device) -> None:
        self.count()
        self.epochs.repeat(captured["set_epoch"])
        self._attributes.restore(self._parts, captured["attributes"], device, revert=self._changed)
        self._changed = dict.fromkeys(captured["attributes"]["keys"])
        self._count += 1
        self.end_reading()

    def _read(self) -> dict[Key, Any]:
        return {key: value for key, value in read_attributes(self._parts).items() if not _is_ignored(value)}


def _is_ignored(value: Any) -> bool:
    """A dict of anything but named settings is taken to be a cache, which the script's own reading may fill."""
    if isinstance(value, dict):
        return not all(
            isinstance(key, str) and isinstance(item, SCALARS) for key, item in itertools.islice(value.items(), 1)
        )
    return isinstance(value, _SetEpoch)
