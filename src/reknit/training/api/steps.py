"""`Step`: the script's inner loop."""

import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from reknit.errors import UsageError
from reknit.training.process.frames import find_loop
from reknit.training.reduce.early_exit import ends_loop_body
from reknit.training.step.runner import Committed, StepRunner
from reknit.training.tensors import to_device


class Step:
    """Iterate it for this worker's micro-batches. Afterwards `.grad` holds the mean over the whole step.

    Each further iteration is another pass over the same samples, with a gradient of its own.
    """

    def __init__(self, runner: StepRunner, number: int, epoch: int) -> None:
        self._runner, self._number, self._epoch = runner, number, epoch
        self._result: Committed | None = None
        """Of the latest pass."""
        self._loop: tuple[CodeType, int] | None = None

    def __iter__(self) -> Iterator[Any]:
        """When a peer is lost, this drops the partial work and yields a new share."""
        self._runner.allow_round("`for batch in step`", self._number)
        self._loop = find_loop()
        while True:
            for batch in self._runner.begin():
                with self._runner.micro_batch(batch):
                    yield to_device(batch.data, self._runner.device)
            if isinstance(outcome := self._runner.finish(), Committed):
                self._result = outcome
                return

    def backward(self, loss: Tensor, *, weight: float | Tensor | None = None, scaler: GradScaler | None = None) -> None:
        """Add this micro-batch to the step, whose gradient is Σ weight·grad / Σ weight.

        `loss` is the micro-batch's mean, and `weight` is what it is a mean over: by default, its samples. A weight
        of 0 skips the micro-batch, even if its loss is NaN.
        """
        caller = sys._getframe(1)
        self._runner.backward(loss, weight, scaler, is_final=ends_loop_body(caller.f_code, caller.f_lasti, self._loop))

    def record(self, **values: float | Tensor) -> None:
        """Record this micro-batch's means. `metrics` has the whole step's, weighted as the backward was."""
        self._runner.record(values)

    def gather(self, fn: Callable[[Any], Any]) -> Any:
        """What `fn(batch)` returns for every micro-batch of the step, concatenated in their order.

        Every member calls it, outside the inner loop. `fn` runs under `no_grad`, with the random numbers that the next
        pass will have, and its writes to buffers are dropped.
        """
        self._runner.allow_round("step.gather", self._number)
        return self._runner.gathers.gather(fn, self._runner.device)

    def splice(self, gathered: Tensor, own: Tensor) -> Tensor:
        """A gathered tensor with `own` as this micro-batch's rows.

        A loss over the result is the whole step's, and `backward` then gives the step its true gradient.
        """
        return self._runner.splice(gathered, own)

    @property
    def number(self) -> int:
        """From 1 in each loop, counting over all resumes."""
        return self._number

    @property
    def epoch(self) -> int:
        """From 0: the epoch of the step's first sample."""
        return self._epoch

    @property
    def world_size(self) -> int:
        is_current = self._runner.is_in_pass and self._runner.passes.step == self._number
        return (self._runner if is_current else self._result or self._runner).world_size

    @property
    def ends_epoch(self) -> bool:
        """For a stream this is known only after the inner loop."""
        if self._result is None and (foreseen := self._runner.passes.ends_epoch) is not None:
            return foreseen
        return self._after_inner_loop("ends_epoch").ends_epoch

    @property
    def loss(self) -> float:
        """The latest pass's weighted mean over the whole step, unscaled. NaN if every weight was 0."""
        return self._after_inner_loop("loss").metrics.loss

    @property
    def metrics(self) -> dict[str, float]:
        return self._after_inner_loop("metrics").metrics.means

    @property
    def samples(self) -> int:
        return self._after_inner_loop("samples").metrics.samples

    @property
    def weight(self) -> float:
        return self._after_inner_loop("weight").metrics.weight

    def _after_inner_loop(self, name: str) -> Committed:
        if self._result is None:
            raise UsageError(f"step.{name} covers the whole step: read it after the inner loop")
        return self._result

    def __repr__(self) -> str:
        return f"Step(number={self._number}, epoch={self._epoch})"
