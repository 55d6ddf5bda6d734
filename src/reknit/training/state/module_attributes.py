"""Decides which attributes of the tracked modules and optimizers, and of their configurations, are to be carried.

Some changes cannot travel: a new hook, or an attribute that refers to a parameter. A module that makes one in its first
forward pass notes that in a flag, as Hugging Face's models do. The flag must then stay behind too, so that the joiner's
module sets itself up in its turn.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from reknit.training.state.carrier import Attributes, Key, Owners, is_configuration, read_attributes
from reknit.training.state.snapshots import MANY, SCALARS, Glance, find_changed
from reknit.training.state.structure import pruned_keys
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import is_plain, tensors_in
from reknit.training.warn import WarnOnce, some_of

_glance = Glance(MANY, reads_tensors=True)


class Snapshot(NamedTuple):
    glances: dict[Key, object]
    hooks: dict[str, int]
    """How many each module and its parameters have."""
    aliases: set[Key]
    """The attributes that refer to a parameter."""


class ModuleAttributes:
    def __init__(self, tracked: TrackedObjects, warn: WarnOnce) -> None:
        self._tracked, self._warn = tracked, warn
        self._attributes, self._at_start = Attributes(self._read(), warn), self.snapshot()
        self.written_by_inner_loop: set[Key] = set()

    def snapshot(self) -> Snapshot:
        values, index = self._read(), self._tracked.index()
        memory = set(map(_memory, index.parameters))
        aliases = {key for key, value in values.items() if _refers_to(memory, value)}
        rest = {key: value for key, value in values.items() if key not in aliases}
        return Snapshot(_glance(rest), {name: _count_hooks(each) for name, each in index.modules}, aliases)

    def note_inner_loop(self, before: Snapshot, now: Snapshot) -> set[Key]:
        """Return what an inner loop has written. What it has set up counts from now on as there from the start."""
        written, set_up = self._changed(before, now).keys() - self._pruned(), _find_set_up(before, now)
        self.written_by_inner_loop |= written
        self._at_start.glances.update({key: now.glances[key] for key in written if _contains_any(key[0], set_up)})
        self._at_start.hooks.update({name: now.hooks[name] for name in set_up & now.hooks.keys()})
        self._at_start.aliases.update(now.aliases - before.aliases)
        return written

    def warn_of_hooks(self) -> None:
        """A hook may be put in for a moment only, so call this between steps."""
        at_start, modules = self._at_start.hooks, self._tracked.index().modules
        if names := [name for name, each in modules if at_start.get(name) not in (None, _count_hooks(each))]:
            self._warn(
                f"{some_of(names)} was given a hook in the loop, or lost one. A joiner or a resume has the hooks that "
                "were there when the loop began. If this one affects training, register it before the loop, and "
                "switch it on with an attribute such as `module.enabled = True`",
                topic="hooks",
            )

    def settings(self) -> dict[str, Any]:
        """The numbers and strings that members should agree on. One that is as it was at the start counts as None."""
        values = self._read()
        caches = {owner for (owner, _), value in values.items() if isinstance(value, Tensor)}
        scalars = {
            key: value
            for key, value in values.items()
            if isinstance(value, SCALARS) and key[0] not in caches and key not in self.written_by_inner_loop
        }
        changed = set(find_changed(self._at_start.glances, _glance(scalars)))
        return {".".join(key): value if key in changed else None for key, value in scalars.items()}

    def capture(self) -> dict[str, Any]:
        now = self.snapshot()
        changed, set_up = self._changed(self._at_start, now), _find_set_up(self._at_start, now)
        flags = [key for key, value in changed.items() if isinstance(value, bool) and _contains_any(key[0], set_up)]
        return self._attributes.capture(self._owners(), {key: changed[key] for key in changed if key not in flags})

    def restore(self, captured: dict[str, Any], device: torch.device) -> None:
        scalars = {key: value for key, value in self._read().items() if isinstance(value, SCALARS)}
        revert = find_changed(self._at_start.glances, _glance(scalars))
        self._attributes.restore(self._owners(), captured, device, revert)

    def _changed(self, before: Snapshot, now: Snapshot) -> dict[Key, Any]:
        values, pruned, keys = self._read(), self._pruned(), find_changed(before.glances, now.glances)
        # A tensor that is part of a graph lasts for one micro-batch. But the next pruning starts from the last one.
        return {key: values[key] for key in keys if key in pruned or not _has_graph(values[key])}

    def _pruned(self) -> set[Key]:
        return {(name, key) for name, module in self._tracked.index().modules for key in pruned_keys(module)}

    def _read(self) -> dict[Key, Any]:
        tracked = set(map(id, self._tracked.objects.values()))
        return {key: each for key, each in read_attributes(self._owners()).items() if id(each) not in tracked}

    def _owners(self) -> Owners:
        owners: Owners = dict(self._tracked.index().modules) | self._tracked.of_type(Optimizer)
        configurations = {
            id(value): (f"{name}.{key}", value)
            for (name, key), value in reversed(read_attributes(owners).items())  # A shared one gets its first name.
            if not isinstance(value, SCALARS) and is_configuration(value)
        }
        return owners | dict(configurations.values())


def _find_set_up(before: Snapshot, now: Snapshot) -> set[str]:
    hooked = {name for name, count in now.hooks.items() if before.hooks.get(name, count) != count}
    return hooked | {owner for owner, _ in now.aliases - before.aliases}


def _contains_any(owner: str, names: set[str]) -> bool:
    return any(name == owner or name.startswith(f"{owner}.") for name in names)


def _count_hooks(module: nn.Module) -> int:
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    of_parameters = (each._backward_hooks or () for _, each in module._parameters.items() if each is not None)
    # Hugging Face's models add another of these whenever checkpointing is switched on, which TRL does in every step.
    idle = sum(getattr(each, "__name__", "") == "make_inputs_require_grads" for each in module._forward_hooks.values())
    return sum(map(len, own)) + sum(map(len, of_parameters)) - len(pruned_keys(module)) - idle


def _memory(tensor: Tensor) -> int:
    has_storage = type(tensor) in (Tensor, nn.Parameter) and is_plain(tensor) and tensor.numel()
    return tensor.untyped_storage().data_ptr() if has_storage else id(tensor)


def _refers_to(memory: set[int], value: Any) -> bool:
    """A list or a dict is judged by its first item."""
    if isinstance(value, list | tuple | dict):
        value = next(iter(value.values() if isinstance(value, dict) else value), None)
    return isinstance(value, Tensor) and _memory(value) in memory


def _has_graph(value: Any) -> bool:
    tensors = tensors_in(value) if isinstance(value, Tensor | list | tuple | dict) else ()
    return any(tensor.grad_fn is not None or isinstance(tensor, nn.Parameter) for tensor in tensors)
