"""Plain attributes that change in the loop, such as a dropout rate. No `state_dict` has them, so reknit carries them.

Only what has changed since the loop began is carried. A joiner's script has made the rest itself.
"""

import dataclasses
import re
from collections import deque
from collections.abc import Collection, Iterator
from types import MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reknit.training.state import loading
from reknit.training.state.serialize import find_unloadable, to_numpy, to_python
from reknit.training.state.snapshots import SCALARS
from reknit.training.tensors import map_tensors, tensors_in
from reknit.training.warn import WarnOnce

Owners = dict[str, Any]
"""Objects that have attributes, by a name that is the same in every process."""
Key = tuple[str, str]
"""The names of an owner and of its attribute."""

_OF_MODULES = frozenset([*vars(nn.Module()), "_kernels_mode", "model_card_data", "_model_config"])
"""With three of Hugging Face's. `train` sets the first, the second has timings, and a save writes the third."""
_OF_OPTIMIZERS = frozenset(["state", "param_groups", "defaults", "step"])
_CONFIGURATION = re.compile(r"(config|configuration|cfg|namespace|args|arguments|options|params|settings)$", re.I)


class Attributes:
    def __init__(self, values: dict[Key, Any], warn: WarnOnce) -> None:
        """`values` are those at the start of the loop."""
        self._warn, self._keys = warn, list(values)
        self._identities = loading.find_identities(values, depth=1)
        self._scalars = {key: value for key, value in values.items() if isinstance(value, SCALARS)}

    def capture(self, owners: Owners, changed: dict[Key, Any]) -> dict[str, Any]:
        storable = {key: _to_storable(value) for key, value in changed.items()}
        # An object's attributes may belong together, as a cache and its length do. So all go, or none.
        for (owner, name), value in list(storable.items()):
            if problem := find_unloadable(to_python(value)[0], f"{owner}.{name}"):
                storable = {key: each for key, each in storable.items() if key[0] != owner}
                self._warn(
                    f"{problem}, and has changed in the loop. A joiner or a resume gets the attributes of {owner} as "
                    "they were when the loop began. If training depends on them, keep them as tensors, numbers or "
                    "strings",
                    topic="attributes",
                )
        state, numpy_types = to_python(map_tensors(Tensor.detach, list(storable.values())))
        return {
            "keys": list(storable),
            "state": state,
            "kinds": [_kind_of(changed[key]) for key in storable],
            "numpy_types": numpy_types,
            "on_device": [not tensor.is_cpu for tensor in tensors_in(state)],
            "originals": loading.find_originals(changed, self._identities),
            "deleted": [key for key in self._keys if key[0] in owners and not hasattr(owners[key[0]], key[1])],
        }

    def restore(self, owners: Owners, captured: dict[str, Any], device: torch.device, revert: Collection[Key]) -> None:
        """`revert` is what this worker has changed itself, by running the code above an inner loop a second time."""
        state = loading.to_devices(to_numpy(captured["state"], captured["numpy_types"]), captured["on_device"], device)
        saved = dict(zip(captured["keys"], map(_from_storable, state, captured["kinds"]), strict=True))
        reverted = {key: self._scalars[key] for key in revert if key in self._scalars}
        values = loading.refill(read_attributes(owners), reverted | saved, set(captured["originals"]))
        for (owner, name), value in values.items():
            if owner in owners:
                _home_of(owners[owner], name)[name] = value
        for owner, name in captured["deleted"]:
            if owner in owners:
                _home_of(owners[owner], name).pop(name, None)


def read_attributes(owners: Owners) -> dict[Key, Any]:
    return {(name, key): value for name, owner in owners.items() for key, value in _attributes_of(owner)}


def is_configuration(value: Any) -> bool:
    """Other objects, such as a logger, have attributes that belong to their own process."""
    is_record = dataclasses.is_dataclass(value) or bool(_CONFIGURATION.search(type(value).__name__))
    return is_record and hasattr(value, "__dict__") and not isinstance(value, type | nn.Module | dict)


def _attributes_of(owner: Any) -> Iterator[tuple[str, Any]]:
    """Without torch's own bookkeeping, and with a module's buffers that are not persistent."""
    attributes, builtin = vars(owner), _OF_OPTIMIZERS if isinstance(owner, Optimizer) else frozenset()
    if isinstance(owner, nn.Module):
        buffers = {key: owner._buffers.get(key) for key in owner._non_persistent_buffers_set}
        attributes, builtin = attributes | buffers, _OF_MODULES
    torchs = ("_",) if type(owner).__module__.startswith("torch.") else ("_optimizer_", "_opt_called")
    own = ((key, value) for key, value in attributes.items() if key not in builtin and not key.startswith(torchs))
    return ((key, value) for key, value in own if not _is_plain_method(owner, key, value))


def _is_plain_method(owner: Any, key: str, value: Any) -> bool:
    """Code that has patched a method for a while often leaves the original among the attributes."""
    return type(value) is MethodType and value.__self__ is owner and value.__func__ is getattr(type(owner), key, None)


def _home_of(owner: Any, name: str) -> dict[str, Any]:
    return owner._buffers if isinstance(owner, nn.Module) and name in owner._buffers else vars(owner)


def _kind_of(value: Any) -> str:
    if type(value) is np.ndarray and value.dtype.kind in "biufc":
        return "array"
    return "deque" if type(value) is deque else ""


def _to_storable(value: Any) -> Any:
    match _kind_of(value):
        case "array":
            return torch.from_numpy(value.copy())
        case "deque":
            return list(value), value.maxlen
    return value


def _from_storable(value: Any, kind: str) -> Any:
    return value.numpy() if kind == "array" else deque(*value) if kind == "deque" else value
