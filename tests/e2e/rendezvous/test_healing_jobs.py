"""Scripts that heal in place, on several nodes over loopback. Starting a node is slow, so each job sees many faults."""

import re
import signal

import pytest
from support.machines import HEAL, HEARTBEAT_TIMEOUT_S
from support.servers import Etcd, free_port

from reknit.core.events import Kind


def checkpoints(node):
    return sorted(int(path.name.split("-")[1]) for path in (node.run_dir / "checkpoints").glob("*.pt"))


def test_a_job_on_etcd_has_no_single_point_of_failure(job, reference, tmp_path):
    with Etcd(tmp_path) as etcd:
        job.use(f"--nnodes 1:3 --rdzv-backend etcd --rdzv-endpoint {etcd.endpoint} --rdzv-conf last_call_timeout=0")
        job.environment["REKNIT_SECRET"] = "open sesame"
        a = job.start("a", HEAL)
        job.wait_until(lambda: a.events(Kind.LAUNCHED), "the job is launched")
        b, c = job.start("b", HEAL, "--nproc-per-node 2"), job.start("c", HEAL)
        job.trains([a, b, c], 4)
        d = job.start("d", HEAL)
        d.says("node d stands by")

        etcd.processes[etcd.leader()].kill()
        stranger = job.start("stranger", HEAL, REKNIT_SECRET="")
        stranger.exits(2)
        assert "REKNIT_SECRET is not set on this node" in stranger.output

        # The first node is the coordinator and has the lead. It wakes to find its place taken.
        a.freeze()
        job.trains([b, c, d], 4)
        evicted = a.steps()[-1]
        job.wait_until(lambda: checkpoints(b) and checkpoints(b)[-1] > evicted.number + 1, "a new lead has saved")
        newest = checkpoints(b)[-1]
        a.thaw()
        a.says("node a stands by")
        assert checkpoints(b)[-1] >= newest

        c.process.send_signal(signal.SIGTERM)
        c.exits(143)
        job.trains([a, b, d], 4)
        assert a.steps()[-1].pid != evicted.pid
        d.kill()
        job.trains([a, b], 3)

        wider, larger = job.start("e", HEAL, "", "--width 17"), job.start("f", HEAL, "", "--batch 48")
        for node in (wider, larger):
            node.exits(2)
        assert re.search(r"17.* here, and .*16.* on worker", wider.events(Kind.JOB_ENDED)[-1].message)
        assert "global_batch_size is 48 here, and 24 on worker" in larger.events(Kind.JOB_ENDED)[-1].message
        job.trains([a, b], 3)
        job.finish([a, b])

    job.check_against(reference)
    assert job.lost_nodes(b) == ["a", "d"]
    unnoticed_s = {event.node: event.seconds for event in b.events(Kind.WORKER_LOST)}
    assert unnoticed_s.keys() == {"a", "d"} and unnoticed_s["a"] == HEARTBEAT_TIMEOUT_S
    assert len({step.pid for step in b.steps()}) == 2, "survivors keep their process"


@pytest.mark.soak
def test_a_job_outlives_the_node_that_hosts_its_store_until_it_must_regroup(job, reference):
    job.use(f"--nnodes 1:2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{free_port()}")
    job.use("--rdzv-conf last_call_timeout=0")
    host = job.start("a", HEAL, "--join-timeout 20", run_dir="a")
    job.wait_until(lambda: host.events(Kind.NODE_JOINED), "the store is up")
    b = job.start("b", HEAL, "--nproc-per-node 2", run_dir="b")
    job.trains([host, b], 3)

    host.process.send_signal(signal.SIGTERM)
    host.says("hosts its store, so it stays")
    job.trains([b], 2)
    host.process.send_signal(signal.SIGTERM)
    host.exits(143)
    b.says("lost the store at")
    job.trains([b], 2)

    (job.folder / f"die-{b.steps()[-1].pid}").touch()
    b.exits(75)
    last = max(b.steps()).number
    assert checkpoints(b)[-1] == last

    # Only b's folder has that checkpoint, and the lead is on the other node.
    job.use("--nnodes 2")
    first = job.start("c", HEAL, run_dir="a")
    job.wait_until(lambda: first.events(Kind.NODE_JOINED), "the store is up")
    nodes = [first, job.start("d", HEAL, run_dir="b")]
    job.trains(nodes, 2)
    assert first.steps()[0].number == last + 1

    # As a scheduler does it: every node at once.
    for node in nodes:
        node.process.send_signal(signal.SIGUSR1)
    for node in nodes:
        node.exits(138)
    assert max(checkpoints(first) + checkpoints(b)) == max(first.steps()).number
    job.check_against(reference)


@pytest.mark.soak
def test_a_drain_loses_no_work_when_each_node_has_its_own_folder(job, reference, tmp_path):
    with Etcd(tmp_path) as etcd:
        job.use(f"--nnodes 2 --rdzv-backend etcd --rdzv-endpoint {etcd.endpoint}")
        a = job.start("a", HEAL, run_dir="a")
        job.wait_until(lambda: a.events(Kind.NODE_JOINED), "the first node is in")
        b = job.start("b", HEAL, "--step-timeout 99", run_dir="b")
        b.says("step_timeout_s is 600.0, not 99.0")
        job.trains([a, b], 2)
        a.process.send_signal(signal.SIGTERM)
        a.exits(143)
        last = max(b.steps()).number
        assert checkpoints(b)[-1] == last
        b.process.send_signal(signal.SIGTERM)
        b.exits(143)

        # The next job begins without that node, which can only warn. Its founder then leaves before it has started.
        job.use("--nnodes 1:2 --rdzv-id second --rdzv-conf last_call_timeout=0")
        for old in (b.run_dir / "checkpoints").glob(f"step-{last:09d}-*"):
            old.rename(old.with_name("step-100000000-v1.pt"))
        c = job.start("c", HEAL, run_dir="c")
        job.trains([c], 1)
        d = job.start("d", HEAL, run_dir="b")
        job.wait_until(lambda: c.events(Kind.WORKER_ADDED), "the heir has a seat")
        c.process.send_signal(signal.SIGTERM)
        c.exits(143)
        d.says("but this node has .*step-100000000")
        job.trains([d], 1)
        assert d.steps()[0].number >= max(c.steps()).number
        job.finish([d])
    job.check_against(reference)


def test_a_sharded_job_without_a_shared_folder_is_refused_at_its_start(job, tcp_server):
    job.use(f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint {tcp_server.endpoint}")
    nodes = [job.start(name, HEAL, arguments="--shard optimizer", run_dir=name) for name in "ab"]
    for node in nodes:
        node.exits(1)
        assert "needs one checkpoint folder for all machines" in node.output and not node.steps()
