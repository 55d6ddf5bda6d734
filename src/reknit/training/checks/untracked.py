"""Finds training state that the script has not given to `job.track`, which a joiner or a resume would lack.

Nothing leads from the tracked objects to a forgotten one, so the garbage collector is asked for them.
"""

import gc
import itertools
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reknit.training.checks import is_review_step
from reknit.training.state.checksums import checksums
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import identity, is_plain, tensors_in
from reknit.training.warn import WarnOnce

_SEARCH_STEPS = (16, 256, 4096)
_SAMPLED_PARAMETERS = 8

_found: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def search() -> None:
    """Note every module, optimizer and scheduler. Call it before `gc.freeze` too, which hides all that exists."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module | Optimizer | LRScheduler)}
    _found.update((id(each), each) for each in itertools.compress(objects, map(kinds.__contains__, map(type, objects))))


class UntrackedState:
    def __init__(self, tracked: TrackedObjects, warn: WarnOnce) -> None:
        self._tracked, self._warn = tracked, warn
        search()
        self._weights: dict[tuple[int, int], int] = {}
        """Checksums, by the ids of the module and its parameter."""
        self._is_first_step = True

    def leave_step(self, number: int) -> None:
        if number in _SEARCH_STEPS:
            search()
        if self._is_first_step or is_review_step(number):
            self._is_first_step = False
            self._review_schedulers()
            self._review_wrapped_optimizers()
            self._review_modules()

    def _review_schedulers(self) -> None:
        covered = set(map(id, _reachable(list(self._tracked.objects.values()))))
        for name, optimizer in self._tracked.of_type(Optimizer).items():
            for each in list(_found.values()):
                is_its = isinstance(each, LRScheduler) and getattr(each, "optimizer", None) is optimizer
                if is_its and id(each) not in covered:
                    self._warn(
                        f"{name} has a learning-rate scheduler that is not tracked, which a joiner or a resume would "
                        "start over. Pass it to job.track(scheduler=scheduler)"
                    )

    def _review_wrapped_optimizers(self) -> None:
        tracked = self._tracked.of_type(Optimizer).values()
        for name, wrapper in self._tracked.objects.items():
            for key, inner in getattr(wrapper, "__dict__", {}).items():
                if isinstance(inner, Optimizer) and inner not in tracked:
                    states = (tensors_in(state) for state in inner.state.values())
                    if not self._is_in_state(next(filter(None, states), [])):
                        self._warn(
                            f"{name}.state_dict() leaves out the state of {name}.{key}, so a joiner or a resume would "
                            f"lose it. Track that as well, as in job.track(inner={name}.{key})"
                        )

    def _review_modules(self) -> None:
        watched = {(id(module), id(each)): (module, each) for module, each in self._untracked_parameters()}
        before, self._weights = self._weights, checksums({key: each for key, (_, each) in watched.items()})
        for key, (module, parameter) in watched.items():
            if before.get(key, self._weights[key]) != self._weights[key]:
                if not self._is_in_state([parameter]):
                    self._warn(
                        f"the weights of a {type(module).__name__} that is not tracked change in the loop, as an EMA "
                        "copy's do. A joiner or a resume would have its initial ones, also in job.evaluate. "
                        "Pass it to job.track(...)",
                        topic="untracked module",
                    )
                return

    def _untracked_parameters(self) -> Iterator[tuple[nn.Module, Tensor]]:
        """A few of each outermost module's."""
        index = self._tracked.index()
        own, tracked = (
            set(map(identity, filter(_is_readable, index.parameters))),
            {id(each) for _, each in index.modules},
        )
        modules = [each for key, each in list(_found.items()) if isinstance(each, nn.Module) and key not in tracked]
        modules = [each for each in modules if "_modules" in vars(each)]  # An `__init__` may have failed.
        inner = {id(child) for module in modules for child in module.children()}
        for module in (each for each in modules if id(each) not in inner):
            parameters = [each for each in module.parameters() if _is_readable(each) and identity(each) not in own]
            yield from ((module, each) for each in parameters[:: len(parameters) // _SAMPLED_PARAMETERS + 1])

    def _is_in_state(self, tensors: list[Tensor]) -> bool:
        """Whether the script's own tracked objects hold these, or copies of them."""
        objects = [each for each in self._tracked.objects.values() if not isinstance(each, nn.Module)]
        held = tensors_in([each if isinstance(each, dict) else each.state_dict() for each in objects])
        if set(map(identity, tensors)) <= set(map(identity, held)):
            return True
        return set(checksums(dict(enumerate(tensors))).values()) <= set(checksums(dict(enumerate(held))).values())


def _is_readable(parameter: Tensor) -> bool:
    return type(parameter) is nn.Parameter and is_plain(parameter)


def _reachable(values: list[Any], depth: int = 4) -> Iterator[Any]:
    """Through attributes and lists, which is how a wrapper or a `SequentialLR` holds its schedulers."""
    for value in values:
        yield value
        if depth and not isinstance(value, Tensor):
            parts = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
            yield from _reachable(list(parts), depth - 1)
