"""Catches patterns from a plain PyTorch loop that would train wrongly here."""

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from reknit.errors import UsageError
from reknit.training.checks import is_review_step
from reknit.training.checks.untracked import UntrackedState
from reknit.training.reduce.gradients import Gradients
from reknit.training.sharding.gradients import ShardedGradients
from reknit.training.state.fingerprints import Fingerprint, as_checksum, find_changed, fingerprint
from reknit.training.state.training_state import StateManager
from reknit.training.step.optimizer_hooks import OptimizerHooks

_WINDOW_STEPS = 8
_WINDOW_STEPS_WITH_SCALER = 32
"""A scaler skips steps until it has found its scale."""

_STEP_TOO_EARLY = (
    "optimizer.step() was called before the step's gradient was complete. Call it once after the inner loop, "
    "and do not `break` out of that loop: to skip a micro-batch, use step.backward(loss, weight=0)"
)
_BACKWARD_ABOVE = (
    "backward() was called above the inner loop, which clears the gradients. Add that term to the loss in "
    "step.backward, or call its backward() after the inner loop"
)
_BACKWARD_BELOW = (
    "backward() was called after an inner loop with no step.backward, so it would train on one micro-batch of each "
    "member. Write step.backward(loss) inside the inner loop"
)


class UsageChecks:
    """The methods are in the order in which a step calls them."""

    def __init__(
        self, state: StateManager, gradients: Gradients | ShardedGradients, optimizers: OptimizerHooks
    ) -> None:
        self._state, self._gradients, self._optimizers, self._warn = state, gradients, optimizers, state.warn
        self._tracked = tracked = state.tracked
        self._has_scaler = bool(tracked.enabled_scalers())
        self._untracked = UntrackedState(tracked, state.warn)
        self._before: Fingerprint = {}
        self._has_gradient = self._has_had_gradient = False
        self._watches_waste = bool(tracked.of_type(Optimizer))
        self._steps = self._wasted = 0

    def enter_step(self) -> None:
        self._optimizers.enter_step(_STEP_TOO_EARLY)
        self._gradients.refusal, self._has_gradient = _BACKWARD_ABOVE, False

    def enter_inner_loop(self) -> None:
        self._optimizers.refuse(_STEP_TOO_EARLY)
        self._before = fingerprint(self._tracked)

    def check_scaler(self, scaler: GradScaler | None) -> None:
        if scaler is None and self._has_scaler:
            raise UsageError(
                "a GradScaler is tracked: write step.backward(loss, scaler=scaler), with the loss unscaled"
            )
        if scaler is not None and scaler not in self._tracked.of_type(GradScaler).values():
            raise UsageError("this scaler is not tracked: pass it to job.track(scaler=scaler) before the loop")

    def require_unchanged(self) -> int:
        """Returns a checksum of the dicts and schedulers, which the inner loop must have left alone."""
        if changed := find_changed(self._before, after := fingerprint(self._tracked)):
            raise UsageError(
                f"the tracked {changed} changed inside the inner loop, which members run different numbers of times. "
                "Change it after the inner loop; step.record(...) collects numbers from micro-batches"
            )
        return as_checksum(after)

    def leave_inner_loop(self, *, has_gradient: bool) -> None:
        self._has_gradient |= has_gradient
        self._has_had_gradient |= has_gradient
        self._gradients.refusal = None if self._has_had_gradient else _BACKWARD_BELOW
        self._optimizers.refuse(None)

    def leave_step(self, number: int) -> None:
        self._state.finite_weights.leave_step(self._state.progress)
        self._untracked.leave_step(number)
        self._state.structure.review()
        if is_review_step(number):
            self._state.structure.warn_of_swapped_modules()
            self._state.attributes.warn_of_hooks()
        self._count_waste(self._has_gradient and not self._optimizers.has_used_gradients)
        if number == 1:  # Most state first appears now, and a mistake has yet to cost anything.
            self._tracked.require_loadable()

    def _count_waste(self, is_wasted: bool) -> None:
        window = _WINDOW_STEPS_WITH_SCALER if self._has_scaler else _WINDOW_STEPS
        self._steps, self._wasted = self._steps + 1, self._wasted + is_wasted
        if self._watches_waste and 2 * self._wasted >= window:
            self._watches_waste = False
            self._warn(
                f"the gradients of {self._wasted} of the last {self._steps} steps reached no optimizer, and each step "
                "clears them. Call optimizer.step() after every inner loop, before any zero_grad(); to accumulate, "
                "raise global_batch_size"
            )
        if self._steps == window:
            self._steps = self._wasted = 0
