"""Dozens of real nodes, each in a network namespace, come and go as spot machines did.

Set SPOT_TRACE to a trace of your own, in any format that `reknit simulate` reads. The events of one moment happen
together, and the job takes a step at its new size before the next moment comes.
"""

import itertools
import os
import random
from contextlib import closing

import pytest
from support.machines import HEAL, Reference
from support.namespaces import Network
from support.servers import Etcd, wait_until

from reknit.core import Join
from reknit.core.events import Kind
from reknit.simulate.trace import read_trace

pytestmark = [pytest.mark.soak, pytest.mark.timeout(3600)]

BATCH = "--batch", "128"

# Linux shares the processors out by session, and each worker has one. In pytest's session, etcd and all supervisors
# would get one share between them. When 32 workers exit at once, etcd would then not run for longer than the timeout.
OWN_SHARE, FIRST_IN_LINE = ["setsid"], ["chrt", "--rr", "1"]


def drawn_trace(file):
    chance, names = random.Random(0), (f"node{number}" for number in itertools.count())
    present = list(itertools.islice(names, 32))
    rows = [f"0,add,{name}" for name in present]
    for moment in range(1, 13, 2):
        count = chance.randint(1, 6)
        rows += [f"{moment},remove,{present.pop(chance.randrange(len(present)))}" for _ in range(count)]
        present += itertools.islice(names, count)
        rows += [f"{moment + 1},add,{name}" for name in present[-count:]]
    file.write_text("\n".join(rows))
    return file


def test_32_nodes_follow_a_spot_trace_to_the_undisturbed_weights(job, tmp_path):
    trace = read_trace(os.environ.get("SPOT_TRACE") or drawn_trace(tmp_path / "trace.csv"))
    (tmp_path / "hold").touch()
    nodes, sizes = {}, []

    def starts(node):
        """Two cores take minutes to import torch 32 times, which is no part of a step."""
        wait_until(lambda: node.events(Kind.WORKER_STARTED), job.transcript, timeout_s=300, pause_s=1)

    def trains():
        before = {node: len(node.steps()) for node in nodes.values()}

        def has_stepped(node):
            assert node.process.poll() is None, node.output
            return any(step.world_size == len(nodes) for step in node.steps()[before[node] :])

        wait_until(lambda: all(map(has_stepped, nodes.values())), job.transcript, timeout_s=300, pause_s=0.2)
        sizes.append(len(nodes))

    with closing(Network()) as network:
        network.add("store")
        with Etcd(tmp_path, [network.addresses["store"]], [network.inside("store") + FIRST_IN_LINE]) as etcd:
            job.use(f"--nnodes 1:32 --rdzv-backend etcd --rdzv-endpoint {etcd.endpoint} --heartbeat-timeout 5")
            for _, moment in itertools.groupby(trace, lambda each: each.time_s):
                earlier = len(job.nodes)
                for each in moment:
                    if isinstance(each.event, Join):
                        network.add(name := f"m{len(job.nodes)}")
                        prefix = network.inside(name) + OWN_SHARE
                        nodes[each.name] = job.start(name, HEAL, "", " ".join(BATCH), prefix=prefix)
                    else:
                        network.unplug(nodes[each.name].name)
                        nodes.pop(each.name).kill()
                for node in job.nodes[earlier:]:
                    if node in nodes.values():
                        starts(node)
                trains()
            job.finish(nodes.values())

    lost = {event.node for node in job.nodes for event in node.events(Kind.NODE_LOST)}
    assert lost == {node.name for node in job.nodes if node not in nodes.values()} and max(sizes) == 32
    assert not any(node.events(Kind.RESUMED) for node in job.nodes)
    (tmp_path / "reference").mkdir()
    with closing(Reference(tmp_path / "reference", *BATCH)) as reference:
        job.check_against(reference)
    last = max(step for node in nodes.values() for step in node.steps())
    print(f"{len(job.nodes)} nodes, {len(lost)} lost, {min(sizes)} to {max(sizes)} at once, {last}")
