"""Picks out the new steps in a stream of events. Every member reports every step, so most are repeats."""

from reknit.core.events import Event, Kind, StepRow

_MAX_SKIPPED = 10_000


class StepDeduplicator:
    def __init__(self) -> None:
        self.newest = 0
        self._skipped: set[int] = set()
        """The steps that the latest jump passed over. They may still come, from a node whose clock is ahead."""

    def new_steps(self, event: Event) -> list[StepRow]:
        """Call this for every event, because a launch or a resume makes the job train some steps again."""
        if event.kind in (Kind.LAUNCHED, Kind.RESUMED):
            self.newest, self._skipped = (event.step or 0) if event.kind is Kind.RESUMED else 0, set()
        rows = []
        for row in event.steps or ():
            if row.number > self.newest + 1:
                self._skipped = set(range(self.newest + 1, row.number)[-_MAX_SKIPPED:])
            if row.number > self.newest or row.number in self._skipped:
                self._skipped.discard(row.number)
                self.newest = max(self.newest, row.number)
                rows.append(row)
        return rows
