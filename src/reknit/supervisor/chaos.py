"""Fault injection: signals this node's workers, or corrupts their gradients, at random or as a trace says.

It only injects faults that any job should survive. It spares the last worker that holds the state, targets only
members that have committed a round, and waits for a step to be committed between two faults.
"""

import itertools
import random
import signal
from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

from reknit.core.elastic import Change, Fail, Join, Leave
from reknit.core.events import Event, Kind, count
from reknit.core.lifecycle import Incident
from reknit.core.membership import WorkerState
from reknit.core.messages import Action, Corrupt
from reknit.core.record import DesiredState, NodeView, Record
from reknit.observe import text
from reknit.supervisor.config import RandomFaults, Replay
from reknit.supervisor.event_log import EventLog
from reknit.supervisor.worker import Worker

if TYPE_CHECKING:
    from reknit.simulate.trace import TimedEvent

_SIGNALS = {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP, "term": signal.SIGTERM}
FAULTS = (*_SIGNALS, "corrupt")
_TO_OUTVOTE = 2
_LONGEST_LIKELY_S = 30 * 86400


Timeline = deque[tuple[float, type[Change]]]


def scale_trace(trace: Sequence["TimedEvent"], slots: int) -> list[Timeline]:
    """What happens to each slot, in seconds from the trace's start. Every slot begins with a worker.

    Each machine in the trace takes the lowest free place in the trace's cluster. The slots follow places that are
    spread evenly over it, so a worker fails as often as a machine did, and the job shrinks in proportion.
    """
    places: list[Timeline] = []
    held: dict[int, int] = {}
    for entry in trace:
        worker, change = entry.event.worker, type(entry.event)
        if (change is Join) == (worker in held):
            continue  # `reknit simulate` skips these too.
        if change is Join:
            taken = set(held.values())
            place = held[worker] = next(place for place in itertools.count() if place not in taken)
        else:
            place = held.pop(worker)
        if place == len(places):
            places.append(deque())
        places[place].append((entry.time_s - trace[0].time_s, change))
    for timeline in places:
        if timeline[0][0] == 0:
            timeline.popleft()
        else:
            timeline.appendleft((0.0, Leave))
    return [places[(2 * slot + 1) * len(places) // (2 * slots)].copy() for slot in range(slots)] if places else []


class Chaos:
    def __init__(
        self, plan: RandomFaults | Replay, view: NodeView, workers: dict[int, Worker], event_log: EventLog
    ) -> None:
        self._plan, self._view, self._workers, self._event_log = plan, view, workers, event_log
        self._random = random.Random(plan.seed if isinstance(plan, RandomFaults) else 0)
        self._timelines = scale_trace(plan.trace, len(view.slots)) if isinstance(plan, Replay) else []
        self._since: float | None = None
        """When all of this node's members had committed a round. With random faults, the time of the latest one."""
        self._targets: dict[int, int] = {}
        """The slot of each worker that was sent a fault and is still in the record."""
        self._corrupted: set[int] = set()
        """Slots that are about to be retired for a fault that was only rehearsed."""
        self._last_fault = (1, 0)
        """The loop and the step in which it was injected."""
        self._has_warned = False
        self._injected = 0
        self._changes = sum(map(len, self._timelines))

    def tick(self, record: Record, now: float) -> None:
        """Call this just before the view is published, so that a slot is removed with its worker and not refilled."""
        for worker, slot in list(self._targets.items()):
            seen = self._view.workers.get(worker)
            if seen is None or seen.exit or worker not in record.workers:
                del self._targets[worker]
                if isinstance(self._plan, Replay):
                    self._remove_slot(slot)
        self._bring_back(record)
        if record.pending_result or self._view.leaving or self._view.stop or record.directive.action is Action.RELEASE:
            return
        if not (record.healing or record.settings.expects_init or self._has_warned):
            self._has_warned = True
            self._event_log.warn("chaos: no fault is injected unless the script calls reknit.init")
        if self._since is None:
            own = [worker for worker in self._staying_members(record) if worker in self._view.workers]
            if not own or own != self._eligible(record):
                return
            self._since = now
            self._event_log.log(Event(kind=Kind.CHAOS, message=f"chaos: {self._describe()}"))
        if isinstance(self._plan, Replay):
            self._replay(record, (now - self._since) * self._plan.speed)
        elif now - self._since >= self._plan.every_s and self._has_recovered(record) and self._can_spare_one(record, 1):
            self._inject_any(record, self._plan.faults, now)

    def log_summary(self) -> None:
        """Log how many faults were injected, so that a run with none is not mistaken for one that survived them."""
        message = f"chaos: {count(self._injected, 'fault')} injected"
        if isinstance(self._plan, Replay):
            message += f", {self._changes - sum(map(len, self._timelines))} of {self._changes} changes replayed"
        elif not self._injected:
            message += ": it takes two workers, or three to corrupt one, that train for longer than --chaos-every"
        self._event_log.log(Event(kind=Kind.CHAOS if self._injected else Kind.WARNING, message=message))

    def _inject_any(self, record: Record, faults: tuple[str, ...], now: float) -> None:
        workers = self._eligible(record)
        verifies = all(self._workers[worker].verifies for worker in workers)
        if "corrupt" in faults and not (verifies or self._has_warned):
            self._has_warned = True
            self._event_log.warn("chaos: corrupt is left out, since only reknit.init(verify_every=N) would notice it")
        can_corrupt = verifies and self._can_spare_one(record, _TO_OUTVOTE)
        if possible := [fault for fault in faults if fault != "corrupt" or can_corrupt]:
            self._since, fault = now, self._random.choice(possible)
            self._inject(record, self._random.choice(workers), fault)

    def _bring_back(self, record: Record) -> None:
        """A slot opens again once the coordinator has seen this node stop asking for it."""
        view, node = self._view, record.nodes.get(self._view.id)
        for slot in self._corrupted - {*view.slots, *(node.closed if node else self._corrupted)}:
            self._corrupted.remove(slot)
            view.slots = sorted([*view.slots, slot])
            self._event_log.log(Event(kind=Kind.CHAOS, message=f"chaos: slot {slot} is sound, and comes back"))

    def _replay(self, record: Record, trace_s: float) -> None:
        view = self._view
        # Checked once, so that machines that fail together in the trace also do so here.
        has_recovered = self._has_recovered(record)
        for slot, timeline in enumerate(self._timelines):
            if not timeline or timeline[0][0] > trace_s or slot in self._targets.values():
                continue
            change = timeline[0][1]
            specs = ((worker, record.workers[worker]) for worker in self._staying_members(record))
            worker = next((worker for worker, spec in specs if (spec.node, spec.slot) == (view.id, slot)), None)
            if change is Join:
                if slot not in view.slots:
                    view.slots = sorted([*view.slots, slot])
                    self._event_log.log(Event(kind=Kind.CHAOS, message=f"chaos: the trace brings slot {slot} back"))
            elif worker is not None and not self._can_spare_one(record, record.settings.min_workers):
                if len(timeline) == 1 or timeline[1][0] > trace_s:
                    continue  # Wait until the worker can be spared, or until its replacement in the trace is due.
            elif worker is None or change is not Fail:
                self._remove_slot(slot)
                self._event_log.log(Event(kind=Kind.CHAOS, message=f"chaos: the trace takes slot {slot} away"))
            elif has_recovered and worker in self._eligible(record):
                self._inject(record, worker, "kill")
            else:
                continue
            timeline.popleft()

    def _inject(self, record: Record, worker: int, fault: str) -> None:
        loop, step = self._last_fault = self._event_log.loop, self._view.workers[worker].position.step
        self._injected += 1
        self._targets[worker] = record.workers[worker].slot
        if fault in _SIGNALS:
            message = f"chaos: sending {_SIGNALS[fault].name} to worker {worker}"
            self._workers[worker].signal(_SIGNALS[fault], group=False)
        else:
            message = f"chaos: worker {worker} now flips a bit of each gradient"
            self._corrupted.add(self._targets[worker])
            if channel := self._workers[worker].channel:
                channel.send(Corrupt())
        self._event_log.log(Event(kind=Kind.CHAOS, message=message, worker=worker, loop=loop, step=step))

    def _remove_slot(self, slot: int) -> None:
        self._view.slots = [other for other in self._view.slots if other != slot]

    def _has_recovered(self, record: Record) -> bool:
        """Whether a step has been committed since the last failure, injected or not."""
        is_training = record.lifecycle.incident is Incident.NONE and record.directive.action is Action.TRAIN
        loop = self._event_log.loop
        # Until a further loop has trained, a member's position may still give a step of the loop before it.
        if self._targets or not is_training or (loop > 1 and not self._event_log.has_trained):
            return False
        failed_round = max(record.round_failures, default=-1)
        positions = [self._view.workers[worker].position for worker in self._eligible(record)]
        return any((loop, at.step) > self._last_fault and at.round > failed_round for at in positions)

    def _can_spare_one(self, record: Record, least: int) -> bool:
        """The lead's node always keeps a member, so the state survives even if all nodes inject a fault at once."""
        nodes = [record.workers[worker].node for worker in self._staying_members(record)]
        lead = None if record.lead is None else record.workers.get(record.lead)
        lead_is_elsewhere = lead is not None and lead.node != self._view.id and lead.node in nodes
        return len(nodes) > least and (lead_is_elsewhere or nodes.count(self._view.id) > 1)

    def _staying_members(self, record: Record) -> list[int]:
        """The members that hold the state and are not leaving, on every node."""
        view = self._view

        def is_alive_here(worker: int) -> bool:
            seen = view.workers.get(worker)
            return seen is not None and seen.exit is None and record.workers[worker].slot in view.slots

        return [
            worker
            for worker, spec in record.workers.items()
            if record.membership.states.get(worker) is WorkerState.ACTIVE
            and spec.desired is DesiredState.WORK
            and worker not in (*self._targets, *view.drains)
            and (spec.node != view.id or is_alive_here(worker))
        ]

    def _eligible(self, record: Record) -> list[int]:
        """This node's members that have committed a round. The death of any other would count against its slot."""
        own = self._view.workers
        return [
            worker for worker in self._staying_members(record) if worker in own and own[worker].report.has_committed
        ]

    def _describe(self) -> str:
        plan = self._plan
        if isinstance(plan, RandomFaults):
            return f"{' or '.join(plan.faults)} every {text.duration(plan.every_s)}, with --chaos-seed {plan.seed}"
        length_s = plan.trace[-1].time_s - plan.trace[0].time_s
        speed = f"{text.duration(length_s)} of trace in {text.duration(length_s / plan.speed)}"
        hint = ". If its times are not in seconds, give --chaos-time-unit" if length_s > _LONGEST_LIKELY_S else ""
        return f"replaying {speed}: {count(self._changes, 'change')}{hint}"
