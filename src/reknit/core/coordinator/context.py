"""What the coordinator's rules look at and write on: the record, the nodes' views and the time."""

from collections.abc import Hashable, Iterable
from typing import Any

from msgspec.structs import replace

from reknit.core.events import Event, Kind, Outcome, count
from reknit.core.lifecycle import Incident, Phase, SaveStatus, Trigger
from reknit.core.messages import Action, Directive, Fault, Place, Report
from reknit.core.record import EXIT_FAILED, DesiredState, JobResult, NodeView, Record, WorkerView, dismissal

_UNSEEN = WorkerView()
_NOT_HEALED = (
    "--heal had nothing to heal: the program made no Trainer of transformers' or Lightning's in the first process that "
    "imported torch. If it trained, each worker trained a copy of its own. Launch the training script itself, and have "
    "any wrapper add to PYTHONPATH, not replace it"
)
_KEPT_DECISIONS = 64
"""How far a node may fall behind and still log every decision."""


class CoordinatorContext:
    def __init__(self, record: Record) -> None:
        self.record = record
        self.settings = record.settings
        self.views: dict[str, NodeView] = {}
        self._now = 0.0
        self._since: dict[Hashable, float] = {}
        self._since_before: dict[Hashable, float] = {}
        self._seq_before = record.seq

    def begin_pass(self, now: float) -> None:
        self._now = now
        self._since_before, self._since = self._since, {}

    def end_pass(self) -> list[Event]:
        """The decisions made since the last call."""
        decisions, new = self.record.decisions, self.record.seq - self._seq_before
        self._seq_before = self.record.seq
        if new:
            del decisions[: -max(new, _KEPT_DECISIONS)]
        return decisions[len(decisions) - new :]

    def lasted(self, *fact: Hashable) -> float:
        """Note that a fact holds now, and return for how many seconds it has held in every pass.

        These are the coordinator's only timers. They are not in the record, so no two clocks are ever
        compared, and a new coordinator starts them all afresh.
        """
        return self._now - self._since.setdefault(fact, self._since_before.get(fact, self._now))

    def is_new(self, *fact: Hashable) -> bool:
        """Note that a fact holds now, and return whether it did not in the last pass."""
        self.lasted(*fact)
        return fact not in self._since_before

    def log(self, kind: Kind, message: str, **fields: Any) -> None:
        record = self.record
        record.seq += 1
        fields |= {"job": record.job, "seq": record.seq, "version": record.membership.version, "loop": record.loop}
        record.decisions.append(Event(kind=kind, message=message, **fields))

    def log_worker(self, kind: Kind, worker: int, predicate: str, **fields: Any) -> None:
        spec = self.record.workers[worker]
        node = self.record.nodes[spec.node].name
        self.log(kind, f"{self.name(worker)} {predicate}", worker=worker, node=node, pid=spec.pid, **fields)

    def name(self, worker: int) -> str:
        spec = self.record.workers[worker]
        who = f"worker {worker}" if self.record.healing else f"rank {spec.rank}"
        pid = f", pid {spec.pid}" if spec.pid else ""
        return f"{who} (node {self.record.nodes[spec.node].name}{pid})"

    def whereabouts(self, worker: int) -> str:
        position = self.view(worker).position
        if self.record.workers[worker].desired is DesiredState.RELEASED:
            return "after the loop"
        if position.place is Place.OUTSIDE or (position.forming and not position.step):
            return "while joining" if position.forming else "before the loop"
        if position.place is Place.EVALUATION:
            return f"in an evaluation at {self.name_step(position.step)}"
        return f"in {self.name_step(position.step)}"

    def name_step(self, step: int) -> str:
        return f"step {step}" + (f" of loop {self.record.loop}" if self.record.loop > 1 else "")

    def view(self, worker: int) -> WorkerView:
        node = self.views.get(self.record.workers[worker].node)
        return node.workers.get(worker, _UNSEEN) if node else _UNSEEN

    def report(self, worker: int) -> Report:
        return self.view(worker).report

    def is_leaving(self, node: str) -> bool:
        return node in self.views and self.views[node].leaving

    def is_working(self, worker: int) -> bool:
        spec = self.record.workers.get(worker)
        return spec is not None and spec.desired is DesiredState.WORK

    def working(self) -> list[int]:
        return sorted(filter(self.is_working, self.record.workers))

    def group(self) -> list[int]:
        """What is left of the workers that the present directive addresses. They include every holder of the state."""
        return list(filter(self.is_working, self.record.directive.group))

    def nodes_of(self, workers: Iterable[int]) -> set[str]:
        return {self.record.workers[worker].node for worker in workers}

    def is_at_the_loop(self, worker: int) -> bool:
        """Whether it waits for a directive, and in the loop that the job is at."""
        report = self.report(worker)
        return report.at is not None and report.loop == self.record.loop

    def has_answered(self, worker: int) -> bool:
        report = self.report(worker)
        return report.at is not None and report.generation == self.record.directive.generation

    def is_sharded(self, workers: list[int]) -> bool:
        return any(self.report(worker).shards for worker in workers)

    def fewest_that_fit(self) -> int:
        """With fewer workers, some would run out of memory for their shards."""
        holdings = filter(None, (self.report(worker).shards for worker in self.working()))
        return max((holding.fewest_workers for holding in holdings), default=1)

    @property
    def in_incident(self) -> bool:
        return self.record.lifecycle.incident is not Incident.NONE

    def fire(self, trigger: Trigger) -> None:
        self.record.lifecycle = self.record.lifecycle.after(trigger)

    def direct(self, action: Action, group: list[int], **fields: Any) -> None:
        """Issue the next directive."""
        record = self.record
        generation, version = record.directive.generation + 1, record.membership.version
        fields |= {
            "version": version,
            "rolled_back": record.rolled_back,
            "run": record.run,
            "untracked": record.untracked,
            "saved_step": record.saved_step,
        }
        record.directive = Directive(generation=generation, action=action, group=tuple(group), **fields)

    def remove_worker(self, worker: int) -> None:
        del self.record.workers[worker]
        self.record.membership.forget(worker)

    def dismiss(self, worker: int, predicate: str = "has left") -> None:
        """The minimum of workers does not apply, since a spot notice cannot be refused."""
        self.record.workers[worker].desired = DesiredState.DISMISSED
        self.record.membership.forget(worker)
        self.log_worker(Kind.WORKER_LEFT, worker, predicate)

    def end_for_misuse(self, reason: str) -> None:
        """End the job now, with a `UsageError` in every worker."""
        self.record.dismissal = dismissal(reason, Fault.MISUSE)
        self.end(self.record.pending_result or JobResult(Outcome.FAILED, EXIT_FAILED, f"reknit.UsageError: {reason}"))

    def plan_end(self, result: JobResult) -> None:
        """End the job once it has saved what it can. The first cause stands."""
        if self.record.pending_result is None:
            self.record.pending_result = result
            self.log(Kind.ENDING, f"ending the job ({result.outcome})", outcome=result.outcome)

    def end(self, result: JobResult) -> None:
        """End the job now."""
        record = self.record
        is_unsaved = record.lifecycle.phase is Phase.TRAINED and record.lifecycle.checkpoint is not SaveStatus.CURRENT
        is_a_stop = result == record.pending_result and result.outcome is Outcome.STOPPED  # A signal's status is not 0.
        if is_a_stop and is_unsaved and self.in_incident and (failure := record.failure):
            reason = f"{failure.reason}. The job was stopped, and the steps since its newest checkpoint are lost."
            result = JobResult(Outcome.FAILED, failure.status or EXIT_FAILED, reason, failure.detail)
        if result.outcome is Outcome.FINISHED and self.settings.must_heal and not record.healing:
            result = JobResult(Outcome.FAILED, EXIT_FAILED, _NOT_HEALED)
        if result.outcome is not Outcome.FAILED and (errors := record.errors.count):
            result = replace(result, reason=f"{result.reason}; {count(errors, 'worker')} lost to errors on the way")
        record.result = result
        record.dismissal = record.dismissal or dismissal(result.reason)
        for worker, spec in list(record.workers.items()):
            if record.healing and self.is_working(worker):
                spec.desired = DesiredState.DISMISSED
            elif spec.desired is not DesiredState.DISMISSED and self.view(worker).exit is None:
                self.remove_worker(worker)
