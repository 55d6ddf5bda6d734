"""The current state of a job, computed from its events in constant memory."""

import itertools
from collections import deque

from reknit.core.events import STEP_PARTS, Event, Kind, Outcome, PaceRow, RosterRow, StepRow, count
from reknit.observe import text
from reknit.observe.steps import RESTARTS, StepDeduplicator

_RECENT_STEPS = 200
_PROGRESS_EVERY_S = 30.0
_STALL_S = 10.0
"""How late a step must be before the job is shown as stalled."""
_NAMED_SLOW = 8
_MAX_METRICS = 1000
"""A script may make up a new name in every step."""

ROUTINE = {Kind.JOB_ENDED, Kind.WORKER_ADDED, Kind.WORKER_LEAVING, Kind.GROUPED, Kind.ENDING}
"""These are not shown to the user, because they are routine or a more informative event soon follows."""
_NOT_LISTED = ROUTINE | {Kind.JOB_STARTED, Kind.REGROUPING, Kind.CHECKPOINT}
"""Only the latest few events are listed, and these would crowd out the ones that matter."""

_ACTIVITY = {
    Kind.WAITING: "waiting",
    Kind.LAUNCHED: "starting",
    Kind.WORKER_LOST: "recovering",
    Kind.NODE_LOST: "recovering",
    Kind.GROUPED: "training",
    Kind.LOOP_STARTED: "training",
    Kind.SAVING: "saving",
    Kind.RELEASED: "finishing",
    Kind.ENDING: "ending",
}


class JobState:
    def __init__(self) -> None:
        self.activity = "starting"
        self._activity_since = 0.0
        self._steps = StepDeduplicator()
        self._planned: tuple[int, int | None] = (1, None)
        """A loop, and its number of steps."""
        self.metrics: dict[str, float | None] = {}
        """The latest value of everything recorded in this loop, since a step need not record every metric."""
        self.version = 0
        self.world_size = 0
        self.workers: list[RosterRow] = []
        self.faults = 0
        """Workers lost, over every resume."""
        self.lost_s = 0.0
        """The time that recovering from them took, and that the members have waited for joiners."""
        self._is_recovering = False
        self._redone = (0, 0.0)
        """The step that ended the last recovery, and the time that was counted for it."""
        self.paces: dict[int, PaceRow] = {}
        """Each worker's latest pace."""
        self.checkpoint: Event | None = None
        """The newest checkpoint that a resume would load, so not a named one."""
        self.latest_events: deque[Event] = deque(maxlen=5)
        self.started: float | None = None
        """When the first supervisor of the latest launch started."""
        self._job: str | None = None
        self._arrived: float | None = None
        self._recent: deque[StepRow] = deque(maxlen=_RECENT_STEPS)

    def apply(self, event: Event) -> list[StepRow]:
        """Return the steps that the event adds, which leaves out those that were already reported."""
        loop, rows = self.loop, self._steps.new_steps(event)
        self._note_launch(event)
        if event.kind in RESTARTS or self.loop != loop:
            self._recent.clear()
            self.metrics.clear()
        if (
            event.message
            and event.kind not in _NOT_LISTED
            and (self._is_recovering or event.kind is not Kind.RECOVERED)
        ):
            self.latest_events.append(event)
        if event.kind in _ACTIVITY and self.activity != "ending":
            self.activity, self._activity_since = _ACTIVITY[event.kind], event.time
        match event.kind:
            case Kind.STOP_REFUSED:
                self.activity = "training"
            case Kind.STEPS if event.loop == self.loop:
                self._planned = event.loop, event.total_steps
                if rows and rows[-1].number == self.step:
                    self._advance(rows)
            case Kind.ROSTER:
                self.workers = event.workers or []
                self.version = event.version or 0
                self.world_size = event.world_size or 0
            case Kind.WORKER_STARTED if self.activity == "starting":
                # Nothing more is known about a script that does not call `reknit.init`.
                self.activity = "running"
            case Kind.JOB_STARTED if self.activity in ("ending", *Outcome):
                self.activity, self.started = "starting", None
            case Kind.WORKER_LOST:
                self.faults += 1
                self._is_recovering = True
            case Kind.RECOVERED:
                self._count_pause(event)
            case Kind.JOIN_DELAY:
                step, counted_s = self._redone
                is_same_wait = 0 < (event.step or 0) - step <= 2
                self.lost_s += max((event.seconds or 0.0) - counted_s * is_same_wait, 0.0)
            case Kind.PACE:
                self.paces = {row.worker: row for row in event.paces or []}
            case Kind.LAUNCHED:
                self.paces = {}
            case Kind.CHECKPOINT if event.name is None:
                self.checkpoint = event
            case Kind.JOB_ENDED if event.outcome:
                self.activity = event.outcome
        return rows

    @property
    def loop(self) -> int:
        return self._steps.loop

    @property
    def step(self) -> int:
        """The newest step of `loop`. The total, the pace and the estimate are those of that loop too."""
        return self._steps.newest

    @property
    def total_steps(self) -> int | None:
        loop, steps = self._planned
        return steps if loop == self.loop else None

    @property
    def has_progress(self) -> bool:
        return self.step > 0 or self.loop > 1

    @property
    def last(self) -> StepRow | None:
        return self._recent[-1] if self._recent else None

    @property
    def samples_per_second(self) -> float | None:
        seconds = sum(row.seconds for row in self._recent)
        return sum(row.samples for row in self._recent) / seconds if seconds > 0 else None

    @property
    def seconds_left(self) -> float | None:
        if self.total_steps is None or not self._recent:
            return None
        return max(self.total_steps - self.step, 0) * sum(row.seconds for row in self._recent) / len(self._recent)

    @property
    def step_parts(self) -> dict[str, float]:
        """The seconds of a step that go to each of `STEP_PARTS`, as a mean over the members."""
        rows = self.paces.values()
        return {part: sum(getattr(row, part) for row in rows) / len(rows) for part in STEP_PARTS} if rows else {}

    @property
    def slow_workers(self) -> list[int]:
        return [row.id for row in self.workers if row.id in self.paces and self.paces[row.id].is_slow]

    def breakdown(self) -> str | None:
        if not (total := sum((parts := self.step_parts).values())):
            return None
        shares = ", ".join(f"{part} {seconds / total:.0%}" for part, seconds in parts.items())
        slow = f"; slow: {', '.join(f'worker {each}' for each in self.slow_workers[:_NAMED_SLOW])}"
        return f"{text.duration(total)} a step: {shares}{slow if self.slow_workers else ''}"

    def stalled_for(self, now: float) -> float | None:
        """The time since the last step, if the next is overdue."""
        if self.activity != "training" or self.last is None:
            return None
        silence = now - self.last.time
        return silence if silence > _STALL_S + 3 * self.last.seconds else None

    def progress(self) -> str:
        where = f"loop {self.loop}, step {self.step:,}" if self.loop > 1 else f"step {self.step:,}"
        if not self.total_steps:
            return where
        return f"{where}/{self.total_steps:,} ({100 * self.step // self.total_steps}%)"

    def figures(self) -> list[str]:
        """The loss, the speed, the world size and what faults have cost, as far as each is known."""
        figures = []
        if self.last:  # The log has None also for a step that never called `backward`.
            figures.append("no finite loss" if self.last.loss is None else f"loss {text.value(self.last.loss)}")
        if speed := self.samples_per_second:
            figures.append(f"{text.rate(speed)} samples/s")
        figures.append(count(self.world_size, "worker"))
        if self.faults:
            cost = f" ({text.duration(self.lost_s)} lost)" if self.lost_s else ""
            figures.append(count(self.faults, "fault") + cost)
        return figures

    def readings(self) -> list[str]:
        """The learning rate, and then the script's metrics in the order in which it first recorded them."""
        rate = self.last.learning_rate if self.last else None
        readings = [] if rate is None else [f"learning rate {text.value(rate)}"]
        return readings + [f"{text.short(name)} {text.value(mean)}" for name, mean in self.metrics.items()]

    def summary(self, seconds_left: float | None) -> str:
        parts = [self.progress(), *self.figures()] if self.has_progress else self.figures()
        return ", ".join([*parts, f"{text.duration(seconds_left)} left"] if seconds_left else parts)

    def _note_launch(self, event: Event) -> None:
        """Only the next decision tells whether a supervisor has begun a job, or joined one."""
        if event.kind is Kind.JOB_STARTED:
            self._arrived = self._arrived or event.time
        elif event.job:
            if event.job != self._job:
                self._job, self.started = event.job, self._arrived
            self._arrived = None

    def _count_pause(self, event: Event) -> None:
        """Joins and drains end in this event too, but their step is not done twice. Only a join has a transfer."""
        phases, seconds = event.phases or {}, event.seconds or 0.0
        if self._is_recovering:
            self.lost_s += seconds
            self._is_recovering, self._redone = False, (event.step or 0, phases.get("redo", 0.0))
        elif phases.get("transfer"):
            self.lost_s += seconds - phases.get("redo", 0.0)

    def _advance(self, rows: list[StepRow]) -> None:
        if self.last and self.last.world_size != rows[-1].world_size:
            self._recent.clear()  # The speed at another world size says little about the speed at this one.
        self._recent.extend(rows)
        for row in rows:
            self.metrics.update(row.metrics)
        if len(self.metrics) > _MAX_METRICS:
            self.metrics = dict(itertools.islice(rows[-1].metrics.items(), _MAX_METRICS))
        # Training goes on with no GROUPED event if only a joiner or a standby node has failed.
        if self.activity in ("recovering", "waiting") and rows[-1].time > self._activity_since:
            self.activity = "training"


class ProgressLines:
    """Progress as plain lines, for output that goes to a file."""

    def __init__(self) -> None:
        self._state = JobState()
        self._written: float | None = None
        self._loop = 1

    def event(self, event: Event) -> str | None:
        """The line that is due, if any: one for a loop's first steps, then one in each interval that has steps."""
        state = self._state
        if not state.apply(event) or event.loop != state.loop:
            return None
        if state.loop != self._loop:
            self._loop, self._written = state.loop, None
        # `abs`, so that a clock that was set back does not silence the log.
        if self._written is not None and abs(event.time - self._written) < _PROGRESS_EVERY_S:
            return None
        # The first steps include the warm-up, so an estimate from them would be far off.
        left = state.seconds_left if self._written is not None else None
        self._written = event.time
        return "; ".join(filter(None, [state.summary(left), state.breakdown()]))
