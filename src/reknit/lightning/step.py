"""Runs the module's `training_step` over a step's micro-batches, and shows Lightning the outcome batch by batch."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from reknit.errors import UsageError
from reknit.frameworks.connection import Connection
from reknit.frameworks.patching import replaced
from reknit.lightning import internals
from reknit.lightning.results import Results
from reknit.training.api import Committed, Loop, MicroBatch, Replayed, RunningMetrics, Tallies, can_send

_CANNOT_BE_SENT = (
    "cannot be sent to the other members. Have training_step return tensors, numbers, strings and None, in lists, "
    "tuples and dicts"
)
_OF_ANOTHER_BATCH = "under rebatch does not belong to the hook's batch. Use it in training_step, or leave out rebatch"


class _Unsent:
    """Stands for an entry of `training_step`'s output that a hook cannot be given."""

    def __init__(self, key: str, reason: str) -> None:
        self._key = key
        self._reason = reason

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise UsageError(f"a hook has used outputs[{self._key!r}], which {self._reason}")


class _Output(NamedTuple):
    """What `training_step` has given for one micro-batch, other than its loss."""

    has_loss: bool
    extras: dict[str, Any]
    unsent: list[str]


class TrainingStep:
    """Lightning goes through a step's batches as one rank would. All the work is done when it begins the first.

    The micro-batches of a rebatched step are none of those batches. So its last batch has all that they have logged.
    """

    def __init__(self, trainer: Any, connection: Connection, results: Results) -> None:
        self._trainer = trainer
        self._module = module = trainer.lightning_module
        self._connection = connection
        self._ranks = connection.reference_world_size
        self._rebatch = connection.rebatch
        self._results = results
        self._replayed: list[Replayed] = [RunningMetrics(module), results, Tallies(module, connection.worker.device)]
        self._takes_index = len(internals.parameters_of(module.training_step)) > 1

        def has_hook(name: str) -> bool:
            return any(internals.may_read_its_arguments(each, name) for each in [module, *trainer.callbacks])

        self._needs_extras = has_hook("on_train_batch_end")
        transfers = (
            internals.overrides(each, "on_before_batch_transfer") for each in [module, trainer.datamodule] if each
        )
        self._needs_batch = self._needs_extras or has_hook("on_train_batch_start") or any(transfers)
        """Reading the first rank's batches on every member is worth it only if the script has a hook that gets them."""
        self.ends_epochs = True
        """Whether the end of the data is the end of Lightning's epoch."""
        self.around_pass: Callable[[], AbstractContextManager[None]] = nullcontext
        self._first = self._count = self._at = 0
        """The index of the step's first batch in its epoch, how many it has, and the present one's place among them."""
        self._is_last_step = False
        self._done: Committed | None = None
        self._micro_batches: list[_Output] = []
        self._outputs: list[Any] = []
        """The output of the present batch, until Lightning takes it."""
        self._gradients: dict[nn.Parameter, Tensor] = {}

    @property
    def is_last_batch(self) -> bool:
        """Of the step."""
        return self._at + 1 == self._count

    @property
    def has_skipped_batch(self) -> bool:
        return self._outputs == [None]

    def batches(self, loop: Loop) -> Iterator[tuple[Any, bool]]:
        """Each comes with whether it is known to be its epoch's last."""
        trainer = self._trainer
        position = loop.position_in_epoch
        self._first = internals.batch_index(trainer) if position is None else position // self._ranks
        internals.move_to_batch(trainer, self._first)
        to_update = trainer.accumulate_grad_batches - self._first % trainer.accumulate_grad_batches
        self._count = max(min(to_update, trainer.num_training_batches - self._first), 1)
        self._is_last_step = bool(loop.passes.ends_epoch)
        batches = loop.peek(self._ranks) if self._needs_batch else [internals.PLACEHOLDER]
        self._at = 0
        while self._at < self._count:  # The end of a stream may cut the step short.
            yield batches[min(self._at, len(batches) - 1)], self._is_last_step and self.is_last_batch
            self._at += 1

    def begin_batch(self, training_step: Callable[..., Any]) -> None:
        self._training_step = training_step
        if not self._at:
            self._compute()
        self._show()

    def take_output(self) -> Any:
        """An optimizer that calls its closure again, as SAM does, gets a further pass."""
        if not self._outputs:
            self._compute()
            self._show()
        if self.has_skipped_batch and self.is_last_batch and self._at:  # Lightning will not call `backward`.
            self.attach_gradients()
        return self._outputs.pop()

    def attach_gradients(self) -> None:
        for parameter, gradient in self._gradients.items():
            parameter.grad = gradient
        self._gradients.clear()

    def _compute(self) -> None:
        loop = cast(Loop, self._connection.loop)
        with self.around_pass():
            outputs, self._done = loop.map_micro_batches(partial(self._micro_batch, loop), self._replayed)
        self._micro_batches = list(itertools.starmap(_Output, outputs))
        rounds = self._count if self._rebatch else self._done.metrics.results[-1].position // self._ranks + 1
        if self._done.ends_epoch and self.ends_epochs:
            self._count = min(self._count, rounds)
        internals.move_to_batch(self._trainer, self._first + self._at)  # The pass may have begun by loading a state.
        self._take_gradients(rounds)

    def _show(self) -> None:
        """A batch has the mean loss and the logged values of all ranks, and the first rank's other outputs."""
        done = cast(Committed, self._done)
        results = done.metrics.results
        own = [at for at, each in enumerate(results) if self._place_of(each.position) == self._at]
        self._results.replay(own)
        if done.ends_epoch and self.ends_epochs and self.is_last_batch:
            internals.end_epoch_with_this_batch(self._trainer)
        counted = [results[at] for at in own or range(len(results)) if results[at].weight]
        if not counted:
            self._outputs = [None]
            return
        _, extras, unsent = self._micro_batches[own[0] if own else 0]
        mean = sum(each.loss * each.weight for each in counted) / sum(each.weight for each in counted)
        loss = torch.full((), mean, device=self._trainer.strategy.root_device)
        reason = _OF_ANOTHER_BATCH if self._rebatch else _CANNOT_BE_SENT
        self._outputs = [extras | {key: _Unsent(key, reason) for key in unsent} | {"loss": loss}]

    def _place_of(self, position: int) -> int:
        return self._count - 1 if self._rebatch else min(position // self._ranks, self._count - 1)

    def _micro_batch(self, loop: Loop, micro_batch: MicroBatch) -> tuple[Any, ...]:
        position = micro_batch.position
        self._results.batch = batch = internals.prepare_batch(self._trainer, micro_batch.data)
        self._results.samples = micro_batch.samples if self._rebatch else None
        place = self._place_of(position)
        index = self._first if self._rebatch else self._first + place
        with (
            internals.in_training_step(self._module, is_last_batch=self._is_last_step and place + 1 == self._count),
            replaced(self._connection, "is_in_batch", True),
        ):
            output = self._training_step(batch, index) if self._takes_index else self._training_step(batch)
        extras = dict(output) if isinstance(output, Mapping) else {"loss": output}
        loss = extras.pop("loss", None)
        if output is not None and not isinstance(loss, Tensor):
            raise UsageError("training_step must return the loss as a tensor, a dict that has it under 'loss', or None")
        if loss is not None:
            weight = extras.pop("weight", micro_batch.samples) if self._rebatch else 1.0
            loop.backward(loss, weight, getattr(self._trainer.precision_plugin, "scaler", None))
        extras = extras if self._needs_extras and not position % self._ranks else {}
        unsent = [key for key, value in extras.items() if self._rebatch or not can_send(value)]
        return loss is not None, {key: value for key, value in extras.items() if key not in unsent}, unsent

    def _take_gradients(self, rounds: int) -> None:
        """Hide them from `zero_grad`. Lightning divides by `accumulate_grad_batches` even in a short step."""
        results = cast(Committed, self._done).metrics.results
        sizes = [each.samples if self._rebatch else 1 for each in results]
        share = sum(itertools.compress(sizes, (each.has_loss for each in self._micro_batches))) / sum(sizes)
        factor = share * rounds / self._trainer.accumulate_grad_batches
        for parameter in self._module.parameters():
            if (gradient := parameter.grad) is not None:
                self._gradients[parameter] = gradient if factor == 1 else gradient.mul_(factor)
                parameter.grad = None
