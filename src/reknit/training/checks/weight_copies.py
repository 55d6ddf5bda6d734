"""Finds an average of the weights, or a kept copy of the best ones, in the script's untracked variables.

No loss shows that such a copy is lost, and yet it is often the job's result. A copy that the script merely makes and
drops, as to log or to sample, is told apart by its values and by the code that reads it.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.swa_utils import AveragedModel

from reknit.training.state.tracked import TrackedObjects
from reknit.training.state.variables import ScriptVariables, root_of
from reknit.training.tensors import identity, is_plain
from reknit.wording import Message

_TENSORS_OF_A_VARIABLE = 8
_ELEMENTS = 64
_WATCHED_STEPS = 64
"""For how long a copy that has changed between two looks is followed from step to step, to see how it changes."""
_WATCHED_CHANGES = 2
"""An average may begin as a plain copy."""
_NEAR = 0.25
_PARALLEL, _TOWARD = 0.999, 0.9
"""An average that is near the weights moves so little that rounding turns it."""


class _Seen(NamedTuple):
    tensor: Callable[[], Tensor | None]
    own: Tensor
    """A sample of its elements."""
    weights: Tensor
    """A row with the same sample, for each trained parameter of that shape."""


class WeightCopies:
    def __init__(
        self, tracked: TrackedObjects, variables: ScriptVariables, is_in_state: Callable[[list[Tensor]], bool]
    ) -> None:
        self._tracked = tracked
        self._variables = variables
        self._is_in_state = is_in_state
        self._seen: dict[str, _Seen] = {}
        self._step: int | None = None
        """The step after which those were seen."""
        self._watched: dict[str, int] = {}
        """Those that have changed between two looks, each with how many of its next changes are still to be seen."""
        self._watched_through = 0
        self._averaged: set[str] = set()
        """The variables that hold torch's own average, which may be updated as rarely as once an epoch."""

    def is_watching(self, step: int) -> bool:
        return step <= self._watched_through and any(self._watched.values())

    def look(self, step: int) -> Message | None:
        """Call this with the number of steps that are complete: at the start, and after some. Returns what is wrong."""
        tensors, now = self._find()
        before, last_step = self._seen, self._step
        self._seen = now
        self._step = step
        if not self.is_watching(step):
            self._watched = {}
            self._watched_through = step + _WATCHED_STEPS
        for path, seen in now.items() if last_step is not None else ():
            earlier = before.get(path)
            if earlier and torch.equal(earlier.own, seen.own):
                continue
            name = root_of(path)
            is_new = earlier is None or earlier.tensor() is not tensors[path]
            is_kept = not is_new or self._variables.is_kept(name)
            is_one_step = earlier is not None and last_step == step - 1
            problem = None
            if is_new and _is_near(seen) and self._variables.is_read_after_the_loop(name):
                problem = "is a copy of the weights that the loop makes, and that the code after the loop reads"
            elif earlier and is_kept and (name in self._averaged or (is_one_step and _is_an_average(earlier, seen))):
                problem = "follows the weights, as an EMA does"
            if problem and not self._is_in_state([tensors[path]]):
                return _refusal(self._variables.describe([name]), name, problem)
            if is_kept:
                self._watched[path] = max(self._watched.get(path, _WATCHED_CHANGES) - is_one_step, 0)
        return None

    def _find(self) -> tuple[dict[str, Tensor], dict[str, _Seen]]:
        index = self._tracked.index()
        weights = defaultdict(list)
        for each in filter(_is_readable, (each for each in index.parameters if each.requires_grad)):
            weights[each.shape].append(each)
        own = {identity(each) for each in index.parameters if _is_readable(each)}
        by_variable = defaultdict[str, dict[str, Tensor]](dict)
        values = self._variables.read() if weights else {}
        self._averaged = {path for path, each in values.items() if issubclass(type(each), AveragedModel)}
        for path, each in values.items():
            is_alike = _is_readable(each) and each.shape in weights and each.grad_fn is None
            if is_alike and identity(each) not in own:
                by_variable[root_of(path)][path] = each
        tensors = {
            path: each
            for found in by_variable.values()
            for path, each in itertools.islice(found.items(), 0, None, len(found) // _TENSORS_OF_A_VARIABLE + 1)
        }
        shapes = {each.shape for each in tensors.values()}
        rows = {shape: _stack(list(map(_sample, weights[shape]))) for shape in shapes}
        seen = {path: _Seen(weakref.ref(each), _sample(each).cpu(), rows[each.shape]) for path, each in tensors.items()}
        return tensors, seen


def _is_readable(value: object) -> bool:
    if not (type(value) in (nn.Parameter, Tensor) and isinstance(value, Tensor)):
        return False
    return (
        is_plain(value) and not (value.is_meta or value.is_nested) and value.is_floating_point() and value.numel() > 1
    )


def _sample(tensor: Tensor) -> Tensor:
    return tensor.detach().reshape(-1)[:: tensor.numel() // _ELEMENTS + 1].to(torch.float64, copy=True)


def _stack(rows: list[Tensor]) -> Tensor:
    return torch.stack([each.to(rows[0].device) for each in rows]).cpu()


def _is_near(seen: _Seen) -> bool:
    return bool(((seen.weights - seen.own).norm(dim=1) < _NEAR * seen.weights.norm(dim=1)).any())


def _is_an_average(before: _Seen, now: _Seen) -> bool:
    """For a tensor that has changed within one step. A plain copy equals the weights of that step's start or end."""
    weights = torch.cat([before.weights, now.weights])
    rounded = (weights.to(dtype).double() for dtype in (torch.float64, torch.float32, torch.float16, torch.bfloat16))
    if any((each == now.own).all(dim=1).any() for each in rounded):
        return False
    directions = torch.cat([weights - before.own, weights])  # A running sum grows by the weights themselves.
    least = _TOWARD if _is_near(now) else _PARALLEL
    return bool((torch.cosine_similarity(directions, now.own - before.own, eps=0) > least).any())


def _refusal(shown: str, name: str, problem: str) -> Message:
    return Message(
        "untracked-module",
        "{shown} {problem}, but it is untracked. A joiner or a resume would have it as it was at the start",
        "Pass a module or a dict to job.track({name}={name}). Keep anything else, and a variable that the loop assigns "
        "to, in a tracked dict",
        shown=shown,
        name=name,
        problem=problem,
    )
