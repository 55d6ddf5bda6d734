"""Loads state so that the object comes out equal, and so that the script's other names for its parts stay valid."""

import math
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from reknit.training.rng import GENERATORS, generator_state, set_generator_state
from reknit.training.state import bnb
from reknit.training.state.serialize import as_python
from reknit.training.tensors import is_plain, map_tensors

_MUTABLE = (Tensor, np.ndarray, list, deque, set, dict, *GENERATORS)
_DEPTH = 8


def find_identities(entries: dict[Any, Any], width: float = math.inf) -> dict[str, int]:
    """The id of every mutable value in `entries`, by its path. Lists and dicts of up to `width` items are searched."""

    def walk(value: Any, path: str, level: int) -> Iterator[tuple[str, int]]:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            if issubclass(type(item), _MUTABLE):
                yield (below := _below(path, key)), id(item)
                if (type(item) is list or isinstance(item, dict)) and len(item) <= width and level < _DEPTH:
                    yield from walk(item, below, level + 1)

    return dict(walk(entries, "", 1))


def find_originals(entries: dict[Any, Any], at_start: dict[str, int]) -> list[str]:
    """The paths that still hold the object that they held at the start, for which the script may have a name."""
    return [path for path, identity in find_identities(entries).items() if at_start.get(path) == identity]


def refill(own: Any, saved: Any, originals: Collection[str] = (), path: str = "") -> Any:
    """Return what equals `saved`. That is `own` itself, refilled, at the top and wherever `originals` has the path."""
    if path and path not in originals:
        return saved
    if isinstance(own, dict) and isinstance(saved, dict):
        items = dict(saved)
        if originals:  # An optimizer's state has none, and its keys are parameters, which are slow to put in a path.
            items = {key: refill(own.get(key), item, originals, _below(path, key)) for key, item in saved.items()}
        own.clear()
        for key, item in items.items():  # A Counter's `update` would add.
            own[key] = item
    elif isinstance(own, list) and isinstance(saved, list):
        olds = dict(enumerate(own))
        own[:] = [refill(olds.get(at), item, originals, _below(path, at)) for at, item in enumerate(saved)]
    elif isinstance(own, set) and isinstance(saved, set):
        own &= saved
        own |= saved
    elif isinstance(own, deque) and isinstance(saved, deque):
        own.clear()
        own += saved
    elif isinstance(own, np.ndarray) and isinstance(saved, np.ndarray) and own.shape == saved.shape:
        own[...] = saved
    elif type(own) is type(saved) in GENERATORS:
        set_generator_state(own, generator_state(saved))
    elif _fits(own, saved):
        own.detach().copy_(saved.detach())
    else:
        return saved
    return own


def free_replaced(entries: dict[Any, Any], originals: Collection[str]) -> None:
    """Drop what `refill` would not use again."""
    for key in [key for key in entries if _below("", key) not in originals]:
        del entries[key]


def overwrite(own: dict[str, Any], saved: dict[str, Any], keys: Collection[str]) -> None:
    """Write these of `saved`'s tensors into the memory of `own`'s, wherever they fit."""
    for key in keys:
        if _fits(own.get(key), saved[key]):
            own[key].detach().copy_(saved[key].detach())


def free_state(optimizer: Optimizer) -> None:
    """Make room for a state that is about to be loaded."""
    if bnb.is_optimizer(optimizer):
        bnb.free_state(optimizer)
    else:
        optimizer.state.clear()


def keeps_tensors(optimizer: Optimizer) -> bool:
    """Whether a load is known to keep the tensors that it is given, if they are on their parameters' devices."""
    is_torchs = getattr(optimizer.load_state_dict, "__func__", None) is Optimizer.load_state_dict
    has_hooks = any(getattr(optimizer, f"_optimizer_load_state_dict_{when}_hooks", None) for when in ("pre", "post"))
    return bnb.is_optimizer(optimizer) or (is_torchs and not has_hooks)


def to_devices(state: Any, on_device: list[bool], device: torch.device) -> Any:
    """A checkpoint is read into host memory. Modules and optimizers move its tensors; for the rest, this does."""
    flags = iter(on_device)
    return map_tensors(lambda tensor: tensor.to(device) if next(flags) else tensor, state) if any(on_device) else state


def load_optimizer(optimizer: Optimizer, state: dict[str, Any]) -> None:
    """`load_state_dict` replaces the optimizer's containers, and casts its state to the parameters' types."""
    own_list = optimizer.param_groups
    own_state = optimizer.state
    saved_groups = state.get("param_groups", ())
    own_groups = list(own_list)
    on_host = {"param_groups": map_tensors(Tensor.cpu, saved_groups)} if saved_groups else {}
    given = state | on_host if on_host else state
    if bnb.is_optimizer(optimizer):
        bnb.load_optimizer(optimizer, given)
    else:
        optimizer.load_state_dict(given)

    taken: set[Tensor] = set()
    for number, (own, saved) in enumerate(zip(own_groups, saved_groups, strict=False)):
        loaded = dict(optimizer.param_groups[number])
        for key, value in saved.items():
            if isinstance(value, Tensor):
                loaded[key] = _as_setting(own.get(key), value, taken)
        optimizer.param_groups[number] = refill(own, loaded)
        for parameter, key in zip(own["params"], saved["params"], strict=True):
            if key in state.get("state", ()) and parameter in optimizer.state:
                entries = optimizer.state[parameter]
                entries.update(_uncast(entries, state["state"][key]))
    # One that loads in its own way may have handed the new containers to an optimizer that it wraps.
    if type(optimizer).load_state_dict is Optimizer.load_state_dict:
        own_list[:] = optimizer.param_groups
        optimizer.param_groups = own_list
        optimizer.state = refill(own_state, dict(optimizer.state))


def _as_setting(own: Any, saved: Tensor, taken: set[Tensor]) -> Tensor:
    """A learning rate that is a tensor goes into the script's own, unless groups share that and have come apart."""
    if not isinstance(own, Tensor):
        return saved.clone()
    if _fits(own, saved) and (own not in taken or own.equal(saved.to(own.device))):
        taken.add(own)
        own.detach().copy_(saved)
        return own
    return saved.to(own.device, copy=True)


def _uncast(loaded: Any, saved: Any) -> Any:
    """`loaded`, with the types of `saved`. torch rounds a float32 master copy, and garbles a string."""
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        return loaded if loaded.dtype == saved.dtype else saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        mended = type(saved)()
        for key, item in loaded.items():
            mended[key] = _uncast(item, saved.get(key))
        return mended
    if type(saved) in (list, tuple) and type(loaded) is type(saved) and len(loaded) == len(saved):
        return type(saved)(map(_uncast, loaded, saved))
    return saved if isinstance(saved, str) else loaded


def _fits(own: Any, saved: Any) -> bool:
    if not (isinstance(own, Tensor) and isinstance(saved, Tensor) and is_plain(own) and is_plain(saved)):
        return False
    is_writable = 0 not in own.stride() and not own.is_inference()
    return is_writable and (own.shape, own.dtype) == (saved.shape, saved.dtype)


def _below(path: str, key: Any) -> str:
    return f"{path}[{as_python(key)!r}]"
