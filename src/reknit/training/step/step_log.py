"""Each step's row in the event log."""

import math
import time

from msgspec.structs import replace

from reknit.core.events import StepRow
from reknit.training.process.client import Client
from reknit.training.process.status import Status
from reknit.training.rounds.logged_steps import FEW_STEPS
from reknit.training.rounds.recovery_timer import RecoveryTimer
from reknit.training.state.progress import Progress
from reknit.training.step.observer import Attempt, Committed, Observer
from reknit.training.step.optimizer_hooks import OptimizerHooks


class StepLog(Observer):
    """A row is sent when its step's first pass commits. In a job that has had further passes, it waits for those."""

    def __init__(
        self, client: Client, status: Status, progress: Progress, optimizers: OptimizerHooks, timer: RecoveryTimer
    ) -> None:
        self._client = client
        self._progress = progress
        self._optimizers = optimizers
        self._timer = timer
        self._last_commit = 0.0
        self._row: StepRow | None = None
        self._status = status
        self._urgent_through = 0
        """A resume compares the first steps after a checkpoint with the log, so those must not die with the workers."""

    def after_commit(self, attempt: Attempt, committed: Committed) -> None:
        loss = _if_finite(committed.metrics.loss)
        means = {name: _if_finite(mean) for name, mean in committed.metrics.means.items()}
        if attempt.is_further:
            self._row = self._row and replace(self._row, loss=loss, metrics=self._row.metrics | means)
            return
        began = max(self._last_commit, self._timer.ready_at)
        self._last_commit = time.monotonic()
        seconds = round(self._last_commit - began, 6)
        self._status.note_step(seconds)
        rate = self._optimizers.learning_rate()
        samples = committed.metrics.samples
        self._row = StepRow(
            attempt.step, round(time.time(), 4), seconds, loss, samples, committed.world_size, rate, means
        )
        if not self._progress.further_weights:
            self.close()

    def leave_step(self, step: int) -> None:
        self.close()

    def before_save(self, is_final: bool) -> None:
        self._urgent_through = self._progress.step + FEW_STEPS

    def close(self) -> None:
        row = self._row
        self._row = None
        if row is not None:
            self._client.log_step(row, is_urgent=row.number <= self._urgent_through)


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
