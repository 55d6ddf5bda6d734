"""Starts, watches and stops this machine's workers, so that they match the record."""

import signal
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from reknit.core.events import Cause, Event, Kind
from reknit.core.lifecycle import Phase
from reknit.core.messages import (
    WORKER_PROTOCOL,
    Claimed,
    FromWorker,
    Hello,
    LogEvent,
    Sources,
    StoreEntries,
    Unpublished,
    Welcome,
)
from reknit.core.record import DesiredState, Exit, NodeView, Record
from reknit.errors import UsageError
from reknit.supervisor.checkpoints import CheckpointKeeper
from reknit.supervisor.config import LaunchConfig, Std
from reknit.supervisor.environment import reference_environment, worker_environment
from reknit.supervisor.event_log import EventLog
from reknit.supervisor.exits import shell_status
from reknit.supervisor.freeze_detection import Clock
from reknit.supervisor.guard_client import GuardClient
from reknit.supervisor.output import tracebacks
from reknit.supervisor.output.reporter import ConsoleReporter
from reknit.supervisor.output.streams import Router, Stream
from reknit.supervisor.process.kept_script import KeptScript
from reknit.supervisor.worker import Worker
from reknit.system.ipc import Channel, Listener
from reknit.system.poll import Poller

_REPLACEMENT_DELAY_S = 0.15
"""A replacement starts this much later, so that the survivors can regroup before its imports take their CPUs."""
_FIRST_CAUSE_WAIT_S = 1.5
"""After a secondary error, how long the worker that caused it gets to exit with its own status."""
_DYING_CHECK_S = 0.02


class WorkerPool:
    def __init__(
        self,
        launch: LaunchConfig,
        view: NodeView,
        event_log: EventLog,
        reporter: ConsoleReporter,
        poller: Poller,
        clock: Clock,
        folder: Path,
    ) -> None:
        """`folder` is private to this supervisor. The pool keeps `view.workers` up to date."""
        self.workers: dict[int, Worker] = {}
        self.exits: dict[int, int] = {}
        self.late_error: Exit | None = None
        """The first error that a worker raised after the job's end was decided, as in a `finally` around the loop."""
        self._launch, self._view, self._event_log, self._reporter = launch, view, event_log, reporter
        self._poller, self._clock, self._folder = poller, clock, folder
        self.checkpoints = CheckpointKeeper(event_log)
        self._router = Router(launch, event_log.run_dir, reporter.console)
        self._record: Record | None = None
        self._dying_checked_at = 0.0
        self._is_end_explained = self._has_sources = False
        self._fatal_errors: set[str] = set()
        """The signatures of the errors that have ended an attempt of the job."""
        self._channels: dict[Channel, Worker | None] = {}
        self.listener = Listener(folder / "workers")
        self._script = KeptScript(launch.program, folder)
        self._keeps_its_rank = launch.has_adapter and launch.program.keeps_its_rank()
        self._guard_output = Stream(reporter.console, Std.ERR)
        self._guard_output.traceback_filter.enabled = False
        with self._guard_output.write_end as pipe:
            self.guard = GuardClient(launch, folder, pipe.fileno())
        poller.watch(self.guard.socket.fileno(), self._read_guard)

    @property
    def running(self) -> list[Worker]:
        return [worker for worker in self.workers.values() if worker.running]

    @property
    def heals(self) -> bool:
        return self._launch.settings.expects_init or (self._record is not None and self._record.healing)

    def inspect(self) -> None:
        """Bring the view up to date, and act on deadlines."""
        record, now = self._record, self._clock.now
        if record and record.healing and now - self._dying_checked_at >= _DYING_CHECK_S:
            self._dying_checked_at = now
            for worker in self.running:
                if worker.is_dying:
                    self._read_channel(worker.channel)
                    worker.note_dying()
        self._explain_slow_end()
        failures = [worker for worker in self.workers.values() if worker.view.exit and worker.view.exit.status]
        lacks_first_cause = any(
            worker.view.exit and worker.view.exit.is_secondary and now - (worker.ended_at or now) > _FIRST_CAUSE_WAIT_S
            for worker in failures
        )
        for worker in self.running:
            worker.read_position()
            worker.flush_output(keep_tracebacks=not self.heals and (bool(failures) or worker.is_ending))
            if record and self.heals:
                worker.kill_if_frozen(record.settings.heartbeat_timeout_s)
            if lacks_first_cause:
                worker.record_printed_error()
            if worker.is_overdue:
                if worker.view.exit is None:
                    timeout_s = self._launch.shutdown_timeout_s
                    self._warn(f"killing pid {worker.view.pid}, which outlasted --shutdown-timeout ({timeout_s:g} s)")
                worker.kill()
            elif worker.is_unkillable:
                self._warn(f"pid {worker.view.pid} does not die of SIGKILL: it may be stuck in a driver")
                self._note_exit(worker, -signal.SIGKILL)
        if self.guard.lost:  # The guard's death kills the workers too.
            self._poller.forget(self.guard.socket.fileno())
            for worker in self.running:
                self._note_exit(worker, -signal.SIGKILL)

    def reconcile(self, record: Record, entries: StoreEntries | None, *, is_over: bool) -> None:
        self._record = record
        specs = {worker: spec for worker, spec in record.workers.items() if spec.node == self._view.id}
        for worker in self.running:  # Directives go first, because the survivors of a failure are waiting for them.
            if worker.id in specs:
                worker.send_directive(record.directive_for(worker.id), entries)
        for id_, spec in specs.items():
            if id_ not in self.workers:
                self.workers[id_] = Worker(id_, spec, self._folder, self.guard, self._clock, self._launch.mask)
                self.workers[id_].view.gpu = self._launch.devices.gpu(spec.slot)
        for worker in list(self.workers.values()):
            desired = specs[worker.id].desired if worker.id in specs else None
            if worker.running:
                if worker.id in specs and (stack := worker.dump_stack(specs[worker.id])):
                    self._reporter.show_stack(worker.id, stack, is_stuck=specs[worker.id].is_stuck)
                worker.has_outlived_job |= is_over and worker.has_reached_loop and worker.view.exit is None
                is_unwanted = is_over and desired is not DesiredState.DISMISSED
                self._apply_desired_state(worker, None if is_unwanted else desired, record)
            elif desired is None:
                del self.workers[worker.id]
            elif worker.view.exit is None:
                if is_over or self._view.leaving or desired is DesiredState.DISMISSED:
                    worker.fail_to_start("it is no longer wanted")
                elif self._may_start(worker):
                    self._start(worker, record)
        self._view.workers = {id_: self.workers[id_].view for id_ in specs}

    def watch_files(self) -> None:
        self._poller.watch(self.listener.socket.fileno(), self._accept)
        output = self._guard_output
        self._poller.watch(output.fd, lambda: output.read(self._clock.now), read=output.wants_input)
        for worker in self.running:
            for stream in worker.streams:
                self._poller.watch(stream.fd, partial(worker.read_output, stream), read=stream.wants_input)
        for channel in self._channels:
            on_ready = partial(self._read_channel, channel)
            self._poller.watch(channel.socket.fileno(), on_ready, write=bool(channel.unsent))

    def end_guard(self) -> set[int]:
        """End the guard and all that descends from it. Return the pids of any processes that survived."""
        survivors = self.guard.close()
        self._guard_output.drain(self._clock.now)
        return survivors

    def close(self) -> None:
        self.checkpoints.close()
        for worker in self.workers.values():
            self._clean_up(worker)
        for channel in list(self._channels):
            self._disconnect(channel)
        self.listener.socket.close()
        self.guard.close()
        self._guard_output.close()

    def _apply_desired_state(self, worker: Worker, desired: DesiredState | None, record: Record) -> None:
        if desired is not None:
            worker.is_past_the_loop = desired is DesiredState.RELEASED
        if desired is None and (not record.healing or (worker.is_past_the_loop and not worker.view.exit)):
            worker.ask_to_end(signal.SIGTERM, self._launch.shutdown_timeout_s, group=True)
        elif worker.view.exit:
            return  # It has crashed and may run its exit handlers, or has been killed.
        elif desired is None or (desired is DesiredState.DISMISSED and not worker.has_reached_loop):
            worker.kill()
        elif desired is DesiredState.DISMISSED:
            worker.kill_within(self._launch.shutdown_timeout_s)

    def _may_start(self, worker: Worker) -> bool:
        is_slow_joiner = self._launch.preload is None and not worker.spec.is_initial
        if is_slow_joiner and self._clock.now - worker.added_at < _REPLACEMENT_DELAY_S:
            return False
        return self.guard.can_start and all(other.spec.slot != worker.spec.slot for other in self.running)

    def _start(self, worker: Worker, record: Record) -> None:
        try:
            kept = None if worker.spec.is_initial else self._script.stand_in()
            with ExitStack() as undo:
                if logs := self._router.folder(record.attempt, worker.spec.slot):
                    worker.error_file = logs / "error.json"
                    worker.error_file.unlink(missing_ok=True)
                stdout = self._router.stream(Std.OUT, worker.id, worker.spec, logs)
                undo.callback(stdout.close)
                stderr = self._router.stream(Std.ERR, worker.id, worker.spec, logs)
                undo.pop_all()
        except OSError as error:
            worker.fail_to_start(str(error))
        else:
            variables = worker_environment(self._launch, record, worker.id, self.listener.path, worker.error_file)
            is_main = record.preparer == worker.id and record.loop == 1
            is_main |= self._keeps_its_rank and record.lifecycle.phase is Phase.RERUN
            variables |= reference_environment(self._launch, record, worker.id, self._event_log.run_dir, is_main)
            worker.stays_aside = self._keeps_its_rank and not is_main
            worker.start(variables, kept, stdout, stderr)

    def _read_guard(self) -> None:
        for message in self.guard.receive():
            match message:
                case ["refused", reason]:
                    raise UsageError(reason)
                case ["started", id_, pid] if id_ in self.workers:
                    self.workers[id_].view.pid = pid
                    self._log(Kind.WORKER_STARTED, self.workers[id_])
                case ["failed", id_, reason] if id_ in self.workers:
                    self.workers[id_].fail_to_start(f"{self._launch.program.command()[0]}: {reason}")
                    self._clean_up(self.workers[id_])
                case ["exited", id_, returncode] if id_ in self.workers and self.workers[id_].running:
                    self._note_exit(self.workers[id_], returncode)

    def _explain_slow_end(self) -> None:
        """The cause of a failure is printed last, so explain the wait. After a stop signal, that has been done."""
        slow = [] if self._view.leaving else [worker for worker in self.running if worker.is_slow_to_end]
        if slow and not self._is_end_explained:
            pids = ", ".join(str(worker.view.pid) for worker in slow)
            timeout_s = self._launch.shutdown_timeout_s
            self._warn(f"waiting for pid {pids} to exit after SIGTERM, up to --shutdown-timeout ({timeout_s:g} s)")
        self._is_end_explained = bool(slow)

    def _note_exit(self, worker: Worker, returncode: int) -> None:
        self._read_channel(worker.channel)
        worker.note_exit(returncode, self._known_errors(), is_stopping=self._view.leaving)
        status = self.exits[worker.spec.rank] = shell_status(returncode)
        if worker.traceback and not worker.is_ending and not self.heals:
            self._fatal_errors.add(tracebacks.signature(worker.traceback))
        ending = worker.view.exit
        if worker.has_outlived_job and ending and ending.cause is Cause.RAISED:
            self.late_error = self.late_error or ending
        self._log(Kind.WORKER_EXITED, worker, status=status, detail=worker.traceback)
        self._clean_up(worker)

    def _known_errors(self) -> set[str]:
        result = self._record and self._record.result
        return self._fatal_errors | ({tracebacks.signature(result.detail)} if result and result.detail else set())

    def _clean_up(self, worker: Worker) -> None:
        if worker.channel:
            self._disconnect(worker.channel)
        for stream in worker.streams:
            self._poller.forget(stream.fd)
        worker.clean_up()

    def _accept(self) -> None:
        self._channels[Channel(self.listener.socket.accept()[0], FromWorker)] = None

    def _read_channel(self, channel: Channel | None) -> None:
        if channel is None:
            return
        channel.flush()
        for message in channel.receive():
            if (worker := self._channels[channel]) is None:
                self._channels[channel] = self._handshake(channel, message) if isinstance(message, Hello) else None
                if self._channels[channel] is None:
                    channel.ended, channel.problem = True, "it is not from a new worker of this job"
                    break
            elif isinstance(message, LogEvent):
                self._event_log.log_from_worker(message.event, worker.id)
            elif isinstance(message, Claimed):
                self.checkpoints.hold(message.folder, self._record.job if self._record else "")
            elif isinstance(message, Unpublished):
                self.checkpoints.keep(worker.id, message)
            elif isinstance(message, Sources):
                self._script.checksums = message.checksums | self._script.checksums
                self._has_sources = True
            else:
                worker.handle(message)
        if channel.problem:
            self._warn(f"dropped a connection to the control socket: {channel.problem}")
        if channel.ended:
            self._disconnect(channel)

    def _handshake(self, channel: Channel, hello: Hello) -> Worker | None:
        record, worker = self._record, self.workers.get(hello.worker)
        if not (record and worker and worker.running) or worker.view.has_called_init:
            return None
        if (hello.protocol, hello.job) != (WORKER_PROTOCOL, record.job):
            return None
        welcome = Welcome(
            final_steps=record.final_steps[: record.loop - 1],
            is_initial=worker.spec.is_initial,
            run_dir=str(self._event_log.run_dir),
            status_file=str(worker.status_file),
            stack_file=str(worker.stack_file),
            address=self._view.address,
            backend=self._launch.backend,
            heartbeat_timeout_s=record.settings.heartbeat_timeout_s,
            step_timeout_s=record.settings.step_timeout_s,
            min_workers=max(record.settings.min_workers, record.settings.min_nodes),
            prepares=record.loop * (record.preparer == worker.id),
            has_trained=record.lifecycle.phase is not Phase.FRESH,
            first_world_size=record.first_world_size,
            sources=self._script.checksums if self._has_sources or worker.spec.is_initial else {},
            shutdown_timeout_s=self._launch.shutdown_timeout_s,
            command=self._launch.recipe_command,
            allow=sorted(self._launch.allow),
            run=record.run,
            checkpoint_dir=self.checkpoints.first_location(hello.checkpoint_dir),
        )
        worker.handshake(channel, hello, welcome)
        return worker

    def _disconnect(self, channel: Channel) -> None:
        if worker := self._channels.pop(channel):
            worker.channel = None
        self._poller.forget(channel.socket.fileno())
        channel.socket.close()

    def _log(self, kind: Kind, worker: Worker, **fields: Any) -> None:
        rank, node, pid = worker.spec.rank, self._view.name, worker.view.pid
        self._event_log.log(Event(kind=kind, worker=worker.id, rank=rank, node=node, pid=pid, **fields))

    def _warn(self, message: str) -> None:
        self._event_log.warn(message, self._view.name)
