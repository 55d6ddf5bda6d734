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
from reknit.training.state import guards
from reknit.training.state.checksums import checksums
from reknit.training.state.objects import contents_of
from reknit.training.state.tracked import TrackedObjects
from reknit.training.step.observer import Observer
from reknit.training.tensors import identity, is_plain, tensors_in
from reknit.training.warn import WarnOnce
from reknit.wording import Message

_SAMPLED_TENSORS = 8
_SEARCHED_ITEMS = 64


class UntrackedState(Observer):
    def __init__(self, tracked: TrackedObjects, warn: WarnOnce) -> None:
        self._tracked = tracked
        self._warn = warn
        self._found: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        """Every module, optimizer and scheduler of the process, by its id."""
        self._search()
        self._weights: dict[tuple[int, int], int] = {}
        """Checksums, by the id of the module and the place of the tensor in it."""
        self._is_first_step = True

    @guards.bypassed()
    def leave_step(self, step: int) -> None:
        if step.bit_count() == 1 and step.bit_length() % 2:  # Steps 1, 4, 16 and so on, since a search takes 0.1 s.
            self._search()
        if self._is_first_step or is_review_step(step):
            self._is_first_step = False
            self._review_schedulers()
            self._review_wrapped_optimizers()
            self._review_modules()

    def _search(self) -> None:
        objects = gc.get_objects()
        kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, nn.Module | Optimizer | LRScheduler)}
        wanted = itertools.compress(objects, map(kinds.__contains__, map(type, objects)))
        self._found.update((id(each), each) for each in wanted)

    def _review_schedulers(self) -> None:
        covered = set(map(id, _reachable(list(self._tracked.objects.values()))))
        for name, optimizer in self._tracked.of_type(Optimizer).items():
            for each in list(self._found.values()):
                is_its = isinstance(each, LRScheduler) and getattr(each, "optimizer", None) is optimizer
                if is_its and id(each) not in covered:
                    self._warn(
                        Message(
                            "untracked-scheduler",
                            "{name} has a learning-rate scheduler that is not tracked, which a joiner or a resume "
                            "would start over",
                            "Pass it to job.track(scheduler=scheduler)",
                            name=name,
                        )
                    )

    def _review_wrapped_optimizers(self) -> None:
        tracked = self._tracked.of_type(Optimizer).values()
        for name, wrapper in self._tracked.objects.items():
            for key, inner in getattr(wrapper, "__dict__", {}).items():
                if not issubclass(type(inner), Optimizer):
                    continue
                if inner not in tracked and not self._is_in_state(_some_state(inner.state)):
                    self._warn(
                        Message(
                            "untracked-inner-optimizer",
                            "{name}.state_dict() leaves out the state of {name}.{key}, so a joiner or a resume "
                            "would lose it",
                            "Track that as well, as in job.track(inner={name}.{key})",
                            name=name,
                            key=key,
                        )
                    )
                if isinstance(own := vars(wrapper).get("state"), dict) and not self._is_in_state(_some_state(own)):
                    self._warn(
                        f"{name}.state_dict() leaves out {name}.state, so a joiner or a resume would lose it. "
                        "Add it to that class's state_dict() and load_state_dict()"
                    )

    def _review_modules(self) -> None:
        watched = {
            (id(module), at): (module, tensor)
            for module, tensors in self._untracked_modules()
            for at, tensor in enumerate(tensors[:: len(tensors) // _SAMPLED_TENSORS + 1])
        }
        before = self._weights
        self._weights = checksums({key: each for key, (_, each) in watched.items()})
        changed = {key[0]: watched[key] for key, now in self._weights.items() if before.get(key, now) != now}
        for module, tensor in changed.values():
            if not self._is_in_state([tensor]):
                self._warn(
                    Message(
                        "untracked-module",
                        "a module that is not tracked ({kind}) changes in the loop, as an EMA copy does. A joiner "
                        "or a resume would have it as it was at the start, also in an evaluation",
                        "Pass it to job.track(...)",
                        kind=type(module).__name__,
                    ),
                    topic="untracked module",
                )

    def _untracked_modules(self) -> Iterator[tuple[nn.Module, list[Tensor]]]:
        """The outermost modules, each with the weights and buffers that no tracked module shares."""
        index = self._tracked.index()
        own = set(map(identity, filter(_is_readable, [*index.parameters, *(getattr(*home) for home in index.buffers)])))
        tracked = {id(each) for _, each in index.modules}
        modules = [
            each for key, each in list(self._found.items()) if isinstance(each, nn.Module) and key not in tracked
        ]
        modules = [each for each in modules if "_modules" in vars(each)]  # An `__init__` may have failed.
        inner = {id(child) for module in modules for child in module.children()}
        for module in (each for each in modules if id(each) not in inner):
            caches = {
                id(part._buffers.get(key)) for part in module.modules() for key in part._non_persistent_buffers_set
            }
            tensors = [each for each in (*module.parameters(), *module.buffers()) if id(each) not in caches]
            yield module, [each for each in tensors if _is_readable(each) and identity(each) not in own]

    def _is_in_state(self, tensors: list[Tensor]) -> bool:
        """Whether the script's own tracked objects hold these, or copies of them."""
        held: list[Tensor] = []
        for each in self._tracked.objects.values():
            if not isinstance(each, nn.Module):  # A further `state_dict` may cost a wait for the GPU, so stop early.
                held += tensors_in(each if isinstance(each, dict) else each.state_dict())
            if set(map(identity, tensors)) <= set(map(identity, held)):
                return True
        return set(checksums(dict(enumerate(tensors))).values()) <= set(checksums(dict(enumerate(held))).values())


def _some_state(state: dict[Any, Any]) -> list[Tensor]:
    """The tensors that an optimizer keeps for one of its parameters."""
    return next(filter(None, map(tensors_in, state.values())), [])


def _is_readable(tensor: Tensor) -> bool:
    return type(tensor) in (nn.Parameter, Tensor) and is_plain(tensor)


def _reachable(values: list[Any], depth: int = 4) -> Iterator[Any]:
    """Through attributes, lists and dicts, which is how a wrapper or a `SequentialLR` holds its schedulers."""
    for value in values:
        yield value
        if depth and not issubclass(type(value), Tensor):
            yield from _reachable(list(itertools.islice(contents_of(value), _SEARCHED_ITEMS)), depth - 1)
