"""What a node does when its store is away."""

import msgspec
import pytest

from reknit.core.coordinator.offline import StoreOutage
from reknit.core.events import Cause, Kind, Outcome
from reknit.core.messages import Action, Directive, Place, Position, Report, StoreEntries
from reknit.core.record import (
    DesiredState,
    Exit,
    JobResult,
    Node,
    NodeView,
    Record,
    Settings,
    StoreProblem,
    Update,
    WorkerSpec,
    WorkerView,
)

SETTINGS = Settings(max_nodes=2, heartbeat_timeout_s=2, step_timeout_s=30, join_timeout_s=100)
TRAINING = Directive(generation=7, action=Action.TRAIN, version=3, group=(0, 1, 2), lead=0)


class Scene:
    """Node b, with workers 1 and 2, in a job whose lead is on node a."""

    def __init__(self, *, healing=True, directive=TRAINING, desired=DesiredState.WORK):
        specs = {
            worker: WorkerSpec(node, worker, worker, 3, True, desired=desired) for worker, node in enumerate("abb")
        }
        nodes = {name: Node(name=name, address="127.0.0.1", rank=rank) for rank, name in enumerate("ab")}
        self.record = Record(
            job="1", settings=SETTINGS, nodes=nodes, workers=specs, launched=True, healing=healing, directive=directive
        )
        self.view = NodeView(id="b", name="b", address="127.0.0.1", workers={1: WorkerView(), 2: WorkerView()})
        self.outage = StoreOutage("the store", SETTINGS, 0)
        self.trouble = StoreProblem("refused")
        self.now = 0
        self.events = []

    def wait(self, seconds, *, training=False):
        stored = msgspec.json.encode(self.record)
        for _ in range(seconds):
            self.now += 1
            if training:
                self.view.workers[1].position = Position(moves=self.now)
            self.update = self.outage.step(Update(self.record), self.trouble, self.view, self.now)
            self.events += self.update.events
        assert msgspec.json.encode(self.record) == stored
        return self.update.record.directive if self.update.record else None

    def report(self, worker, generation, **fields):
        fields = {"at": Place.STEP, "round": 5, "step": 5, "holds_state": True} | fields
        self.view.workers[worker].report = Report(generation=generation, **fields)

    def exit(self, worker, status):
        self.view.workers[worker].exit = Exit(cause=Cause.EXITED, status=status, summary=f"exited with {status}")

    def break_and_answer(self, first, second):
        self.report(1, 7)
        assert self.wait(50) == TRAINING
        directive = self.wait(1)
        assert (directive.action, directive.group) == (Action.REPORT, (1, 2))
        self.report(1, directive.generation, **first)
        self.report(2, directive.generation, **second)
        return self.wait(1)


def test_a_healthy_group_trains_on_with_one_warning():
    scene = Scene()
    assert scene.wait(1000, training=True) == TRAINING
    assert [event.kind for event in scene.events] == [Kind.WARNING]
    assert not scene.outage.is_final


def test_a_group_pauses_before_nodes_outside_it_can_take_it_for_dead():
    scene = Scene()
    scene.trouble = StoreProblem("refused", contested=True)
    assert not scene.wait(1, training=True).pause
    assert scene.wait(1, training=True).pause
    assert not scene.outage.is_final


def test_the_worker_that_is_furthest_on_saves_alone_and_all_leave():
    scene = Scene()
    directive = scene.break_and_answer({"round": 6, "step": 6}, {"holds_sum": True})
    assert directive == Directive(generation=9, action=Action.SAVE, version=3, group=(1,), lead=1)

    scene.view.workers[1].entries = StoreEntries(9, {"0": b"address"})
    scene.wait(1)
    assert (scene.update.entries, scene.update.result) == (StoreEntries(9, {"0": b"address"}), None)

    scene.report(1, 9, step=6)
    scene.wait(1)
    assert scene.update.result == JobResult(Outcome.FAILED, 75, "lost the store (refused), and stopped at step 6")
    assert {scene.update.record.directive_for(worker).action for worker in (1, 2)} == {Action.DISMISS}


@pytest.mark.parametrize("unfit", [{"holds_sum": True}, {"at": Place.EVALUATION}, {"holds_state": False}])
def test_nobody_saves_who_cannot(unfit):
    assert Scene().break_and_answer({}, unfit).group == (1,)
    scene = Scene()
    assert scene.break_and_answer(unfit, unfit).action is Action.REPORT
    assert scene.update.result.status == 75


def test_a_save_that_hangs_still_ends_within_the_join_timeout():
    scene = Scene()
    scene.break_and_answer({}, {})
    scene.wait(100 - scene.now)
    assert scene.update.result.reason.endswith("could not save in time")


def test_workers_that_wait_for_a_frozen_peer_are_called_back():
    scene = Scene()
    assert scene.wait(30 + 50) == TRAINING
    assert scene.wait(3).action is Action.REPORT


def test_a_node_that_is_told_to_stop_pauses_its_group_and_saves_without_delay():
    scene = Scene()
    scene.wait(5, training=True)
    scene.view.leaving = True
    assert scene.wait(1).pause
    scene.report(1, 7, at=Place.BOUNDARY)
    assert scene.wait(1).action is Action.REPORT


@pytest.mark.parametrize(
    "job",
    [
        {"healing": False},
        {
            "directive": Directive(generation=9, action=Action.RELEASE, group=(0, 1, 2)),
            "desired": DesiredState.RELEASED,
        },
    ],
)
def test_workers_that_finish_without_the_store_succeed(job):
    scene = Scene(**job)
    scene.exit(1, 0)
    scene.wait(1000)
    assert scene.update.result is None
    scene.exit(2, 0)
    scene.wait(1)
    assert (scene.update.result.outcome, scene.update.result.status) == (Outcome.FINISHED, 0)


def test_a_plain_script_that_fails_without_the_store_asks_to_be_requeued():
    scene = Scene(healing=False)
    scene.exit(1, 3)
    scene.wait(51)
    assert scene.update.result == JobResult(Outcome.FAILED, 75, "lost the store (refused); a worker here exited with 3")


def test_workers_that_reach_the_loop_after_the_store_is_lost_do_not_wait_for_ever():
    scene = Scene(healing=False, directive=Directive(generation=0, action=Action.REPORT))
    scene.report(1, 0, at=Place.OUTSIDE, holds_state=False)
    scene.wait(51)
    assert scene.update.result.status == 75


def test_a_store_that_never_answers_is_waited_for_until_the_join_timeout():
    scene = Scene()
    scene.record = None
    scene.wait(100)
    assert [event.message for event in scene.events] == ["waiting up to 100 s for the store: refused"]
    assert scene.update.result is None
    scene.wait(1)
    assert scene.update.result == JobResult(Outcome.FAILED, 75, "gave up after waiting 100 s for the store: refused")
