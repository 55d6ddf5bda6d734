"""Plain attributes that change in the loop, such as a dropout rate. No `state_dict` has them, so reknit carries them.

Only what has changed since the loop began is carried. A joiner's script has made the rest itself.
"""

import argparse
import dataclasses
import enum
import inspect
import itertools
from collections import deque
from collections.abc import Collection, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdRef

from reknit.training.state import loading
from reknit.training.state.serialize import find_unloadable, to_numpy, to_python
from reknit.training.state.structure import pruned_keys
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import is_plain, map_tensors, tensors_in
from reknit.training.warn import WarnOnce

Owners = dict[str, Any]
"""Objects that have attributes, by a name that is the same in every process."""
Key = tuple[str, str]
"""The names of an owner and of its attribute."""

SCALARS = (bool, int, float, str, type(None))
_FEW = 32
"""How many items of a container a glance takes in."""
_OF_MODULES = frozenset(vars(nn.Module()))
_OF_OPTIMIZERS = frozenset(["state", "param_groups", "defaults", "step"])


class Attributes:
    def __init__(self, values: dict[Key, Any], warn: WarnOnce) -> None:
        """`values` are those at the start of the loop."""
        self._warn = warn
        self._identities = loading.find_identities(values, depth=1)
        self._scalars = {key: value for key, value in values.items() if isinstance(value, SCALARS)}

    def capture(self, changed: dict[Key, Any]) -> dict[str, Any]:
        # An object's attributes may belong together, as a cache and its length do. So all go, or none.
        for (owner, name), value in list(changed.items()):
            if problem := find_unloadable(to_python(value)[0], f"{owner}.{name}"):
                changed = {key: each for key, each in changed.items() if key[0] != owner}
                self._warn(
                    f"{problem}, and has changed in the loop. A joiner or a resume gets the attributes of {owner} as "
                    "they were when the loop began. If training depends on them, keep them as tensors, numbers or "
                    "strings",
                    topic="attributes",
                )
        state, numpy_types = to_python(map_tensors(Tensor.detach, list(changed.values())))
        return {
            "keys": list(changed),
            "state": state,
            "numpy_types": numpy_types,
            "on_device": [not tensor.is_cpu for tensor in tensors_in(state)],
            "originals": loading.find_originals(changed, self._identities),
        }

    def restore(self, owners: Owners, captured: dict[str, Any], device: torch.device, revert: Collection[Key]) -> None:
        """`revert` is what this worker has changed itself, by running the code above an inner loop a second time."""
        state = loading.to_devices(to_numpy(captured["state"], captured["numpy_types"]), captured["on_device"], device)
        own, saved = read_attributes(owners), dict(zip(captured["keys"], state, strict=True))
        reverted = {key: self._scalars[key] for key in revert if key in self._scalars}
        for (owner, name), value in loading.refill(own, reverted | saved, set(captured["originals"])).items():
            if owner in owners:
                buffers = getattr(owners[owner], "_buffers", {})
                (buffers if name in buffers else owners[owner].__dict__)[name] = value


class TrackedAttributes:
    """Those of the tracked modules and optimizers, and of the configurations that they keep."""

    def __init__(self, tracked: TrackedObjects, warn: WarnOnce) -> None:
        self._tracked = tracked
        values = self._read()
        self._attributes, self._at_start = Attributes(values, warn), glances(values)
        self.written_by_inner_loop: set[Key] = set()

    def glances(self) -> dict[Key, object]:
        return glances(self._read())

    def pruned(self) -> set[Key]:
        return {(name, key) for name, module in self._tracked.index().modules for key in pruned_keys(module)}

    def changed_since(self, before: dict[Key, object]) -> dict[Key, Any]:
        values, pruned = self._read(), self.pruned()
        # A tensor that is part of a graph lasts for one micro-batch. But the next pruning starts from the last one.
        keys = find_changed(before, glances(values))
        return {key: values[key] for key in keys if key in pruned or not _has_graph(values[key])}

    def settings(self) -> dict[str, Any]:
        """The numbers and strings that members should agree on. One that is as it was at the start counts as None."""
        values = self._read()
        caches = {owner for (owner, _), value in values.items() if isinstance(value, Tensor)}
        return {
            ".".join(key): None if glance(value) == self._at_start.get(key) else value
            for key, value in values.items()
            if isinstance(value, SCALARS) and key[0] not in caches and key not in self.written_by_inner_loop
        }

    def capture(self) -> dict[str, Any]:
        return self._attributes.capture(self.changed_since(self._at_start))

    def restore(self, captured: dict[str, Any], device: torch.device) -> None:
        self._attributes.restore(_owners(self._tracked), captured, device, self.changed_since(self._at_start))

    def _read(self) -> dict[Key, Any]:
        tracked = set(map(id, self._tracked.objects.values()))
        return {key: each for key, each in read_attributes(_owners(self._tracked)).items() if id(each) not in tracked}


def read_attributes(owners: Owners) -> dict[Key, Any]:
    return {(name, key): value for name, owner in owners.items() for key, value in _attributes_of(owner)}


def glances(values: dict[Key, Any]) -> dict[Key, object]:
    return {key: glance(value) for key, value in values.items()}


def find_changed(before: dict[Key, object], after: dict[Key, object]) -> list[Key]:
    return [key for key, each in after.items() if each != before.get(key)]


def glance(value: Any, depth: int = 3) -> object:
    """What shows, in this process, that `value` has changed. It takes little time however large the value is."""
    if isinstance(value, (*SCALARS, np.generic, enum.Enum, range, torch.dtype)):
        return repr(value)
    if isinstance(value, Tensor):
        is_small = type(value) is Tensor and value.is_cpu and is_plain(value) and value.numel() <= _FEW
        return WeakIdRef(value), value.is_inference() or value._version, is_small and repr(value.tolist())
    if isinstance(value, np.ndarray):  # Reading a memory map could mean reading a disk.
        is_readable = type(value) is np.ndarray and value.flags.writeable
        return id(value), value.shape, is_readable and value.flat[:: value.size // _FEW + 1].tobytes()
    if depth and isinstance(value, list | tuple):
        return len(value), [glance(item, depth - 1) for item in value[:: len(value) // _FEW + 1]]
    if depth and isinstance(value, dict | set | deque):
        items = itertools.islice(value.values() if isinstance(value, dict) else value, _FEW)
        return len(value), [glance(item, depth - 1) for item in items]
    return value.__qualname__ if inspect.isroutine(value) else type(value)


def is_configuration(value: Any) -> bool:
    is_record = dataclasses.is_dataclass(value) or isinstance(value, SimpleNamespace | argparse.Namespace)
    return is_record and hasattr(value, "__dict__") and not isinstance(value, type | nn.Module)


def _owners(tracked: TrackedObjects) -> Owners:
    owners: Owners = dict(tracked.index().modules) | tracked.of_type(Optimizer)
    configurations = {
        id(value): (f"{name}.{key}", value)
        for name, owner in reversed(owners.items())  # So that a shared one ends up under its first name.
        for key, value in vars(owner).items()
        if is_configuration(value)
    }
    return owners | dict(configurations.values())


def _attributes_of(owner: Any) -> Iterator[tuple[str, Any]]:
    """Without torch's own bookkeeping, and with a module's buffers that are not persistent."""
    attributes, builtin = vars(owner), _OF_OPTIMIZERS if isinstance(owner, Optimizer) else frozenset()
    if isinstance(owner, nn.Module):
        buffers = {key: owner._buffers.get(key) for key in owner._non_persistent_buffers_set}
        attributes, builtin = attributes | buffers, _OF_MODULES
    private = "_" if type(owner).__module__.startswith("torch.") else ("_optimizer_", "_opt_called")
    return ((key, value) for key, value in attributes.items() if key not in builtin and not key.startswith(private))


def _has_graph(value: Any) -> bool:
    tensors = tensors_in(value) if isinstance(value, Tensor | list | tuple | dict) else ()
    return any(tensor.grad_fn is not None or isinstance(tensor, nn.Parameter) for tensor in tensors)
