"""What the coordinator's rules look at and write on: the record, the nodes' views and the time."""

from collections.abc import Hashable
from typing import Any

from reknit.core.events import Event, Kind
from reknit.core.messages import Report
from reknit.core.record import NodeView, Part, Record, Verdict, WorkerView, dismissal

_UNSEEN = WorkerView()
_KEPT_DECISIONS = 64
"""How far a node may fall behind and still log every decision."""


class Board:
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

    def is_news(self, *fact: Hashable) -> bool:
        """Note that a fact holds now, and return whether it did not in the last pass."""
        self.lasted(*fact)
        return fact not in self._since_before

    def log(self, kind: Kind, message: str, **fields: Any) -> None:
        record = self.record
        record.seq += 1
        version = record.membership.version
        record.decisions.append(
            Event(kind=kind, message=message, job=record.job, seq=record.seq, version=version, **fields)
        )

    def log_worker(self, kind: Kind, worker: int, predicate: str, **fields: Any) -> None:
        seat = self.record.seats[worker]
        node = self.record.nodes[seat.node].name
        self.log(kind, f"{self.name(worker)} {predicate}", worker=worker, node=node, pid=seat.pid, **fields)

    def name(self, worker: int) -> str:
        seat = self.record.seats[worker]
        who = f"worker {worker}" if self.record.healing else f"rank {seat.rank}"
        pid = f", pid {seat.pid}" if seat.pid else ""
        return f"{who} (node {self.record.nodes[seat.node].name}{pid})"

    def view(self, worker: int) -> WorkerView:
        node = self.views.get(self.record.seats[worker].node)
        return node.workers.get(worker, _UNSEEN) if node else _UNSEEN

    def report(self, worker: int) -> Report:
        return self.view(worker).report

    def is_leaving(self, node: str) -> bool:
        return node in self.views and self.views[node].leaving

    def is_working(self, worker: int) -> bool:
        seat = self.record.seats.get(worker)
        return seat is not None and seat.part in (Part.WORK, Part.STUCK)

    def working(self) -> list[int]:
        return sorted(filter(self.is_working, self.record.seats))

    def group(self) -> list[int]:
        """What is left of the workers that the current order addresses. They include every holder of the state."""
        return list(filter(self.is_working, self.record.order.group))

    def has_answered(self, worker: int) -> bool:
        report = self.report(worker)
        return report.at is not None and report.turn == self.record.order.turn

    def unseat(self, worker: int) -> None:
        del self.record.seats[worker]
        self.record.membership.forget(worker)

    def plan_end(self, verdict: Verdict) -> None:
        """End the job once it has saved what it can. The first cause stands."""
        if self.record.ending is None:
            self.record.ending = verdict
            self.log(Kind.ENDING, f"ending the job ({verdict.outcome})", outcome=verdict.outcome)

    def end(self, verdict: Verdict) -> None:
        """End the job now."""
        record = self.record
        record.verdict = verdict
        record.dismissal = record.dismissal or dismissal(verdict.reason)
        for worker, seat in list(record.seats.items()):
            if record.healing and self.is_working(worker):
                seat.part = Part.DISMISSED
            elif seat.part is not Part.DISMISSED and self.view(worker).exit is None:
                self.unseat(worker)
