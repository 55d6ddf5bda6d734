"""Stands in for the supervisor under plain `python train.py`, with the real coordinator in this process."""

import sys
import threading
import time
from collections.abc import Callable

from reknit.core.coordinator import Coordinator
from reknit.core.events import Event, Kind, Outcome, StepRow
from reknit.core.messages import Entries, FromWorker, Order, Position, Report, Welcome
from reknit.core.record import NodeView, Record, Settings, WorkerView
from reknit.errors import CheckpointError, Stopped


class SoloLink:
    """Has the face of `Link`."""

    def __init__(self) -> None:
        self.worker = 0
        self.entries = Entries(0, {})
        self.changed = threading.Condition()
        self.on_new_turn: Callable[[], None] = lambda: None
        self.total_steps: int | None = None
        self.welcome = Welcome(
            founder=True, run_dir="", gauge="", stack_file="", address="", backend="gloo", heartbeat_timeout_s=0.0
        )
        self._view = NodeView(id="", name="", address="", slots=[0], attempt=0)
        self._coordinator = Coordinator(Record(job="0", settings=Settings(), coordinator=""))
        self._decide()

    @property
    def order(self) -> Order:
        return self._coordinator.record.order_for(self.worker)

    def send(self, message: FromWorker) -> None:
        if isinstance(message, Report):
            self._view.workers[self.worker] = WorkerView(greeted=True, report=message)
            self._decide()

    def note(self, event: Event) -> None:
        if event.kind in (Kind.WARNING, Kind.RESUMED):
            print(f"reknit: {event.message}", file=sys.stderr)

    def log_step(self, row: StepRow) -> None:
        """There is no run folder, and so no event log."""

    def show(self, position: Position) -> None:
        """Nobody watches."""

    def dismissal(self, order: Order, signal_number: int | None) -> BaseException:
        verdict = self._coordinator.record.verdict
        if verdict and verdict.outcome is Outcome.FAILED:
            return CheckpointError(verdict.reason)
        return Stopped("the job was stopped", 128 + signal_number if signal_number else 0)

    def _decide(self) -> None:
        now = time.monotonic()
        self._coordinator.observe(self._view, now)
        for event in self._coordinator.decide(now):
            self.note(event)
