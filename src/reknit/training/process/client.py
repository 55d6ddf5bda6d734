"""A worker's connection to its supervisor, and a local substitute for plain `python train.py`."""

import atexit
import faulthandler
import os
import socket
import sys
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from reknit.coordinates import Coordinates
from reknit.core.coordinator.rules import Coordinator
from reknit.core.events import Event, Kind, Outcome, StepRow
from reknit.core.messages import (
    WORKER_PROTOCOL,
    Action,
    Corrupt,
    Directive,
    Fault,
    FromWorker,
    Goodbye,
    Hello,
    LogEvent,
    Position,
    Report,
    Sources,
    StoreEntries,
    ToWorker,
    Welcome,
)
from reknit.core.record import NodeView, Record, Settings, WorkerView
from reknit.errors import CheckpointError, ReplicaError, Stopped, UsageError
from reknit.masking import Masker
from reknit.recipe import own_command
from reknit.system import sources
from reknit.system.ipc import Connection
from reknit.system.shared_status import STACK_SIGNAL, SharedStatus
from reknit.training import failpoints
from reknit.training.failpoints import Failpoint
from reknit.training.process.crashes import CrashReporter, exit_at_once

_HANDSHAKE_TIMEOUT_S = 600.0
_EXIT_S = 60.0
"""How long Python may take to shut down, beyond the step timeout. With torch's CUDA builds it takes seconds."""
_STEP_BATCH_S = 0.25
"""Committed steps are sent in batches at this interval, so that the supervisor is not woken for every step."""


class SupervisorClient:
    """Receives directives and sends heartbeats in its own thread, whatever the script is doing."""

    def __init__(
        self,
        coordinates: Coordinates,
        *,
        verifies: bool = False,
        allows_changes: bool = False,
        checkpoint_dir: str = "",
    ) -> None:
        self.worker = coordinates.worker
        self.directive = Directive(generation=0, action=Action.REPORT)
        self.entries = StoreEntries(0, {})
        self.changed = threading.Condition()
        """Notified when `directive` or `entries` is replaced."""
        self.on_new_generation: Callable[[], None] = lambda: None
        self.total_steps: int | None = None
        self.is_corrupt = False
        """`--chaos corrupt` has chosen this worker."""
        self.has_saved = True
        """As in `Goodbye`."""
        self._loop = 1
        self._sources: dict[str, int] = {}
        self._pid = os.getpid()
        self._steps: deque[StepRow] = deque()
        self._sending = threading.Lock()
        self._connection = Connection(socket.socket(socket.AF_UNIX))
        self.welcome = self._handshake(
            coordinates,
            Hello(WORKER_PROTOCOL, coordinates.job, self.worker, self._pid, verifies, allows_changes, checkpoint_dir),
        )
        self._status = SharedStatus(Path(self.welcome.status_file))
        self._status.beat()
        self._stack_file = Path(self.welcome.stack_file).open("w")  # noqa: SIM115 (open until the process ends)
        faulthandler.register(STACK_SIGNAL, self._stack_file, all_threads=False)
        self.crashes = CrashReporter(self.send)
        threading.Thread(target=self._listen, name="reknit-client", daemon=True).start()
        atexit.register(self._send_goodbye)

    def send(self, message: FromWorker) -> None:
        with self._sending:
            self._connection.send(*self._take_steps(), message)

    def log_event(self, event: Event) -> None:
        self.send(LogEvent(replace(event, loop=self._loop)))

    def begin_loop(self, loop: int) -> None:
        with self._sending:
            self._connection.send(*self._take_steps())
            self._loop = loop

    def log_step(self, row: StepRow, *, is_urgent: bool) -> None:
        self._steps.append(row)
        self.crashes.latest = None
        if is_urgent:
            self._send_steps()

    def publish_position(self, position: Position) -> None:
        self._status.position = position

    def dismissal(self, directive: Directive, signal_number: int | None) -> BaseException:
        """Return the exception that the loop raises on DISMISS. The supervisor decides the job's exit status."""
        if directive.fault is None:
            return Stopped(directive.reason)
        return (UsageError if directive.fault is Fault.MISUSE else ReplicaError)(directive.reason)

    def fail_at_break(self, error: BaseException) -> None:
        """Python discards the errors of a loop that a `break` closes. The code after that loop must not run."""
        if isinstance(error, Exception):
            self.crashes.report(error)
        self._send_goodbye()
        exit_at_once(error)

    @property
    def has_failed(self) -> bool:
        """Whether an exception is ending the script."""
        return self.crashes.has_reported or hasattr(sys, "last_value")

    def fail_if_successful(self, error: Exception) -> None:
        """The script's status is not known yet. If it is 0, the job fails for want of `has_saved`."""
        self.log_event(Event(kind=Kind.WARNING, message=str(error)))

    def raise_late_error(self) -> None:
        """There is none, since `fail_at_break` ends the worker."""

    def share_sources(self) -> None:
        """Tell the supervisor which code this worker trains with, if it has imported more."""
        if (checksums := sources.note_imported()) != self._sources:
            self._sources = checksums
            self.send(Sources(checksums))

    def _handshake(self, coordinates: Coordinates, hello: Hello) -> Welcome:
        self._connection.socket.settimeout(_HANDSHAKE_TIMEOUT_S)
        try:
            self._connection.socket.connect(coordinates.control)
            self.send(hello)
            welcome: Welcome = self._connection.receive(Welcome, _HANDSHAKE_TIMEOUT_S)
        except OSError as error:
            raise UsageError(
                f"the supervisor at {coordinates.control} did not take this process as its worker {self.worker} "
                f"({error}). This may be a child process of that worker, or run another release of reknit. "
                "To run on its own, unset the REKNIT_* variables"
            ) from None
        self._connection.socket.settimeout(None)
        return welcome

    def _listen(self) -> None:
        interval_s = min(self.welcome.heartbeat_timeout_s / 8, _STEP_BATCH_S)
        flushed = time.monotonic()
        try:
            while True:
                self._status.beat()
                self.crashes.report_uncaught()
                if self._steps and time.monotonic() - flushed >= _STEP_BATCH_S:
                    flushed = time.monotonic()
                    self._send_steps()
                with suppress(TimeoutError):
                    self._handle(self._connection.receive(ToWorker, interval_s))
        except OSError:
            os._exit(1)  # The supervisor is gone, and without it this worker could wait for ever.

    def _handle(self, message: ToWorker) -> None:
        generation = self.directive.generation
        with self.changed:
            if isinstance(message, Directive):
                self.directive = message
            elif isinstance(message, StoreEntries):
                self.entries = message
            self.is_corrupt |= isinstance(message, Corrupt)
            self.changed.notify_all()
        failpoints.reach(Failpoint.DIRECTIVE, self.directive)
        if self.directive.generation != generation:
            self.on_new_generation()

    def _send_steps(self) -> None:
        with self._sending:
            self._connection.send(*self._take_steps())

    def _take_steps(self) -> list[LogEvent]:
        """Return one message with the steps that have not been sent yet, or no message if there are none."""
        rows = [self._steps.popleft() for _ in range(len(self._steps))]
        event = Event(kind=Kind.STEPS, loop=self._loop, steps=rows, total_steps=self.total_steps)
        return [LogEvent(event)] if rows else []

    def _send_goodbye(self) -> None:
        if os.getpid() == self._pid:
            self.crashes.report_uncaught()
            self._status.position = replace(self._status.position, allowance_s=_EXIT_S)
            self.send(Goodbye(self.crashes.describe_caught(), self.has_saved))


class LocalClient:
    """Has the interface of `SupervisorClient`, but runs the real coordinator in this process, for a world of one."""

    def __init__(self) -> None:
        self.worker = 0
        self.entries = StoreEntries(0, {})
        self.changed = threading.Condition()
        self.on_new_generation: Callable[[], None] = lambda: None
        self.total_steps: int | None = None
        self.is_corrupt = False
        self.has_saved = True
        self._late_error: BaseException | None = None
        self.welcome = Welcome(
            is_initial=True,
            run_dir="",
            status_file="",
            stack_file="",
            address="",
            backend="gloo",
            heartbeat_timeout_s=0.0,
            command=own_command(),
        )
        self.begin_loop(1)

    def begin_loop(self, loop: int) -> None:
        """With a coordinator of its own, since the last one may have ended the job."""
        self._view = NodeView(id="", name="", address="", slots=[0], attempt=0)
        self._coordinator = Coordinator(Record(job="0", settings=Settings(), coordinator="", loop=loop))
        self._decide()

    @property
    def directive(self) -> Directive:
        return self._coordinator.record.directive_for(self.worker)

    def send(self, message: FromWorker) -> None:
        if isinstance(message, Report):
            self._view.workers[self.worker] = WorkerView(has_called_init=True, report=message)
            self._decide()

    def log_event(self, event: Event) -> None:
        if event.kind in (Kind.WARNING, Kind.RESUMED):
            print(f"reknit: {Masker(sys.argv)(event.text)}", file=sys.stderr)

    def log_step(self, row: StepRow, *, is_urgent: bool) -> None:
        """There is no run folder, and so no event log."""

    def share_sources(self) -> None:
        """There will be no replacement."""

    def publish_position(self, position: Position) -> None:
        """There is no supervisor to read it."""

    def dismissal(self, directive: Directive, signal_number: int | None) -> BaseException:
        result = self._coordinator.record.result
        if result and result.outcome is Outcome.FAILED:
            return CheckpointError(result.reason)
        return Stopped("the job was stopped", 128 + signal_number if signal_number else 0)

    def fail_at_break(self, error: BaseException) -> None:
        """This process may be a notebook's, so it goes on. The job raises the error when it is next used."""
        print("reknit: the loop failed at its `break`:", *traceback.format_exception_only(error), file=sys.stderr)
        self._late_error = error
        atexit.register(self._exit_if_unseen)

    @property
    def has_failed(self) -> bool:
        return hasattr(sys, "last_value")

    def fail_if_successful(self, error: Exception) -> None:
        self.fail_at_break(error)
        if not threading.main_thread().is_alive():
            self._exit_if_unseen()

    def raise_late_error(self) -> None:
        if (error := self._late_error) is not None:
            self._late_error = None
            raise error

    def _exit_if_unseen(self) -> None:
        if self._late_error is not None:
            exit_at_once(self._late_error)

    def _decide(self) -> None:
        now = time.monotonic()
        self._coordinator.observe(self._view, now)
        for event in self._coordinator.decide(now):
            self.log_event(event)


Client = SupervisorClient | LocalClient
