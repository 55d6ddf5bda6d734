"""Scripts that heal in place, on several nodes over loopback. Starting a node is slow, so each job sees many faults."""

import os
import re
import signal
import time
import uuid

import pytest
from support.machines import HEAL, HEARTBEAT_TIMEOUT_S
from support.servers import Etcd, free_port

from reknit.cli import main
from reknit.core.events import Kind
from reknit.rendezvous.config import StoreSpec
from reknit.rendezvous.stores.etcd import EtcdStore
from reknit.training.checkpoints.folder import CheckpointFolder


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

        wider, larger = (
            job.start(name, HEAL, "--allow changes", each)
            for name, each in zip("ef", ["--width 17", "--batch 48"], strict=True)
        )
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

        # The next job begins without that node, which is then too late. Its founder then leaves before it has started.
        job.use("--nnodes 1:2 --rdzv-id second --rdzv-conf last_call_timeout=0")
        for old in (b.run_dir / "checkpoints").glob(f"step-{last:09d}-*"):
            old.rename(old.with_name("step-100000000-v1.pt"))
        c = job.start("c", HEAL, "--join-timeout 1", run_dir="c")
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


def test_with_a_folder_on_each_machine_no_checkpoint_is_lost_or_passed_over(job, reference, etcd):
    job.use(f"--nnodes 2 --rdzv-backend etcd --rdzv-endpoint {etcd.endpoint} --notice-command ./notice")
    (notice := job.folder / "notice").write_text("#!/bin/sh\ntest -e preempted")
    a = job.start("a", HEAL, run_dir="a")
    job.wait_until(lambda: a.events(Kind.NODE_JOINED), "the first node is in")
    b = job.start("b", HEAL, run_dir="b")
    job.wait_until(lambda: len(checkpoints(b)) == 2, "the second node has copies")
    assert a.output.count("--notice-command has failed (") == 1
    for node in (a, b):
        node.kill()
    newest = checkpoints(b)[-1]
    assert newest >= checkpoints(a)[-1] - 50

    # The lead's machine is gone for good, and the job begins again before the other one is back.
    notice.chmod(0o755)
    job.use("--nnodes 1:2 --rdzv-id later --rdzv-conf last_call_timeout=0")
    (job.folder / "hold").touch()
    c = job.start("c", HEAL, run_dir="c")
    job.wait_until(c.steps, "it trains from the start")
    d = job.start("d", HEAL, run_dir="b", LINGERS="1")
    d.says(f"node d came late with the checkpoint of step {newest}")
    job.wait_until(lambda: len(c.events(Kind.WORKER_ADDED)) == 2, "c has a new worker, while d's old one lingers")
    time.sleep(3)  # Time for it to reach the loop, where it must not look for a checkpoint alone.
    (job.folder / "hold").unlink()
    job.wait_until(lambda: c.events(Kind.RESUMED), "it resumes")
    job.trains([c, d], 2)
    assert c.events(Kind.RESUMED)[0].step == newest
    assert "node c (" not in d.output.partition("node d (")[0] and "starting 1 worker" not in d.output

    (job.folder / "preempted").touch()
    for node in (c, d):
        node.exits(143)
        assert "--notice-command has exited with 0: stopping after this step" in node.output
    assert max(checkpoints(c) + checkpoints(d)) == max(c.steps() + d.steps()).number
    job.check_against(reference)


def test_a_worker_that_is_killed_while_it_looks_for_a_checkpoint_does_not_hide_it(job, reference):
    job.use("--standalone --nproc-per-node 2")
    a = job.start("a", HEAL, DIES_READING="1")
    job.wait_until(lambda: checkpoints(a), "it has a checkpoint")
    job.trains([a], 2)
    pids = {step.pid for step in a.steps()}
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    (job.folder / "fatal-read").touch()
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    a.says("resuming from the checkpoint")
    job.trains([a], 2)
    job.finish([a])
    assert a.output.count("was killed by SIGKILL") == 3
    job.check_against(reference)


@pytest.mark.soak
@pytest.mark.parametrize("is_late", [False, True])
def test_a_rollback_in_one_nodes_folder_holds_for_the_other_nodes_copies(job, reference, etcd, is_late):
    job.use(f"--nnodes 2 --rdzv-backend etcd --rdzv-endpoint {etcd.endpoint}")
    nodes = [job.start(name, HEAL, run_dir=name) for name in "ab"]
    job.wait_until(lambda: all(map(checkpoints, nodes)), "both have a checkpoint")
    job.trains(nodes, 2)
    job.finish(nodes)
    (job.folder / "finish").unlink()
    kept, last = checkpoints(nodes[0])
    assert main(["checkpoint", "rollback", str(nodes[0].run_dir), str(kept)]) == 0 and last in checkpoints(nodes[1])

    (job.folder / "hold").touch()
    job.use(" --nnodes 1:2 --rdzv-conf last_call_timeout=0" * is_late + f" --rdzv-id {uuid.uuid4()}")
    c = job.start("c", HEAL, run_dir="a")
    job.wait_until(lambda: not is_late or c.events(Kind.RESUMED), "it resumes")
    d = job.start("d", HEAL, run_dir="b")
    job.trains([c, d], 2)
    job.finish([c, d])
    assert [event.step for event in c.events(Kind.RESUMED)] == [kept]
    assert [file.id.step for file in CheckpointFolder(d.run_dir / "checkpoints").files() if file.status] == [last]
    job.check_against(reference)


@pytest.mark.soak
def test_a_late_node_with_another_jobs_checkpoint_does_no_harm(job, etcd):
    job.use(f"--nnodes 1:2 --rdzv-backend etcd --rdzv-endpoint {etcd.endpoint} --rdzv-conf last_call_timeout=0")
    other = job.start("other", HEAL, f"--rdzv-id {uuid.uuid4()}", "--width 8", run_dir="b")
    job.wait_until(lambda: len(checkpoints(other)) == 2, "it has checkpoints")
    other.kill()
    (job.folder / "hold").touch()
    a = job.start("a", HEAL, run_dir="a")
    job.wait_until(a.steps, "it trains")
    b = job.start("b", HEAL, run_dir="b")
    b.says("checkpoints of another run, which are now set aside")
    job.trains([a, b], 2)
    job.finish([a, b])
    assert not a.events(Kind.RESUMED)


@pytest.mark.soak
def test_a_node_that_comes_in_the_second_loop_gets_the_first_ones_end_from_a_peer(job, etcd):
    first_loop = """
for step in job.steps(data, global_batch_size=24, micro_batch_size=4, max_steps=3):
    for x, y in step:
        step.backward(model(x).square().mean())
    optimizer.step()
print("between", model[0].weight.sum().item(), flush=True)
"""
    (script := job.folder / "two.py").write_text(HEAL.read_text().replace("\nfor step", f"{first_loop}for step"))
    job.use(f"--nnodes 1:3 --rdzv-backend etcd --rdzv-endpoint {etcd.endpoint} --rdzv-conf last_call_timeout=0")
    a = job.start("a", script, run_dir="a")
    job.trains([a], 1)
    b = job.start("b", script, run_dir="b")
    job.trains([a, b], 2)
    assert re.findall("between .*", a.output) == re.findall("between .*", b.output) != []

    finals = list(job.folder.glob("?/checkpoints/step-000000003-*.pt"))
    assert len(finals) == 2
    for file in finals:
        file.unlink()
    c = job.start("c", script, run_dir="c")
    c.says("needs the final checkpoint of loop 1, of step 3")
    c.kill()
    job.trains([a, b], 2)
    job.finish([a, b])


@pytest.mark.soak
def test_a_steady_node_of_eight_workers_writes_under_600_bytes(job, etcd):
    job.use(f"--nnodes 2 --nproc-per-node 8 --rdzv-backend etcd --rdzv-endpoint {etcd.endpoint} --rdzv-id steady")
    job.use("--heartbeat-timeout 20")
    job.environment["REKNIT_SECRET"] = "open sesame"
    nodes = [job.start(name, HEAL) for name in "ab"]
    job.trains(nodes, 16)
    store = EtcdStore(StoreSpec(backend="etcd", endpoint=etcd.endpoint), 10)

    def sizes():
        return {key: len(key) + len(value) for key, value in store.scan("/reknit/steady/").items()}

    job.wait_until(lambda: all(size < 600 for key, size in sizes().items() if "/views/" in key), "the views are small")
    print(sizes())
    assert sum("/views/" in key for key in sizes()) == 2
    job.finish(nodes)
