"""Watches every `optimizer.step()` during the loop: refuses the wrong ones, and scales the rate in the others."""

from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from reknit.errors import UsageError
from reknit.training.state.tracked import TrackedObjects


class OptimizerHooks:
    def __init__(self, tracked: TrackedObjects) -> None:
        self.has_used_gradients = False
        """Since `allow`."""
        self._optimizers = list(tracked.of_type(Optimizer).values())
        # An optimizer that wraps another, and is not an `Optimizer` itself, is tracked in its stead.
        wrappers = [item for item in tracked.objects.values() if hasattr(item, "step") and hasattr(item, "zero_grad")]
        self._wrapped = [part for item in wrappers for part in vars(item).values() if isinstance(part, Optimizer)]
        self.refusal: str | None = None
        """Why a step would now be a mistake."""
        self.lr_factor = 1.0
        self._depth = 0
        self._rates: list[tuple[dict[str, Any], Any]] = []
        self._hooks = [register_optimizer_step_pre_hook(self._before), register_optimizer_step_post_hook(self._after)]

    def allow(self) -> None:
        self.refusal, self._depth, self.has_used_gradients = None, 0, False

    def learning_rate(self) -> float | None:
        rate = self._optimizers[0].param_groups[0].get("lr") if self._optimizers else None
        if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu):
            return None
        return float(rate) * self.lr_factor

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _before(self, optimizer: Optimizer, *_: object) -> None:
        """Only the outermost call counts: `step` may call its parent class's, or another optimizer's."""
        if self._depth == 0:
            if optimizer not in self._optimizers and optimizer not in self._wrapped:
                raise UsageError(
                    f"this {type(optimizer).__name__} is not tracked, so a joiner or a resume would lose its state: "
                    "pass it to job.track(optimizer=optimizer) before the loop"
                )
            if self.refusal:
                raise UsageError(self.refusal)
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            self.has_used_gradients |= any(parameter.grad is not None for parameter in parameters)
            if self.lr_factor != 1.0:
                self._rates = [(group, group["lr"]) for group in optimizer.param_groups]
                for group, rate in self._rates:
                    group["lr"] = rate * self.lr_factor
        self._depth += 1

    def _after(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            for group, rate in self._rates:
                group["lr"] = rate
            self._rates = []
