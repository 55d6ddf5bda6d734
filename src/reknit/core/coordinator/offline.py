"""What a node does without its store. No clock or thread is here.

A group that is healthy needs no store, and trains on. Nothing new can be decided, though: another part of the job
may have the store, and two parts must never both regroup. So a node whose workers need a decision waits for half the
join timeout, and then shuts down: one of its workers saves the state, and all leave.

A group does not train on if the job has nodes outside it. If those have the store, they will take the group for dead
and resume from a checkpoint, so it pauses first.
"""

import msgspec
from msgspec.structs import replace

from reknit.core.coordinator.context import CoordinatorContext
from reknit.core.events import Event, Kind, Outcome
from reknit.core.messages import Action, Directive
from reknit.core.record import (
    EXIT_REQUEUE,
    DesiredState,
    JobResult,
    NodeView,
    Record,
    Settings,
    StoreProblem,
    Update,
    WorkerView,
)

_QUIET_S = 3.0
"""The start of a TCPStore is not worth a message."""


class StoreOutage:
    """One unbroken stretch in which the store does not answer."""

    def __init__(self, store: str, settings: Settings, now: float) -> None:
        self.has_warned = self._has_said_it_waits = False
        self._store = store
        self._settings = settings
        self._began = now
        self._needed_since: float | None = None
        self._moved: tuple[list[int], float] = ([], now)
        self._paused: Record | None = None
        self._shutdown: _LocalShutdown | None = None

    @property
    def is_final(self) -> bool:
        """This node has acted on its own, and must not go back to the store."""
        return self._shutdown is not None

    def step(self, last: Update, problem: StoreProblem | None, view: NodeView, now: float) -> Update:
        """Return what to act on, given the last that the store said. `problem` may be None once this is final."""
        if self._shutdown is not None:
            return self._shutdown.step(view, now)
        assert problem is not None
        record = last.record
        if record is None or (record.attempt == 0 and not record.launched):
            return self._before_the_job(problem.reason, view, now)

        events = []
        stopping = problem.hopeless or view.leaving or view.stop is not None
        lasting = now - self._began > self._settings.heartbeat_timeout_s / 2
        pausing = stopping or (lasting and problem.contested)
        if not self.has_warned and (lasting or problem.hopeless):
            self.has_warned = True
            outlook = "Training pauses" if pausing else "Workers carry on, but cannot regroup without it"
            message = f"lost {self._store}: {problem.reason}. {outlook}"
            events.append(Event(kind=Kind.WARNING, message=message))
        if self._is_time_to_shut_down(record, view, now, hurry=stopping):
            self._shutdown = _LocalShutdown(record, f"lost {self._store} ({problem.reason})", now)
            update = self._shutdown.step(view, now)
            return Update(update.record, update.entries, update.result, events + update.events)
        if pausing and record.directive.action is Action.TRAIN:
            record = self._paused = self._paused or replace(record, directive=replace(record.directive, pause=True))
        return Update(record, last.entries, None, events)

    def _before_the_job(self, problem: str, view: NodeView, now: float) -> Update:
        timeout_s = self._settings.join_timeout_s
        if view.stop is not None or view.leaving:
            return Update(result=view.stop or JobResult(Outcome.STOPPED, 0, f"stopped while waiting for {self._store}"))
        if now - self._began > timeout_s:
            reason = f"gave up after waiting {timeout_s:g} s for {self._store}: {problem}"
            return Update(result=JobResult(Outcome.FAILED, EXIT_REQUEUE, reason))
        if self._has_said_it_waits or now - self._began < _QUIET_S:
            return Update()
        self._has_said_it_waits = True
        message = f"waiting up to {timeout_s:g} s for {self._store}: {problem}"
        return Update(events=[Event(kind=Kind.WAITING, message=message)])

    def _is_time_to_shut_down(self, record: Record, view: NodeView, now: float, *, hurry: bool) -> bool:
        if not self._needs_a_decision(record, view, now, hurry=hurry):
            self._needed_since = None
            return False
        if self._needed_since is None:
            self._needed_since = now
        patience_s = self._settings.join_timeout_s / 2
        if hurry or _has_finished(record, view):
            return now - self._began >= min(patience_s, self._settings.heartbeat_timeout_s)
        return now - self._needed_since >= patience_s

    def _needs_a_decision(self, record: Record, view: NodeView, now: float, *, hurry: bool) -> bool:
        workers = _own_workers(record, view)
        if not record.healing:
            exits = [worker.exit for worker in workers.values() if worker.exit]
            # A worker may have called `reknit.init` just after the store failed, which the record does not show.
            waiting = any(worker.report.at for worker in workers.values())
            return hurry or waiting or len(exits) == len(workers) or any(exit.status for exit in exits)
        if record.directive.action is Action.RELEASE:
            has_gone_on = any(worker.report.loop > record.loop for worker in workers.values())
            return has_gone_on or all(worker.exit for worker in workers.values())
        members = [worker for key, worker in workers.items() if key in record.directive.group]
        if not members or any(worker.exit or worker.report.at for worker in members):
            return True
        # A frozen peer breaks nothing, and nobody is left to say that it is stuck.
        moves = [worker.position.moves for worker in members]
        if moves != self._moved[0]:
            self._moved = (moves, now)
        allowance_s = max(worker.position.allowance_s for worker in members)
        return now - self._moved[1] > self._settings.step_timeout_s + allowance_s


class _LocalShutdown:
    """REPORT, SAVE and DISMISS, issued in a copy of the record that only this node's workers ever see."""

    def __init__(self, record: Record, cause: str, now: float) -> None:
        self._record = record
        self._cause = cause
        self._began = now
        self._first_generation = record.directive.generation + 1
        self._result: JobResult | None = None

    def step(self, view: NodeView, now: float) -> Update:
        events = [] if self._result else self._advance(view, now - self._began)
        directive = self._record.directive
        writer = view.workers.get(directive.group[0]) if directive.action is Action.SAVE else None
        entries = writer.entries if writer else None
        is_current = entries is not None and entries.generation == directive.generation
        return Update(self._record, entries if is_current else None, self._result, events)

    def _advance(self, view: NodeView, elapsed_s: float) -> list[Event]:
        record, directive, settings = self._record, self._record.directive, self._record.settings
        workers = _own_workers(record, view)
        alive = {key: worker for key, worker in workers.items() if key in directive.group and not worker.exit}
        answered = {
            key: worker.report
            for key, worker in alive.items()
            if worker.report.at and worker.report.generation == directive.generation
        }
        if directive.generation < self._first_generation:
            if not record.healing or not alive or directive.action is Action.RELEASE:
                self._end(view, "")
            else:
                self._direct(Action.REPORT, list(alive))
        elif directive.action is Action.REPORT:
            if len(answered) < len(alive) and elapsed_s < min(settings.step_timeout_s, settings.join_timeout_s / 8):
                return []
            fit = [
                (report.round, key)
                for key, report in answered.items()
                if report.holds_state and not report.holds_sum and not (report.at and report.at.is_within_step)
            ]
            if any(report.shards for report in answered.values()):
                self._end(view, ", and no worker can save a sharded state alone")
                return []
            if not fit:
                self._end(view, ", with no worker here at a point where it could save")
                return []
            writer = max(fit)[1]
            self._direct(Action.SAVE, [writer])
            step = answered[writer].step
            return [Event(kind=Kind.WARNING, message=f"{self._cause}: saving step {step} and leaving", step=step)]
        elif answered:
            (report,) = answered.values()
            problem = report.problem or report.broken
            self._end(view, f", and could not save: {problem}" if problem else f", and stopped at step {report.step}")
        elif not alive or elapsed_s > settings.join_timeout_s * 0.4:
            self._end(view, ", and could not save in time" if alive else ", and the worker that was saving was lost")
        return []

    def _direct(self, action: Action, group: list[int]) -> None:
        last = self._record.directive
        directive = Directive(
            generation=last.generation + 1, action=action, version=last.version, group=tuple(group), lead=group[0]
        )
        self._record = replace(self._record, directive=directive)

    def _end(self, view: NodeView, suffix: str) -> None:
        record = self._record
        failures = [worker.exit for worker in _own_workers(record, view).values() if worker.exit and worker.exit.status]
        first = min(failures, key=lambda exit: (exit.is_secondary, exit.onset), default=None)
        if view.stop is not None:
            self._result = replace(view.stop, reason=f"{view.stop.reason}; {self._cause}{suffix}")
        elif view.leaving:
            self._result = JobResult(Outcome.STOPPED, 0, f"{self._cause}{suffix}")
        elif _has_finished(record, view):
            self._result = JobResult(Outcome.FINISHED, 0, f"this node's workers have finished, having {self._cause}")
        else:
            also = f"; a worker here {first.summary}" if first else ""
            detail = first.detail if first else None
            self._result = JobResult(Outcome.FAILED, EXIT_REQUEUE, self._cause + suffix + also, detail)
        self._record = msgspec.json.decode(msgspec.json.encode(record), type=Record)
        ctx = CoordinatorContext(self._record)
        ctx.views[view.id] = view
        ctx.end(self._result)


def _own_workers(record: Record, view: NodeView) -> dict[int, WorkerView]:
    return {key: worker for key, worker in view.workers.items() if key in record.workers}


def _has_finished(record: Record, view: NodeView) -> bool:
    """Whether this node's workers have all run their script to its end."""
    due = [
        view.workers.get(key)
        for key, spec in record.workers.items()
        if spec.node == view.id and (spec.desired is DesiredState.RELEASED or not record.healing)
    ]
    return bool(due) and all(worker and worker.exit and worker.exit.status == 0 for worker in due)
