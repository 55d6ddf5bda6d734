"""Chooses which events are printed while the job runs, and prints how it ended."""

import math
import os
from collections import deque
from typing import TYPE_CHECKING

from reknit.core.events import Cause, Event, Kind, Outcome
from reknit.core.record import JobResult, Record
from reknit.observe.state import ROUTINE, ProgressLines
from reknit.supervisor.config import LaunchConfig
from reknit.supervisor.output import tracebacks
from reknit.supervisor.output.console import Console

if TYPE_CHECKING:
    from reknit.observe.live import LiveView

_SEEN_ON_EVERY_NODE = (Kind.STEPS, Kind.WORKER_SLOW, Kind.JOIN_DELAY, Kind.SHARDED)
_BEAR_ON_THE_RESULT = (Kind.WARNING, Kind.RESUMED, Kind.STOP_REFUSED, Kind.TRANSLATED)
"""Even --quiet shows these, but for the advice on speed that every member gives."""
_COULD_HEAL = (
    "the restarted script must resume from its own checkpoint by itself. With `reknit run --heal`, the other workers "
    "would have gone on training"
)


class ConsoleReporter:
    def __init__(self, launch: LaunchConfig, console: Console) -> None:
        self.result: JobResult | None = None
        self.console, self._wants_view, self._quiet = console, launch.live_view, launch.quiet
        self._view: LiveView | None = None
        self._before_view: deque[Event] = deque(maxlen=64)
        self._progress = ProgressLines()
        self._healing = False
        self._last_stack: str | None = None
        self._is_recovering = False
        self._survived: dict[str, Event | None] = {}
        """For each exception's signature, the first failure that it caused, or None once its traceback is shown."""
        # On one machine, a plain script that goes well should look as if it had no launcher.
        is_plain_script = launch.one_machine and not launch.settings.expects_init
        self._hidden = {*ROUTINE, Kind.RELEASED, *((Kind.JOB_STARTED, Kind.LAUNCHED) if is_plain_script else ())}
        self._launch = launch
        self._may_advise = not launch.settings.expects_init
        self._shares_output = launch.shares_output
        node = launch.node_name or os.environ.get("SLURMD_NODENAME")
        self._speaker = f"reknit on {node}" if launch.shares_output and node else "reknit"
        self._tells_decisions = self._tells_steps = self._tells_result = True
        if launch.shares_output and os.environ.get("SLURM_PROCID") != "0":
            self._hidden.add(Kind.JOB_STARTED)

    def follow(self, record: Record, node: str) -> None:
        """Where all nodes print into one file, the coordinator's tells of decisions, and the lead's of the steps."""
        if self._shares_output:
            lead = record.workers.get(record.lead) if record.lead is not None else None
            self._tells_decisions, self._tells_steps = record.coordinator == node, lead is None or lead.node == node
            self._tells_result = self._tells_decisions or record.result is None

    def begin_healing(self) -> None:
        if self._healing:
            return
        self._healing = True
        self._hidden.add(Kind.REGROUPING)  # In a job that heals, regrouping is routine and does not mean a restart.
        if self._wants_view:
            from reknit.observe.live import LiveView  # Only a job on a terminal pays for importing rich.

            self._view = LiveView()
            self.console.diverted = self._view.output
            for event in self._before_view:
                self._view.event(event)

    def event(self, event: Event) -> None:
        if event.kind is Kind.WORKER_LOST and event.cause is Cause.RAISED and event.detail:
            self._survived.setdefault(tracebacks.signature(event.detail), event)
        elif event.steps:  # Training has gone on, so the job's result will not show the earlier errors.
            self._show_survived(before=(event.loop, event.steps[-1].number))
        if self._view:
            self._view.event(event)
        elif not self._quiet or (event.kind in _BEAR_ON_THE_RESULT and not event.is_common):
            self._before_view.append(event)
            self._is_recovering |= event.kind is Kind.WORKER_LOST
            line = self._progress.event(event) or (self._should_print(event) and event.text)
            if line and self._is_ours_to_tell(event):
                self.console.print(f"{'reknit' if event.seq or event.steps else self._speaker}: {line}")
            self._is_recovering &= event.kind is not Kind.RECOVERED
            self._advise_healing(event)

    def show_stack(self, worker: int, stack: str, *, is_stuck: bool) -> None:
        self._last_stack = stack
        self.console.print(f"reknit: worker {worker} is {'stuck ' if is_stuck else ''}here:\n{stack}")

    def close_view(self) -> None:
        if self._view:
            self._view.close()
        self._view = self.console.diverted = None

    def print_result(self, result: JobResult) -> None:
        if not self._tells_result:
            return
        if result.outcome is not Outcome.FAILED:
            self._show_survived(before=(math.inf, 0))
        if result.outcome is not Outcome.FINISHED or self._survived or (self._healing and not self._quiet):
            self.console.print(f"{self._speaker}: {result.reason}")
        if result.detail and result.detail != self._last_stack:
            self.console.print(result.detail)

    def _advise_healing(self, event: Event) -> None:
        """Once, when a failure restarts the workers of a program that need not have restarted."""
        if event.kind is Kind.REGROUPING and self._is_recovering and self._may_advise and not self._healing:
            self._may_advise = False
            if self._launch.program.could_heal() and self._tells_decisions:
                self.console.print(f"reknit: {_COULD_HEAL}")

    def _show_survived(self, before: tuple[float, int]) -> None:
        """Show the errors that were raised before this loop and step."""
        for signature, failure in self._survived.items():
            if failure and (failure.loop, failure.step or 0) < before:
                self._survived[signature] = None
                if self._tells_decisions and not tracebacks.is_side_effect(failure.detail or ""):
                    self.console.print(f"reknit: the job went on after this error:\n{failure.detail}")

    def _is_ours_to_tell(self, event: Event) -> bool:
        if event.seq is not None:
            return self._tells_decisions
        return self._tells_steps or not (event.kind in _SEEN_ON_EVERY_NODE or event.is_common)

    def _should_print(self, event: Event) -> bool:
        if event.kind is Kind.RECOVERED and not self._is_recovering:
            return False  # Joins and drains end in this event too.
        is_in_result = self.result is not None and self.result.reason.startswith(event.message)
        return event.kind not in self._hidden and not is_in_result
