"""A job whose nodes each have a folder of their own looks in all of them, however long their workers take."""

import random

import pytest

from reknit.core.coordinator.rules import Coordinator
from reknit.core.coordinator.scheduling import TRIES
from reknit.core.events import Cause, Kind
from reknit.core.lifecycle import Lifecycle, Phase
from reknit.core.messages import Action, Directive, Place, Position, Report
from reknit.core.record import DesiredState, Exit, Node, NodeView, Record, Settings, WorkerSpec, WorkerView

TICK_S = 0.25
DIED = Exit(cause=Cause.KILLED, status=137, summary="was killed")


class Job:
    """Each letter of `members` is a worker that trains on that node, and b has just joined with a later checkpoint."""

    def __init__(self, seed, checkpoints, *, members="ab", loop=1, **settings):
        self.rng, self.checkpoints, self.now = random.Random(seed), checkpoints, 0.0
        self.record = record = Record(job="j", settings=Settings(max_nodes=3, **settings), coordinator="a", loop=loop)
        record.nodes = {name: Node(name=name, address="", rank=rank) for rank, name in enumerate(checkpoints)}
        record.healing = record.launched = True
        record.lifecycle, record.next_worker, record.last_nodes = Lifecycle(Phase.TRAINED), len(members), list(members)
        record.lead = record.preparer = 0
        record.directive = Directive(generation=1, action=Action.TRAIN, group=tuple(range(len(members))))
        self.views = {name: NodeView(id=name, name=name, address="", slots=[0], attempt=0) for name in checkpoints}
        for worker, node in enumerate(members):
            slot = members[:worker].count(node)
            self.views[node].slots = list(range(slot + 1))
            record.workers[worker] = WorkerSpec(node, slot, worker, len(members), is_initial=True)
            record.membership.join(worker)
            later = checkpoints[node] if node == "b" else None
            report = Report(generation=1, loop=loop, round=4, step=4, holds_state=True, later_checkpoint=later)
            self.views[node].workers[worker] = WorkerView(report=report)
        self.coordinator = Coordinator(record)
        self.failing_starts, self.failing_searches = dict.fromkeys(checkpoints, 0), dict.fromkeys(checkpoints, 0)
        self.longest_s = 5
        """How long a worker may take to start, and to exit."""
        self.slow_exits, self.hanging_starts, self.cannot_lead, self.log = {}, set(), "", []
        self._due = {}

    def kill_members(self):
        for worker, spec in self.record.workers.items():
            self.views[spec.node].workers[worker].exit = DIED

    def resumes_from(self):
        while self.now < 1000 and self.record.result is None:
            self.now += TICK_S
            for view in self.views.values():
                view.beat += 1
                self.coordinator.observe(view, self.now)
            for event in self.coordinator.decide(self.now):
                self.log.append(event.message)
                if event.kind in (Kind.RESUMED, Kind.LOOP_STARTED):
                    return event.step
            for worker, spec in self.record.workers.items():
                self._move(worker, spec)
        raise AssertionError(f"it never resumed: {self.record.result}")

    def _move(self, worker, spec):
        is_dismissed = spec.desired is DesiredState.DISMISSED
        takes_s = self.rng.uniform(0, self.longest_s) + is_dismissed * self.slow_exits.get(spec.node, 0)
        if self.now < self._due.setdefault((worker, spec.desired), self.now + takes_s):
            return
        view = self.views[spec.node].workers.setdefault(worker, WorkerView())
        directive = self.record.directive
        if is_dismissed or spec.is_stuck:
            view.exit = DIED
        elif self.failing_starts[spec.node]:
            self.failing_starts[spec.node] -= 1
            view.exit = DIED
        elif worker in directive.searchers and self.failing_searches[spec.node]:
            self.failing_searches[spec.node] -= 1
            view.exit = DIED
        elif worker == self.record.preparer and spec.node in self.cannot_lead:
            view.exit = DIED
        elif worker not in self.hanging_starts:
            found = self.checkpoints[spec.node] if worker in directive.searchers else None
            generation = directive.generation if worker in directive.group else 0
            view.report = Report(generation=generation, at=Place.OUTSIDE, loop=self.record.loop, checkpoint=found)
            view.position = Position(waiting=True, forming=True)


@pytest.mark.parametrize("loop", [1, 2])
def test_the_job_resumes_from_the_newest_checkpoint_while_its_node_has_a_try_left(loop):
    for seed in range(150):
        rng = random.Random(seed)
        members = "".join(node * rng.randint(1, 3) for node in rng.choice(["b", "ab", "ba", "abc", "cba"]))
        checkpoints = {node: 100 if node == "b" else rng.choice([None, 2]) for node in rng.sample("abc", 3)}
        job = Job(seed, checkpoints, members=members, loop=loop, max_workers=rng.choice([None, len(members)]))
        for node in checkpoints:
            job.slow_exits[node] = rng.choice([0, 20])
            for _ in range(rng.randrange(TRIES if node == "b" else 3 * TRIES)):
                rng.choice([job.failing_starts, job.failing_searches])[node] += 1
        if rng.random() < 0.3:
            job.kill_members()
        assert job.resumes_from() == 100, seed


@pytest.mark.parametrize("members", ["bb", "abb"])
def test_a_worker_that_dies_in_its_search_has_not_found_the_folder_empty(members):
    job = Job(0, {"a": 2, "b": 100}, members=members)
    job.failing_searches["b"], job.views["a"].slots = 1, [0] * members.count("a")
    assert job.resumes_from() == 100


@pytest.mark.parametrize("members", ["ab", "aabb", "a" * 8 + "b" * 8])
def test_a_node_where_every_search_is_fatal_is_passed_over_with_a_warning(members):
    job = Job(0, {"a": 2, "b": 100}, members=members)
    job.failing_searches["b"] = 1000
    assert job.resumes_from() == 2 and job.failing_searches["b"] == 1000 - TRIES
    assert any(line.startswith("the checkpoints of node b cannot be read") for line in job.log)


@pytest.mark.parametrize("members", ["ab", "bb", "abbbb"])
@pytest.mark.parametrize(("phase", "loop"), [(Phase.FRESH, 1), (Phase.TRAINED, 1), (Phase.TRAINED, 2)])
def test_a_job_whose_only_checkpoint_is_fatal_to_read_ends_and_does_not_start_afresh(members, phase, loop):
    job = Job(0, {node: {"a": None, "b": 100}[node] for node in members}, members=members, loop=loop)
    job.record.lifecycle, job.failing_searches["b"] = Lifecycle(phase), 1000
    job.kill_members()
    with pytest.raises(AssertionError, match="the checkpoints of node b cannot be read"):
        job.resumes_from()


@pytest.mark.parametrize(
    ("phase", "loop", "reason"),
    [(Phase.FRESH, 1, "No worker is left"), (Phase.TRAINED, 1, "cannot be read"), (Phase.TRAINED, 2, "cannot be read")],
)
def test_a_job_of_one_worker_ends_too_if_its_checkpoint_is_fatal_to_read(phase, loop, reason):
    job = Job(0, {"b": 100}, members="b", loop=loop)
    job.record.lifecycle, job.failing_searches["b"] = Lifecycle(phase), 1000
    job.kill_members()
    with pytest.raises(AssertionError, match=reason):
        job.resumes_from()


def test_a_worker_that_dies_after_it_found_nothing_does_not_make_its_folder_unreadable():
    class LosesIdleSearchers(Job):
        losses = 0

        def _move(self, worker, spec):
            super()._move(worker, spec)
            if spec.node == "b" and worker in self.record.directive.searchers and self.losses < TRIES:
                self.views["b"].workers[worker].exit, self.losses = DIED, self.losses + 1

    job = LosesIdleSearchers(0, dict.fromkeys("ab"), members="abb", loop=2)
    job.kill_members()
    assert job.resumes_from() == 0 and job.losses == TRIES


@pytest.mark.parametrize("members", ["b", "bb"])
@pytest.mark.parametrize("loop", [1, 2])
@pytest.mark.parametrize(("failing_starts", "expected"), [(0, 100), (2, 100), (1000, 50)])
def test_the_code_after_the_loop_is_rerun_on_a_spare_node_only_as_a_last_resort(
    members, loop, failing_starts, expected
):
    job = Job(0, {"a": 50, "b": 100}, members=members, loop=loop, max_workers=len(members))
    job.record.lifecycle, job.failing_starts["b"] = Lifecycle(Phase.RERUN), failing_starts
    job.kill_members()
    assert job.resumes_from() == expected


def test_a_node_that_needed_many_tries_to_bring_its_checkpoint_is_waited_for():
    job = Job(0, {"a": 2, "b": 100})
    job.record.nodes["b"].failures[0] = TRIES
    assert job.resumes_from() == 100


def test_another_try_in_a_retired_slot_does_not_stand_for_its_node():
    job = Job(0, {"a": 2, "b": 100})
    job.views["b"].slots, job.record.nodes["b"].failures[1], job.slow_exits["b"] = [0, 1], TRIES, 20
    job.record.workers[2], job.record.next_worker = WorkerSpec("b", 1, 2, 3, is_initial=False), 3
    job.record.membership.announce(2)
    job.hanging_starts.add(2)
    assert job.resumes_from() == 100


@pytest.mark.parametrize("max_workers", [None, 4])
def test_workers_that_are_lost_together_come_back_with_the_whole_world_size(max_workers):
    job = Job(0, {"b": 100}, members="bbbb", max_workers=max_workers)
    job.kill_members()
    assert job.resumes_from() == 100
    assert [(spec.rank, spec.world_size) for spec in job.record.workers.values()] == [(rank, 4) for rank in range(4)]


@pytest.mark.parametrize("members", ["ba", "ab", "bba", "bbbaa"])
@pytest.mark.parametrize("fault", ["none start", "none lead"])
def test_a_later_loop_without_a_checkpoint_gets_its_lead_on_a_node_that_works(members, fault):
    for seed in range(20):
        job = Job(seed, dict.fromkeys(members), members=members, loop=2)
        job.failing_starts["b"], job.cannot_lead = (1000, "") if fault == "none start" else (0, "b")
        job.kill_members()
        assert job.resumes_from() == 0, seed
        assert f"worker {job.record.lead} (node a) is starting as the lead" in job.log, seed
        ranks = {worker: spec.rank for worker, spec in job.record.workers.items()}
        assert ranks[job.record.lead] == 0 and len(set(ranks.values())) == len(ranks), seed


def test_a_later_loop_without_a_checkpoint_ends_if_no_lead_gets_to_it():
    job = Job(0, dict.fromkeys("ab"), loop=2)
    job.cannot_lead = "ab"
    job.kill_members()
    with pytest.raises(AssertionError, match="3 leads in a row were lost"):
        job.resumes_from()


@pytest.mark.parametrize("order", ["abc", "acb", "cab"])
@pytest.mark.parametrize("failing_starts", [0, 1])
def test_no_spare_slot_takes_the_place_of_the_node_with_the_checkpoint(order, failing_starts):
    for seed in range(20):
        job = Job(seed, {node: {"a": 2, "b": 100, "c": None}[node] for node in order}, max_workers=2)
        job.views["a"].slots, job.failing_starts["b"] = [0, 1], failing_starts
        assert job.resumes_from() == 100, seed


def test_the_job_says_once_which_node_it_waits_for():
    job = Job(0, {"a": 2, "b": 100})
    job.slow_exits["b"] = 20
    assert job.resumes_from() == 100
    assert job.log.count("waiting for a new worker on node b, which may have the newest checkpoint") == 1


@pytest.mark.parametrize("loop", [1, 2])
def test_a_node_whose_workers_never_start_is_passed_over_and_may_offer_its_checkpoint_again(loop):
    job = Job(0, {"b": 100, "a": 2}, loop=loop)  # In this order, b is offered each new lead first.
    job.failing_starts["b"], job.longest_s = 1000, 0
    assert job.resumes_from() == 2 and not job.record.late_checkpoint


def test_a_node_whose_workers_never_start_does_not_use_up_the_leads_while_the_job_waits_for_another():
    job = Job(0, {"b": 100, "a": 2, "c": 50}, members="abc", loop=2)
    job.failing_starts["b"], job.slow_exits["c"], job.longest_s = 1000, 20, 0
    assert job.resumes_from() == 50


def test_a_node_that_is_leaving_is_not_waited_for():
    job = Job(0, {"a": 2, "b": 100, "c": 200}, members="abc")
    job.views["c"].leaving, job.slow_exits["c"] = True, 2000
    assert job.resumes_from() == 100


def test_a_worker_that_hangs_at_its_start_is_replaced_even_if_the_search_has_begun():
    class LosesASearcher(Job):
        def _move(self, worker, spec):
            if spec.node == "b" and worker in self.record.directive.searchers and not self.hanging_starts:
                self.views["b"].workers[worker].exit = DIED
                self.hanging_starts.add(self.record.next_worker)
            else:
                super()._move(worker, spec)

    job = LosesASearcher(0, {"a": 2, "b": 100})
    assert job.resumes_from() == 100 and job.now > job.record.settings.step_timeout_s
