"""Decides what a person is told while the job runs, and how it ended."""

from collections import deque
from collections.abc import Callable
from typing import Protocol

from reknit.core.events import Event, Kind, Outcome
from reknit.core.record import Verdict
from reknit.observe.progress import ProgressLines
from reknit.supervisor.console import Console
from reknit.supervisor.launch import Launch

# Routine, or soon followed by a line that says more.
_NEVER_TOLD = {
    Kind.ROSTER,
    Kind.WORKER_STARTED,
    Kind.WORKER_EXITED,
    Kind.WORKER_ADDED,
    Kind.WORKER_LEAVING,
    Kind.GROUPED,
    Kind.RELEASED,
    Kind.ENDING,
    Kind.JOB_ENDED,
}


class View(Protocol):
    def event(self, event: Event) -> None: ...
    def output(self, line: bytes, is_stderr: bool) -> None: ...
    def close(self) -> None: ...


class Narrator:
    def __init__(self, launch: Launch, console: Console, make_view: Callable[[], View] | None) -> None:
        """`make_view` is called if the job turns out to heal, and its view then takes over the terminal."""
        self.verdict: Verdict | None = None
        self._console, self._make_view, self._quiet = console, make_view, launch.quiet
        self._view: View | None = None
        self._before_view: deque[Event] = deque(maxlen=64)
        self._progress = ProgressLines()
        self._healing = False
        self._last_stack: str | None = None
        # On one machine, a plain script that goes well should look as if it had no launcher.
        is_discreet = launch.one_machine and not launch.settings.expects_init
        self._untold = _NEVER_TOLD | ({Kind.JOB_STARTED, Kind.LAUNCHED} if is_discreet else set())

    def begin_healing(self) -> None:
        if self._healing:
            return
        self._healing = True
        self._untold.add(Kind.REGROUPING)  # It no longer means a restart.
        if self._make_view:
            self._view = self._make_view()
            self._console.diverted = self._view.output
            for event in self._before_view:
                self._view.event(event)

    def event(self, event: Event) -> None:
        if self._view:
            self._view.event(event)
        elif not self._quiet:
            self._before_view.append(event)
            if line := self._progress.event(event) or (self._is_worth_telling(event) and event.message):
                self._console.say(f"reknit: {line}")

    def show_stack(self, worker: int, stack: str) -> None:
        self._last_stack = stack
        self._console.say(f"reknit: worker {worker} is stuck here:\n{stack}")

    def close_view(self) -> None:
        if self._view:
            self._view.close()
        self._view = self._console.diverted = None

    def conclude(self, verdict: Verdict) -> None:
        if verdict.outcome is not Outcome.FINISHED or (self._healing and not self._quiet):
            self._console.say(f"reknit: {verdict.reason}")
        if verdict.detail and verdict.detail != self._last_stack:
            self._console.say(verdict.detail)

    def _is_worth_telling(self, event: Event) -> bool:
        is_in_verdict = self.verdict is not None and self.verdict.reason.startswith(event.message)
        return event.kind not in self._untold and not is_in_verdict
