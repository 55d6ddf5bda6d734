"""Watches every `optimizer.step()` during the loop: refuses the wrong ones, and scales the rate in the others."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from reknit.errors import UsageError
from reknit.training.state.tracked import TrackedObjects
from reknit.wording import Message


class OptimizerHooks:
    def __init__(self, tracked: TrackedObjects, *, scales_rate: bool) -> None:
        self.has_used_gradients = False
        """Whether an optimizer has stepped with a gradient since `enter_step`."""
        self.has_stepped = False
        """The same, with or without a gradient."""
        self.closure = 0
        """While an `optimizer.step(closure)` runs, a number that no other such call has."""
        self.on_closure: Callable[[], None] = lambda: None
        """This is called before an optimizer does anything in a step with a closure."""
        self._closures = 0
        self._optimizers = list(tracked.of_type(Optimizer).values())
        # An optimizer that wraps another, and is not an `Optimizer` itself, is tracked in its stead.
        wrappers = [item for item in tracked.objects.values() if hasattr(item, "step") and hasattr(item, "zero_grad")]
        self._wrapped = [part for item in wrappers for part in vars(item).values() if issubclass(type(part), Optimizer)]
        self._refusal: Message | None = None
        """Why a step would now be a mistake."""
        self._awaits_inner_loop = False
        """The step has had no inner loop yet. That is no mistake if a closure holds it."""
        self.lr_factor = 1.0
        self._depth = 0
        self._rates: list[tuple[dict[str, Any], Any]] = []
        self._scales_rate = scales_rate

    def install(self, undo: ExitStack) -> None:
        undo.enter_context(register_optimizer_step_pre_hook(self._before))
        undo.enter_context(register_optimizer_step_post_hook(self._after))
        undo.callback(self._unwind)
        for optimizer in {*self._optimizers, *self._wrapped} if self._scales_rate else ():
            self._unwind_on_error(optimizer, undo)

    def enter_step(self, refusal: Message) -> None:
        self._unwind()
        self._refusal = refusal
        self._awaits_inner_loop = True
        self.has_used_gradients = self.has_stepped = False

    def refuse(self, reason: Message | None) -> None:
        self._refusal = reason
        self._awaits_inner_loop = False

    def learning_rate(self) -> float | None:
        rate = self._optimizers[0].param_groups[0].get("lr") if self._optimizers else None
        if rate is None or (isinstance(rate, Tensor) and not rate.is_cpu):
            return None
        return float(rate) * (1.0 if self._rates else self.lr_factor)  # In a closure, it is scaled already.

    def _before(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Only the outermost call counts: `step` may call its parent class's, or another optimizer's."""
        if self._depth == 0:
            if optimizer not in self._optimizers and optimizer not in self._wrapped:
                raise UsageError(
                    Message(
                        "untracked-optimizer",
                        "this {kind} is not tracked, so a joiner or a resume would lose its state",
                        "pass it to job.track(optimizer=optimizer) before the loop. If that loop is over, `del` the "
                        "iterator that you made from job.steps",
                        kind=type(optimizer).__name__,
                    )
                )
            has_closure = any(map(callable, (*args[1:2], kwargs.get("closure"))))
            if self._refusal and not (has_closure and self._awaits_inner_loop):
                raise UsageError(self._refusal)
            if has_closure:
                self.on_closure()
                self.closure = self._closures = self._closures + 1
            parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
            self.has_stepped = True
            self.has_used_gradients |= has_closure or any(parameter.grad is not None for parameter in parameters)
            if self.lr_factor != 1.0:
                self._rates = [(group, group["lr"]) for group in optimizer.param_groups]
                for group, rate in self._rates:
                    group["lr"] = rate * self.lr_factor
        self._depth += 1

    def _after(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            self._unwind()
            if self._awaits_inner_loop:
                raise UsageError(
                    "the closure of this optimizer.step() has no inner loop: put `for batch in step:` in it"
                )

    def _unwind(self) -> None:
        for group, rate in self._rates:
            group["lr"] = rate
        self._depth = 0
        self._rates = []
        self.closure = 0

    def _unwind_on_error(self, optimizer: Optimizer, undo: ExitStack) -> None:
        """torch calls no hook after a `step` that raises, and a scheduler would then build on the scaled rate."""
        attributes = vars(optimizer)
        step = optimizer.step
        own = {"step": step} if "step" in attributes else {}  # A scheduler puts a wrapper there.

        @functools.wraps(getattr(step, "__func__", step))
        def guarded(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
            is_outermost = self._depth == 0
            try:
                return step(*args, **kwargs)
            finally:
                if is_outermost:
                    self._unwind()

        attributes["step"] = MethodType(guarded, optimizer)
        undo.callback(attributes.update, own)
        undo.callback(attributes.pop, "step", None)
