"""Machines that are network namespaces, and partitions made with nftables. Every run ends with the undisturbed hash."""

from contextlib import closing

import pytest
from support.machines import HEAL, Reference
from support.namespaces import Network
from support.servers import Etcd, Rendezvous

from reknit.core.events import Kind

pytestmark = pytest.mark.timeout(600)

STORES = ["s0", "s1", "s2"]


@pytest.fixture
def network():
    with closing(Network()) as network:
        for machine in ["a", "b", "c", *STORES]:
            network.add(machine)
        yield network


@pytest.fixture
def etcd(network, job, tmp_path):
    hosts, prefixes = [network.addresses[name] for name in STORES], [network.inside(name) for name in STORES]
    with Etcd(tmp_path, hosts, prefixes) as cluster:
        job.use(f"--rdzv-backend etcd --rdzv-endpoint {cluster.endpoint}")
        yield cluster


@pytest.fixture
def launch(job, network, reference):
    """Starts one node on each machine that is named. The first is the coordinator, and has the lead."""

    def launch(machines, workers=1, arguments=""):
        flags = f"--nproc-per-node {workers}"
        job.use(f"--nnodes 1:{len(machines)} --rdzv-conf last_call_timeout=60")
        first = job.start(machines[0], HEAL, flags, arguments, prefix=network.inside(machines[0]))
        job.wait_until(lambda: first.events(Kind.NODE_JOINED), "the job exists")
        nodes = [
            first,
            *(job.start(name, HEAL, flags, arguments, prefix=network.inside(name)) for name in machines[1:]),
        ]
        job.trains(nodes, len(nodes) * workers)
        return nodes

    return launch


def finish(job, nodes, reference):
    job.trains(nodes, len(nodes))
    job.finish(nodes)
    job.check_against(reference)


@pytest.mark.soak
def test_each_node_is_killed_in_turn(job, network, etcd, launch, reference):
    nodes = launch("abc")
    for machine in "abc":
        victim = nodes.pop(0)
        network.cut([machine], [name for name in network.addresses if name != machine])  # A dead machine sends no RST.
        victim.kill()
        job.trains(nodes, 2)
        assert job.lost_nodes(nodes[0])[-1] == machine
        network.heal()
        nodes.append(job.start(f"{machine}2", HEAL, prefix=network.inside(machine)))
        job.trains(nodes, 3)
    finish(job, nodes, reference)


@pytest.mark.soak
@pytest.mark.parametrize("shard", ["optimizer", "model"])
def test_sharded_state_outlives_one_machine_after_another(job, network, etcd, launch, tmp_path, shard):
    nodes = launch("abc", 2, f"--shard {shard}")
    for machine in "ab":
        network.cut([machine], [name for name in network.addresses if name != machine])
        nodes.pop(0).kill()
        job.trains(nodes, 2 * len(nodes))
    job.finish(nodes)
    assert not nodes[0].events(Kind.RESUMED)
    (tmp_path / "reference").mkdir()
    with closing(Reference(tmp_path / "reference", "--shard", "nothing")) as reference:
        job.check_against(reference)


@pytest.mark.soak
@pytest.mark.parametrize("fate", ["killed", "cut off"])
def test_etcd_loses_its_leader(job, network, etcd, launch, reference, fate):
    *nodes, last = launch("abc")
    leader = etcd.leader()
    if fate == "killed":
        etcd.processes[leader].kill()
    else:
        network.cut([STORES[leader]], [name for name in network.addresses if name != STORES[leader]])
    job.wait_until(lambda: etcd.leader() != leader, "etcd has a new leader")
    last.kill()
    finish(job, nodes, reference)
    assert job.lost_nodes(nodes[0]) == ["c"]


@pytest.mark.parametrize(
    ("machines", "minority"),
    [
        ("ab", "a"),
        pytest.param("ab", "b", marks=pytest.mark.soak),
        pytest.param("abc", "a", marks=pytest.mark.soak),
        pytest.param("abc", "c", marks=pytest.mark.soak),
    ],
)
def test_a_split_leaves_one_group_and_heals(job, network, etcd, launch, reference, machines, minority):
    nodes = launch(machines)
    (alone,) = [node for node in nodes if node.name == minority]
    others = [node for node in nodes if node is not alone]
    network.cut([minority, "s0"], [*(node.name for node in others), "s1", "s2"])
    job.trains(others, len(others))
    stranded = alone.steps()
    job.trains(others, len(others))
    assert alone.steps() == stranded
    network.heal()
    finish(job, nodes, reference)
    assert job.lost_nodes(others[0]) == [minority]
    assert alone.steps()[-1].pid != stranded[-1].pid
    assert all(len({step.pid for step in node.steps()}) == 1 for node in others)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("machines", "some", "others", "benched"), [("abc", "a", "bc", "a"), ("abc", "a", "b", "b"), ("ab", "a", "b", "b")]
)
def test_only_worker_traffic_is_cut(job, network, etcd, launch, reference, machines, some, others, benched):
    nodes = launch(machines)
    rest = [node for node in nodes if node.name != benched]
    network.cut(some, others)
    job.trains(rest, len(rest))
    assert f"node {benched} cannot reach its peers" in rest[0].output
    network.heal()
    finish(job, nodes, reference)
    assert job.lost_nodes(rest[0]) == [benched]


@pytest.mark.soak
def test_only_the_store_is_cut_from_every_node(job, network, etcd, launch, reference):
    nodes = launch("abc")
    network.cut("abc", STORES)
    for node in nodes:
        node.says("lost etcd")
    job.trains(nodes, 3)
    network.heal()
    for node in nodes:
        node.says("etcd at .* answers")
    finish(job, nodes, reference)
    assert job.lost_nodes(nodes[0]) == []


@pytest.mark.soak
def test_only_the_store_is_cut_from_the_lead(job, network, etcd, launch, reference):
    nodes = launch("abc")
    network.cut("a", STORES)
    job.trains(nodes[1:], 2)
    network.heal()
    finish(job, nodes, reference)
    assert job.lost_nodes(nodes[1]) == ["a"]


@pytest.mark.soak
def test_a_group_that_is_cut_off_whole_pauses_before_a_stand_by_resumes(job, network, etcd, reference):
    job.use("--max-workers 1")
    a = job.start("a", HEAL, "--nnodes 1:2 --rdzv-conf last_call_timeout=0", prefix=network.inside("a"))
    job.wait_until(lambda: a.events(Kind.CHECKPOINT), "there is a checkpoint")
    b = job.start("b", HEAL, "--nnodes 1:2", prefix=network.inside("b"))
    a.says("node b .* has arrived")
    network.cut("a", ["b", *STORES])
    b.says("resuming from the checkpoint")
    stranded = a.steps()
    job.trains([b], 1)
    assert a.steps() == stranded
    network.heal()
    a.says("node a .* has arrived", times=2)
    job.finish([a, b])
    job.check_against(reference)


@pytest.mark.soak
def test_a_node_that_stays_cut_off_from_a_tcp_store_leaves_with_75(job, network, launch, reference):
    with Rendezvous(f"{network.addresses['s0']}:29400", network.inside("s0")) as server:
        job.use(f"--rdzv-backend c10d --rdzv-endpoint {server.endpoint} --join-timeout 40")
        a, b, c = launch("abc")
        network.cut("a", ["b", "c", "s0"])
        job.trains([b, c], 2)
        a.exits(75)
        saved = max(int(path.name.split("-")[1]) for path in (b.run_dir / "checkpoints").glob("*.pt"))
        assert saved > max(a.steps()).number
        finish(job, [b, c], reference)


@pytest.mark.soak
def test_a_host_whose_own_name_means_loopback_is_still_reached(job, network, reference, tmp_path):
    job.use("--nnodes 2 --rdzv-backend c10d --rdzv-endpoint head")
    nodes = []
    for machine, address in (("b", network.addresses["a"]), ("a", "127.0.1.1")):
        hosts = tmp_path / f"hosts-{machine}"
        hosts.write_text(f"127.0.0.1 localhost\n{address} head\n")
        with_hosts = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', hosts]
        nodes.append(job.start(machine, HEAL, prefix=[*network.inside(machine), *with_hosts]))
    finish(job, nodes, reference)
    assert f"node a ({network.addresses['a']}) has arrived" in nodes[1].output
