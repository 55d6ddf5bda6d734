"""A large job loses a node and regroups, through the production coordinator and ledger on a store that counts."""

from collections import Counter

import msgspec

from reknit.core.messages import Action, Place, Report, StoreEntries
from reknit.core.record import NodeView, Settings, WorkerView
from reknit.rendezvous.job_store import Envelope, JobStore
from reknit.rendezvous.node import NodeClient, snapshot
from reknit.rendezvous.stores.base import MemoryStore

WORKERS_PER_NODE = 8
TICK_S = 1.0


class CountingStore:
    def __init__(self):
        self._store = MemoryStore()
        self.traffic = Counter()

    def __getattr__(self, method):
        def call(*arguments):
            result = getattr(self._store, method)(*arguments)
            self.traffic["calls"] += 1
            self.traffic["values"] += len(result) if method == "scan" else 1
            self.traffic["bytes written"] += len(arguments[-1]) if method in ("put", "swap") else 0
            return result

        return call


class SharedEnvelope(Envelope):
    """Decodes a record once for all nodes, which would each do so on a machine of their own."""

    def __init__(self):
        super().__init__()
        self._blobs = {}

    def unwrap(self, key, value, kind):
        if "/blobs/" not in key:
            return super().unwrap(key, value, kind)
        if key not in self._blobs:
            self._blobs[key] = super().unwrap(key, value, kind)
        return self._blobs[key]


class Node:
    """Its workers obey each order at once."""

    def __init__(self, number, job_store, settings):
        self.client = NodeClient(job_store, settings)
        self.view = NodeView(
            id=f"{number:08x}",
            name=f"gpu-node-{number:04}",
            address=f"10.0.{number // 250}.{number % 250}",
            slots=list(range(WORKERS_PER_NODE)),
            attempt=0,
            probe_port=40000,
        )
        self.record = None

    def step(self, now):
        self.client.step(snapshot(self.view), now)
        update = self.client.take_update()
        assert update.result is None
        self.record = record = update.record
        if record is None or not record.launched:
            return
        if not self.view.workers:
            first = record.nodes[self.view.id].rank * WORKERS_PER_NODE
            for worker in range(first, first + WORKERS_PER_NODE):
                self.view.workers[worker] = WorkerView(
                    pid=10**6 + worker, has_called_init=True, report=Report(at=Place.BOUNDARY)
                )
        directive = record.directive
        for worker, view in self.view.workers.items():
            if directive.action is Action.TRAIN:
                view.entries = StoreEntries(directive.generation, {str(worker): b"%d" % worker})
            if directive.action is not Action.TRAIN:
                view.report = Report(
                    generation=directive.generation, at=Place.BOUNDARY, holds_state=view.report.holds_state
                )
            elif update.entries is not None:
                view.report = Report(generation=directive.generation, holds_state=True)


def regroup(size):
    """Return the traffic from the coordinator's death until the others train again, and the largest record."""
    store, now, largest = CountingStore(), 0.0, 0
    job_store = JobStore(store, "id", SharedEnvelope())
    settings = Settings(min_nodes=2, max_nodes=size, heartbeat_timeout_s=5, last_call_s=60)
    nodes = [Node(number, job_store, settings) for number in range(size)]

    def is_training(node):
        directive = node.record and node.record.directive
        whole = directive and directive.action is Action.TRAIN and len(directive.group) == len(nodes) * WORKERS_PER_NODE
        return whole and all(
            view.report == Report(generation=directive.generation, holds_state=True)
            for view in node.view.workers.values()
        )

    for _ in range(2):
        store.traffic.clear()
        deadline = now + 30
        while not all(map(is_training, nodes)):
            now += TICK_S
            assert now < deadline
            for node in nodes:
                node.step(now)
            largest = max(largest, len(msgspec.json.encode(nodes[0].record)))
        dead = nodes.pop(0)
        assert dead.record.coordinator == dead.view.id
    return store.traffic, largest


def test_1024_nodes_of_8_workers_regroup_with_linear_traffic_and_a_record_under_1_mb():
    small, _ = regroup(128)
    large, record_bytes = regroup(1024)
    print(f"128 nodes: {dict(small)}; 1024 nodes: {dict(large)}; record: {record_bytes} bytes")
    assert record_bytes < 1_000_000
    for measure in ("calls", "values", "bytes written"):
        assert 0 < large[measure] / 1024 < 1.1 * small[measure] / 128, measure
