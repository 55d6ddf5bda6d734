"""The supervisor: one loop that publishes what this machine sees, and makes the machine match the record.

It decides nothing about the job. What it does on its own authority is to keep deadlines, so that it ends even
when the coordinator cannot be reached.
"""

import os
import secrets
import shlex
import shutil
import signal
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from reknit import __version__
from reknit.core.events import LOG_FORMAT, Event, Kind, Outcome, Start
from reknit.core.record import EXIT_REQUEUE, EXIT_TIMEOUT, EXIT_USAGE, NodeView, Record, Verdict
from reknit.errors import UsageError
from reknit.observe.log import identity
from reknit.rendezvous.session import open_session
from reknit.supervisor.chaos import Chaos
from reknit.supervisor.config import Launch, Std
from reknit.supervisor.control import ControlSocket, Steering
from reknit.supervisor.environment import MasterPort
from reknit.supervisor.event_log import Journal, make_run_dir
from reknit.supervisor.freeze_detection import Clock
from reknit.supervisor.output.console import Console
from reknit.supervisor.output.reporter import Narrator, View
from reknit.supervisor.output.streams import Router, Stream
from reknit.supervisor.pool import Crew
from reknit.supervisor.process.guard_client import Guard
from reknit.system.poll import Poller, Signals

_TICK_S = 0.04
_LAST_WORD_S = 5.0
"""How long a node with no worker left waits for the coordinator to answer its request to stop."""
_LAST_OUTPUT_S = 2.0
"""How long a job that was cut short waits for a reader of its output."""
_IMPORTS_S = 600.0
_LONGEST_TMPDIR = 64


@dataclass(frozen=True)
class Ending:
    job: str | None
    verdict: Verdict
    """With the status for this process to exit with."""
    stopped_by: signal.Signals | None
    timed_out: bool
    exits: dict[int, int]
    """By rank at launch, the status of the last worker to have had it."""


def run(
    launch: Launch,
    *,
    sinks: Sequence[Callable[[Event], None]] = (),
    make_view: Callable[[], View] | None = None,
    pronounce: bool = True,
) -> Ending:
    """Supervise this machine's part of a job to its end. With `pronounce`, the last lines say how it ended."""
    with ExitStack() as stack:
        console = stack.enter_context(closing(Console()))
        caught = {*launch.stop_signals, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP}
        signals = stack.enter_context(closing(Signals(caught)))
        narrator = Narrator(launch, console, make_view)
        stack.callback(narrator.close_view)
        with ExitStack() as resources:
            ending = _Supervisor(launch, console, narrator, signals, sinks, resources).run()
        narrator.close_view()
        if pronounce:
            narrator.conclude(ending.verdict)
        # A pager may take its time over a job that ran its course, until a signal says otherwise.
        is_patient = ending.stopped_by is None and not ending.timed_out
        while is_patient and not console.flush(_TICK_S):
            is_patient = not any(number in launch.stop_signals for number in signals.take())
        console.flush(_LAST_OUTPUT_S)
        return ending


class _Supervisor:
    def __init__(
        self,
        launch: Launch,
        console: Console,
        narrator: Narrator,
        signals: Signals,
        sinks: Sequence[Callable[[Event], None]],
        resources: ExitStack,
    ) -> None:
        self._launch, self._console, self._narrator, self._signals = launch, console, narrator, signals
        self._record: Record | None = None
        self._verdict: Verdict | None = None
        self._stopped_by: signal.Signals | None = None
        self._idle_since: float | None = None
        self._hosts_others = False
        self._is_hurried = False
        self._has_told_of_lost_output = False

        last_of_all = resources.enter_context(ExitStack())
        self._port = resources.enter_context(closing(MasterPort(launch.master_port)))
        port = self._port.renew()
        self._session = open_session(launch.store, launch.settings)
        self._view = NodeView(
            id=secrets.token_hex(4),
            name=launch.node_name or _text(socket.gethostname().partition(".")[0]),
            address=self._session.address,
            rank=launch.store.node_rank,
            slots=list(range(launch.fleet.size)),
            attempt=0,
            port=port,
            shutdown_timeout_s=launch.shutdown_timeout_s,
        )
        resources.callback(self._leave_session)
        self._run_dir = make_run_dir(launch)
        self._journal = Journal(
            self._run_dir, None if launch.one_machine else self._view.name, [narrator.event, *sinks]
        )
        resources.callback(self._journal.close)
        router = Router(launch, self._run_dir, console)

        folder = _make_private_folder()
        resources.callback(shutil.rmtree, folder, ignore_errors=True)
        self._poller = resources.enter_context(closing(Poller()))
        self._clock = Clock()
        self._guard_output = resources.enter_context(closing(Stream(console, Std.ERR)))
        self._guard_output.trap.armed = False
        with self._guard_output.write_end as pipe:
            self._guard = Guard(launch, folder, pipe.fileno())
        resources.callback(self._guard.close)
        self._crew = Crew(
            launch,
            self._view,
            run_dir=self._run_dir,
            folder=folder,
            guard=self._guard,
            router=router,
            poller=self._poller,
            clock=self._clock,
            journal=self._journal,
            narrator=narrator,
        )
        resources.callback(self._crew.close)
        self._control = ControlSocket(folder / "control", Steering(self._view, launch.capacity, self._journal.log))
        last_of_all.callback(self._control.close)  # When `reknit stop` returns, the run folder is free.
        self._chaos = Chaos(launch.chaos, self._view, self._inject, self._journal.log) if launch.chaos else None
        self._poller.watch(signals.fd, self._take_signals)
        if self._session.wake_fd is not None:
            self._poller.watch(self._session.wake_fd, lambda: None)

    def run(self) -> Ending:
        self._log_start()
        try:
            while True:
                changed = self._pass()
                self._log_lost_output()
                self._journal.flush()
                if self._is_done():
                    break
                self._wait(0.0 if changed else _TICK_S)
        except UsageError as error:
            self._verdict = Verdict(Outcome.FAILED, EXIT_USAGE, _text(str(error)))
        survivors = self._guard.close()
        self._guard_output.drain(self._clock.now)
        verdict = self._final_verdict(survivors)
        if self._chaos:
            self._chaos.sum_up()
        if verdict.outcome is not Outcome.FINISHED:
            self._log_what_is_kept()
        self._log_end(verdict)
        self._control.verdict = verdict
        timed_out = self._view.stop is not None and verdict.status == EXIT_TIMEOUT
        return Ending(
            self._record.job if self._record else None, verdict, self._stopped_by, timed_out, self._crew.exits
        )

    def _pass(self) -> bool:
        """Returns whether it changed the view in a way that the coordinator is waiting for."""
        crew, view = self._crew, self._view
        crew.inspect()
        self._keep_deadlines()
        self._control.serve(self._record, self._clock.now)
        if self._chaos and self._record:
            self._chaos.act(self._record, self._clock.now)
        news = self._session.exchange(view, self._clock.now)
        view.address = self._session.address
        self._verdict = self._narrator.verdict = self._verdict or news.verdict
        self._hosts_others = news.stay
        record = self._record = news.record or self._record
        before = view.attempt, sum(worker.view.exit is not None for worker in crew.workers.values())
        if record:
            if view.id in record.nodes:
                self._journal.open(record.job)
            if record.attempt != view.attempt and not crew.running:
                view.attempt, view.port = record.attempt, self._port.renew()
            if node := record.nodes.get(view.id):
                view.slots = [slot for slot in view.slots if slot not in node.closed]
            crew.reconcile(record, news.entries, is_over=self._verdict is not None)
            if record.healing:
                self._narrator.begin_healing()
        for event in news.events:
            self._journal.log(event)
        if record:
            self._journal.note_roster(record)
        return before != (view.attempt, sum(worker.view.exit is not None for worker in crew.workers.values()))

    def _inject(self, worker: int, number: signal.Signals) -> None:
        self._crew.workers[worker].signal(number, group=False)

    def _wait(self, timeout_s: float) -> None:
        self._crew.watch_files()
        output = self._guard_output
        self._poller.watch(output.fd, lambda: output.read(self._clock.now), read=output.wants_input)
        self._poller.wait(timeout_s, on_wake=self._clock.advance)

    def _keep_deadlines(self) -> None:
        launch, now = self._launch, self._clock.now
        is_timed_out = self._view.stop is not None and self._view.stop.status == EXIT_TIMEOUT
        if launch.timeout_s is not None and now >= launch.timeout_s and not (self._verdict or is_timed_out):
            self._stop_job(
                Verdict(Outcome.FAILED, EXIT_TIMEOUT, f"the job ran past its timeout of {launch.timeout_s:g} s")
            )
        if self._guard.lost:
            self._crew.abandon()
            if not self._view.leaving:
                self._give_up(f"the guard process of node {self._view.name} has died, and the workers with it")
        elif not self._guard.ready and now > _IMPORTS_S:
            self._give_up(f"the fork server has not finished its imports in {_IMPORTS_S:g} s")

    def _stop_job(self, verdict: Verdict) -> None:
        """Ask for the end of the whole job, and see to it that this node's part ends whatever the answer."""
        self._view.stop = verdict
        for worker in self._crew.running:
            worker.kill_within(self._launch.shutdown_timeout_s)

    def _give_up(self, reason: str) -> None:
        self._verdict = self._verdict or Verdict(Outcome.FAILED, EXIT_REQUEUE, reason)

    def _take_signals(self) -> None:
        crew = self._crew
        for number in self._signals.take():
            if self._view.leaving or self._verdict:
                self._is_hurried |= number is signal.SIGINT or (
                    number in self._launch.stop_signals and not crew.running
                )
            if number is signal.SIGTSTP:
                self._suspend()
            elif number is signal.SIGINT and self._view.leaving:
                self._log_signal(number, "killing the workers")
                for worker in crew.running:
                    worker.kill()
                self._idle_since = self._clock.now - _LAST_WORD_S
            elif number in self._launch.stop_signals or (number is signal.SIGUSR1 and crew.heals):
                self._leave(number)
            else:
                self._log_signal(number, "passing it on")
                for worker in crew.running:
                    worker.signal(number, group=not crew.heals)

    def _leave(self, number: signal.Signals) -> None:
        if self._view.leaving:
            return
        self._view.leaving = True
        if self._verdict is None:
            self._stopped_by = number
        timeout_s, heals = self._launch.shutdown_timeout_s, self._crew.heals
        plan = "stopping after this step" if heals else "stopping the workers"
        hint = "; Ctrl-C again forces" if number is signal.SIGINT else ""
        self._log_signal(number, f"{plan} (within {timeout_s:g} s{hint})")
        for worker in self._crew.running:
            # A worker that heals finishes its step, for which it needs its DataLoader's processes.
            worker.ask_to_end(number, timeout_s, group=not heals)

    def _suspend(self) -> None:
        """Workers have sessions of their own, so Ctrl-Z does not reach them."""
        for worker in self._crew.running:
            worker.signal(signal.SIGSTOP, group=True)
        os.kill(os.getpid(), signal.SIGSTOP)
        for worker in self._crew.running:
            worker.signal(signal.SIGCONT, group=True)

    def _is_done(self) -> bool:
        view = self._view
        if self._crew.running or not (self._verdict or view.leaving or view.stop):
            return False
        if self._hosts_others and not self._is_hurried:
            return False
        if self._verdict or (view.leaving and not view.workers):
            return True
        if self._idle_since is None:
            self._idle_since = self._clock.now
        return self._clock.now - self._idle_since >= _LAST_WORD_S

    def _final_verdict(self, survivors: set[int]) -> Verdict:
        verdict = self._verdict or self._view.stop
        if self._stopped_by and (verdict is None or verdict.outcome is not Outcome.FAILED):
            verdict = Verdict(Outcome.STOPPED, 128 + self._stopped_by, f"stopped by {self._stopped_by.name}")
        verdict = verdict or Verdict(Outcome.STOPPED, 0, "this node has left the job")
        if survivors:
            pids = ", ".join(map(str, sorted(survivors)))
            verdict = replace(verdict, reason=f"{verdict.reason} (and SIGKILL has not ended pid {pids})")
        return verdict

    def _leave_session(self) -> None:
        self._view.gone = True
        self._session.close(self._view)

    def _log_start(self) -> None:
        start = Start(
            format=LOG_FORMAT,
            reknit=__version__,
            command=[_text(argument) for argument in self._launch.program.command()],
            control=str(self._control.path),
            host=_text(socket.gethostname()),
            process=identity(os.getpid()) or "",
        )
        message = f"the run folder is {self._run_dir}"
        self._journal.log(
            Event(kind=Kind.JOB_STARTED, message=message, node=self._view.name, pid=os.getpid(), start=start)
        )

    def _log_signal(self, number: signal.Signals, response: str) -> None:
        self._journal.log(Event(kind=Kind.SIGNAL, message=f"{number.name}: {response}", node=self._view.name))

    def _log_lost_output(self) -> None:
        if self._console.loss and not self._has_told_of_lost_output:
            self._has_told_of_lost_output = True
            self._journal.log(Event(kind=Kind.WARNING, message=f"output is being lost: {self._console.loss}"))

    def _log_what_is_kept(self) -> None:
        journal = self._journal
        if self._launch.one_machine and journal.unsaved:  # Only the lead's node hears of checkpoints.
            journal.log(Event(kind=Kind.WARNING, message=journal.unsaved))
        if self._launch.run_dir is None and journal.has_checkpoint_in_run_dir:
            journal.log(Event(kind=Kind.WARNING, message=f"to resume, add --run-dir {shlex.quote(str(self._run_dir))}"))

    def _log_end(self, verdict: Verdict) -> None:
        if not self._journal.is_open:
            with suppress(UsageError):  # The folder is another job's, whose log must not tell of this one.
                self._journal.open(self._view.id)
        self._journal.log(
            Event(
                kind=Kind.JOB_ENDED,
                message=verdict.reason,
                node=self._view.name,
                outcome=verdict.outcome,
                status=verdict.status,
                detail=verdict.detail,
            )
        )


def _make_private_folder() -> Path:
    """For sockets, whose paths have a limit of about 100 bytes that a scheduler's TMPDIR can pass."""
    default = tempfile.gettempdir()
    is_usable = default.isascii() and len(default) < _LONGEST_TMPDIR
    try:
        return Path(tempfile.mkdtemp(prefix="reknit-", dir=default if is_usable else "/tmp"))
    except OSError as error:
        raise UsageError(f"cannot make a temporary folder: {error.strerror}") from None


def _text(name: str) -> str:
    """A name from the operating system need not be UTF-8, and JSON must."""
    return name.encode(errors="replace").decode()
