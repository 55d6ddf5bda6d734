"""Picks out the new steps in a stream of events. Every member reports every step, so most are repeats."""

from dataclasses import dataclass, field

from reknit.core.events import Event, Kind, StepRow

RESTARTS = (Kind.LAUNCHED, Kind.RESUMED, Kind.LOOP_STARTED)
"""After one of these, the job goes on from the event's loop and step, wherever it was before."""

_FROM_EVERY_MEMBER = (Kind.PACE, Kind.WORKER_SLOW, Kind.JOIN_DELAY)
_MAX_SKIPPED = 10_000
_REMEMBERED_LOOPS = 64
"""The last steps of a loop may be reported after later loops have begun, but not after this many."""


@dataclass
class _Seen:
    """The steps of one loop that have been reported."""

    newest: int = 0
    skipped: set[int] = field(default_factory=set)
    """The steps that the latest jump passed over. They may still come, from a node whose clock is ahead."""

    def add(self, number: int) -> bool:
        """Return whether the step is new."""
        if number > self.newest + 1:
            self.skipped = set(range(self.newest + 1, number)[-_MAX_SKIPPED:])
        if number > self.newest:
            self.newest = number
        elif number in self.skipped:
            self.skipped.remove(number)
        else:
            return False
        return True


class StepDeduplicator:
    def __init__(self) -> None:
        self.loop = 1
        """The loop that the job is in, or has just left."""
        self._seen = {1: _Seen()}

    @property
    def newest(self) -> int:
        """The newest step of `loop`."""
        return self._seen[self.loop].newest

    def new_steps(self, event: Event) -> list[StepRow]:
        """Call this for every event, because a launch or a resume makes the job train some steps again."""
        if event.kind is Kind.LAUNCHED:
            self._enter(1, 0)
        elif event.kind in RESTARTS:
            self._enter(event.loop, event.step or 0)
        elif event.steps:
            if event.loop > self.loop:  # A node that was out of touch may have missed the decision.
                self._enter(event.loop, 0)
            if seen := self._seen.get(event.loop):
                return [row for row in event.steps if seen.add(row.number)]
        return []

    def _enter(self, loop: int, step: int) -> None:
        earlier = {number: seen for number, seen in self._seen.items() if loop - _REMEMBERED_LOOPS < number < loop}
        self.loop, self._seen = loop, earlier | {loop: _Seen(step)}


class FindingDeduplicator:
    """Picks out the first copy of each event that every member sends. They all send them in the same order."""

    def __init__(self) -> None:
        self._newest: dict[Kind, tuple[int, int, int]] = {}

    def is_repeat(self, event: Event) -> bool:
        """Call this for every event."""
        if event.kind in RESTARTS:
            self._newest.clear()
        if event.kind not in _FROM_EVERY_MEMBER:
            return False
        if (place := (event.loop, event.step or 0, event.worker or 0)) <= self._newest.get(event.kind, (0, 0, 0)):
            return True
        self._newest[event.kind] = place
        return False
