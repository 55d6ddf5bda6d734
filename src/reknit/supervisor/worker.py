"""One worker, as its supervisor knows it: from its seat to its reaping."""

import signal
from contextlib import suppress
from pathlib import Path

from reknit.core.events import Cause
from reknit.core.messages import Blame, Crash, Directive, FromWorker, Goodbye, Place, Report, StoreEntries, Welcome
from reknit.core.record import Exit, WorkerSpec, WorkerView
from reknit.supervisor.freeze_detection import Clock, FreezeDetector
from reknit.supervisor.output import tracebacks
from reknit.supervisor.output.streams import Stream
from reknit.supervisor.process.guard import REAP_TIMEOUT_S
from reknit.supervisor.process.guard_client import GuardClient
from reknit.system import linux
from reknit.system.ipc import Channel
from reknit.system.shared_status import STACK_SIGNAL, SharedStatus

_KILLED = 128 + signal.SIGKILL
_LINGER_S = 3.0
"""What a worker that has crashed gets for its exit handlers."""
_STACK_WAIT_S = 5.0
_STACK_SETTLED_S = 0.1
"""A dump is written in pieces, and has no mark at its end."""
_SLOW_END_S = 3.0


class Worker:
    def __init__(self, id_: int, spec: WorkerSpec, folder: Path, guard: GuardClient, clock: Clock) -> None:
        self.id, self.spec, self.added_at = id_, spec, clock.now
        self.view = WorkerView()
        self.running = False
        """It was handed to the guard, and has not been reaped."""
        self.is_ending = False
        """It was told or made to end, so its exit is no news."""
        self.is_past_the_loop = False
        self.channel: Channel | None = None
        self.streams: tuple[Stream, Stream] | tuple[()] = ()
        self.error_file = folder / f"{id_}.error"
        self.status_file = folder / f"{id_}.gauge"
        self.stack_file = folder / f"{id_}.stack"
        self.traceback: str | None = None
        """In full, for the log."""
        self.ended_at: float | None = None
        self._guard, self._clock = guard, clock
        self._freeze_detector = FreezeDetector()
        self._status: SharedStatus | None = None
        self._script_pid: int | None = None
        """The process that called `reknit.init`, which is not ours if a shell script stands between."""
        self._beats = False
        self._moved_at = clock.now
        self._asked_at: float | None = None
        self._signals_sent: set[int] = set()
        self._kill_at: float | None = None
        self._killed_at: float | None = None
        self._stack_asked_at: float | None = None
        self._stack, self._stack_grew_at = "", 0.0
        self._directive: Directive | None = None
        self._entries: StoreEntries | None = None

    def start(self, variables: dict[str, str], stdout: Stream, stderr: Stream) -> None:
        self.running, self.streams = True, (stdout, stderr)
        with stdout.write_end, stderr.write_end:
            self._guard.start(self.id, variables, stdout.write_end.fileno(), stderr.write_end.fileno())

    def handshake(self, channel: Channel, pid: int, welcome: Welcome) -> None:
        self.channel, self._script_pid = channel, pid
        self._status = SharedStatus(self.status_file)
        self.view.has_called_init = self._beats = True
        if self.streams:  # From here on a fatal exception comes as a message, so any in stderr is only logged.
            self.streams[1].traceback_filter.armed = False
            self.streams[1].release()
        channel.send(welcome)

    def hear(self, message: FromWorker) -> None:
        match message:
            case Report():
                self.view.report = message
            case StoreEntries():
                # A thread that was left behind in an earlier turn may still write to that turn's store.
                if self.view.entries is None or message.generation >= self.view.entries.generation:
                    self.view.entries = message
            case Goodbye():
                self._beats = False
            case Crash():
                self.traceback = message.traceback.rstrip()
                self._declare(Cause.RAISED, 1, f"raised {tracebacks.summarise(self.traceback)}", blame=message.blame)
                self.kill_within(_LINGER_S)

    def tell(self, directive: Directive, entries: StoreEntries | None) -> None:
        if self.channel and directive != self._directive:
            self._directive = directive
            self.channel.send(directive)
        if self.channel and entries and entries != self._entries and self.id in directive.group:
            self._entries = entries
            self.channel.send(entries)

    def signal(self, number: int, *, group: bool) -> None:
        if self.running:
            self._signals_sent.add(number)
            self._guard.signal(self.id, number, None if group else self._script_pid or self.view.pid)

    def ask_to_end(self, number: int, timeout_s: float, *, group: bool) -> None:
        """Signal it once, however often this is called."""
        if self._asked_at is None:
            self._asked_at = self._clock.now
            self.signal(number, group=group)
            if group:
                self.signal(signal.SIGCONT, group=True)  # A stopped process would sit on the signal.
        self.kill_within(timeout_s)

    def kill_within(self, timeout_s: float) -> None:
        self.is_ending = True
        if self._kill_at is None or self._clock.now + timeout_s < self._kill_at:
            self._kill_at = self._clock.now + timeout_s

    def kill(self) -> None:
        self.is_ending = True
        if self._killed_at is None:
            self._killed_at = self._clock.now
            self.signal(signal.SIGKILL, group=True)

    @property
    def is_slow_to_end(self) -> bool:
        return self._asked_at is not None and self._killed_at is None and self._clock.now - self._asked_at > _SLOW_END_S

    @property
    def is_overdue(self) -> bool:
        return self._killed_at is None and self._kill_at is not None and self._clock.now >= self._kill_at

    @property
    def is_unkillable(self) -> bool:
        return self._killed_at is not None and self._clock.now - self._killed_at > REAP_TIMEOUT_S

    @property
    def has_reached_loop(self) -> bool:
        return self.view.report.at is not None or self.view.position.place is not Place.OUTSIDE

    def read_position(self) -> None:
        if self._status and self.view.exit is None:
            before, self.view.position = self.view.position, self._status.position
            if self.view.position.moves != before.moves:
                self._moved_at = self._clock.now

    @property
    def is_dying(self) -> bool:
        """Killed, but not yet reaped. A large process stays so for seconds, with its sockets open."""
        pid = self._script_pid or self.view.pid
        stat = linux.stat(pid) if pid and self.view.exit is None else None
        return stat is not None and stat.is_killed

    def note_dying(self) -> None:
        self._declare(Cause.KILLED, _KILLED, "was killed by SIGKILL")
        self.kill_within(_LINGER_S)

    def kill_if_frozen(self, timeout_s: float) -> None:
        if self.view.exit or self.view.pid is None or self._killed_at is not None:
            return
        beat = self._status.last_beat if self._status and self._beats else None
        pid = self._script_pid or self.view.pid
        if silent_s := self._freeze_detector.frozen_for(pid, beat, timeout_s, self._clock.now):
            self._declare(Cause.FROZEN, _KILLED, f"was frozen for {timeout_s:g} s", unnoticed_s=silent_s)
            self.kill()

    def kill_as_stuck(self) -> str | None:
        """Call this in every pass. It asks for the stack, and kills once that is written, which it then returns."""
        if self.view.exit:
            return None
        if self._stack_asked_at is None:
            self._stack_asked_at = self._clock.now
            if self._beats:
                self.signal(STACK_SIGNAL, group=False)
        before = self._stack
        with suppress(OSError):
            self._stack = self.stack_file.read_text(errors="replace").rstrip()
        if self._stack != before:
            self._stack_grew_at = self._clock.now
        is_written = bool(self._stack) and self._clock.now - self._stack_grew_at >= _STACK_SETTLED_S
        if self._beats and not is_written and self._clock.now - self._stack_asked_at < _STACK_WAIT_S:
            return None
        self.traceback = tracebacks.without_launcher(self._stack) or None
        self._declare(Cause.STUCK, _KILLED, "was stuck", unnoticed_s=self._clock.now - self._moved_at)
        self.kill()
        return self.view.exit.detail if self.view.exit else None

    def read_output(self, stream: Stream) -> None:
        if stream.read(self._clock.now) and self.streams and stream is self.streams[0]:
            self.streams[1].traceback_filter.forget()

    def show_what_waits(self, *, keep_tracebacks: bool) -> None:
        for stream in self.streams:
            if not keep_tracebacks and stream.traceback_filter.is_due(self._clock.now):
                stream.release()
            stream.tick(self._clock.now)

    def record_printed_error(self) -> None:
        """A peer has lost this worker. If it has printed why, that is its end, however long it takes to exit."""
        if (
            self.streams
            and (traceback := self.streams[1].traceback_filter.traceback)
            and not tracebacks.is_secondary(traceback)
        ):
            self._declare_raised(1, traceback)

    def fail_to_start(self, reason: str) -> None:
        self.running = False
        self._declare(Cause.NOT_STARTED, 127, f"could not be started ({reason})")

    def note_exit(self, returncode: int, causes: set[str], *, is_stopping: bool) -> int:
        """Returns the status as a shell would show it. `causes` are the signatures of errors told elsewhere."""
        self.running = False
        status = 128 - returncode if returncode < 0 else returncode
        for stream in self.streams:
            stream.drain(self._clock.now)
        stderr = self.streams[-1] if self.streams else None
        printed = stderr.traceback_filter.traceback if stderr else None
        was_reported = self.view.exit is not None
        if traceback := self._fatal_traceback(returncode):
            self._declare_raised(status, traceback, ", and was killed by SIGABRT" * (returncode == -signal.SIGABRT))
        elif returncode < 0:
            self._declare(Cause.KILLED, status, f"was killed by {_signal_name(-returncode)}")
        elif not status and self._has_vanished_behind_a_wrapper():
            self._declare(Cause.EXITED, 1, "ended abruptly, behind a wrapper that exited with status 0")
        else:
            is_secondary = bool(status and printed and tracebacks.is_secondary(printed))
            self._declare(Cause.EXITED, status, f"exited with status {status}", is_secondary=is_secondary)
        self.traceback = self.traceback or (printed if status else None)
        if stderr and printed:
            # What was held back needs no printing if it is the verdict's, or follows from that.
            if self.is_ending and not was_reported:
                was_cut_off = returncode < 0 and (
                    stderr.traceback_filter.is_from_the_top or tracebacks.is_unfinished(printed)
                )
                is_told = not is_stopping and (was_cut_off or tracebacks.signature(printed) in causes)
            else:
                is_told = not is_stopping and self.view.exit is not None and self.view.exit.cause is Cause.RAISED
            if not status or not (is_told or (self.is_ending and tracebacks.is_echo(printed))):
                stderr.release()
        return status

    def clean_up(self) -> None:
        for stream in self.streams:
            stream.close()
        if self._status:
            self._status.close()
        self.streams, self._status = (), None
        for path in (self.status_file, self.stack_file):
            path.unlink(missing_ok=True)

    def _has_vanished_behind_a_wrapper(self) -> bool:
        """As in `python train.py | tee log`, which has the status of `tee`."""
        return self._beats and self._script_pid != self.view.pid and not self.is_past_the_loop

    def _fatal_traceback(self, returncode: int) -> str | None:
        """An uncaught exception exits with 1. An abort often follows, when Gloo's threads outlive the interpreter."""
        if self.streams and returncode in (1, -signal.SIGABRT, -signal.SIGINT):
            traceback_filter = self.streams[1].traceback_filter
            if traceback_filter.held or traceback_filter.is_from_the_top:
                return traceback_filter.traceback
        return tracebacks.recorded(self.error_file) if returncode > 0 or returncode == -signal.SIGABRT else None

    def _declare_raised(self, status: int, traceback: str, sequel: str = "") -> None:
        self.traceback = self.traceback or traceback
        began_at = self.streams[1].traceback_filter.since if self.streams else None
        summary = f"raised {tracebacks.summarise(traceback)}{sequel}"
        self._declare(Cause.RAISED, status, summary, is_secondary=tracebacks.is_secondary(traceback), began_at=began_at)

    def _declare(
        self,
        cause: Cause,
        status: int,
        summary: str,
        *,
        blame: Blame = Blame.WORKER,
        is_secondary: bool = False,
        unnoticed_s: float = 0.0,
        began_at: float | None = None,
    ) -> None:
        """Set the exit that the coordinator sees. The first one stands."""
        if self.view.exit:
            return
        self.read_position()
        self.ended_at = self._clock.now
        self.view.exit = Exit(
            cause=cause,
            status=status,
            summary=summary[:500],
            detail=self.traceback and tracebacks.shorten(self.traceback),
            blame=blame,
            is_secondary=is_secondary,
            sent_by_supervisor=status - 128 in self._signals_sent,
            was_asked=self._asked_at is not None,
            onset=round(1e6 * (self._clock.now - unnoticed_s if began_at is None else began_at)),
            unnoticed_s=unnoticed_s,
        )


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
