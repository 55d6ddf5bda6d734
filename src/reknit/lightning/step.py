"""Runs the module's `training_step` over a step's micro-batches, and shows Lightning the outcome as one batch's."""

import math
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from reknit.errors import UsageError
from reknit.frameworks.connection import Connection
from reknit.lightning import internals
from reknit.lightning.results import Results
from reknit.training.api import Loop, Replayed, RunningMetrics, Tallies, can_send


class _Unsent:
    """Stands for an entry of `training_step`'s output that could not be sent to the other members."""

    def __init__(self, key: str) -> None:
        self._key = key

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError(
            f"a hook has used outputs[{self._key!r}], which cannot be sent to the other members. Have training_step "
            "return tensors, numbers, strings and None, in lists, tuples and dicts"
        )


class TrainingStep:
    def __init__(self, trainer: Any, connection: Connection, results: Results, accumulation: int) -> None:
        self._trainer = trainer
        self._module = module = trainer.lightning_module
        self._connection = connection
        self._results = results
        self._accumulation = accumulation
        self._replayed: list[Replayed] = [RunningMetrics(module), results, Tallies(module, connection.worker.device)]
        self._takes_index = len(internals.parameters_of(module.training_step)) > 1

        def has_hook(name: str) -> bool:
            return any(internals.may_read_its_arguments(each, name) for each in [module, *trainer.callbacks])

        self._needs_extras = has_hook("on_train_batch_end")
        transfers = (
            internals.overrides(each, "on_before_batch_transfer") for each in [module, trainer.datamodule] if each
        )
        self.needs_batch = self._needs_extras or has_hook("on_train_batch_start") or any(transfers)
        """Reading one more batch on every member is worth it only if the script has a hook that gets it."""
        self.ends_epochs = True
        """Whether the end of the data is the end of Lightning's epoch."""
        self.around_pass: Callable[[], AbstractContextManager[None]] = nullcontext
        self._arguments: tuple[Callable[..., Any], int] | None = None
        self._outputs: list[Any] = []
        """The output of the last pass, until Lightning takes it."""
        self._gradients: dict[nn.Parameter, Tensor] = {}

    def compute(self, training_step: Callable[..., Any], index: int) -> None:
        self._arguments = training_step, index
        loop = cast(Loop, self._connection.loop)
        with self.around_pass():
            outputs, done = loop.map_micro_batches(
                partial(self._micro_batch, loop, training_step, index), self._replayed
            )
        if done.ends_epoch and self.ends_epochs:
            internals.end_epoch_with_this_batch(self._trainer)
        losses = sum(has_loss for has_loss, _, _ in outputs)
        self._take_gradients(len(outputs), losses)
        _, extras, unsent = outputs[0]
        loss = torch.full((), done.metrics.loss, device=self._trainer.strategy.root_device)
        self._outputs = [extras | {key: _Unsent(key) for key in unsent} | {"loss": loss} if losses else None]

    def take_output(self) -> Any:
        """An optimizer that calls its closure again, as SAM does, gets a further pass."""
        if not self._outputs and self._arguments:
            self.compute(*self._arguments)
        return self._outputs.pop()

    def attach_gradients(self) -> None:
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        self._gradients.clear()

    def _micro_batch(
        self, loop: Loop, training_step: Callable[..., Any], index: int, batch: Any, position: int
    ) -> tuple[bool, dict[str, Any], list[str]]:
        """Returns whether there was a loss, the rest of the output, and the keys that were left out of that."""
        self._results.batch = batch = internals.prepare_batch(self._trainer, batch)
        with internals.in_training_step(self._module):
            output = training_step(batch, index) if self._takes_index else training_step(batch)
        extras = dict(output) if isinstance(output, Mapping) else {"loss": output}
        loss = extras.pop("loss", None)
        if output is not None and not isinstance(loss, Tensor):
            raise UsageError("training_step must return the loss as a tensor, a dict that has it under 'loss', or None")
        if loss is not None:
            loop.backward(loss, 1.0, getattr(self._trainer.precision_plugin, "scaler", None))
        extras = extras if self._needs_extras and not position else {}
        unsent = [key for key, value in extras.items() if not can_send(value)]
        return loss is not None, {key: value for key, value in extras.items() if key not in unsent}, unsent

    def _take_gradients(self, micro_batches: int, losses: int) -> None:
        """Hide them from `zero_grad`. Lightning divides by `accumulate_grad_batches` even in a short step."""
        factor = (
            losses
            / micro_batches
            * math.ceil(micro_batches / self._connection.reference_world_size)
            / self._accumulation
        )
        for parameter in self._module.parameters():
            if (gradient := parameter.grad) is not None:
                self._gradients[parameter] = gradient if factor == 1 else gradient.mul_(factor)
                parameter.grad = None
