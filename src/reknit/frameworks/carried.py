"""Carries the attributes of callbacks to joiners and into checkpoints, even if they offer no state of their own."""

from collections import Counter, deque
from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reknit.training.state.checksums import checksum
from reknit.training.state.extra_entries import load_module
from reknit.training.state.loading import find_identities, refill
from reknit.training.tensors import map_leaves, tensors_in

_ARRAY = "numpy.ndarray"


class CarriedAttributes:
    """Those that are plain data, and the modules that are not a part of the model, such as its moving average.

    A number that is as it was built stays behind, so that a resume may give a callback other settings.
    """

    def __init__(self, owners: Iterable[object], ignored: Collection[str] = ()) -> None:
        """Make it before the framework calls its first hook."""
        seen: Counter[str] = Counter()
        self._owners, self._ignored = {}, ignored
        for owner in owners:
            seen[kind := type(owner).__name__] += 1
            self._owners[f"{kind}#{seen[kind]}"] = owner
        self._as_built = {key: checksum(_as_state(each)) for key, each in self._read().items() if is_plain_data(each)}

    def capture(self, model: nn.Module) -> dict[tuple[str, str], Any]:
        own, captured = set(model.parameters()), {}
        for key, value in self._read().items():
            if isinstance(value, nn.Module) and own.isdisjoint(value.parameters()):
                captured[key] = value.state_dict()
            elif is_plain_data(value):
                state = _as_state(value)
                # A tensor may be a copy of the weights that this worker had before it was given the job's.
                if tensors_in(state) or checksum(state) != self._as_built.get(key):
                    captured[key] = pack_arrays(state)
        return captured

    def restore(self, captured: dict[tuple[str, str], Any]) -> None:
        for (name, attribute), packed in captured.items():
            if (owner := self._owners.get(name)) is None:
                continue
            state = unpack_arrays(packed)
            if isinstance(own := getattr(owner, attribute, None), nn.Module):
                load_module(own, state, f"{name.partition('#')[0]}.{attribute}")
            elif isinstance(own, deque):
                refill(own, deque(state))
            elif isinstance(own, list | dict | set):  # The script may have another name for it, or need its class.
                setattr(owner, attribute, refill(own, state, find_identities(own) if isinstance(own, dict) else ()))
            else:
                setattr(owner, attribute, state)

    def _read(self) -> dict[tuple[str, str], Any]:
        return {
            (name, attribute): value
            for name, owner in self._owners.items()
            for attribute, value in vars(owner).items()
            if attribute not in self._ignored
        }


def is_plain_data(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(is_plain_data, value.items()))
    if isinstance(value, list | tuple | set | deque):
        return all(map(is_plain_data, value))
    if isinstance(value, Tensor):
        return not isinstance(value, nn.Parameter)
    if type(value) is np.ndarray:
        return value.dtype.kind in "biufc"
    return value is None or type(value) in (bool, int, float, str, bytes) or isinstance(value, np.number | np.bool_)


def pack_arrays(value: Any) -> Any:
    """NumPy's arrays travel as tensors, with a mark by which `unpack_arrays` knows them."""
    return map_leaves(lambda array: {_ARRAY: torch.from_numpy(array.copy())}, value, np.ndarray)


def unpack_arrays(value: Any) -> Any:
    if type(value) is dict:
        return value[_ARRAY].numpy() if _ARRAY in value else {key: unpack_arrays(item) for key, item in value.items()}
    return type(value)(map(unpack_arrays, value)) if type(value) in (list, tuple) else value


def _as_state(value: Any) -> Any:
    """Without the classes of its containers, such as `defaultdict`."""
    if isinstance(value, dict):
        return {key: _as_state(item) for key, item in value.items()}
    if isinstance(value, list | deque | tuple):
        return (tuple if isinstance(value, tuple) else list)(map(_as_state, value))
    return value.detach() if isinstance(value, Tensor) else value
