"""Short stories about nodes and their store, on a made-up clock."""

import msgspec
import pytest
from msgspec.structs import replace

from reknit.core.events import Cause, Kind, Outcome
from reknit.core.messages import Position
from reknit.core.record import NODE_PROTOCOL, Exit, NodeView, Settings, WorkerView
from reknit.rendezvous.job_store import Envelope, JobStore
from reknit.rendezvous.node import NodeClient, snapshot
from reknit.rendezvous.stores.base import MemoryStore, StoreError

TIMEOUT_S = 10
SETTINGS = Settings(min_nodes=2, max_nodes=3, max_restarts=9, heartbeat_timeout_s=TIMEOUT_S, last_call_s=1)
TICK_S = 0.1


class Line:
    """One node's way to the store."""

    def __init__(self, store):
        self.store = store
        self.cut = False
        self.lose_answer_to = None
        self.calls = []

    def __getattr__(self, method):
        def call(key, *arguments):
            self.calls.append((method, key))
            if self.cut:
                raise StoreError("cut")
            result = getattr(self.store, method)(key, *arguments)
            if method == self.lose_answer_to:
                self.lose_answer_to = None
                raise StoreError("timed out")
            return result

        return call


class Node:
    """A supervisor of one worker that never calls `reknit.init`."""

    def __init__(self, store, name, secret):
        self.line = Line(store)
        self.client = NodeClient(JobStore(self.line, "id", Envelope(secret)), SETTINGS)
        self.view = NodeView(id=name, name=name, address="127.0.0.1", slots=[0])
        self.record = self.result = None
        self.events = []

    def step(self, now):
        self.client.step(snapshot(self.view), now)
        update = self.client.take_update()
        self.record, self.result = update.record, update.result
        self.events += update.events
        if self.record is not None:
            mine = [worker for worker, spec in self.record.workers.items() if spec.node == self.view.id]
            self.view.attempt = self.record.attempt
            self.view.workers = {worker: self.view.workers.get(worker, WorkerView(pid=1)) for worker in mine}

    def finish(self):
        for worker in self.view.workers.values():
            worker.exit = Exit(cause=Cause.EXITED, status=0, summary="exited")

    def said(self, kind):
        return [event.message for event in self.events if event.kind is kind]


class Cluster:
    def __init__(self):
        self.store = MemoryStore()
        self.running = []
        self.now = 0.0

    def start(self, names, secret=None):
        nodes = [Node(self.store, name, secret) for name in names]
        self.running += nodes
        return nodes

    def run(self, seconds):
        for _ in range(round(seconds / TICK_S)):
            self.now += TICK_S
            for node in self.running:
                node.step(self.now)

    def launch(self, names, secret=None):
        nodes = self.start(names, secret)
        self.run(3)
        assert all(node.view.workers for node in nodes)
        return nodes

    def finish(self, nodes):
        for node in nodes:
            node.finish()
        self.run(1)
        assert all(node.result.outcome is Outcome.FINISHED for node in nodes)
        self.running.clear()


@pytest.fixture
def cluster():
    return Cluster()


def test_nodes_say_how_many_are_present_and_log_each_decision_once(cluster):
    (a,) = cluster.start("a")
    cluster.run(30)
    assert a.said(Kind.WAITING) == ["waiting up to 600 s: 1 node present, 2 needed"]
    (b,) = cluster.launch("b")
    assert [event.seq for event in a.events] == list(range(1, a.record.seq + 1))
    assert a.events == b.events


def test_a_quiet_job_writes_only_beats_and_downloads_no_record(cluster):
    _, b = cluster.launch("ab")
    record, b.line.calls = b.record, []
    for moves in range(100):
        b.view.workers[1].position = Position(moves=moves)
        cluster.run(TICK_S)
    assert b.record is record
    assert {key for method, key in b.line.calls if method == "get"} == {"id/head"}
    assert sum(method != "get" for method, _ in b.line.calls) in (9, 10)


@pytest.mark.parametrize("victim", [0, 1, 2])
def test_any_silent_node_is_evicted_after_the_timeout_and_returns_as_a_newcomer(cluster, victim):
    nodes = cluster.launch("abc")
    lost = cluster.running.pop(victim)
    (old_worker,), witness = lost.view.workers, cluster.running[0]
    cluster.run(TIMEOUT_S - 1.5)
    assert lost.view.id in witness.record.nodes
    cluster.run(2)
    assert lost.view.id not in witness.record.nodes
    cluster.run(5 * TIMEOUT_S)
    assert len(witness.said(Kind.NODE_LOST)) == 1
    assert len(cluster.store.scan("id/")) == 4, "the head, the record and two views"

    cluster.running.append(lost)
    cluster.run(3)
    assert lost.view.workers and old_worker not in lost.view.workers
    assert len({node.record.writer for node in nodes}) == 1


def test_a_new_coordinator_does_not_admit_a_view_that_the_dead_left_behind(cluster):
    a, b, c = cluster.launch("abc")
    cluster.running.remove(c)
    key = f"id/{a.record.job}/views/c"
    left_behind = cluster.store.get(key)
    cluster.run(TIMEOUT_S + 1)
    cluster.store.put(key, left_behind)
    a.view.leaving = True
    cluster.run(2)
    assert b.record.coordinator == "b"
    assert len([message for message in b.said(Kind.NODE_JOINED) if "node c" in message]) == 1


def test_an_outage_of_the_store_evicts_nobody(cluster):
    nodes = cluster.launch("abc")
    for node in nodes:
        node.line.cut = True
    cluster.run(5 * TIMEOUT_S)
    for node in (nodes[1], nodes[0], nodes[2]):
        node.line.cut = False
        cluster.run(TIMEOUT_S / 2)
    assert [node.said(Kind.NODE_LOST) for node in nodes] == [[], [], []]


def test_a_pause_of_every_node_evicts_nobody(cluster):
    nodes = cluster.launch("abc")
    cluster.now += 5 * TIMEOUT_S
    cluster.running.reverse()
    cluster.run(2 * TIMEOUT_S)
    assert [node.said(Kind.NODE_LOST) for node in nodes] == [[], [], []]


@pytest.mark.parametrize("founding", [True, False])
def test_a_write_whose_answer_is_lost_counts_once(cluster, founding):
    (a,) = cluster.start("a")
    cluster.run(0 if founding else 2)
    a.line.lose_answer_to = "swap"
    (b,) = cluster.launch("b")
    assert a.line.lose_answer_to is None
    assert len(a.said(Kind.LAUNCHED)) == 1
    assert a.events == b.events


def test_a_leaving_coordinator_hands_over_at_once(cluster):
    a, b, _ = cluster.launch("abc")
    a.view.leaving = True
    cluster.run(TICK_S)
    assert b.record.coordinator != "a"
    a.finish()
    cluster.run(3)
    assert a.result.outcome is Outcome.STOPPED
    assert (b.result, set(b.record.nodes), b.said(Kind.NODE_LOST)) == (None, {"b", "c"}, [])
    assert b.view.workers


def test_a_finished_job_makes_way_at_once_and_the_store_does_not_grow(cluster):
    jobs, sizes = set(), []
    for names in ("ab", "cd", "ef", "gh"):
        nodes = cluster.launch(names)
        jobs.add(nodes[0].record.job)
        cluster.finish(nodes)
        sizes.append(len(cluster.store.scan("id/")))
    assert len(jobs) == 4
    assert nodes[0].said(Kind.WARNING) == [
        "starting a new job: the earlier one under this id is over (every worker has finished)"
    ]
    assert sizes[1] == sizes[2] == sizes[3]


def test_a_slow_node_hears_its_verdict_after_the_next_job_has_started(cluster):
    a, b = cluster.launch("ab")
    b.finish()
    cluster.run(1)
    cluster.running.remove(b)
    cluster.finish([a])
    c, _ = cluster.launch("cd")
    cluster.running.append(b)
    cluster.run(3)
    assert b.result == a.result
    assert set(c.record.nodes) == {"c", "d"}


def test_a_crashed_job_makes_way_and_its_nodes_never_enter_the_new_one(cluster):
    a, _ = cluster.launch("ab")
    cluster.running.clear()
    c, d = cluster.start("cd")
    cluster.run(2 * TIMEOUT_S - 1)
    assert c.record is None
    cluster.run(4)
    assert c.record.job == d.record.job != a.record.job
    assert c.record.launched and c.said(Kind.NODE_LOST) == []

    cluster.running.append(a)
    cluster.run(3 * TIMEOUT_S)
    assert a.client.problem.hopeless
    assert set(c.record.nodes) == {"c", "d"}


def test_a_newcomer_does_not_replace_a_job_that_has_lost_only_its_coordinator(cluster):
    a, b = cluster.launch("ab")
    cluster.running.remove(a)
    (c,) = cluster.start("c")
    cluster.run(3 * TIMEOUT_S)
    assert c.record.job == a.record.job
    assert set(b.record.nodes) == {"b", "c"}


def test_a_node_that_is_late_is_told_that_the_job_is_over(cluster):
    nodes = cluster.launch("ab")
    (late,) = cluster.start("c")
    late.step(cluster.now)
    cluster.running.remove(late)
    cluster.finish(nodes)
    late.step(cluster.now)
    assert late.result.reason == "the job ended before this node could join it: every worker has finished"


def test_nodes_that_have_not_launched_start_over_on_an_emptied_store(cluster):
    (a,) = cluster.start("a")
    cluster.run(1)
    cluster.store.close()
    cluster.launch("b")
    assert a.view.workers


def test_nodes_that_have_launched_do_not(cluster):
    a, _ = cluster.launch("ab")
    cluster.store.close()
    cluster.run(5 * TIMEOUT_S)
    assert a.client.problem.reason == "it has lost this job's record"
    assert cluster.store.scan("") == {}


@pytest.mark.parametrize(
    ("ours", "theirs", "difference"),
    [
        (b"secret", None, "is signed, and REKNIT_SECRET is not set on this node"),
        (None, b"secret", "is not signed, and REKNIT_SECRET is set on this node"),
        (b"secret", b"other", "is signed with another REKNIT_SECRET than this node's"),
    ],
)
def test_a_node_with_another_secret_is_refused_but_only_by_a_live_job(cluster, ours, theirs, difference):
    nodes = cluster.launch("ab", ours)
    seq = nodes[0].record.seq
    (stranger,) = cluster.start("c", theirs)
    cluster.run(3 * TIMEOUT_S)
    assert (stranger.result.status, stranger.result.reason) == (2, f"this node cannot join: the job {difference}")
    assert nodes[0].record.seq == seq
    cluster.finish(nodes)
    cluster.launch("de", theirs)


def test_a_view_that_is_not_signed_is_ignored(cluster):
    a, _ = cluster.launch("ab", b"secret")
    key = f"id/{a.record.job}/views/c"
    for beat in range(30):
        view = replace(a.view, id="c", beat=beat, workers={})
        cluster.store.put(key, Envelope().wrap(key, msgspec.json.encode(view)))
        cluster.run(TICK_S)
    assert set(a.record.nodes) == {"a", "b"}


def test_a_job_of_another_protocol_version_refuses_a_node(cluster):
    (a,) = cluster.start("a")
    for beat in range(2):
        cluster.store.put("id/head", b'- j {"protocol": 99, "timeout_s": 10, "unheard_of": %d}' % beat)
        cluster.run(1)
    assert f"speaks protocol version 99, and this node's reknit speaks {NODE_PROTOCOL}" in a.result.reason
    assert list(cluster.store.scan("")) == ["id/head"]


def test_rubbish_under_the_id_does_not_block_a_job(cluster):
    cluster.store.put("id/head", b"\x80\x04rubbish")
    a, _ = cluster.start("ab")
    cluster.run(2 * TIMEOUT_S + 3)
    assert a.record.launched


def test_a_node_that_leaves_after_its_workers_have_finished_restarts_nobody(cluster):
    a, b = cluster.launch("ab")
    b.finish()
    cluster.run(1)
    b.view.leaving = True
    cluster.run(1)
    assert (a.record.attempt, list(a.view.workers), b.view.id in a.record.nodes) == (0, [0], False)
    a.finish()
    cluster.run(1)
    assert a.result.outcome is Outcome.FINISHED


def test_a_node_whose_every_slot_is_retired_makes_way(cluster):
    a, dud, _ = cluster.launch("abc")
    (spare,) = cluster.start("d")
    a.view.workers[0].has_called_init = True
    for _ in range(4):
        cluster.run(3)
        for worker in dud.view.workers.values():
            worker.exit = Exit(cause=Cause.RAISED, status=1, summary="raised FileNotFoundError")
    cluster.run(2)
    assert dud.result.status == 1 and "FileNotFoundError" in dud.result.reason
    assert spare.view.workers and a.result is None
    assert [event.node for event in a.record.decisions if event.kind is Kind.NODE_LEFT] == ["b"]
