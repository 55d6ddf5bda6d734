"""Ends a job whose weights have become NaN or infinite, before they can displace a good checkpoint.

A loss or a gradient that is not finite is no fault in itself, since a scaler or the script may skip that step. It only
makes reknit look at the weights afterwards. Buffers and optimizer state can be spoiled even so, and training may go on
without them, so for those there is a warning, and the last checkpoint before it is kept.
"""

import math

import torch
from torch import Tensor
from torch.optim import Optimizer

from reknit.errors import NonFiniteError
from reknit.training.state import guards
from reknit.training.state.progress import Progress
from reknit.training.state.tracked import TrackedObjects
from reknit.training.step.observer import Attempt, Committed, Observer
from reknit.training.tensors import is_plain, tensors_in
from reknit.training.warn import WarnOnce, some_of

_REMEDY = "To get past a bad batch, skip optimizer.step() when the norm from clip_grad_norm_ is not finite"


class FiniteWeights(Observer):
    def __init__(self, tracked: TrackedObjects, progress: Progress, warn: WarnOnce) -> None:
        """Make it when the loop starts, before any state is restored."""
        self._tracked = tracked
        self._warn = warn
        self._progress = progress
        self._meant = {*_find(self._weights()), *_find(self._other_state())}
        """What is not finite from the start, such as a mask of -inf that is kept in a parameter."""
        self._suspicion: str | None = None
        self._step = 0

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        step = attempt.step
        shares = zip(attempt.group.members, attempt.results_by_rank, strict=True)
        counted = [(worker, each) for worker, results in shares for each in results if each.weight]
        wrong = [(worker, each) for worker, each in counted if not math.isfinite(each.loss + each.gradient)]
        if step != self._step:  # A further pass adds to what the step's earlier ones have shown.
            self._suspicion = None
            self._step = step
        if wrong and not self._suspicion:
            worker, first = wrong[0]
            what, value = ("gradient", first.gradient) if math.isfinite(first.loss) else ("loss", first.loss)
            others = f", and {len(wrong) - 1} more of the {len(counted)} were not finite" if wrong[1:] else ""
            self._suspicion = (
                f"In step {step}, the {what} of micro-batch {first.position} on worker {worker} was {value}{others}"
            )

    def leave_step(self, step: int) -> None:
        if self._suspicion:
            self._require_finite()

    def before_save(self, is_final: bool) -> None:
        self._require_finite()

    def _require_finite(self) -> None:
        progress = self._progress
        cause = self._suspicion or "That step's losses were finite, so look at the gradients and the update"
        if names := [name for name in _find(self._weights()) if name not in self._meant]:
            raise NonFiniteError(
                f"after step {progress.step}, {some_of(names)} is not finite. {cause}. "
                f"This state was not checkpointed. {_REMEDY}"
            )
        if not (names := [name for name in _find(self._other_state()) if name not in self._meant]):
            progress.spoiled_in = None
        elif progress.spoiled_in is None:
            progress.spoiled_in = progress.step
            self._warn(
                f"after step {progress.step}, {some_of(names)} is not finite, though the weights are. {cause}. "
                "The last checkpoint before that step is kept. A batch of NaN spoils BatchNorm's statistics even if "
                "its step is skipped, so leave such a batch out before the forward pass",
                topic="spoiled state",
            )

    def _weights(self) -> dict[str, Tensor]:
        """A sharded model's frozen ones may be in a file, and far larger than this worker's share."""
        parameters = self._tracked.index().parameters.items()
        read = (
            (each, name) for each, name in parameters if each.requires_grad or type(each) is not guards.ShardedWeight
        )
        held = {name: guards.weight_of(each) for each, name in read}
        return {name: each for name, each in held.items() if each is not None}

    def _other_state(self) -> dict[str, Tensor]:
        """An infinite buffer is left alone: masks and observers have those."""
        index = self._tracked.index()
        state = {}
        for home, name in index.buffers.items():
            if _can_sum(buffer := getattr(*home)):
                state[name] = torch.where(buffer.isnan().any(), math.nan, 0.0)
        for name, optimizer in self._tracked.of_type(Optimizer).items():
            for parameter, key in index.parameters.items():
                for at, tensor in enumerate(tensors_in(guards.state_of(optimizer).get(parameter))):
                    state[f"part {at} of the state of {name} for {key}"] = tensor
        return state


def _find(tensors: dict[str, Tensor]) -> list[str]:
    """The tensors that are not finite. Sums are quick and need no memory, but can overflow by themselves."""
    tensors = {name: each.detach() for name, each in tensors.items() if _can_sum(each)}
    sums = {name: each.sum().isfinite() for name, each in tensors.items()}
    for device in {each.device for each in sums.values()}:  # One wait for each device, if all is well.
        if not torch.stack([each for each in sums.values() if each.device == device]).all():
            return [name for name, each in tensors.items() if not (sums[name] or each.isfinite().all())]
    return []


def _can_sum(weight: Tensor) -> bool:
    is_float = (weight.is_floating_point() or weight.is_complex()) and weight.element_size() > 1
    return is_float and is_plain(weight) and not weight.is_meta
