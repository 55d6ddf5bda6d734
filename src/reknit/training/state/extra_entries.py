"""Entries of a module's state that are neither parameters nor buffers, such as the scales of a quantized weight.

A module that adds such entries to its `state_dict` often cannot load them. But they belong with its weights, so after a
load either all of that module's entries have the given values, or the load fails.
"""

import copy
from collections.abc import Collection
from typing import Any

from torch import Tensor, nn

from reknit.errors import UsageError
from reknit.training.state import loading
from reknit.training.state.checksums import checksums
from reknit.training.state.module_index import plain
from reknit.training.tensors import identity, is_plain
from reknit.training.warn import some_of

_REMEDY = (
    "Every worker and every resume must build that layer alike. For a quantized model, load the same base weights "
    "with the same quantization settings"
)


def find_layers(root: nn.Module, state: dict[str, Any]) -> list[dict[str, bool]]:
    """For each module that has extra entries in `root`'s own `state`: all its keys, and whether each is extra."""
    registered = dict(root.named_parameters(remove_duplicate=False)) | dict(root.named_buffers(remove_duplicate=False))
    names = set(map(plain, registered))
    unknown = [key for key in state if plain(key) not in names and not key.endswith("_extra_state")]
    if not unknown:
        return []
    memory = {identity(each) for each in registered.values() if _is_dense(each)}  # A hook may only have renamed a key.
    extras = {key for key in unknown if not (_is_dense(state[key]) and identity(state[key]) in memory)}
    modules = {plain(name) for name, _ in root.named_modules(remove_duplicate=False)}
    layers: dict[str, dict[str, bool]] = {}
    for key in state:
        owner = plain(key).rpartition(".")[0]
        while owner not in modules:
            owner = owner.rpartition(".")[0]
        layers.setdefault(owner, {})[key] = key in extras
    return [layer for layer in layers.values() if any(layer.values())]


def load_module(module: nn.Module, state: dict[str, Any], name: str) -> None:
    """As a strict `load_state_dict`, but the module need not take its extra entries back. `name` is for messages."""
    own = module.state_dict()
    entries = {key: is_extra for layer in find_layers(module, own) for key, is_extra in layer.items()}
    due = [key for key in entries if isinstance(state.get(key), Tensor)]
    try:
        module.load_state_dict(copy.copy(state))
    except RuntimeError:
        if not entries:
            raise
        if odd := sorted(own.keys() ^ state.keys()):
            raise UsageError(
                f"{_named(name, odd)} is in only one of this worker's state and the job's. {_REMEDY}"
            ) from None
        module.load_state_dict(_without(state, [key for key in entries if entries[key]]), strict=False)
        # The first error may have been about any key, so none is taken on trust.
        due = [key for key in state if isinstance(state[key], Tensor) or entries.get(key)]
    if unequal := _find_unequal(module, state, due):
        loading.overwrite(module.state_dict(), state, unequal)
        if unequal := _find_unequal(module, state, due):
            raise UsageError(
                f"{_named(name, unequal)} has another value here than in the job's state, and its module cannot load "
                f"it. {_REMEDY}"
            )


def _find_unequal(module: nn.Module, state: dict[str, Any], keys: list[str]) -> list[str]:
    """Most of a joiner's tensors arrive in the module's own memory, and those need not be read."""
    own = module.state_dict() if keys else {}
    keys = [key for key in keys if not _is_same(own.get(key), state[key])]
    found, wanted = (checksums({key: each.get(key) for key in keys}) for each in (own, state))
    return [key for key in keys if found[key] != wanted[key]]


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (_is_dense(one) and _is_dense(other) and identity(one) == identity(other))


def _is_dense(value: Any) -> bool:
    return type(value) in (Tensor, nn.Parameter) and is_plain(value)


def _without(state: dict[str, Any], keys: Collection[str]) -> dict[str, Any]:
    rest = copy.copy(state)  # The copy keeps the `_metadata`.
    for key in keys:
        del rest[key]
    return rest


def _named(name: str, keys: list[str]) -> str:
    return some_of([f"{name}.{plain(key)}" for key in keys])
