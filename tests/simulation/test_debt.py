"""The simulation of `one_node`, with writes that are slow, fail, or die half-way, and with named checkpoints."""

import random
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta

import pytest
from simulation.one_node import Simulation, Worker, World

from reknit.core import effects
from reknit.core.debt import ORDINARY, Debt, Named, choose_payers
from reknit.core.events import Outcome
from reknit.core.messages import Holding, Place

STEPS, EVERY = 12, 3
REQUESTS = {2: "best", 5: "first", 7: "best", 10: ORDINARY}


@dataclass
class Write:
    state: tuple
    main: bool
    part: bool
    key: object
    """What the parts of one try at a checkpoint have in common."""
    writers: tuple

    @property
    def step(self):
        return self.state[0].step


class SlowWorld(World):
    is_sharded = is_down = False

    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.named, self.parts = {}, set()

    def check_completed(self, worker):
        self.any_round_completed |= worker.member.holds_state


class SlowWorker(Worker):
    """It keeps its files as `Saver` and `Writer` do. A write in the background takes many moves, and dies with it."""

    def __init__(self, world, number):
        super().__init__(world, number)
        self.unwritten, self.spares = {}, {}
        self.member.shards = Holding.of([0], 1) if world.is_sharded else None

    @property
    def step_in_hand(self):
        write = self.unwritten.get(ORDINARY)
        is_expected = write and write.main and set(write.writers) <= set(self.group.group)
        return write.step if is_expected else self.published.get(ORDINARY)

    def move(self):
        if self.world.rng.random() < 0.1:
            self._write()
        super().move()

    def _script(self):
        member = self.member
        yield
        while True:
            if member.step < STEPS:
                yield from self._run(member.between_steps())
            if member.step == STEPS:
                break
            due = yield from self._round(Place.STEP, f"step {member.step + 1}")
            member.complete_step(due)
            self.standing.complete_pass(member.step, gave_gradient=member.holds_state)
            if self.is_lead and due is not effects.Maintenance.CHECKPOINT:
                newest = max(self.step_in_hand or 0, self.world.checkpoint[0].step if self.world.checkpoint else 0)
                assert member.step - newest < EVERY, "a checkpoint is overdue, and nobody is writing it"
            if (name := REQUESTS.get(member.step)) is not None:
                yield from self._round(
                    Place.CALL, f"save {member.step}", "saved", lambda name=name: self._request(name)
                )
                member.debt = member.debt.after_request(member.step, [name], self.owed)
        yield from self._run(member.end_loop())
        yield
        self.ran_after_loop = True

    def _round(self, *arguments):
        while True:
            try:
                return (yield from super()._round(*arguments))
            except effects.GroupBroken as error:  # It came from the work.
                yield from self._run(self.member.drop_group(error))

    def _state_the_debt(self):
        self._follow_debt()
        return super()._state_the_debt()

    def _request(self, name):
        member = self.member
        state = effects.StateInfo(member.round + 1, member.step), (*self.history, ("saved", 0)), None, False
        self._follow_debt()
        write = self._take(name, state)
        try:
            yield from self._write_now([each for each in self.unwritten if each or not name])
            left = dict((yield from self._collective("saved", (self.number, (write.main, write.part)))))
        except effects.GroupBroken:
            self.unwritten.pop(name, None)
            raise
        payers = choose_payers(member.lead, left)
        self.owed = [Named(name, member.step, payers, tuple(each for each in left if left[each][1]))] * left[
            member.lead
        ][0]
        if self.owed and name and self.number in payers[1:]:
            self.spares[name] = Write(state, True, False, write.key, write.writers)
        self.world.stats["owed a named one"] += bool(self.owed and name)

    def _take(self, name, state):
        writers = self.group.group if self.world.is_sharded else ()
        key = name, self.group.generation, state[0][:3]
        self.unwritten[name] = Write(state, self.is_lead, self.world.is_sharded, key, writers)
        return self.unwritten[name]

    def _follow_debt(self):
        owed = {(each.name, each.step) for each in self.member.debt.named}
        self.spares = {name: each for name, each in self.spares.items() if (name, each.step) in owed}
        for name in list(self.spares) if self.is_lead else ():
            self.unwritten.setdefault(name, self.spares.pop(name)).main = True
            self.world.stats["paid by a successor"] += 1

    def _write_now(self, names):
        yield
        self._write(names, only_parts=True)
        if self.world.is_sharded:
            yield from self._collective("written")
        self._write(names)
        return "the disk is full" if any(name in self.unwritten for name in names) else None

    def _write(self, names=None, only_parts=False):
        world = self.world
        for name, write in sorted(self.unwritten.items(), key=lambda item: (item[1].step, not item[0])):
            if names is not None and name not in names:
                continue
            if write.part and not world.is_down:
                world.parts.add((write.key, self.number))
                write.part = False
            has_parts = all((write.key, worker) in world.parts for worker in write.writers)
            if write.main and has_parts and not (world.is_down or only_parts):
                self._publish(name, write)
            if not (write.main or write.part):
                del self.unwritten[name]
            elif name and not only_parts:
                return

    def _publish(self, name, write):
        write.main, self.published[name] = False, write.step
        if self.world.is_dismissed(self.number):
            return  # A file of an earlier group loses to those of later ones.
        if name:
            self.world.named[name] = write.state
        elif not self.world.checkpoint or self.world.checkpoint[0].step <= write.step:
            self.world.checkpoint = write.state

    def _perform(self, effect):
        match effect:
            case effects.SaveCheckpoint(info, background):
                return (yield from self._save_for_the_job(effects.StateInfo(*info[:3]), background))
            case effects.Reshard(directive) if self.number in directive.leaving:
                self.member.shards = Holding.of([], 1)
            case effects.LoadShards(directive):
                return self._load(*self.world.checkpoint) if directive.source == self.number else None
        return (yield from super()._perform(effect))

    def _save_for_the_job(self, info, background):
        self._follow_debt()
        if self.is_lead:
            self.unwritten.pop(ORDINARY, None)
        if self.world.is_sharded:
            yield from self._collective("saving")
        write = self._take(ORDINARY, (info, self.history, None, False))
        try:
            if not background:
                return (yield from self._write_now(list(self.unwritten)))
            if self.world.is_sharded:
                yield from self._collective("begun")
            write = None
        finally:
            if write:
                self.unwritten.pop(ORDINARY, None)


class SlowSimulation(Simulation):
    world_type, last_fault_at = SlowWorld, 1200

    def start_worker(self, number):
        return SlowWorker(self.world, number)

    def inject_outage(self):
        self.world.is_down = not self.world.is_down
        return True


def schedules(seeds, kinds, *, is_sharded):
    for seed in range(seeds):
        rng = random.Random(seed)
        faults = [*rng.choices(kinds, k=rng.randint(1, 5)), *["outage"] * rng.choice([0, 2, 2])]
        simulation = SlowSimulation(seed, faults, workers=rng.randint(1, 4))
        simulation.world.is_sharded = is_sharded
        simulation.world.checkpoint_every = rng.choice([EVERY, timedelta(seconds=EVERY)])
        try:
            result = simulation.run()
            check_what_is_published(simulation, result)
        except Exception as error:
            error.add_note(f"seed {seed}, faults {faults}")
            raise
        yield simulation, result


def steps_in(history):
    return [each for each in history if each[0].startswith("step")]


def check_what_is_published(simulation, result):
    world = simulation.world
    if result.status or not world.any_round_completed:
        return
    info, history, *_ = world.checkpoint
    assert info.step == STEPS or result.outcome is Outcome.STOPPED
    last = [world.workers[worker] for worker in simulation.record.directive.group]
    assert all(each.member.step <= info.step for each in last if not each.status), "the last step is not saved"
    for name, step in {name: step for step, name in REQUESTS.items() if name and step <= info.step}.items():
        saved, of_its_step, *_ = world.named[name]
        assert saved.step >= step, f"{name} is stale"
        assert saved.step > step or steps_in(of_its_step) == steps_in(history)[:step], f"{name} is of another history"


FAULTS = ["kill", "kill_lead", "kill_lead", "kill_all", "grow", "drain", "signal", "break", "stop", "save"]


@pytest.mark.parametrize("is_sharded", [False, True])
@pytest.mark.parametrize("seeds", [400, pytest.param(5000, marks=pytest.mark.soak)])
def test_a_job_exits_with_0_only_when_it_owes_nothing(seeds, is_sharded):
    seen = Counter()
    for simulation, result in schedules(seeds, FAULTS, is_sharded=is_sharded):
        seen += simulation.world.stats
        seen[result.outcome] += 1
        seen["went back"] += any("to save it again" in event.message for event in simulation.events)
    assert all(seen[each] > seeds / 200 for each in [*Outcome, "owed a named one", "went back"]), seen
    assert seen["paid by a successor"] > seeds / 200 or is_sharded


def test_the_simulation_catches_a_debt_that_dies_with_the_lead(monkeypatch):
    monkeypatch.setattr(Debt, "calls_for_a_save", lambda self, in_hand: self.step is not None and not self.waited_s)
    with pytest.raises(AssertionError, match="overdue"):
        list(schedules(400, ["kill_lead"], is_sharded=False))


def test_the_simulation_catches_a_named_checkpoint_that_is_forgotten(monkeypatch):
    monkeypatch.setattr(Named, "can_be_paid", lambda *_: True)
    with pytest.raises((AssertionError, KeyError), match=r"stale|best|first"):
        list(schedules(1000, ["kill_lead", "signal"], is_sharded=True))
