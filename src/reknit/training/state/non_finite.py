"""Ends a job whose weights have become NaN or infinite, before they can displace a good checkpoint.

A loss or a gradient that is not finite is no fault in itself, since a scaler or the script may skip that step. It only
makes reknit look at the weights afterwards.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from reknit.errors import NonFiniteError
from reknit.training.metrics import MicroBatchResult
from reknit.training.state.tracked import TrackedObjects
from reknit.training.tensors import is_plain
from reknit.training.warn import some_of

_REMEDY = "To get past a bad batch, skip optimizer.step() when the norm from clip_grad_norm_ is not finite"


class FiniteWeights:
    def __init__(self, tracked: TrackedObjects) -> None:
        """Make it when the loop starts, before any state is restored."""
        self._tracked = tracked
        self._meant = set(self._find())
        """Such as a mask of -inf that is kept in a parameter."""
        self._suspicion: str | None = None

    def note(self, step: int, results: Iterable[tuple[int, MicroBatchResult]]) -> None:
        """Given each of the step's micro-batches, with the worker that computed it."""
        counted = [(worker, each) for worker, each in results if each.weight]
        wrong = [(worker, each) for worker, each in counted if not math.isfinite(each.loss + each.gradient)]
        self._suspicion = None
        if wrong:
            worker, first = wrong[0]
            what, value = ("gradient", first.gradient) if math.isfinite(first.loss) else ("loss", first.loss)
            others = f", and {len(wrong) - 1} more of the {len(counted)} were not finite" if wrong[1:] else ""
            self._suspicion = (
                f"In step {step}, the {what} of micro-batch {first.position} on worker {worker} was {value}{others}"
            )

    def leave_step(self, step: int) -> None:
        if self._suspicion:
            self.require(step)

    def require(self, step: int) -> None:
        if names := [name for name in self._find() if name not in self._meant]:
            cause = self._suspicion or "That step's losses were finite, so look at the gradients and the update"
            raise NonFiniteError(
                f"after step {step}, {some_of(names)} is not finite. {cause}. "
                f"This state was not checkpointed. {_REMEDY}"
            )

    def _find(self) -> list[str]:
        weights = {name: each.detach() for each, name in self._tracked.index().parameters.items() if _can_sum(each)}
        # Sums are quick and need no memory, but one can overflow though every element is finite.
        sums = [each.sum().isfinite() for each in weights.values()]
        fine = torch.stack([each.to(sums[0].device) for each in sums]).tolist() if sums else []
        return [name for name, ok in zip(weights, fine, strict=True) if not (ok or weights[name].isfinite().all())]


def _can_sum(weight: Tensor) -> bool:
    is_float = (weight.is_floating_point() or weight.is_complex()) and weight.element_size() > 1
    return is_float and is_plain(weight) and not weight.is_meta
