"""Catches patterns from a plain PyTorch loop that would train wrongly here."""

from torch.amp.grad_scaler import GradScaler

from reknit.errors import UsageError
from reknit.training.reduce.gradients import GradientSum
from reknit.training.state.training_state import TrainingState
from reknit.training.step.observer import Attempt, Committed, Observer
from reknit.training.step.optimizer_hooks import OptimizerHooks
from reknit.wording import Message

_STEP_TOO_EARLY = Message(
    "step-too-early",
    "optimizer.step() was called before the step's gradient was complete",
    "Call it once after the inner loop, and do not `break` out of that loop: to skip a micro-batch, use "
    "step.backward(loss, weight=0)",
)
_BACKWARD_ABOVE = Message(
    "backward-too-early",
    "backward() was called above {inner_loop}, which clears the gradients",
    "Add that term to the loss in step.backward, or call its backward() after the inner loop",
)
_BACKWARD_BELOW = Message(
    "backward-too-late",
    "backward() was called after {inner_loop}, which had no backward pass, so it would train on one micro-batch of "
    "each member",
    "Write step.backward(loss) inside the inner loop",
)


class UsageChecks(Observer):
    def __init__(self, state: TrainingState, gradients: GradientSum, optimizers: OptimizerHooks) -> None:
        self._state = state
        self._gradients = gradients
        self._optimizers = optimizers
        self._has_scaler = bool(state.tracked.enabled_scalers())
        self._has_had_gradient = False

    def enter_step(self, step: int) -> None:
        self._optimizers.enter_step(_STEP_TOO_EARLY)
        self._gradients.refusal = _BACKWARD_ABOVE

    def before_pass(self, step: int) -> None:
        self._optimizers.refuse(_STEP_TOO_EARLY)

    def before_backward(self, scaler: GradScaler | None) -> None:
        if scaler is None and self._has_scaler:
            raise UsageError(
                "a GradScaler is tracked: write step.backward(loss, scaler=scaler), with the loss unscaled"
            )
        if scaler is not None and scaler not in self._state.tracked.of_type(GradScaler).values():
            raise UsageError("this scaler is not tracked: pass it to job.track(scaler=scaler) before the loop")

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        self._has_had_gradient |= committed.has_gradient
        self._gradients.refusal = None if self._has_had_gradient else _BACKWARD_BELOW
        self._optimizers.refuse(None)

    def leave_step(self, step: int) -> None:
        self._state.structure.review()
        if step == 1:  # Most state first appears now, and a mistake has yet to cost anything.
            self._state.tracked.require_loadable()
