"""One seeded schedule of a job on several machines, through the production node client, publisher and outage rules.

The workers are those of `one_node`. Any store call can be overtaken by the rest of the cluster, fail, apply and
then time out, or time out and apply later. A machine hears of decisions only through the store.
"""

import copy
import itertools
import random
from collections import Counter, defaultdict

from simulation.one_node import Worker, World

from reknit.core.coordinator.offline import StoreOutage
from reknit.core.effects import GroupBroken
from reknit.core.messages import Action
from reknit.core.record import DesiredState, NodeView, Record, Settings
from reknit.rendezvous.job_store import Envelope, JobStore
from reknit.rendezvous.node import NodeClient, snapshot
from reknit.rendezvous.stores.base import MemoryStore, StoreError

HEARTBEAT = 40
"""In ticks, which stand for tenths of a second."""
TICK_S = 0.1
FOREVER = 10**9


class Line:
    """One machine's way to the store."""

    def __init__(self, cluster, machine):
        self._cluster, self._machine = cluster, machine

    def __getattr__(self, method):
        return lambda *arguments: self._call(method, arguments)

    def _call(self, method, arguments):
        cluster, rng = self._cluster, self._cluster.rng
        if cluster.suffers("slow", self._machine) and rng.random() < 0.2:
            cluster.overtake(rng.choice([1, 1, 3, 10, 2 * HEARTBEAT]))
        if cluster.suffers("no store", self._machine) or self._machine.ended:
            raise StoreError("unreachable")
        fate = rng.choice(["lost", "unanswered", "late", *["fine"] * 9])
        if fate == "fine" or not cluster.suffers("flaky", self._machine):
            return cluster.apply(method, arguments)
        if fate == "unanswered":
            cluster.stats[f"unanswered {method}"] += bool(cluster.apply(method, arguments))
        elif fate == "late":
            cluster.in_flight[cluster.tick + rng.randint(1, 20)].append((method, arguments))
        raise StoreError("timed out")


class NetworkedWorker(Worker):
    def __init__(self, cluster, machine, number):
        super().__init__(cluster.world, number)
        self.cluster, self.machine = cluster, machine

    def _collective(self, name, value=None):
        workers = self.cluster.world.workers
        while any(self.cluster.are_apart(self.machine, workers[peer].machine) for peer in self.group.group):
            yield
            if self.world.rng.random() < 0.1:
                raise GroupBroken("connection timed out")
        return (yield from super()._collective(name, value))

    def _save(self, info):
        """As in a checkpoint folder, the newest is the one with the highest step and version, whoever wrote last."""
        world, stamp = self.cluster.world, (info.step, self.member.version)
        if stamp >= world.stamp:
            world.stamp, world.checkpoint = stamp, self._state(info)


class SharedWorld(World):
    """An evicted worker may hold a round that the job goes on to redo, so only workers in the record must agree."""

    def __init__(self, cluster):
        super().__init__(cluster.rng, is_dismissed=lambda worker: False)  # `live` leaves those out.
        self.cluster, self.stamp = cluster, (0, 0)

    def live(self):
        return [worker for worker in super().live() if self.is_listed(worker)]

    def is_listed(self, worker):
        spec = self.cluster.record.workers.get(worker.number)
        return spec is not None and (
            spec.desired is DesiredState.WORK or worker.number in self.cluster.record.directive.group
        )

    def check_completed(self, worker):
        if self.is_listed(worker):
            super().check_completed(worker)


class Machine:
    """A supervisor, reduced to keeping its workers in line with the record."""

    def __init__(self, cluster, name, slots):
        self.cluster, self.name = cluster, name
        self.client = NodeClient(JobStore(Line(cluster, self), "id", Envelope()), cluster.settings, cluster.new_token)
        self.view = NodeView(id=name, name=name, address="", slots=list(range(slots)), attempt=0)
        self.workers = {}
        self.outage = self.result = None
        self.ended = self.in_a_call = False

    def running(self):
        return [worker for worker in self.workers.values() if worker.status is None]

    def supervise(self):
        cluster, view = self.cluster, self.view
        view.workers = {number: worker.view() for number, worker in self.workers.items()}
        update = self._exchange()
        record = update.record
        if self.ended or (record is not None and record.job != cluster.record.job):
            self.die()  # It has started a new job, which is another story.
            return
        self.result = self.result or update.result
        if record is not None:
            self._reconcile(record)
        if self.result is not None and not self.running():
            view.gone, view.workers = True, {number: worker.view() for number, worker in self.workers.items()}
            self._exchange()
            self.die()

    def die(self):
        self.ended = True
        for worker in self.running():
            worker.end(137)

    def _exchange(self):
        client, now = self.client, self.cluster.now
        if not (self.outage and self.outage.is_final):
            self.in_a_call = True
            client.step(snapshot(self.view), now)
            self.in_a_call = False
            if client.problem is None or client.result is not None:
                self.outage = None
                update = client.take_update()
                assert update.record is None or self.cluster.stored[update.record.writer] == update.record, (
                    "not in the store"
                )
                return update
        self.outage = self.outage or StoreOutage("the store", client.settings, now)
        was_final = self.outage.is_final
        update = self.outage.step(client.take_update(), client.problem, self.view, now)
        if self.outage.is_final and not was_final:
            self.cluster.stats["retreat"] += 1
            self._set_apart()
        return update

    def _set_apart(self):
        """The generations of a local shutdown are this machine's own, and may have the numbers of real ones."""
        world = copy.copy(self.cluster.world)
        world.entered, world.broken_generations = defaultdict(dict), set()
        for worker in self.running():
            worker.close_group()
            worker.world = world

    def _reconcile(self, record):
        cluster, view = self.cluster, self.view
        specs = {number: spec for number, spec in record.workers.items() if spec.node == self.name}
        for number in self.workers.keys() - specs.keys():
            if (worker := self.workers.pop(number)).status is None:
                worker.end(137)
        for number in specs.keys() - self.workers.keys():
            assert number not in cluster.world.workers, "an evicted worker is back in the record"
            self.workers[number] = cluster.world.workers[number] = NetworkedWorker(cluster, self, number)
        for number, worker in self.workers.items():
            directive = record.directive_for(number)
            if directive.action is Action.SAVE and self.outage and self.outage.is_final:
                cluster.stats["saved alone"] += 1
            worker.directive = directive
            if (
                self.result is not None
                and specs[number].desired is not DesiredState.DISMISSED
                and worker.status is None
            ):
                worker.end(137)
        view.attempt, view.probed = record.attempt, record.probe
        view.unreachable = [other.name for other in cluster.machines if cluster.are_apart(self, other)]


class Cluster:
    """`faults` are names of the `inject_` methods. They begin once every first worker holds the state, or `early`."""

    def __init__(self, seed, faults, *, early=False):
        self.rng = rng = random.Random(seed)
        size = rng.randint(2, 4)
        self.settings = Settings(
            max_nodes=rng.randint(2, size),
            heartbeat_timeout_s=HEARTBEAT * TICK_S,
            join_timeout_s=15 * HEARTBEAT * TICK_S,
            step_timeout_s=30 * HEARTBEAT * TICK_S,
            last_call_s=2,
            expects_init=True,
        )
        self.tick = 0
        self.stats = Counter()
        self.in_flight = defaultdict(list)
        self.record = None
        """The first job's newest record in the store."""
        self.stored = {}
        self.events = {}
        self.world = SharedWorld(self)
        self._store = MemoryStore()
        self._job_store = JobStore(self._store, "id", Envelope())
        self._tokens = itertools.count()
        self._troubles = {}
        self._groups = {}
        self._depth = 0
        self._schedule = sorted((rng.randrange(300), fault) for fault in faults)
        self._faults_from = 0 if early else None
        self.machines = []
        for _ in range(size):
            self.inject_newcomer()

    @property
    def now(self):
        return self.tick * TICK_S

    def new_token(self):
        return f"{next(self._tokens):x}"

    def run(self):
        while not all(machine.ended for machine in self.machines):
            assert self.tick < 20_000, f"the job never ended: {self.record}"
            self._advance()

    def overtake(self, ticks):
        if self._depth == 0:
            self._depth += 1
            for _ in range(ticks):
                self._advance()
            self._depth -= 1

    def apply(self, method, arguments):
        result = getattr(self._store, method)(*arguments)
        if method == "swap" and result:
            self._check_head()
        return result

    def suffers(self, trouble, machine):
        return self.tick < self._troubles.get((trouble, machine), 0)

    def are_apart(self, one, other):
        return one is not other and (self.suffers("no peers", one) or self.suffers("no peers", other))

    def _advance(self):
        rng = self.rng
        self.tick += 1
        for method, arguments in self.in_flight.pop(self.tick, ()):
            self.stats[f"late {method}"] += bool(self.apply(method, arguments))
        self._inject_what_is_due()
        for machine in rng.sample(self.machines, len(self.machines)):
            if machine.ended or self.suffers("frozen", machine):
                continue
            for worker in machine.running():
                if rng.random() < 0.3:
                    worker.move()
            if not machine.in_a_call and rng.random() < 0.5:
                machine.supervise()

    def _check_head(self):
        head = self._job_store.open_head(self._job_store.read_head())
        record = self._job_store.read(self._job_store.blob_key(head.job, head.record), Record)
        assert record is not None, "the head names a record that is not there"
        self.stored[record.writer] = record
        before = self.record or record
        if record.job != before.job:
            self.stats["replaced"] += 1
            return
        assert record.seq >= before.seq and record.directive.generation >= before.directive.generation, (
            "the record went back"
        )
        assert before.result in (None, record.result), "a result was taken back"
        directive = record.directive
        assert self._groups.setdefault(directive.generation, directive.group) == directive.group, (
            "one generation has two groups"
        )
        for event in record.decisions:
            assert self.events.setdefault(event.seq, event) == event, "a decision was made twice"
        self.stats["new coordinator"] += record.coordinator != before.coordinator
        self.stats["benched"] += any(node.cut_off for node in record.nodes.values())
        self.record = record

    def _inject_what_is_due(self):
        if self._faults_from is None and self.record and 0 < len(self.record.workers) == self.record.membership.size:
            self._faults_from = self.tick
        while (
            self._faults_from is not None and self._schedule and self._schedule[0][0] <= self.tick - self._faults_from
        ):
            fault = self._schedule.pop(0)[1]
            if not (self.record and self.record.result) and not all(machine.ended for machine in self.machines):
                getattr(self, f"inject_{fault}")()
                self.stats[fault] += 1

    def _victim(self):
        """The coordinator as often as all the others together."""
        live = [machine for machine in self.machines if not machine.ended]
        coordinators = [machine for machine in live if self.record and machine.name == self.record.coordinator]
        return self.rng.choice(self.rng.choice([live, coordinators or live]))

    def _afflict(self, machines, *troubles, ticks=None):
        until = self.tick + (ticks or self.rng.randint(1, 4 * HEARTBEAT))
        self._troubles |= dict.fromkeys(itertools.product(troubles, machines), until)

    def inject_newcomer(self):
        self.machines.append(Machine(self, f"m{len(self.machines)}", self.rng.randint(1, 2)))

    def inject_death(self):
        self._victim().die()

    def inject_drain(self):
        self._victim().view.leaving = True

    def inject_worker_death(self):
        for worker in self._victim().running()[:1]:
            worker.end(137)

    def inject_freeze(self):
        self._afflict([self._victim()], "frozen")

    def inject_split(self):
        self._afflict([self._victim()], "no store", "no peers")

    def inject_lasting_split(self):
        self._afflict([self._victim()], "no store", "no peers", ticks=FOREVER)

    def inject_cut_from_peers(self):
        self._afflict([self._victim()], "no peers")

    def inject_cut_from_store(self):
        self._afflict([self._victim()], "no store")

    def inject_outage(self):
        self._afflict(self.machines, "no store")

    def inject_delays(self):
        self._afflict(self.machines, "slow")

    def inject_timeouts(self):
        self._afflict(self.machines, "flaky")
