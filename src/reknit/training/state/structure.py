"""What the tracked modules are made of, when a script changes that in the loop.

A joiner or a resume builds the modules as they were at the start, so their state would not fit. The changes that can
be repeated from a description travel with the state: pruning, and parameters or buffers that are added, removed, tied
or resized. A new kind of module needs the script's own code, so that change is refused.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.optim import Optimizer

from reknit.errors import UsageError
from reknit.training.state.module_index import ModuleIndex
from reknit.training.state.serialize import DTYPES
from reknit.training.state.tracked import TrackedObjects
from reknit.training.warn import WarnOnce
from reknit.wording import Message

_Spec = tuple[tuple[int, ...], str]
"""A tensor's shape and dtype."""


class _Outline(NamedTuple):
    """One module, without its children. Checkpoints store these field names."""

    kind: str
    hooks: int
    parameters: list[tuple[str, str, _Spec]]
    """Each one's key, and its first name in the job, which is another's if the two are tied."""
    buffers: dict[str, _Spec]
    pruned: list[str]

    @property
    def has_tensors(self) -> bool:
        return bool(self.parameters or self.buffers)


class Structure:
    def __init__(self, tracked: TrackedObjects, warn: WarnOnce, *, is_saved: bool) -> None:
        """Make it when the loop starts. Without `is_saved`, nothing will ever load this job's state."""
        self._tracked = tracked
        self._warn = warn
        self._is_saved = is_saved
        self._is_repeatable = True
        self._initial = _outlines(tracked.index())
        self._signature: object = None
        self._present: dict[str, Any] = {"modules": {}, "groups": tracked.parameter_groups()}
        """As of the last review: the modules that differ from the initial ones, and the parameter groups."""
        self._before_step = self._present

    def enter_step(self) -> None:
        self.review()
        self._before_step = self._present

    def review(self) -> None:
        """Refuse what cannot travel. This is quick if nothing has changed."""
        index = self._tracked.index()
        groups = (group for each in self._tracked.of_type(Optimizer).values() for group in each.param_groups)
        signature = (
            index,
            [(each.shape, each.dtype) for each in index.parameters],
            [list(map(id, group["params"])) for group in groups],
        )
        if signature != self._signature:
            outlines = _outlines(index)
            try:
                self._require_repeatable(outlines)
                self._present = {"modules": self._changed(outlines), "groups": self._parameter_groups()}
            except UsageError as error:
                if self._is_saved:
                    raise
                self._is_repeatable = False
                error.reword(self._warn.wording)
                self._warn(f"this job could not be healed or resumed: {error}", topic="structure")
            self._signature = signature

    def capture(self) -> dict[str, Any]:
        outlines = _outlines(self._tracked.index())
        return {"modules": self._changed(outlines), "before_step": self._before_step}

    def restore(self, captured: dict[str, Any]) -> None:
        """Make room for the state that comes with `captured`. Tensors that it adds or resizes are left zero."""
        self._conform(captured.get("modules", {}))
        self._before_step = captured.get("before_step", self._before_step)

    def undo_step(self) -> None:
        """For state taken at an inner loop: the script will run the code above that loop, and change it, again."""
        self._conform(self._before_step["modules"])
        self._tracked.set_parameter_groups(self._before_step["groups"])

    def find_swapped_module(self) -> str | None:
        """Describes one. A module without tensors may be put in for a moment only, so call this between steps."""
        kinds = {name: type(module).__name__ for name, module in self._tracked.index().modules}
        first = {name: each.kind for name, each in self._initial.items()}
        swapped = (name for name in first | kinds if first.get(name) != kinds.get(name) and self._is_repeatable)
        return next((f"{name} was added, removed or replaced" for name in swapped), None)

    def _parameter_groups(self) -> dict[str, list[list[str]]]:
        try:
            return self._tracked.parameter_groups()
        except UsageError:
            raise UsageError(
                Message(
                    "new-parameter",
                    "an optimizer holds a parameter that is in no tracked module. If the loop has replaced a "
                    "parameter, put the new one in its place in the optimizer's param_groups, or write into the old "
                    "one with copy_()",
                    "If it is a new module's, build that before the loop and pass it to job.track(...)",
                )
            ) from None

    def _changed(self, outlines: dict[str, _Outline]) -> dict[str, dict[str, Any]]:
        return {name: each._asdict() for name, each in outlines.items() if each != self._initial.get(name)}

    def _require_repeatable(self, outlines: dict[str, _Outline]) -> None:
        for name in self._initial | outlines:
            before = self._initial.get(name)
            now = outlines.get(name)
            if not any(each and each.has_tensors for each in (before, now)):
                continue
            if before is None or now is None:
                change = "was added" if before is None else "was removed"
            elif before.kind != now.kind:
                change = f"went from {before.kind} to {now.kind}"
            elif before.hooks != now.hooks and _keys(before) - _keys(now) - set(now.pruned):
                change = "had a parameter replaced by a hook"  # As `torch.nn.utils.weight_norm` does.
            else:
                continue
            raise UsageError(
                f"{name} {change} in the loop, which a joiner or a resume could not repeat. Build the whole model "
                "before the loop, with its adapters and parametrizations, and turn parts on later with "
                "requires_grad_() or an attribute. Or end the job here, and start a new one from its weights"
            )

    def _conform(self, changed: dict[str, dict[str, Any]]) -> None:
        index = self._tracked.index()
        present = _outlines(index)
        wanted = self._initial | {name: _Outline(**each) for name, each in changed.items()}
        due = [(name, module) for name, module in index.modules if wanted.get(name, present[name]) != present[name]]
        for name, module in due:
            _set_pruning(module, wanted[name].pruned)
        by_name = {name: parameter for parameter, name in self._tracked.index().parameters.items()}
        device = next((parameter.device for parameter in by_name.values()), torch.device("cpu"))
        for name, module in due:
            _set_buffers(module, wanted[name], device)
            _set_parameters(module, wanted[name], by_name, device)


def pruned_keys(module: nn.Module) -> list[str]:
    hooks = module._forward_pre_hooks.values()
    return [hook._tensor_name for hook in hooks if isinstance(hook, prune.BasePruningMethod)]


def _outlines(index: ModuleIndex) -> dict[str, _Outline]:
    outlines = {}
    for name, module in index.modules:
        pruned = sorted(pruned_keys(module))
        parameters = module._parameters.items()
        outlines[name] = _Outline(
            type(module).__name__,
            len(module._forward_pre_hooks) + len(module._forward_hooks) - len(pruned),
            [(key, index.parameters[each], _spec(each)) for key, each in parameters if each is not None],
            {key: _spec(each) for key, each in _persistent_buffers(module).items()},
            pruned,
        )
    return outlines


def _persistent_buffers(module: nn.Module) -> dict[str, Tensor]:
    caches = module._non_persistent_buffers_set
    return {key: each for key, each in module._buffers.items() if each is not None and key not in caches}


def _spec(tensor: Tensor) -> _Spec:
    return tuple(tensor.shape), str(tensor.dtype)


def _keys(outline: _Outline) -> set[str]:
    return {key for key, _, _ in outline.parameters}


def _blank(spec: _Spec, like: Tensor | None, device: torch.device) -> Tensor:
    return torch.zeros(spec[0], dtype=DTYPES[spec[1]], device=device if like is None else like.device)


def _set_pruning(module: nn.Module, wanted: list[str]) -> None:
    present = set(pruned_keys(module))
    for key in present.difference(wanted):
        prune.remove(module, key)  # type: ignore[no-untyped-call]
    for key in sorted(set(wanted) - present):
        prune.identity(module, key)  # type: ignore[no-untyped-call]


def _set_buffers(module: nn.Module, wanted: _Outline, device: torch.device) -> None:
    present = _persistent_buffers(module)
    for key in present.keys() - wanted.buffers.keys():
        module._buffers[key] = None
    for key, spec in wanted.buffers.items():
        if key not in present or _spec(present[key]) != spec:
            vars(module).pop(key, None)
            module._buffers[key] = _blank(spec, present.get(key), device)


def _set_parameters(
    module: nn.Module, wanted: _Outline, by_name: dict[str, nn.Parameter], device: torch.device
) -> None:
    """`by_name` has every parameter under its first name. New ones are added, for the modules that tie to them."""
    registry = module._parameters
    order = [key for key, _, _ in wanted.parameters]
    for key in registry.keys() - set(order):
        registry[key] = None
    is_in_order = [key for key in registry if key in order] == order
    for key, first_name, spec in wanted.parameters:
        if first_name not in by_name:
            blank = _blank(spec, registry.get(key), device)
            by_name[first_name] = nn.Parameter(blank, requires_grad=blank.is_floating_point())
        elif _spec(own := by_name[first_name]) != spec:
            own.data, own.grad = _blank(spec, own, device), None  # The script may have another name for it.
        vars(module).pop(key, None)
        if not is_in_order:  # The buckets are laid out in this order.
            registry.pop(key, None)
        registry[key] = by_name[first_name]
