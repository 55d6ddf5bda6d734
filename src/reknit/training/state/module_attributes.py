"""Decides which attributes of the tracked modules and optimizers, and of their configurations, are to be carried.

Some changes cannot travel: a new hook, or an attribute that refers to a parameter. A module that makes one in its first
forward pass notes that in a flag, as Hugging Face's models do. The flag must then stay behind too, so that the joiner's
module sets itself up in its turn.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reknit.training.process import frames
from reknit.training.rng import GENERATORS
from reknit.training.state.carrier import MAX_HELPERS, Carrier, Values
from reknit.training.state.objects import (
    Key,
    Owners,
    contents_of,
    find_owners,
    is_configuration,
    is_helper,
    read_attributes,
    walk,
)
from reknit.training.state.snapshots import SCALARS, find_changed
from reknit.training.state.structure import pruned_keys
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import is_plain
from reknit.training.warn import WarnOnce


class Snapshot(NamedTuple):
    attributes: dict[Key, object]
    hooks: dict[str, int]
    """How many hooks each module and its parameters have."""
    aliases: set[Key]
    """The attributes that refer to a parameter."""


class ModuleAttributes(Carrier):
    def __init__(self, tracked: TrackedObjects, device: torch.device, warn: WarnOnce) -> None:
        self._tracked = tracked
        super().__init__(device, warn)
        self._first = Snapshot(self._at_start, *self._read_set_up(self.read()))
        self.written_by_inner_loop: set[Key] = set()

    def owners(self) -> Owners:
        owners: Owners = dict(self._tracked.index().modules) | self._tracked.of_type(Optimizer)
        configurations = {
            id(value): (f"{path}.{name}", value)
            for (path, name), value in reversed(read_attributes(owners).items())  # A shared one gets its first name.
            if not isinstance(value, SCALARS) and is_configuration(value)
        }
        owners |= configurations.values()
        tracked = set(map(id, self._tracked.objects.values()))
        return owners | find_owners(owners, lambda each: is_helper(each) and id(each) not in tracked, MAX_HELPERS)

    def read(self) -> Values:
        tracked = set(map(id, self._tracked.objects.values()))
        return {key: each for key, each in super().read().items() if id(each) not in tracked}

    def changed(self) -> Values:
        values = self.read()
        changed = self._changed(values, self._first, now := self._snapshot_of(values))
        set_up = _find_set_up(self._first, now)
        return {
            key: each for key, each in changed.items() if not (type(each) is bool and _contains_any(key[0], set_up))
        }

    def is_strict(self, owner: Any) -> bool:
        return super().is_strict(owner) or is_configuration(owner)

    def take_snapshot(self) -> Snapshot:
        return self._snapshot_of(self.read())

    def note_inner_loop(self, before: Snapshot, now: Snapshot) -> set[Key]:
        """Return what an inner loop has written. What it has set up counts from now on as there from the start."""
        written = self._changed(self.read(), before, now).keys() - self._pruned()
        set_up = _find_set_up(before, now)
        self._at_start.update({key: now.attributes[key] for key in written if _contains_any(key[0], set_up)})
        self._first.hooks.update({name: now.hooks[name] for name in set_up & now.hooks.keys()})
        self._first.aliases.update(now.aliases - before.aliases)
        self.written_by_inner_loop |= written
        owners = self.owners()
        values = self.read()
        return {key for key in written if self.is_strict(owners[key[0]]) and type(values[key]) not in GENERATORS}

    def is_scratch(self, key: Key) -> bool:
        return key in self.written_by_inner_loop or "cache" in key[1].lower()

    def matters(self, value: Any) -> bool:
        """A script may also hang a figure or a logger's table on its model. The proofs show whether those matter."""
        return any(map(callable, contents_of(value) if type(value) in (list, tuple, dict) else [value]))

    def find_stranded(self) -> str | None:
        """This reads no tensor, which would be a wait for the GPU."""
        values = {key: each for key, each in self.read().items() if self.matters(each)}
        changed = find_changed(self._at_start, self.snapshot(values))
        return next(
            iter(self._encode({key: values[key] for key in changed if not _has_graph(values[key])}).stranded), None
        )

    def find_new_hook(self) -> str | None:
        """Describes a change of the hooks. A hook may be put in for a moment only, so call this between steps."""
        for name, module in self._tracked.index().modules:
            if (count := _count_hooks(module)) != (first := self._first.hooks.get(name, count)):
                added = count > first
                where = frames.where_defined(max(_hooks_of(module), key=lambda each: each[0])[1]) if added else ""
                return f"{name} {'was given' if added else 'has lost'} a hook{where}"
        return None

    @contextmanager
    def ignoring_hooks(self) -> Iterator[None]:
        """For code that any worker runs when it needs its hooks, as a new lead does for a logger."""
        modules = self._tracked.index().modules
        before = {name: _count_hooks(each) for name, each in modules}
        yield
        for name, module in (each for each in modules if each[0] in self._first.hooks):
            self._first.hooks[name] += _count_hooks(module) - before[name]

    def settings(self) -> dict[str, Any]:
        values = read_attributes({path: each for path, each in self.owners().items() if self.is_strict(each)})
        caches = {path for (path, _), value in values.items() if isinstance(value, Tensor)}
        scalars = {
            key: value
            for key, value in values.items()
            if isinstance(value, SCALARS) and key[0] not in caches and key not in self.written_by_inner_loop
        }
        changed = set(find_changed(self._at_start, self.snapshot(scalars)))
        return {".".join(key): value if key in changed else None for key, value in scalars.items()}

    def _snapshot_of(self, values: Values) -> Snapshot:
        hooks, aliases = self._read_set_up(values)
        return Snapshot(
            self.snapshot({key: each for key, each in values.items() if key not in aliases}), hooks, aliases
        )

    def _read_set_up(self, values: Values) -> tuple[dict[str, int], set[Key]]:
        index = self._tracked.index()
        memory = set(map(_memory, index.parameters))
        aliases = {key for key, value in values.items() if _refers_to(memory, value)}
        return {name: _count_hooks(each) for name, each in index.modules}, aliases

    def _changed(self, values: Values, before: Snapshot, now: Snapshot) -> Values:
        pruned = self._pruned()
        keys = [key for key in find_changed(before.attributes, now.attributes) if key in values]
        # A tensor that is part of a graph lasts for one micro-batch. But the next pruning starts from the last one.
        return {key: values[key] for key in keys if key in pruned or not _has_graph(values[key])}

    def _pruned(self) -> set[Key]:
        return {(name, key) for name, module in self._tracked.index().modules for key in pruned_keys(module)}


def _find_set_up(before: Snapshot, now: Snapshot) -> set[str]:
    hooked = {name for name, count in now.hooks.items() if before.hooks.get(name, count) != count}
    return hooked | {owner for owner, _ in now.aliases - before.aliases}


def _contains_any(owner: str, names: set[str]) -> bool:
    return any(name == owner or name.startswith(f"{owner}.") for name in names)


def _hooks_of(module: nn.Module) -> list[tuple[int, Any]]:
    """Each with the id of its handle."""
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    of_parameters = (each._backward_hooks or {} for _, each in module._parameters.items() if each is not None)
    # Hugging Face's models add another of these whenever checkpointing is switched on, which TRL does in every step.
    hooks = (each for registry in (*own, *of_parameters) for each in registry.items())
    return [each for each in hooks if getattr(each[1], "__name__", "") != "make_inputs_require_grads"]


def _count_hooks(module: nn.Module) -> int:
    return len(_hooks_of(module)) - len(pruned_keys(module))


def _memory(tensor: Tensor) -> int:
    has_storage = type(tensor) in (Tensor, nn.Parameter) and is_plain(tensor) and tensor.numel()
    return tensor.untyped_storage().data_ptr() if has_storage else id(tensor)


def _refers_to(memory: set[int], value: Any) -> bool:
    """A list or a dict is judged by its first item."""
    if issubclass(type(value), list | tuple | dict):
        value = next(iter(contents_of(value)), None)
    return issubclass(type(value), Tensor) and _memory(value) in memory


def _has_graph(value: Any) -> bool:
    found = (each for _, each in walk({"": value}, lambda each: issubclass(type(each), Tensor | list | tuple | dict)))
    return any(isinstance(each, nn.Parameter) or (isinstance(each, Tensor) and each.grad_fn) for each in found)
