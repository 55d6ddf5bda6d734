"""A job whose nodes each have a folder of their own looks in all of them, however long their workers take."""

import random

import pytest

from reknit.core.coordinator.rules import Coordinator
from reknit.core.events import Cause, Kind
from reknit.core.lifecycle import Lifecycle, Phase
from reknit.core.messages import Action, Directive, Place, Report
from reknit.core.record import DesiredState, Exit, Node, NodeView, Record, Settings, WorkerSpec, WorkerView

TICK_S = 0.25
DIED = Exit(cause=Cause.KILLED, status=137, summary="was killed")


class Job:
    """Worker 0 trains on node a, and worker 1 has just joined from b. Any further node has no worker yet."""

    def __init__(self, seed, checkpoints, *, loop=1, **settings):
        self.rng, self.checkpoints, self.now = random.Random(seed), checkpoints, 0.0
        self.record = record = Record(job="j", settings=Settings(max_nodes=3, **settings), coordinator="a", loop=loop)
        record.nodes = {name: Node(name=name, address="", rank=rank) for rank, name in enumerate(checkpoints)}
        record.healing = record.launched = True
        record.lifecycle, record.next_worker = Lifecycle(Phase.TRAINED), 2
        record.lead = record.preparer = 0
        record.directive = Directive(generation=1, action=Action.TRAIN, group=(0, 1))
        self.views = {name: NodeView(id=name, name=name, address="", slots=[0], attempt=0) for name in checkpoints}
        for worker, node in enumerate("ab"):
            record.workers[worker] = WorkerSpec(node, 0, worker, 2, is_initial=True)
            record.membership.join(worker)
            later = checkpoints[node] if node == "b" else None
            report = Report(generation=1, loop=loop, round=4, step=4, holds_state=True, later_checkpoint=later)
            self.views[node].workers[worker] = WorkerView(report=report)
        self.coordinator = Coordinator(record)
        self.failing_starts = dict.fromkeys(checkpoints, 0)
        self.longest_s = 5
        """How long a worker may take to start, and to exit."""
        self._due = {}

    def resumes_from(self):
        while self.now < 60 and self.record.result is None:
            self.now += TICK_S
            for view in self.views.values():
                view.beat += 1
                self.coordinator.observe(view, self.now)
            for event in self.coordinator.decide(self.now):
                if event.kind is Kind.RESUMED:
                    return event.step
            for worker, spec in self.record.workers.items():
                self._move(worker, spec)
        raise AssertionError(f"it never resumed: {self.record.result}")

    def _move(self, worker, spec):
        if self.now < self._due.setdefault((worker, spec.desired), self.now + self.rng.uniform(0, self.longest_s)):
            return
        view = self.views[spec.node].workers.setdefault(worker, WorkerView())
        directive = self.record.directive
        if spec.desired is DesiredState.DISMISSED:
            view.exit = Exit(cause=Cause.EXITED, status=0, summary="exited")
        elif self.failing_starts[spec.node]:
            self.failing_starts[spec.node] -= 1
            view.exit = DIED
        else:
            found = self.checkpoints[spec.node] if worker in directive.searchers else None
            generation = directive.generation if worker in directive.group else 0
            view.report = Report(generation=generation, at=Place.OUTSIDE, loop=self.record.loop, checkpoint=found)


@pytest.mark.parametrize("older", [None, 2])
@pytest.mark.parametrize(("loop", "failing_starts"), [(1, 0), (1, 2), (2, 0)])
def test_the_job_resumes_from_the_checkpoint_for_which_it_replaced_its_workers(loop, older, failing_starts):
    for seed in range(20):
        job = Job(seed, {"a": older, "b": 100}, loop=loop)
        job.failing_starts["b"] = failing_starts
        assert job.resumes_from() == 100, seed


@pytest.mark.parametrize("max_workers", [None, 2])
def test_a_node_with_an_empty_folder_does_not_take_the_place_of_one_whose_worker_is_replaced(max_workers):
    for seed in range(20):
        assert Job(seed, {"a": 2, "b": 100, "c": None}, max_workers=max_workers).resumes_from() == 100, seed


@pytest.mark.parametrize("loop", [1, 2])
def test_a_node_whose_workers_never_start_does_not_hold_up_the_job(loop):
    job = Job(0, {"b": 100, "a": 2}, loop=loop)  # In this order, b is offered each new lead first.
    job.failing_starts["b"], job.longest_s = 1000, 0
    assert job.resumes_from() == 2


def test_a_node_that_is_leaving_is_not_waited_for():
    job = Job(0, {"a": 2, "b": 100, "c": 200})
    job.views["c"].leaving = True
    assert job.resumes_from() == 100
