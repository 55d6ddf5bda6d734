"""The simulation of `one_node`, with state that is sharded. A shard is the list of steps that have updated it."""

import random
import re
from collections import Counter

from simulation.one_node import ROUNDS, STEPS, Simulation, Worker, World

from reknit.core import effects, placement
from reknit.core.events import Kind, Outcome
from reknit.core.messages import Action, Holding

SIZES = [9, 5, 5, 3, 2, 1]
ALL = set(range(len(SIZES)))


def steps_in(history):
    return [each for each in history if each[0].startswith("step")]


class ShardedWorld(World):
    fewest = 1

    def check_completed(self, worker):
        super().check_completed(worker)
        if worker.history[-1][0].startswith("step"):
            for updates in worker.shards.values():
                updates.append(worker.history[-1])
        assert all(each == steps_in(worker.history) for each in worker.shards.values()), "a shard is stale"
        assert len(worker.group.group) >= self.fewest or worker.position.place.is_within_step, "too few members train"


class ShardedWorker(Worker):
    def __init__(self, world, number):
        super().__init__(world, number)
        self.shards = {shard: [] for shard in ALL}
        self.read = {}
        """The shards that it has read from a checkpoint, and holds once it has the rest of the state."""
        self._report_shards()

    def _report_shards(self):
        self.member.shards = Holding.of(self.shards, len(SIZES), self.world.fewest)

    def _perform(self, effect):
        match effect:
            case effects.Reshard(directive, may_move):
                yield from self._reshard(directive, may_move)
                result = None
            case effects.LoadShards(directive):
                yield from self._collective("parts read")
                _, history, *_ = self.world.checkpoint
                rank, size = directive.group.index(self.number), len(directive.group)
                self.read = {shard: steps_in(history) for shard in sorted(ALL)[rank::size]}
                result = self._load(*self.world.checkpoint) if directive.source == self.number else None
            case effects.SaveCheckpoint():
                parts = yield from self._collective("parts", {at: list(each) for at, each in self.shards.items()})
                assert {shard for part in parts for shard in part} == ALL, "a checkpoint lacks a shard"
                assert all(each == steps_in(self.history) for part in parts for each in part.values())
                result = (yield from super()._perform(effect)) if self.is_lead else None
            case _:
                result = yield from super()._perform(effect)
        if (isinstance(effect, effects.Transfer) and result.info) or (
            isinstance(effect, effects.LoadShards) and result
        ):
            self.shards, self.read = self.read, {}
        elif isinstance(effect, effects.CloseGroup):
            self.read = {}
        self._report_shards()
        return result

    def _reshard(self, directive, may_move):
        own = {shard: list(updates) for shard, updates in self.shards.items()}
        found = dict((yield from self._collective("shards", (self.number, own))))
        holders = [sorted(worker for worker in found if shard in found[worker]) for shard in sorted(ALL)]
        assert all(holders), "a group formed without a shard"
        machines = {worker: 0 for worker in directive.group if worker not in directive.leaving}
        owners = holders
        if may_move:
            owners = placement.place(SIZES, holders, machines, 2)
            yield from self._collective("moves")
            for shard, sender, receiver in placement.moves(SIZES, holders, owners):
                if receiver == self.number:
                    self.shards[shard] = list(found[sender][shard])
            self._report_shards()
            yield from self._collective("moved")
        elif directive.action is Action.TRAIN:
            owners = placement.trim(SIZES, holders, machines, 2)
        self.shards = {shard: each for shard, each in self.shards.items() if self.number in owners[shard]}
        self.world.stats["handed over"] += bool(directive.leaving)
        self.world.stats["regrouped within a step"] += not may_move and directive.action is Action.TRAIN


class ShardedSimulation(Simulation):
    world_type, last_fault_at = ShardedWorld, 1200
    has_lost_a_shard = False

    def start_worker(self, number):
        return ShardedWorker(self.world, number)

    def _holders(self):
        is_working = self.coordinator._ctx.is_working
        return [each for each in self.world.live() if each.member.holds_state and is_working(each.number)]

    def _kill(self, worker):
        killed = super()._kill(worker)
        self.has_lost_a_shard |= {shard for each in self._holders() for shard in each.shards} != ALL
        return killed

    def _owners_of_a_shard(self):
        shard = self.rng.choice(sorted(ALL))
        return [worker for worker in self._holders() if shard in worker.shards]

    def inject_kill_owners(self):
        return [self._kill(worker) for worker in self._owners_of_a_shard()]

    def inject_signal_owners(self):
        for worker in (owners := self._owners_of_a_shard()):
            worker.signalled = True
        return owners


def schedules(count, kinds, most, fewest=1):
    for seed in range(count):
        rng = random.Random(seed)
        faults = rng.choices(kinds, k=rng.randint(1, most))
        simulation = ShardedSimulation(seed, faults, workers=rng.randint(fewest, 5))
        simulation.world.fewest = fewest
        try:
            result = simulation.run()
            if result.outcome is Outcome.FINISHED:
                assert simulation.world.checkpoint[0].step == STEPS
                assert [name for name, _ in simulation.world.checkpoint[1]] == ROUNDS
            yield simulation, result
        except Exception as error:
            error.add_note(f"seed {seed}, faults {faults}")
            raise


def resumes(simulation):
    return [event for event in simulation.events if event.kind is Kind.RESUMED and event.step < STEPS]


def test_a_checkpoint_is_read_only_when_every_owner_of_a_shard_was_killed():
    kinds, seen = ["kill", "kill", "kill_lead", "kill_owners", "grow", "drain", "signal", "break", "save"], Counter()
    for simulation, result in schedules(600, kinds, 4):
        seen += simulation.world.stats
        seen[result.outcome] += 1
        if not simulation.has_lost_a_shard:
            assert result.outcome is Outcome.FINISHED or "3 " in result.reason, result
            assert not resumes(simulation) or simulation.fired["signal"] or simulation.fired["drain"]
        elif result.outcome is Outcome.FAILED:
            assert re.search("no checkpoint|3 times|3 leads", result.reason), result.reason
        seen["explained"] += any("every owner of" in event.message for event in simulation.events)
    assert seen[Outcome.FINISHED] > 400
    assert min(seen[key] for key in ("explained", "handed over", "regrouped within a step", "finished alone")) > 10


def test_a_drain_loses_nothing_even_if_it_takes_every_owner_of_a_shard():
    fired = Counter()
    for simulation, result in schedules(400, ["signal_owners", "signal_owners", "drain", "grow"], 3):
        fired += simulation.fired
        assert result.outcome is Outcome.FINISHED, result
        assert all(worker.attempts == worker.completions for worker in simulation.world.workers.values())
        # A resume is from the very step at which the last members left.
        assert sorted(simulation.world.leads) == sorted(simulation.world.checkpoint[1])
    assert fired["signal_owners"] > 100


def test_a_stop_saves_every_shard():
    for simulation, result in schedules(200, ["stop", "grow", "drain"], 3):
        assert result.outcome is not Outcome.FAILED, result
        assert sorted(simulation.world.leads) == sorted((simulation.world.checkpoint or ((), ()))[1])


def test_with_too_few_workers_for_the_state_the_job_saves_and_waits():
    waits = 0
    for simulation, result in schedules(300, ["kill", "kill", "signal"], 2, fewest=3):
        assert result.outcome is Outcome.FINISHED or simulation.has_lost_a_shard, result
        waits += any("3 needed for the sharded state to fit" in event.message for event in simulation.events)
    assert waits > 5
