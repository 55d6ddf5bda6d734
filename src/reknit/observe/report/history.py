"""A whole run, resumes included, laid out on one time axis."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from reknit.core.events import Event, Kind, RosterRow, StepRow
from reknit.core.membership import WorkerState
from reknit.observe.steps import StepDeduplicator

Floats = NDArray[np.float64]

_SLACK_S = 2.0
"""Allows for the time that a failure takes to reach the lead, and for clocks that differ."""
_PLOTTED_METRICS = 12
"""Every value is kept only for this many names, the first that the script records."""


class StepSeries(NamedTuple):
    """One column for the loop and for each number in `StepRow`, with NaN for None."""

    loop: Floats
    number: Floats
    time: Floats
    seconds: Floats
    loss: Floats
    samples: Floats
    world_size: Floats
    learning_rate: Floats


class Curve(NamedTuple):
    """One quantity over the steps that have it."""

    loop: Floats
    time: Floats
    value: Floats


class _Restart(NamedTuple):
    """The job goes on from this loop and step, so the rows before that lie beyond them may be void."""

    rows_before: int
    kind: Kind
    loop: int
    step: int


@dataclass
class Interval:
    start: float
    end: float
    state: str
    """A `WorkerState`, or "lead"."""


@dataclass
class WorkerSpan:
    """One worker, from its first appearance to its last."""

    id: int
    node: str
    intervals: list[Interval] = field(default_factory=list)
    joined: float | None = None
    left: float | None = None
    lost: float | None = None


@dataclass
class Incident:
    """All the failures that happen before the next committed round."""

    time: float
    failures: list[Event] = field(default_factory=list)
    injected: bool = False
    recovery: Event | None = None
    member_failed: bool = False
    continuation: str | None = None
    """How the job continued. This is shown if no recovery was timed."""


class History:
    """Times are seconds of running: the wait between the end of a job and its resume is cut out."""

    def __init__(self) -> None:
        self.spans: list[WorkerSpan] = []
        self.incidents: list[Incident] = []
        self.sizes: list[tuple[float, int]] = []
        self.checkpoints: list[tuple[float, Event]] = []
        self.relaunches: list[float] = []
        self.regrouping_s = 0.0
        """The time spent on joins and drains."""
        self.join_delay_s = 0.0
        """How much of the committed steps' time the members waited for joiners."""
        self.now = 0.0
        self.metrics: dict[str, tuple[Curve, Curve]] = {}
        """Filled in by `finish`: each plotted metric in the steps that count, and in the void ones."""

        self._origin: float | None = None
        self._job: str | None = None
        self._gap: tuple[float, float] | None = None
        """The interval to cut out if the supervisor that has just started turns out to begin a new job."""
        self._workers: dict[int, WorkerSpan] = {}
        self._present: set[int] = set()
        self._version = 0
        self._targets: set[int | None] = set()
        self._incident: Incident | None = None
        self._recoveries: set[tuple[int | None, int, int | None]] = set()
        self._steps = StepDeduplicator()
        self._cells = array("d")
        self._recorded: dict[str, tuple[array[int], array[float]]] = {}
        """For each plotted metric, the indices of the rows that have it, and its values."""
        self._restarts: list[_Restart] = []

    def apply(self, event: Event) -> None:
        self._set_clock(event)
        self._add_steps(event.loop, self._steps.new_steps(event))
        span = None if event.worker is None else self._workers.get(event.worker)
        match event.kind:
            case Kind.STEPS if (
                self._incident and event.steps and event.steps[-1].time > self._incident.failures[-1].time
            ):
                self._close_incident("carried on")
            case Kind.ROSTER if (event.version or 0) >= self._version:  # Another node's copy can come late.
                self._version = event.version or 0
                self._apply_roster(event.workers or [])
                self.sizes.append((self.now, event.world_size or 0))
            case Kind.LAUNCHED:
                self._restarts.append(_Restart(self._rows, event.kind, 1, 0))
                self._close_incident("restarted")
            case Kind.RESUMED:
                self._close_incident("resumed")
                while self._restarts and self._restarts[-1][:2] == (self._rows, Kind.LAUNCHED):
                    self._restarts.pop()  # That launch did not start from nothing after all.
                self._restarts.append(_Restart(self._rows, event.kind, event.loop, event.step or 0))
            case Kind.LOOP_STARTED:
                self._restarts.append(_Restart(self._rows, event.kind, event.loop, 0))
            case Kind.CHAOS:
                self._targets.add(event.worker)
            case Kind.WORKER_LOST | Kind.NODE_LOST:
                self._add_failure(event, was_member=span is None or span.intervals[-1].state != WorkerState.PENDING)
                if span:
                    span.lost = self.now
            case Kind.WORKER_JOINED if span and span.joined is None:
                span.joined = self.now
            case Kind.WORKER_LEFT if span:
                span.left = self.now
            case Kind.RECOVERED if (event.version, event.loop, event.step) not in self._recoveries:
                self._recoveries.add((event.version, event.loop, event.step))
                self._add_recovery(event)
            case Kind.JOIN_DELAY:
                self.join_delay_s += event.seconds or 0.0
            case Kind.CHECKPOINT:
                self.checkpoints.append((self.now, event))

    def finish(self) -> tuple[StepSeries, StepSeries]:
        """Close the workers' intervals. Return the steps that count, and those that a resume made void."""
        self._apply_roster([])
        rows = np.frombuffer(self._cells).reshape(-1, len(StepSeries._fields))
        logged = StepSeries(*rows.T)
        void = self._find_void(logged)
        for name, (indices, values) in self._recorded.items():
            at = np.asarray(indices)
            curve, by_time = (logged.loop[at], logged.time[at], np.asarray(values)), np.argsort(logged.time[at])
            counted, undone = by_time[~void[at[by_time]]], by_time[void[at[by_time]]]
            self.metrics[name] = Curve(*(x[counted] for x in curve)), Curve(*(x[undone] for x in curve))
        attempt = np.searchsorted([restart.rows_before for restart in self._restarts], np.arange(len(rows)), "right")
        order = np.lexsort((logged.number, logged.loop, attempt))
        return StepSeries(*rows[order[~void[order]]].T), StepSeries(*rows[order[void[order]]].T)

    def _find_void(self, logged: StepSeries) -> NDArray[np.bool_]:
        """Go back through the log, lowering at each restart the last step of each loop that still counts."""
        loops, loop_of = np.unique(logged.loop, return_inverse=True)
        last_valid, is_trained_later = np.full(len(loops), np.inf), np.zeros(len(loops), bool)
        void, end = np.zeros(self._rows, bool), self._rows
        for start, kind, loop, step in reversed([_Restart(0, Kind.LAUNCHED, 1, 0), *self._restarts]):
            void[start:end] = logged.number[start:end] > last_valid[loop_of[start:end]]
            is_trained_later[loop_of[start:end]], end = True, start
            is_retrained = is_trained_later[loops == loop].any()
            # A launch that has neither resumed nor trained yet voids nothing.
            if step or is_retrained or kind is Kind.LOOP_STARTED:
                last_valid[loops == loop] = np.minimum(last_valid[loops == loop], step)
            # A resume that only passes through a finished loop leaves the later ones as they are.
            if is_retrained or kind is Kind.LOOP_STARTED:
                last_valid[loops > loop] = 0
        return void

    @property
    def _rows(self) -> int:
        return len(self._cells) // len(StepSeries._fields)

    def _set_clock(self, event: Event) -> None:
        if self._origin is None:
            self._origin = event.time
        if event.kind is Kind.JOB_STARTED:
            self._gap = self._gap or (self.now, event.time - self._origin)
        elif event.seq is not None or event.kind is Kind.STEPS:
            if self._job and event.job and event.job != self._job:
                self._begin_another_job()
            self._job, self._gap = event.job or self._job, None
        self.now = max(self.now, event.time - self._origin)

    def _begin_another_job(self) -> None:
        assert self._origin is not None
        self.now, began = self._gap or (self.now, self.now)
        self._origin += began - self.now
        self._apply_roster([])
        self.sizes.append((self.now, 0))
        self.relaunches.append(self.now)
        self._workers, self._version, self._incident = {}, 0, None
        self._targets.clear()
        self._recoveries.clear()

    def _add_steps(self, loop: int, rows: list[StepRow]) -> None:
        origin, nan = self._origin or 0.0, np.nan
        for row in rows:
            if row.metrics:
                self._add_metrics(row.metrics)
            loss, rate = nan if row.loss is None else row.loss, nan if row.learning_rate is None else row.learning_rate
            time = row.time - origin
            self._cells.extend((loop, row.number, time, row.seconds, loss, row.samples, row.world_size, rate))

    def _add_metrics(self, metrics: dict[str, float | None]) -> None:
        recorded, index = self._recorded, self._rows
        for name in metrics:
            if len(recorded) == _PLOTTED_METRICS:
                break
            if name not in recorded:
                recorded[name] = array("I"), array("d")
        for name, (indices, values) in recorded.items():
            if name in metrics:
                indices.append(index)
                values.append(np.nan if (mean := metrics[name]) is None else mean)

    def _add_failure(self, event: Event, *, was_member: bool) -> None:
        if self._incident is None:
            self._incident = Incident(self.now)
            self.incidents.append(self._incident)
        self._incident.failures.append(event)
        self._incident.injected |= event.worker is not None and event.worker in self._targets
        self._incident.member_failed |= was_member

    def _add_recovery(self, event: Event) -> None:
        """A recovery belongs to the latest incident if its pause had begun by then, and else to a join or a drain."""
        seconds = event.seconds or 0.0
        latest = self.incidents[-1] if self.incidents else None
        is_awaited = latest is not None and latest.member_failed and latest.recovery is None
        if latest and is_awaited and event.time - seconds < latest.failures[-1].time + _SLACK_S:
            latest.recovery, self._incident = event, None
        else:
            self.regrouping_s += seconds - (event.phases or {}).get("redo", 0.0)  # Nothing was done twice.

    def _close_incident(self, continuation: str) -> None:
        if self._incident:
            self._incident.continuation, self._incident = continuation, None

    def _apply_roster(self, roster: list[RosterRow]) -> None:
        for worker in self._present:
            self._workers[worker].intervals[-1].end = self.now
        before, self._present = self._present, set()
        for row in roster:
            if row.state == WorkerState.REMOVED:
                continue
            if (span := self._workers.get(row.id)) is None:
                span = self._workers[row.id] = WorkerSpan(row.id, row.node)
                self.spans.append(span)
            state = "lead" if row.is_lead and row.state == WorkerState.ACTIVE else row.state
            if row.id not in before or span.intervals[-1].state != state:
                span.intervals.append(Interval(self.now, self.now, state))
            self._present.add(row.id)
