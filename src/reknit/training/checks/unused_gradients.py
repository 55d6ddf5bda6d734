"""Refuses a loop whose gradients reach no optimizer, as when it accumulates by hand. Each step clears the gradients.

A script may also skip an update on purpose. It then does so now and then, or clears the gradients itself.
"""

from torch.optim import Optimizer

from reknit.errors import UsageError
from reknit.recipe import UNUSED_GRADIENTS, unless_allowed
from reknit.training.state.tracked import TrackedObjects
from reknit.training.step.observer import Attempt, Committed, Observer
from reknit.training.step.optimizer_hooks import OptimizerHooks
from reknit.wording import Message

_STEPS_WITHOUT_AN_UPDATE = 8
_STEPS_TO_FIND_A_SCALE = 32
_EVEN_GAPS = 8


class UnusedGradients(Observer):
    def __init__(self, tracked: TrackedObjects, optimizers: OptimizerHooks) -> None:
        self._tracked = tracked
        self._optimizers = optimizers
        self._has_scaler = bool(tracked.enabled_scalers())
        self._has_gradient = False
        self._is_from_the_start: bool | None = None
        self._dropped = 0
        """How many steps have left their gradients unused since the last update."""
        self._gaps: list[int] = []
        """The same, for each of the latest updates."""

    def enter_step(self, step: int) -> None:
        self._has_gradient = False
        self._is_from_the_start = step == 1 if self._is_from_the_start is None else self._is_from_the_start

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        self._has_gradient |= committed.has_gradient

    def leave_step(self, step: int) -> None:
        if self._optimizers.has_used_gradients:
            self._is_from_the_start = self._is_from_the_start and self._dropped > 0
            self._gaps = [*self._gaps[1 - _EVEN_GAPS :], self._dropped]
            self._dropped = 0
        elif self._has_gradient and (self._optimizers.has_stepped or self._has_left_gradients()):
            self._dropped += 1
        else:
            return
        if self._is_a_habit():
            message = Message(
                "unused-gradients",
                "the gradients of {dropped} of the last {steps} steps reached no optimizer, and each step clears them",
                "Call optimizer.step() after every inner loop, before any zero_grad(). To accumulate, raise "
                "global_batch_size. To skip a step, call zero_grad() in its place",
                dropped=(dropped := sum(self._gaps) + self._dropped),
                steps=dropped + len(self._gaps),
            )
            raise UsageError(unless_allowed(UNUSED_GRADIENTS, message))

    def _is_a_habit(self) -> bool:
        gaps = self._gaps
        if len(gaps) == _EVEN_GAPS and min(gaps) == max(gaps) > 0:
            return True
        if not self._is_from_the_start:
            return False
        if not gaps:
            return self._dropped >= (_STEPS_TO_FIND_A_SCALE if self._has_scaler else _STEPS_WITHOUT_AN_UPDATE)
        return len(gaps) >= 2 and sum(gaps) >= 4 and not self._has_scaler

    def _has_left_gradients(self) -> bool:
        groups = (group for each in self._tracked.of_type(Optimizer).values() for group in each.param_groups)
        return any(parameter.grad is not None for group in groups for parameter in group["params"])
