"""One training step, as the script sees it."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from reknit.errors import UsageError
from reknit.training.tally import Tally

if TYPE_CHECKING:
    from reknit.training.trainer import Trainer


class Step:
    """Iterate it once, for this worker's micro-batches. Afterwards `.grad` holds the mean over the whole step."""

    def __init__(self, trainer: "Trainer", number: int, epoch: int) -> None:
        self._trainer, self._number, self._epoch = trainer, number, epoch
        self._is_begun = False
        self._result: tuple[Tally, int, bool] | None = None

    def __iter__(self) -> Iterator[Any]:
        """When a peer is lost, this drops the partial work and yields a new share."""
        if self._is_begun:
            raise UsageError(
                f"step {self._number} was iterated a second time: do all the work for a micro-batch in one inner loop"
            )
        self._is_begun = True
        self._result = yield from self._trainer.run_step()

    def backward(self, loss: Tensor, *, weight: float | Tensor | None = None, scaler: GradScaler | None = None) -> None:
        """Add this micro-batch to the step, whose gradient is Σ weight·grad / Σ weight.

        `loss` is the micro-batch's mean, and `weight` is what it is a mean over: by default, its samples. A weight
        of 0 skips the micro-batch, even if its loss is NaN.
        """
        self._trainer.backward(loss, weight, scaler)

    def record(self, **values: float | Tensor) -> None:
        """Note this micro-batch's means. `metrics` has the whole step's, weighted as the backward was."""
        self._trainer.record(values)

    @property
    def number(self) -> int:
        """From 1, counting over all resumes."""
        return self._number

    @property
    def epoch(self) -> int:
        """From 0: the epoch of the step's first sample."""
        return self._epoch

    @property
    def world_size(self) -> int:
        return self._result[1] if self._result else self._trainer.rounds.world_size

    @property
    def ends_epoch(self) -> bool:
        """For a stream this is known only after the inner loop."""
        if self._result is None and (foreseen := self._trainer.will_end_epoch()) is not None:
            return foreseen
        return self._after_inner_loop("ends_epoch")[2]

    @property
    def loss(self) -> float:
        """The weighted mean over the whole step, unscaled. NaN if every weight was 0."""
        return self._after_inner_loop("loss")[0].loss

    @property
    def metrics(self) -> dict[str, float]:
        return self._after_inner_loop("metrics")[0].means

    @property
    def samples(self) -> int:
        return self._after_inner_loop("samples")[0].samples

    @property
    def weight(self) -> float:
        return self._after_inner_loop("weight")[0].weight

    def _after_inner_loop(self, name: str) -> tuple[Tally, int, bool]:
        if self._result is None:
            raise UsageError(f"step.{name} covers the whole step: read it after the inner loop")
        return self._result

    def __repr__(self) -> str:
        return f"Step(number={self._number}, epoch={self._epoch})"
