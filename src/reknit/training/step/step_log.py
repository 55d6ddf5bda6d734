"""Each step's row in the event log."""

import math
import time

from msgspec.structs import replace

from reknit.core.events import StepRow
from reknit.training.context import Context
from reknit.training.step.metrics import RoundMetrics


class StepLog:
    """A row is sent when its step's first pass commits. In a job that has had further passes, it waits for those."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._last_commit = 0.0
        self._row: StepRow | None = None

    def note_pass(self, metrics: RoundMetrics, world_size: int, rate: float | None, *, is_further: bool) -> None:
        context, loss = self._context, _if_finite(metrics.loss)
        means = {name: _if_finite(mean) for name, mean in metrics.means.items()}
        if is_further:
            self._row = self._row and replace(self._row, loss=loss, metrics=self._row.metrics | means)
            return
        now, progress = time.monotonic(), context.state.progress
        seconds, self._last_commit = round(now - max(self._last_commit, context.rounds.timer.ready_at), 6), now
        self._row = StepRow(
            progress.step, round(time.time(), 4), seconds, loss, metrics.samples, world_size, rate, means
        )
        if not progress.further_weights:
            self.flush()

    def flush(self) -> None:
        row, self._row = self._row, None
        if row is not None:
            self._context.client.log_step(row)


def _if_finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
