"""Progress as plain lines, for output that goes to a file."""

from reknit.core.events import Event
from reknit.observe import text
from reknit.observe.state import JobState


class ProgressLines:
    def __init__(self, every_s: float = 30.0) -> None:
        self._every_s = every_s
        self._state = JobState()
        self._written: float | None = None

    def event(self, event: Event) -> str | None:
        """The line that is due, if any: one for the first steps, then one in each interval that has steps."""
        state = self._state
        if not state.apply(event):
            return None
        # `abs`, so that a clock that was set back does not silence the log.
        if self._written is not None and abs(event.time - self._written) < self._every_s:
            return None
        # The first steps include warming up, so they would foretell nonsense.
        left = state.seconds_left if self._written is not None else None
        self._written = event.time
        return ", ".join([state.progress(), *state.figures(), *([f"{text.duration(left)} left"] if left else [])])
