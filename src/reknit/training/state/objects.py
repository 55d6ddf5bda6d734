"""Finds the objects that can be reached from some roots, and reads their attributes. This runs none of their code."""

import argparse
import dataclasses
import functools
import itertools
import re
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader, Dataset

from reknit.system import sources

Owners = dict[str, Any]
"""Objects that have attributes, each by a path that is the same in every process. Checkpoints store these paths."""
Key = tuple[str, str]
"""The path of an owner, and the name of its attribute."""

_COLLECTIONS = frozenset([list, tuple, set, deque, dict, defaultdict, OrderedDict])
_LEAVES = frozenset([int, float, bool, str, type(None), np.int32, np.int64])
_SEARCHED_ITEMS = 32
_OF_MODULES = frozenset([*vars(nn.Module()), "_kernels_mode", "model_card_data", "_model_config"])
"""torch's bookkeeping, and that of Hugging Face: a mode that `train` sets, a model card's timings, and a saved copy."""
_OF_OPTIMIZERS = frozenset(["state", "param_groups", "defaults", "step"])
_CONFIGURATION = re.compile(r"(config|configuration|cfg|namespace|args|arguments|options|params|settings)$", re.I)
_NO_HELPERS = (nn.Module, Optimizer, LRScheduler, GradScaler, Dataset, DataLoader, type)


def walk(
    roots: Mapping[str, Any], follows: Callable[[Any], bool], width: int | None = None
) -> Iterator[tuple[str, Any]]:
    """The roots, and all that `follows` accepts among their attributes and their first `width` items, and so on.

    Each comes once, with its shortest path, and the nearest come first.
    """
    queue = list(roots.items())
    seen = set()
    for path, value in queue:
        if id(value) in seen:
            continue
        seen.add(id(value))
        yield path, value
        if not _is_collection(value):
            queue += [(f"{path}.{name}", each) for name, each in attributes_of(value) if follows(each)]
        elif not _LEAVES.issuperset(map(type, _items(value, width))):
            queue += [(f"{path}[{at}]", each) for at, each in enumerate(_items(value, width)) if follows(each)]


def find_owners(roots: Mapping[str, Any], is_owner: Callable[[Any], bool], limit: int) -> Owners:
    """The nearest `limit` of those that lie beyond the roots, as attributes or in lists and dicts."""

    def follows(value: Any, depth: int = 2) -> bool:
        if not _is_collection(value):
            return is_owner(value)
        return depth > 0 and any(follows(each, depth - 1) for each in _items(value, _SEARCHED_ITEMS))

    found = ((path, each) for path, each in walk(roots, follows, limit) if path not in roots)
    return dict(itertools.islice(((path, each) for path, each in found if not _is_collection(each)), limit))


def read_attributes(owners: Owners) -> dict[Key, Any]:
    return {(path, name): value for path, owner in owners.items() for name, value in attributes_of(owner)}


def attributes_of(owner: Any) -> Iterator[tuple[str, Any]]:
    """Without torch's own bookkeeping, and with a module's buffers that are not persistent."""
    attributes = vars(owner) if has_attributes(type(owner)) else {}
    builtin = _OF_OPTIMIZERS if isinstance(owner, Optimizer) else frozenset()
    if isinstance(owner, nn.Module):
        attributes = attributes | {key: owner._buffers.get(key) for key in owner._non_persistent_buffers_set}
        builtin = _OF_MODULES
    private = ("_",) if type(owner).__module__.startswith("torch.") else ("_optimizer_", "_opt_called")
    for name, value in list(attributes.items()):
        is_own = name not in builtin and type(name) is str and not name.startswith(private)
        if is_own and (type(value) in _LEAVES or _is_state(owner, name, value)):
            yield name, value


def contents_of(value: Any) -> Iterable[Any]:
    """A collection's items, or else all of an object's attributes."""
    if _is_collection(value):
        return _items(value, None)
    return vars(value).values() if has_attributes(type(value)) else ()


def home_of(owner: Any, name: str) -> dict[str, Any]:
    """The dict in which an attribute is kept."""
    return owner._buffers if isinstance(owner, nn.Module) and name in owner._buffers else vars(owner)


def has_attributes(kind: type) -> bool:
    return kind.__dictoffset__ != 0 and not issubclass(kind, type)


def is_configuration(value: Any) -> bool:
    kind = type(value)
    is_record = dataclasses.is_dataclass(kind) or bool(_CONFIGURATION.search(kind.__name__))
    return is_record and has_attributes(kind) and not issubclass(kind, nn.Module | dict)


def is_helper(value: Any) -> bool:
    """Whether this is an object that a script keeps state in, such as an average or a curriculum.

    That is one of the project's own classes, or one that has a `load_state_dict`. Other objects of a library, such as a
    logger or a connection, have attributes that belong to their own process.
    """
    kind: Any = type(value)
    return _is_helper_class(kind)


def is_own_class(kind: type) -> bool:
    attributes = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    return sources.is_own_module({"__name__": kind.__module__, "__file__": attributes.get("__file__")})


@functools.lru_cache(maxsize=1024)
def _is_helper_class(kind: type) -> bool:
    if not has_attributes(kind) or issubclass(kind, _NO_HELPERS) or hasattr(kind, "__getitem__"):
        return False
    bases = [each for each in kind.__mro__[:-1] if each.__module__ not in ("abc", "typing")]
    is_own = all(map(is_own_class, bases))
    return is_own or hasattr(kind, "load_state_dict") or kind in (SimpleNamespace, argparse.Namespace)


def _is_state(owner: Any, name: str, value: Any) -> bool:
    if type(value) is MethodType:  # Code that has patched a method for a while often leaves the original here.
        return not (value.__self__ is owner and value.__func__ is getattr(type(owner), name, None))
    try:
        return value.__class__ is type(value)  # A proxy stands for what somebody else owns.
    except Exception:
        return False


def _is_collection(value: Any) -> bool:
    return type(value) in _COLLECTIONS or (issubclass(type(value), tuple) and hasattr(type(value), "_fields"))


def _items(collection: Any, width: int | None) -> Iterable[Any]:
    return itertools.islice(collection.values() if isinstance(collection, dict) else collection, width)
