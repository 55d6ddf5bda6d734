"""The supervisor's handle on one worker, from its first appearance in the record until its process is reaped."""

import signal
from pathlib import Path

from msgspec.structs import replace

from reknit.core.events import Cause
from reknit.core.messages import Crash, Directive, FromWorker, Goodbye, Hello, Place, Report, StoreEntries, Welcome
from reknit.core.record import Exit, WorkerSpec, WorkerView
from reknit.masking import Masker
from reknit.recipe import CHANGES
from reknit.supervisor import exits
from reknit.supervisor.freeze_detection import Clock, FreezeDetector
from reknit.supervisor.guard_client import GuardClient
from reknit.supervisor.output import tracebacks
from reknit.supervisor.output.streams import Stream
from reknit.supervisor.output.tracebacks import TracebackFilter
from reknit.supervisor.process.guard import REAP_TIMEOUT_S
from reknit.supervisor.stack_dump import StackDumps
from reknit.system import linux
from reknit.system.ipc import Channel
from reknit.system.shared_status import STACK_SIGNAL, SharedStatus

_LINGER_S = 3.0
"""How long a worker that has crashed may run its exit handlers."""
_SLOW_END_S = 3.0


class Worker:
    def __init__(
        self, id_: int, spec: WorkerSpec, folder: Path, guard: GuardClient, clock: Clock, mask: Masker
    ) -> None:
        """Other nodes read `view`, so all text passes through `mask` on its way there."""
        self.id, self.spec, self.added_at = id_, spec, clock.now
        self.view = WorkerView()
        self.running = False
        """The worker was handed to the guard, and has not been reaped."""
        self.is_ending = False
        """The worker was asked or forced to end, so its exit is expected."""
        self.is_past_the_loop = False
        self.has_outlived_job = False
        """The worker was in the loop, and had not failed, when the job's end was decided."""
        self.verifies = False
        self.stays_aside = False
        """As in `Exit`."""
        self.channel: Channel | None = None
        self.streams: tuple[Stream, ...] = ()
        """The worker's stdout and stderr, while it is running."""
        self.error_file = folder / f"{id_}.error"
        self.status_file = folder / f"{id_}.status"
        self.stack_file = folder / f"{id_}.stack"
        self.traceback: str | None = None
        """The full traceback or stack dump, for the event log."""
        self.ended_at: float | None = None
        self._guard, self._clock, self._mask = guard, clock, mask
        self._stderr = TracebackFilter()
        self._freeze_detector = FreezeDetector()
        self._status: SharedStatus | None = None
        self._script_pid: int | None = None
        """The process that called `reknit.init`. It differs from `view.pid` if a shell script wraps the program."""
        self._sends_heartbeats = False
        self._moved_at = clock.now
        self._asked_at: float | None = None
        self._signals_sent: set[int] = set()
        self._kill_at: float | None = None
        self._killed_at: float | None = None
        self._stacks: StackDumps | None = None
        self._dumps = 0
        self._handled: Crash | None = None
        self._has_saved = False
        self._directive: Directive | None = None
        self._entries: StoreEntries | None = None

    def start(self, variables: dict[str, str], kept: tuple[str, str] | None, stdout: Stream, stderr: Stream) -> None:
        self.running, self.streams, self._stderr = True, (stdout, stderr), stderr.traceback_filter
        with stdout.write_end, stderr.write_end:
            self._guard.start(self.id, variables, kept, stdout.write_end.fileno(), stderr.write_end.fileno())

    def handshake(self, channel: Channel, hello: Hello, welcome: Welcome) -> None:
        self.channel, self._script_pid, self.verifies = channel, hello.pid, hello.verifies
        self._status, self._stacks = SharedStatus(self.status_file), StackDumps(self.stack_file)
        self.view.has_called_init = self._sends_heartbeats = True
        self.view.allows_changes = hello.allows_changes or CHANGES in welcome.allow
        self._stderr.enabled = False  # From now on a fatal exception arrives as a message, not through stderr.
        self.streams[1].release()
        channel.send(welcome)

    def handle(self, message: FromWorker) -> None:
        match message:
            case Report():
                broken, problem = (text and self._mask(text) for text in (message.broken, message.problem))
                self.view.report = replace(message, broken=broken, problem=problem)
                if self.view.entries and self.view.entries.generation <= message.generation:
                    self.view.entries = None  # That group has formed or failed. They would go out with every heartbeat.
            case StoreEntries():
                # A thread that is left over from an earlier generation may still write to that generation's store.
                if message.generation >= (self.view.entries or self.view.report).generation:
                    self.view.entries = message
            case Goodbye():
                self._sends_heartbeats = False
                self._handled = message.handled
                self._has_saved = message.has_saved
            case Crash():
                self.traceback = self._mask(message.traceback.rstrip())
                self._set_exit(exits.crashed(message, self._mask))
                self.kill_within(_LINGER_S)

    def send_directive(self, directive: Directive, entries: StoreEntries | None) -> None:
        if self.channel and directive != self._directive:
            self._directive = directive
            self.channel.send(directive)
        if self.channel and entries and entries != self._entries and self.id in directive.group:
            self._entries = entries
            self.channel.send(entries)

    def signal(self, number: int, *, group: bool) -> None:
        if self.running:
            self._signals_sent.add(number)
            self._guard.signal(self.id, number, None if group else self._pid)

    def ask_to_end(self, number: int, timeout_s: float, *, group: bool) -> None:
        """Signal it once, however often this is called."""
        if self._asked_at is None:
            self._asked_at = self._clock.now
            self.signal(number, group=group)
            if group:
                self.signal(signal.SIGCONT, group=True)  # A stopped process does not handle signals.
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
        self.view.is_held_up = any(stream.is_held_up for stream in self.streams)
        if self._status and self.view.exit is None:
            before, self.view.position = self.view.position, self._status.position
            if self.view.position.moves != before.moves:
                self._moved_at = self._clock.now

    @property
    def is_dying(self) -> bool:
        """Whether it was killed but not yet reaped. A large process stays so for seconds, with its sockets open."""
        stat = linux.stat(self._pid) if self._pid and self.view.exit is None else None
        return stat is not None and stat.is_killed

    def note_dying(self) -> None:
        self._set_exit(exits.killed("was killed by SIGKILL"))
        self.kill_within(_LINGER_S)

    def kill_if_frozen(self, timeout_s: float) -> None:
        if self.view.exit or self._pid is None or self._killed_at is not None:
            return
        beat = self._status.last_beat if self._status and self._sends_heartbeats else None
        if silent_s := self._freeze_detector.frozen_for(self._pid, beat, timeout_s, self._clock.now):
            self._set_exit(exits.killed(f"was frozen for {timeout_s:g} s", Cause.FROZEN, silent_s))
            self.kill()

    def dump_stack(self, spec: WorkerSpec) -> str | None:
        """Call this on every pass of the loop. Returns each stack that `spec` asks for, and kills a stuck worker."""
        if self.view.exit:
            return None
        stacks, stack = self._stacks if self._sends_heartbeats else None, ""
        if stacks and (stacks.is_awaited or spec.is_stuck or spec.dumps > self._dumps):
            if not stacks.is_awaited:
                stacks.expect(self._clock.now)
                self.signal(STACK_SIGNAL, group=False)
            if (dump := stacks.poll(self._clock.now)) is None:
                return None
            stack = dump
        self._dumps = spec.dumps
        if spec.is_stuck:
            self.traceback = stack or None
            ending = exits.killed("was stuck", Cause.STUCK, self._clock.now - self._moved_at)
            self._set_exit(replace(ending, signature="".join(stack.splitlines()[1:2])))
            self.kill()
        return tracebacks.shorten(stack) or None

    def read_output(self, stream: Stream) -> None:
        if stream.read(self._clock.now) and stream is self.streams[0]:
            self._stderr.forget()

    def flush_output(self, *, keep_tracebacks: bool) -> None:
        for stream in self.streams:
            if not keep_tracebacks and stream.traceback_filter.is_due(self._clock.now):
                stream.release()
            stream.tick(self._clock.now)

    def record_printed_error(self) -> None:
        """A peer has lost a connection. If this worker has printed an error, count it as failed before it exits."""
        if (traceback := self._stderr.traceback) and not tracebacks.is_secondary(traceback):
            self._set_exit(exits.raised(traceback, self._stderr, self._mask))

    def fail_to_start(self, reason: str) -> None:
        self.running = False
        self._set_exit(Exit(cause=Cause.NOT_STARTED, status=127, summary=f"could not be started ({reason})"))

    def note_exit(self, returncode: int, known_errors: set[str], *, is_stopping: bool) -> None:
        """`known_errors` are the signatures of the errors that the user is shown anyway."""
        self.running = False
        for stream in self.streams:
            stream.drain(self._clock.now)
        was_stopped = self.is_ending and self.view.exit is None
        # A wrapper such as `python train.py | tee log` has the status of `tee`, whatever happens to the script.
        is_wrapped = self._sends_heartbeats and self._script_pid != self.view.pid
        if is_wrapped and not returncode and not self.is_past_the_loop:
            summary = "ended abruptly, behind a wrapper that exited with status 0"
            self._set_exit(Exit(cause=Cause.EXITED, status=1, summary=summary))
        if returncode > 0 and self._handled:
            self._set_exit(replace(exits.crashed(self._handled, self._mask), status=returncode))
        ending = self._set_exit(exits.diagnose(returncode, self._stderr, self.error_file, self._mask))
        if returncode and (printed := self._stderr.traceback):
            self.traceback = self.traceback or self._mask(printed)
            # A traceback that was held back is dropped if the job's result will show it, or its cause.
            is_reported = ending.cause is Cause.RAISED
            is_redundant = exits.adds_nothing(self._stderr, returncode, known_errors) if was_stopped else is_reported
            if (is_redundant and not is_stopping) or (self.is_ending and tracebacks.is_side_effect(printed)):
                return
        self.streams[1].release()

    def clean_up(self) -> None:
        for stream in self.streams:
            stream.close()
        if self._status and self._stacks:
            self._status.close()
            self._stacks.close()
        self.streams, self._status, self._stacks = (), None, None
        for path in (self.status_file, self.stack_file):
            path.unlink(missing_ok=True)

    @property
    def _pid(self) -> int | None:
        return self._script_pid or self.view.pid

    def _set_exit(self, ending: Exit) -> Exit:
        """Publish the exit to the coordinator and return it. If one was published before, that one is kept."""
        self.traceback = self.traceback or ending.detail
        if self.view.exit is None:
            self.read_position()
            self.ended_at = self._clock.now
            self.view.exit = replace(
                ending,
                summary=ending.summary[:500],
                detail=self.traceback and tracebacks.shorten(self.traceback),
                sent_by_supervisor=ending.status - 128 in self._signals_sent,
                is_after_script=self.view.has_called_init and not self._sends_heartbeats,
                has_saved=self._has_saved,
                stays_aside=self.stays_aside,
                was_asked=self._asked_at is not None,
                onset=ending.onset or round(1e6 * (self._clock.now - ending.unnoticed_s)),
            )
        return self.view.exit
