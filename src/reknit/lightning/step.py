"""Runs the module's `training_step` over a step's micro-batches, and shows Lightning the outcome as one batch's."""

import dis
import inspect
import itertools
import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from reknit.errors import UsageError
from reknit.frameworks.driver import Driver
from reknit.frameworks.tallies import Tallies
from reknit.lightning import internals
from reknit.lightning.results import Call, Results
from reknit.training.step.metric_states import RunningMetrics


class _Output(NamedTuple):
    """Of one micro-batch."""

    has_loss: bool
    extras: dict[str, Any]
    calls: list[Any]
    metrics: dict[str, Any]
    additions: dict[Any, Any]


class TrainingStep:
    def __init__(
        self, trainer: Any, driver: Driver, results: Results, reference_world_size: int, accumulation: int
    ) -> None:
        self._trainer, self._module, self._driver, self._results = trainer, trainer.lightning_module, driver, results
        self._reference_world_size, self._accumulation = reference_world_size, accumulation
        self._metrics, self._tallies = RunningMetrics(self._module), Tallies(self._module)
        self._takes_index = len(internals.parameters_of(self._module.training_step)) > 1
        owners = [self._module, *trainer.callbacks]
        self.needs_batch = any(
            _uses(each.on_train_batch_start, -2) or _uses(each.on_train_batch_end, -2) for each in owners
        ) or any(
            internals.overrides(each, "on_before_batch_transfer")
            for each in filter(None, [self._module, trainer.datamodule])
        )
        """Reading one more batch on every member is worth it only if a hook looks at it."""
        self._needs_extras = any(_uses(each.on_train_batch_end, -3) for each in owners)
        self.ends_epochs = True
        """Whether the end of the data is the end of Lightning's epoch."""
        self.around_pass: Callable[[], AbstractContextManager[None]] = nullcontext
        self._arguments: tuple[Callable[..., Any], int] | None = None
        self._outputs: list[Any] = []
        """That of the last pass, until Lightning takes it."""
        self._gradients: dict[nn.Parameter, Tensor] = {}

    def compute(self, training_step: Callable[..., Any], index: int) -> None:
        self._arguments = training_step, index
        with self.around_pass():
            done = self._driver.run_pass(partial(self._micro_batch, training_step, index))
        parts = list(itertools.starmap(_Output, done.outputs))
        self._metrics.add([part.metrics for part in parts])
        self._results.add([Call(*call) for part in parts for call in part.calls])
        for part in parts:
            self._tallies.add(part.additions)
        if done.ends_epoch and self.ends_epochs:
            internals.end_epoch_with_this_batch(self._trainer)
        self._take_gradients(len(parts), losses := sum(part.has_loss for part in parts))
        loss = torch.full((), done.loss, device=self._trainer.strategy.root_device)
        self._outputs = [parts[0].extras | {"loss": loss} if losses else None]

    def take_output(self) -> Any:
        """An optimizer that calls its closure again, as SAM does, gets a further pass."""
        if not self._outputs and self._arguments:
            self.compute(*self._arguments)
        return self._outputs.pop()

    def attach_gradients(self) -> None:
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        self._gradients.clear()

    def _micro_batch(self, training_step: Callable[..., Any], index: int, batch: Any, position: int) -> _Output:
        calls: list[Call] = []
        metrics: dict[str, Any] = {}
        additions: dict[Any, Any] = {}
        batch = internals.prepare_batch(self._trainer, batch)
        with (
            self._tallies.set_aside(additions),
            self._metrics.set_aside(metrics),
            self._results.set_aside(batch, calls),
        ):
            output = training_step(batch, index) if self._takes_index else training_step(batch)
        extras = dict(output) if isinstance(output, Mapping) else {"loss": output}
        loss = extras.pop("loss", None)
        if output is not None and not isinstance(loss, Tensor):
            raise UsageError("training_step must return the loss as a tensor, a dict that has it under 'loss', or None")
        if loss is not None:
            self._driver.backward(loss, getattr(self._trainer.precision_plugin, "scaler", None))
        return _Output(
            loss is not None, extras if self._needs_extras and not position else {}, calls, metrics, additions
        )

    def _take_gradients(self, micro_batches: int, losses: int) -> None:
        """Out of the reach of `zero_grad`. Lightning divides by `accumulate_grad_batches` even in a short step."""
        factor = losses / micro_batches * math.ceil(micro_batches / self._reference_world_size) / self._accumulation
        for parameter in self._module.parameters():
            if (gradient := parameter.grad) is not None:
                self._gradients[parameter], parameter.grad = gradient if factor == 1 else gradient.mul_(factor), None


def _uses(hook: Any, place: int) -> bool:
    """Whether a hook reads its argument at this place, counted from the end. In doubt, it does."""
    code = getattr(hook, "__code__", None)
    if code is None or code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS) or hook.__defaults__:
        unwrapped = inspect.unwrap(hook)
        return unwrapped is hook or _uses(unwrapped, place)
    name = code.co_varnames[: code.co_argcount][place]
    loaded = (each.argval for each in dis.get_instructions(code))
    return any(name in (each if isinstance(each, tuple) else [each]) for each in loaded)
