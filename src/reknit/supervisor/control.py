"""Receives `reknit scale`, `drain`, `stop` and `checkpoint save` on a socket, and carries them out without blocking.

A command is a generator. It changes this node's view, is resumed with each new record, and returns its answer.
"""

from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from reknit.core.coordinator.scheduling import unusable_slots
from reknit.core.events import Event, Kind, Outcome, count
from reknit.core.lifecycle import Phase
from reknit.core.membership import WorkerState
from reknit.core.messages import Action, Answer, Command, CommandStatus, Drain, Save, Scale, Stop
from reknit.core.record import DesiredState, JobResult, NodeView, Record, WorkerSpec
from reknit.system.ipc import Channel, Listener

PendingCommand = Generator[None, None, Answer]

_NO_INIT = (
    "the script has not called reknit.init, at least so far, so its workers cannot come, go or save while it runs. "
    "To end it, send SIGTERM to `reknit run`"
)
_PAST_THE_LOOP = (
    "training is complete, and the code after the loop is running. To end that, send SIGTERM to `reknit run`"
)
_STOP_ANYWAY = "Mend that and try again, or send SIGTERM to `reknit run` to end the job even so"
_MAX_COMMAND_BYTES = 4096
_READ_TIMEOUT_S = 10.0
_MAX_CALLERS = 64


class CommandHandler:
    def __init__(self, view: NodeView, capacity: int, log: Callable[[Event], None]) -> None:
        """`capacity` is the most workers that this node's devices can take."""
        self.record: Record | None = None
        """The latest record. Update it before resuming a command."""
        self._view = view
        self._capacity = capacity
        self._log = log
        self._scale_requests = 0
        self._avoided: set[int] = set()
        """Slots that were drained or retired. Their devices may be bad, so they are the last to be used again."""

    def execute(self, command: Command) -> PendingCommand:
        while self.record is None and not isinstance(command, Stop):
            yield
        if self.record and not (self.record.healing or self.record.settings.expects_init):
            return Answer(CommandStatus.REFUSED, _NO_INIT)
        if isinstance(command, Stop):
            return (yield from self._stop())
        while not self._job.healing:
            yield
        if reason := self._why_too_late():
            return Answer(CommandStatus.REFUSED, reason)
        match command:
            case Scale(workers):
                return (yield from self._scale(workers))
            case Drain(worker):
                return (yield from self._drain(worker))
            case Save():
                return (yield from self._save())

    def _save(self) -> PendingCommand:
        view = self._view
        view.saves = request = view.saves + 1
        self._log_command("saving after this step, as `reknit checkpoint save` asks")
        while not ((node := self._job.nodes.get(view.id)) and node.saved.request >= request):
            if reason := self._why_too_late():
                return Answer(CommandStatus.FAILED, f"nothing was saved on request: {reason}")
            yield
        if node.saved.problem:
            return Answer(CommandStatus.FAILED, node.saved.problem)
        return Answer(CommandStatus.DONE, f"step {node.saved.step} is saved")

    def _stop(self) -> PendingCommand:
        if self.record and self.record.directive.action is Action.RELEASE:
            return Answer(CommandStatus.REFUSED, _PAST_THE_LOOP)
        view = self._view
        if view.stop is None:
            view.stop = JobResult(Outcome.STOPPED, 0, "the job was stopped by `reknit stop`")
            view.stops += 1
            self._log_command("stopping after this step, as `reknit stop` asks")
        request = view.stops
        # Unless the stop is refused, `ControlSocket.close` answers this command when the supervisor ends.
        while not (problem := self._why_refused(request)):
            yield
        if view.stop and view.stop.outcome is Outcome.STOPPED:
            view.stop = None
        return Answer(
            CommandStatus.REFUSED, f"the job trains on, as its state would be lost: {problem}. {_STOP_ANYWAY}"
        )

    def _why_refused(self, stop: int) -> str | None:
        node = self.record.nodes.get(self._view.id) if self.record else None
        return node.refused_stop[1] if node and node.refused_stop[0] == stop else None

    def _drain(self, worker: int) -> PendingCommand:
        staying = self._staying()
        if worker not in self._working():
            return Answer(CommandStatus.REFUSED, f"there is no worker {worker}: `reknit status` lists the workers")
        if worker in staying:
            if problem := self._why_not_allowed([node for other, node in staying.items() if other != worker]):
                return Answer(CommandStatus.REFUSED, f"draining worker {worker} {problem}")
            self._log_command(f"draining worker {worker}, as `reknit drain` asks", worker)
        self._view.drains = [*self._view.drains, worker]
        while worker in self._working() and not self._why_too_late():
            yield
        self._view.drains = [other for other in self._view.drains if other != worker]
        if reason := worker in self._working() and self._why_too_late():
            return Answer(CommandStatus.FAILED, f"worker {worker} was not drained: {reason}")
        return Answer(CommandStatus.DONE, f"worker {worker} has left; {self._size()}")

    def _scale(self, size: int) -> PendingCommand:
        view = self._view
        if view.id not in self._job.nodes or self._job.nodes[view.id].rank is None:
            return Answer(CommandStatus.REFUSED, f"node {view.name} is standing by, and runs no workers")
        elsewhere = [node for node in self._staying().values() if node != view.id]
        problem = self._why_not_allowed(elsewhere + [view.id] * min(size, self._capacity + 1))
        if size > self._capacity:
            problem = f"is beyond node {view.name}, which can run {self._capacity}"
        if problem:
            return Answer(CommandStatus.REFUSED, f"scaling to {count(size, 'worker')} {problem}")
        self._log_command(f"scaling node {view.name} to {count(size, 'worker')}, as `reknit scale` asks")
        self._scale_requests = request = self._scale_requests + 1

        wanted = self._choose_slots(size)
        # A closed slot can only be reopened after the coordinator has seen this node stop asking for it.
        reopening = wanted & self._closed()
        superseded = "a later `reknit scale` took its place"
        while not (reason := superseded if request != self._scale_requests else self._why_too_late()):
            reopening &= self._closed()
            if lost := (wanted - reopening) & self._closed():
                reason = f"slot {min(lost)} was retired or drained meanwhile (see `reknit status`)"
                break
            view.slots = sorted(wanted - reopening)
            own = {spec.slot: worker for worker, spec in self._working().items() if spec.node == view.id}
            if own.keys() == wanted and all(map(self._job.membership.is_member, own.values())):
                return Answer(CommandStatus.DONE, self._size())
            yield
        return Answer(CommandStatus.FAILED, f"node {view.name} did not reach {count(size, 'worker')}: {reason}")

    def _choose_slots(self, size: int) -> set[int]:
        """Prefer the lead's slot, then those of other members, then those of workers that are still joining."""
        job = self._job
        self._avoided |= self._closed()
        held = {job.workers[worker].slot: worker for worker, node in self._staying().items() if node == self._view.id}

        def preference(slot: int) -> tuple[bool, ...]:
            if (worker := held.get(slot)) is None:
                return True, slot in self._avoided
            return False, worker != job.lead, not job.membership.is_member(worker)

        return set(sorted(range(self._capacity), key=preference)[:size])

    def _why_not_allowed(self, nodes: list[str]) -> str | None:
        """Say why a world with one worker for each entry of `nodes` is not allowed, if it is not."""
        settings = self._job.settings
        if len(nodes) < settings.min_workers:
            return f"would leave {count(len(nodes), 'worker')} in the job, and --min-workers is {settings.min_workers}"
        if settings.max_workers is not None and len(nodes) > settings.max_workers:
            return f"would take the job above --max-workers, which is {settings.max_workers}"
        if len(set(nodes)) < settings.min_nodes:
            return f"would leave workers on {count(len(set(nodes)), 'node')}, and --nnodes needs {settings.min_nodes}"
        return None

    def _why_too_late(self) -> str | None:
        job = self._job
        if job.directive.action is Action.RELEASE or job.lifecycle.phase is Phase.RERUN:
            return "training is complete"
        if job.pending_result or job.result or self._view.stop:
            return "the job is ending"
        return f"node {self._view.name} is leaving the job" if self._view.leaving else None

    @property
    def _job(self) -> Record:
        assert self.record is not None
        return self.record

    def _working(self) -> dict[int, WorkerSpec]:
        return {worker: spec for worker, spec in self._job.workers.items() if spec.desired is DesiredState.WORK}

    def _staying(self) -> dict[int, str]:
        """The node of each worker that has not been asked to leave."""
        job, view = self._job, self._view
        return {
            worker: spec.node
            for worker, spec in self._working().items()
            if worker not in view.drains
            and job.membership.states.get(worker) is not WorkerState.LEAVING
            and (spec.node != view.id or spec.slot in view.slots)
        }

    def _closed(self) -> set[int]:
        """This node's slots that the coordinator will not fill, or is about to close."""
        job, view = self._job, self._view
        draining = [spec for worker, spec in self._working().items() if worker in view.drains and spec.node == view.id]
        closed = unusable_slots(job.nodes[view.id]) if view.id in job.nodes else set()
        return {*closed, *(spec.slot for spec in draining)}

    def _size(self) -> str:
        return f"the job has {count(self._job.membership.size, 'worker')}"

    def _log_command(self, message: str, worker: int | None = None) -> None:
        self._log(Event(kind=Kind.COMMAND, message=message, worker=worker))


@dataclass
class _Caller:
    channel: Channel
    since: float
    command: Command | None = None
    pending: PendingCommand | None = None


class ControlSocket:
    def __init__(self, path: Path, handler: CommandHandler) -> None:
        """`path` must be in a folder that only its owner can enter."""
        self.listener = Listener(path)
        self.result: JobResult | None = None
        """How the job ended. `close` answers the commands that are still pending with it."""
        self._handler = handler
        self._callers: list[_Caller] = []

    def serve(self, record: Record | None, now: float) -> None:
        """Accept new commands and advance the pending ones. A command is carried out even if its caller disconnects."""
        self._handler.record = record
        with suppress(OSError):  # `accept` raises once no more callers are waiting.
            while len(self._callers) < _MAX_CALLERS:
                self._callers.append(
                    _Caller(Channel(self.listener.socket.accept()[0], Command, _MAX_COMMAND_BYTES), now)
                )
        for caller in list(self._callers):
            if caller.pending is None:
                self._read_command(caller, now)
            if caller.pending is not None:
                try:
                    next(caller.pending)
                except StopIteration as done:
                    self._answer(caller, done.value)

    def close(self) -> None:
        self.listener.socket.close()
        for caller in list(self._callers):
            self._answer(caller, self._final_answer(caller.command))

    def _read_command(self, caller: _Caller, now: float) -> None:
        if commands := caller.channel.receive():
            caller.command, caller.pending = commands[0], self._handler.execute(commands[0])
        elif caller.channel.ended or now - caller.since >= _READ_TIMEOUT_S:
            reason = caller.channel.problem or "it is incomplete"
            self._answer(caller, Answer(CommandStatus.REFUSED, f"the supervisor does not know this command: {reason}"))

    def _final_answer(self, command: Command | None) -> Answer:
        if command is None:
            return Answer(CommandStatus.REFUSED, "the job has ended")
        if self.result is None:
            return Answer(CommandStatus.FAILED, "the supervisor has failed")
        if isinstance(command, Stop) and self.result.outcome is not Outcome.FAILED:
            return Answer(CommandStatus.DONE, f"the job has {self.result.outcome}")
        return Answer(CommandStatus.FAILED, f"the job has {self.result.outcome}: {self.result.reason}")

    def _answer(self, caller: _Caller, answer: Answer) -> None:
        self._callers.remove(caller)
        caller.channel.send(answer)
        caller.channel.socket.close()
