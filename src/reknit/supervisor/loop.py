"""The supervisor: one loop that publishes what this machine sees, and makes the machine match the record.

The coordinator makes all decisions about the job. The supervisor only enforces deadlines by itself, so that it ends
even when the coordinator cannot be reached.
"""

import os
import secrets
import shlex
import shutil
import signal
import socket
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from reknit import __version__
from reknit.core.events import LOG_FORMAT, Event, Kind, Outcome, Start
from reknit.core.record import EXIT_REQUEUE, EXIT_TIMEOUT, EXIT_USAGE, JobResult, NodeView, Record
from reknit.errors import UsageError
from reknit.observe.log import identity
from reknit.rendezvous.session import open_session
from reknit.supervisor.chaos import Chaos
from reknit.supervisor.config import LaunchConfig
from reknit.supervisor.control import CommandHandler, ControlSocket
from reknit.supervisor.environment import MasterPort
from reknit.supervisor.event_log import EventLog, Sinks, make_run_dir, new_run_dir
from reknit.supervisor.folders import FolderKeeper, make_private_folder
from reknit.supervisor.freeze_detection import Clock
from reknit.supervisor.notices import Notices
from reknit.supervisor.output.console import Console
from reknit.supervisor.output.reporter import ConsoleReporter
from reknit.supervisor.pool import WorkerPool
from reknit.system.poll import Poller, Signals

_TICK_S = 0.04
_STOP_ANSWER_S = 5.0
"""How long a node with no worker left waits for the coordinator to answer its request to stop."""
_LAST_OUTPUT_S = 2.0
"""How long a job that was cut short waits for a reader of its output."""
_IMPORTS_S = 600.0
_GUARD_GRACE_S = 10.0
"""How long a silent guard has to answer, beyond the heartbeat timeout."""


@dataclass(frozen=True)
class SupervisorResult:
    job: str
    result: JobResult
    """Its status is the one that this process should exit with."""
    stopped_by: signal.Signals | None
    timed_out: bool
    exits: dict[int, int]
    """For each rank at launch, the exit status of the last worker that had it."""


def run(launch: LaunchConfig, *, sinks: Sinks = (), print_result: bool = True) -> SupervisorResult:
    """Supervise this machine's part of a job to its end. With `print_result`, the last lines say how it ended."""
    with ExitStack() as stack:
        console = stack.enter_context(closing(Console()))
        caught = {*launch.stop_signals, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP}
        signals = stack.enter_context(closing(Signals(caught)))
        reporter = ConsoleReporter(launch, console)
        stack.callback(reporter.close_view)
        with ExitStack() as resources:
            finished = _Supervisor(launch, reporter, signals, sinks, resources).run()
        reporter.close_view()
        if print_result:
            reporter.print_result(finished.result)
        # If the job ended by itself, wait for a slow reader of the output, such as a pager, until a stop signal comes.
        should_wait = finished.stopped_by is None and not finished.timed_out
        while should_wait and not console.flush(_TICK_S):
            should_wait = not any(number in launch.stop_signals for number in signals.take())
        console.flush(_LAST_OUTPUT_S)
        return finished


class _Supervisor:
    def __init__(
        self, launch: LaunchConfig, reporter: ConsoleReporter, signals: Signals, sinks: Sinks, resources: ExitStack
    ) -> None:
        self._launch, self._reporter, self._signals = launch, reporter, signals
        self._record: Record | None = None
        self._result: JobResult | None = None
        self._stopped_by: signal.Signals | None = None
        self._stop_cause = ""
        self._idle_since: float | None = None
        self._hosts_store = False
        self._is_exit_forced = False

        closed_last = resources.enter_context(ExitStack())
        self._port = resources.enter_context(closing(MasterPort(launch.master_port)))
        port = self._port.renew()
        self._session = open_session(launch.store, launch.settings)
        self._view = NodeView(
            id=secrets.token_hex(4),
            name=launch.node_name or _as_utf8(socket.gethostname().partition(".")[0]),
            address=self._session.address,
            command=launch.recipe_command,
            rank=launch.store.node_rank,
            slots=list(range(launch.devices.size)),
            attempt=0,
            port=port,
            shutdown_timeout_s=launch.shutdown_timeout_s,
        )
        resources.callback(self._session.close, self._view)
        node = None if launch.one_machine else self._view.name
        is_needed = launch.run_dir is not None or launch.settings.expects_init
        run_dir = make_run_dir(launch.run_dir or new_run_dir(), is_needed=is_needed)
        self._event_log = EventLog(run_dir, node, [reporter.event, *sinks], launch.mask)
        resources.callback(self._event_log.close)

        folder = make_private_folder()
        resources.callback(shutil.rmtree, folder, ignore_errors=True)
        self._poller = resources.enter_context(closing(Poller()))
        self._clock = Clock()
        self._pool = WorkerPool(launch, self._view, self._event_log, reporter, self._poller, self._clock, folder)
        resources.callback(self._pool.close)
        handler = CommandHandler(self._view, launch.capacity, self._event_log.log)
        self._control = ControlSocket(folder / "control", handler)
        # Closed last, so that the run folder is unlocked when `reknit stop` returns.
        closed_last.callback(self._control.close)
        listeners = [self._pool.listener, self._control.listener]
        self._folders = FolderKeeper(folder, listeners, self._poller, self._event_log)
        self._chaos = Chaos(launch.chaos, self._view, self._pool.workers, self._event_log) if launch.chaos else None
        self._notices = Notices(launch.notice_command, self._event_log.warn) if launch.notice_command else None
        if self._notices:
            resources.callback(self._notices.close)
        self._poller.watch(signals.fd, self._take_signals)
        if self._session.wake_fd is not None:
            self._poller.watch(self._session.wake_fd, lambda: None)

    def run(self) -> SupervisorResult:
        self._log_start()
        for message in self._launch.warnings:
            self._event_log.warn(message)
        write_error = None
        try:
            while True:
                changed = self._reconcile()
                if not write_error and (write_error := self._reporter.console.write_error):
                    self._event_log.warn(f"output is being lost: {write_error}")
                self._event_log.flush()
                if self._is_done():
                    break
                self._pool.watch_files()
                self._poller.wait(0.0 if changed else _TICK_S, on_wake=self._clock.advance)
        except UsageError as error:
            self._result = JobResult(Outcome.FAILED, EXIT_USAGE, _as_utf8(str(error)))
        survivors = self._pool.end_guard()
        if self._record and self._result and self._result.outcome is Outcome.FINISHED:
            self._result = self._pool.checkpoints.publish(self._record.saved_at_exit) or self._result
        result = self._final_result(survivors)
        if self._chaos:
            self._chaos.log_summary()
        if result.outcome is not Outcome.FINISHED:
            self._log_resume_hints()
        self._log_end(result)
        self._control.result = result
        timed_out = self._view.stop is not None and result.status == EXIT_TIMEOUT
        job = self._record.job if self._record else ""
        return SupervisorResult(job, result, self._stopped_by, timed_out, self._pool.exits)

    def _reconcile(self) -> bool:
        """Returns whether it changed the view in a way that the coordinator is waiting for."""
        pool, view = self._pool, self._view
        pool.inspect()
        self._enforce_deadlines()
        self._watch_guard()
        if self._notices and not (view.leaving or self._result) and self._notices.has_come(self._clock.now):
            self._leave(signal.SIGTERM, "--notice-command has exited with 0")
        self._folders.check(self._clock.now)
        self._control.serve(self._record, self._clock.now)
        if self._chaos and self._record:
            self._chaos.tick(self._record, self._clock.now)
        update = self._session.exchange(view, self._clock.now)
        view.address = self._session.address
        self._result = self._reporter.result = self._result or update.result
        self._hosts_store = update.stay
        record = self._record = update.record or self._record
        before = view.attempt, sum(worker.view.exit is not None for worker in pool.workers.values())
        if record and (view.id not in record.nodes or self._event_log.open(record.job)):
            if record.attempt != view.attempt and not pool.running:
                view.attempt, view.port = record.attempt, self._port.renew()
            if node := record.nodes.get(view.id):
                view.slots = [slot for slot in view.slots if slot not in node.closed]
            pool.reconcile(record, update.entries, is_over=self._result is not None)
            if record.healing:
                self._reporter.begin_healing()
        if record:
            self._reporter.follow(record, view.id)
        for event in update.events:
            self._event_log.log(event, is_news=event.seq is None or event.seq >= update.news_from)
        if record:
            self._event_log.log_roster(record)
        return before != (view.attempt, sum(worker.view.exit is not None for worker in pool.workers.values()))

    def _enforce_deadlines(self) -> None:
        launch, now = self._launch, self._clock.now
        is_timed_out = self._view.stop is not None and self._view.stop.status == EXIT_TIMEOUT
        if launch.timeout_s is not None and now >= launch.timeout_s and not (self._result or is_timed_out):
            reason = f"the job ran past its timeout of {launch.timeout_s:g} s"
            self._view.stop = JobResult(Outcome.FAILED, EXIT_TIMEOUT, reason)
            for worker in self._pool.running:  # This node's workers end even if the coordinator never answers.
                worker.kill_within(launch.shutdown_timeout_s)

    def _watch_guard(self) -> None:
        """Without it no worker can be started or ended. If it stays silent, the job saves and asks to be requeued."""
        guard, view, now = self._pool.guard, self._view, self._clock.now
        overdue_s = guard.silent_for(now) - self._launch.settings.heartbeat_timeout_s
        if guard.lost:
            if not view.leaving:
                self._give_up(f"the guard process of node {view.name} has died, and the workers with it")
        elif overdue_s > 0 and guard.wake():
            self._event_log.warn("the guard process was stopped by a signal, and has been told to go on", view.name)
        elif not guard.ready:
            if now > _IMPORTS_S:
                self._give_up(f"the fork server has not finished its imports in {_IMPORTS_S:g} s")
        elif overdue_s > _GUARD_GRACE_S:
            reason = f"the guard process of node {view.name} has stopped answering"
            view.stop = view.stop or JobResult(Outcome.FAILED, EXIT_REQUEUE, reason)
            if self._result or overdue_s > _GUARD_GRACE_S + self._launch.shutdown_timeout_s:
                self._give_up(reason)
                guard.kill()

    def _give_up(self, reason: str) -> None:
        self._result = self._result or JobResult(Outcome.FAILED, EXIT_REQUEUE, reason)

    def _take_signals(self) -> None:
        pool = self._pool
        for number in self._signals.take():
            is_stop = number in self._launch.stop_signals
            if self._view.leaving or self._result:
                self._is_exit_forced |= number is signal.SIGINT or (is_stop and not pool.running)
            if number is signal.SIGTSTP:
                self._suspend()
            elif number is signal.SIGINT and self._view.leaving:
                self._log(Kind.SIGNAL, f"{number.name}: killing the workers")
                for worker in pool.running:
                    worker.kill()
                self._idle_since = self._clock.now - _STOP_ANSWER_S
            elif is_stop or (number is signal.SIGUSR1 and pool.heals):
                self._leave(number)
            else:
                self._log(Kind.SIGNAL, f"{number.name}: passing it on")
                for worker in pool.running:
                    worker.signal(number, group=not pool.heals)

    def _leave(self, number: signal.Signals, cause: str = "") -> None:
        if self._view.leaving:
            return
        self._view.leaving = True
        if self._result is None:
            self._stopped_by, self._stop_cause = number, "a notice" if cause else number.name
        timeout_s, heals = self._launch.shutdown_timeout_s, self._pool.heals
        plan = "stopping after this step" if heals else "stopping the workers"
        hint = "; Ctrl-C again forces" if number is signal.SIGINT else ""
        self._log(Kind.SIGNAL, f"{cause or number.name}: {plan} (within {timeout_s:g} s{hint})")
        for worker in self._pool.running:
            # A worker that heals finishes its step, for which it needs its DataLoader's processes.
            worker.ask_to_end(number, timeout_s, group=not heals)

    def _suspend(self) -> None:
        """Workers have sessions of their own, so Ctrl-Z does not reach them."""
        for worker in self._pool.running:
            worker.signal(signal.SIGSTOP, group=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        for worker in self._pool.running:
            worker.signal(signal.SIGCONT, group=True)

    def _is_done(self) -> bool:
        view = self._view
        if self._pool.running or not (self._result or view.leaving or view.stop):
            return False
        if self._hosts_store and not self._is_exit_forced:
            return False
        if self._result or (view.leaving and not view.workers):
            return True
        if self._idle_since is None:
            self._idle_since = self._clock.now
        return self._clock.now - self._idle_since >= _STOP_ANSWER_S

    def _final_result(self, survivors: set[int]) -> JobResult:
        result = self._result or self._view.stop
        if self._stopped_by and (result is None or result.outcome is not Outcome.FAILED):
            result = JobResult(Outcome.STOPPED, 128 + self._stopped_by, f"stopped by {self._stop_cause}")
        result = result or JobResult(Outcome.STOPPED, 0, "this node has left the job")
        if result.outcome is Outcome.STOPPED and (late := self._pool.late_error):
            reason = f"{result.reason}, and on its way out a worker {late.summary}"
            result = JobResult(Outcome.FAILED, result.status or late.status, reason, late.detail)
        if survivors:
            pids = ", ".join(map(str, sorted(survivors)))
            result = replace(result, reason=f"{result.reason} (and SIGKILL has not ended pid {pids})")
        mask = self._launch.mask
        return replace(result, reason=mask(result.reason), detail=result.detail and mask(result.detail))

    def _log_start(self) -> None:
        start = Start(
            format=LOG_FORMAT,
            reknit=__version__,
            command=[_as_utf8(argument) for argument in self._launch.program.command()],
            control=str(self._control.listener.path),
            host=_as_utf8(socket.gethostname()),
            process=identity(os.getpid()) or "",
        )
        self._log(Kind.JOB_STARTED, f"the run folder is {self._event_log.run_dir}", pid=os.getpid(), start=start)

    def _log(self, kind: Kind, message: str, **fields: Any) -> None:
        self._event_log.log(Event(kind=kind, message=message, node=self._view.name, **fields))

    def _log_resume_hints(self) -> None:
        event_log = self._event_log
        if self._launch.one_machine and event_log.unsaved:  # Only the lead's node learns of checkpoints.
            event_log.warn(event_log.unsaved)
        if self._launch.run_dir is None and event_log.has_checkpoint_in_run_dir:
            event_log.warn(f"to resume, add --run-dir {shlex.quote(str(event_log.run_dir))}")

    def _log_end(self, result: JobResult) -> None:
        if not self._event_log.is_open:
            with suppress(UsageError):  # If another job has locked the folder, nothing is written to that job's log.
                self._event_log.open(self._view.id)
        self._log(Kind.JOB_ENDED, result.reason, outcome=result.outcome, status=result.status, detail=result.detail)


def _as_utf8(name: str) -> str:
    """Replace what is not UTF-8. The operating system allows it in names, but JSON does not."""
    return name.encode(errors="replace").decode()
