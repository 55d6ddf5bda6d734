"""Habits from a plain loop that are probably mistakes here. Each may be meant, so it gets a warning, once."""

from collections.abc import Callable

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from reknit.training.state.tracked import TrackedObjects

_WINDOW_STEPS = 8
_WINDOW_STEPS_WITH_SCALER = 32
"""A scaler skips steps until it has found its scale."""


class UsageChecks:
    def __init__(self, tracked: TrackedObjects, warn: Callable[[str], None], *, has_scaler: bool) -> None:
        self._warn = warn
        self._is_watching = bool(tracked.of_type(Optimizer))
        self._window = _WINDOW_STEPS_WITH_SCALER if has_scaler else _WINDOW_STEPS
        self._steps = self._wasted = 0
        self._untracked_schedule = _find_untracked_schedule(tracked)

    def after_step(self, *, wasted: bool) -> None:
        """`wasted` means that the step had a gradient, and no optimizer used it."""
        if name := self._untracked_schedule:
            self._untracked_schedule = None
            self._warn(
                f"{name} has a learning-rate scheduler that is not tracked, which a joiner or a resume would start "
                "over. Pass it to job.track(scheduler=scheduler)"
            )
        self._steps, self._wasted = self._steps + 1, self._wasted + wasted
        if self._is_watching and 2 * self._wasted >= self._window:
            self._is_watching = False
            self._warn(
                f"the gradients of {self._wasted} of the last {self._steps} steps reached no optimizer, and each step "
                "clears them. Call optimizer.step() after every inner loop, before any zero_grad(); to accumulate, "
                "raise global_batch_size"
            )
        if self._steps == self._window:
            self._steps = self._wasted = 0


def _find_untracked_schedule(tracked: TrackedObjects) -> str | None:
    items = tracked.objects.values()
    parts = [*items, *(part for item in items for part in getattr(item, "__dict__", {}).values())]
    covered = [getattr(part, "optimizer", None) for part in parts if isinstance(part, LRScheduler)]
    for name, optimizer in tracked.of_type(Optimizer).items():
        if hasattr(optimizer.step, "_wrapped_by_lr_sched") and optimizer not in covered:
            return name
    return None
