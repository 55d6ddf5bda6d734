"""Scripts written for torchrun, on several nodes over loopback."""

import signal

import psutil
import pytest
from support.machines import PLAIN
from support.servers import free_port

from reknit.core.events import Kind


@pytest.mark.soak
def test_static_nodes_of_unequal_size_start_in_any_order(job):
    job.use(f"--nnodes 2 --master-addr localhost --master-port {free_port()}")
    second = job.start("b", PLAIN, "--node-rank 1", "--gloo")
    second.says("waiting up to 600 s for the store at localhost")
    first = job.start("a", PLAIN, "--node-rank 0 --nproc-per-node 2", "--gloo")
    job.finish([first, second])
    assert "rank 0 of 3 on node 0 via 127.0.0.1 sum 3" in first.output
    assert "rank 1 of 3 on node 0 via 127.0.0.1 sum 3" in first.output
    assert "rank 2 of 3 on node 1 via 127.0.0.1 sum 3" in second.output


def test_a_failure_over_ipv6_ends_every_node_with_its_cause(job):
    try:
        port = free_port("::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    job.use(f"--nnodes 2 --rdzv-backend c10d --rdzv-endpoint [::1]:{port}")
    (job.folder / "fail-1").touch()
    nodes = [job.start(name, PLAIN) for name in "ab"]
    for node in nodes:
        node.exits(7)
        assert "rank 1 (node " in node.events(Kind.JOB_ENDED)[-1].message
    assert "via ::1" in nodes[0].output + nodes[1].output


def test_the_world_restarts_as_nodes_come_and_go_and_the_id_can_be_used_again(job, etcd):
    job.use(f"--nnodes 2:3 --max-restarts 1 --rdzv-backend etcd --rdzv-endpoint {etcd.endpoint}")
    job.use("--rdzv-conf last_call_timeout=0")
    a = job.start("a", PLAIN)
    a.says("1 node present, 2 needed")
    b = job.start("b", PLAIN, "--local-addr 127.0.0.2")
    b.says("rank 1 of 2")
    c = job.start("c", PLAIN)
    c.says("rank 2 of 3")

    a.kill()
    c.says("rank 1 of 2 on node 1 via 127.0.0.2")
    d = job.start("d", PLAIN)
    d.says("rank 2 of 3")
    b.process.send_signal(signal.SIGTERM)
    b.exits(143)
    d.says("rank 1 of 2")
    assert psutil.Process(c.process.pid).memory_info().rss < 40e6
    job.finish([c, d])
    assert job.lost_nodes(c) == ["a"]

    again = [job.start(name, PLAIN) for name in "ef"]
    job.finish(again)
    assert again[0].events(Kind.LAUNCHED)[0].job != c.events(Kind.LAUNCHED)[0].job


def test_node_0_does_not_join_whatever_else_has_its_port(job, tcp_server):
    node = job.start("a", PLAIN, f"--nnodes 2 --node-rank 0 --rdzv-endpoint {tcp_server.endpoint}")
    node.exits(2)
    assert f"cannot listen at {tcp_server.endpoint}: Address already in use" in node.output


def test_a_node_gives_up_on_a_store_that_never_answers(job):
    endpoint = f"127.0.0.1:{free_port()}"
    node = job.start("a", PLAIN, f"--nnodes 2 --join-timeout 0.5 --rdzv-backend etcd --rdzv-endpoint {endpoint}")
    node.exits(75)
    assert f"gave up after waiting 0.5 s for etcd at {endpoint}" in node.output
