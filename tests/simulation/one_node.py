"""Drives the production `Coordinator` and `Member` through one seeded schedule of a job.

Each worker is a generator that yields wherever a real one could be overtaken or killed. Orders and reports arrive
late or are overwritten. A collective that everyone has entered may still fail on some members and succeed on others.
The state is the list of rounds that went into it, each with the turn that summed it, so two states are equal only if
they have the same history.
"""

import random
from collections import Counter, defaultdict

from msgspec.structs import replace

from reknit.core.coordinator.rules import Coordinator
from reknit.core.events import Cause, Outcome
from reknit.core.member import Member, Move
from reknit.core.messages import Action, Directive, Place, Position
from reknit.core.record import Exit, JobResult, NodeView, Record, Settings, WorkerView

STEPS = 6
EVALUATES_BEFORE = {3}
"""Steps whose code calls `evaluate` above the inner loop."""
EVALUATES_AFTER = {2, 3, 6}
CHECKPOINT_EVERY = 4
ROUNDS = ["step 1", "step 2", "after 2", "before 3", "step 3", "after 3", "step 4", "step 5", "step 6", "after 6"]


class Broken(Exception):
    pass


class Dismissed(Exception):
    pass


class World:
    """What the workers share: collectives and the checkpoint folder. It also checks the promises as they go."""

    def __init__(self, rng, *, commit=True):
        self.rng, self.has_commit = rng, commit
        self.workers = {}
        self.entered = defaultdict(dict)
        self.connections = {}
        self.broken_generations = set()
        self.checkpoint = None
        self.leads = {}
        self.any_round_completed = False
        self.stats = Counter()

    def live(self):
        return [worker for worker in self.workers.values() if worker.status is None]

    def check_completed(self, worker):
        self.any_round_completed = True
        for peer in self.live():
            shared = min(len(peer.history), len(worker.history))
            assert not peer.member.holds_state or peer.history[:shared] == worker.history[:shared], "replicas diverged"
        assert [name for name, _ in worker.history] == ROUNDS[: len(worker.history)], "a round was lost or repeated"
        assert self.leads.setdefault(worker.history[-1], worker.group.lead) == worker.group.lead, "two leads"


class Worker:
    def __init__(self, world, number):
        self.world, self.number, self.member = world, number, Member(number)
        self.directive = Directive(generation=0, action=Action.REPORT)
        self.report, self.position = None, Position()
        self.status = None
        self.signalled = self.is_sick = False
        self.history, self.step, self.catching_up = (), 0, False
        self.group, self.collectives, self.is_lead = None, 0, False
        self.connection = None
        """The turn in which its group connected, for as long as it has one."""
        self.ran_steps, self.ran_after_loop = [], False
        self.attempts = self.completions = 0
        self._life = self._script()

    def move(self):
        try:
            next(self._life)
        except (StopIteration, Dismissed):
            self.end(0)

    def end(self, status):
        self.status = status
        self._close()

    def _script(self):
        yield
        while True:
            if self.step < STEPS:
                yield from self._proceed(Place.BOUNDARY)
            if self.step == STEPS:
                break
            number = self.step + 1
            if number in EVALUATES_BEFORE and not self.catching_up:
                yield from self._round(Place.EVALUATION, f"before {number}")
            self.catching_up = False
            yield from self._round(Place.STEP, f"step {number}")
            self.step = number
            self.ran_steps.append(number)
            yield
            if number in EVALUATES_AFTER:
                yield from self._round(Place.EVALUATION, f"after {number}")
            if number % CHECKPOINT_EVERY == 0 and self.is_lead:
                self._save(Place.BOUNDARY)
        while (yield from self._await_directive(Place.END)) is not Move.RELEASE:
            pass
        assert self.world.checkpoint[:2] == (STEPS, self.history), "released before the final checkpoint"
        yield
        self.ran_after_loop = True

    def _round(self, place, name):
        while True:
            yield from self._proceed(place)
            self._show(place=place)
            generation, pause = self.group.generation, False
            self.attempts += 1
            yield
            try:
                yield from self._collective(name)
            except Broken as error:
                self._drop(*error.args)
                continue
            if self.world.has_commit:
                self.member.enter_commit()
                try:
                    pause = any((yield from self._collective("commit", self.directive.pause or self.signalled)))
                except Broken as error:
                    self._drop(*error.args)
                    if (yield from self._await_directive(place)) is not Move.FINISH:
                        continue
                    self.world.stats["finished alone"] += 1
            else:
                pause = self.directive.pause
            self.member.complete_round(pause=pause)
            self.completions += 1
            self.history += ((name, generation),)
            self.world.check_completed(self)
            self._show(waiting=False)
            if self.member.grouped:
                self._send(None)
            return

    def _collective(self, name, value=None):
        if self.is_sick and len(self.group.group) > 1:
            raise Broken("unhandled cuda error")
        world, generation = self.world, self.connection
        self.collectives += 1
        entered = world.entered[generation, self.collectives]
        entered[self.number] = name, value
        self._show(waiting=True)
        while True:
            yield
            everyone = len(entered) == len(self.group.group)
            in_trouble = generation in world.broken_generations or self.directive.generation != self.group.generation
            # A peer's death may not show here at all; only the coordinator's order is sure to.
            if in_trouble and (not everyone or len(entered) > 1) and world.rng.random() < 0.3:
                raise Broken
            if everyone:
                assert {name for name, _ in entered.values()} == {name}, "members are in different collectives"
                return [value for _, value in entered.values()]

    def _proceed(self, place):
        if self.member.grouped and self.directive.generation != self.group.generation:
            self._drop()
        if self.member.must_report(place):
            yield from self._await_directive(place)

    def _await_directive(self, place):
        answer = {}
        while True:
            here = self._reported_place(place)
            self._show(place=here, waiting=True, forming=True)
            self._send(here, **answer)
            while (move := self.member.obey(directive := self.directive, here)) is Move.WAIT:
                yield
                self._send(here, **answer)
            if not directive.keeps_group:
                self._close()
            self.world.stats[move] += 1
            self._show(waiting=False, forming=move not in (Move.FINISH, Move.ADVANCE, Move.RELEASE))
            answer = {}
            if move is Move.DISMISS:
                raise Dismissed
            if move is Move.FIND_CHECKPOINT:
                answer = {"checkpoint": self.world.checkpoint and self.world.checkpoint[0]}
            elif move is Move.RELEASE:
                self.is_lead = directive.lead == self.number
                return move
            elif move in (Move.FINISH, Move.ADVANCE):
                return move
            elif move is not Move.REPORT and (yield from self._form(directive, place)):
                if move is Move.TRAIN:
                    self._send(None)
                    return move
                yield
                if self.is_lead:
                    self._save(self._reported_place(place))

    def _form(self, directive, place):
        if directive.source == self.number and not self.member.holds_state:
            assert directive.restore or not self.world.any_round_completed, "started over"
            self._load(self.world.checkpoint if directive.restore else (0, (), False))
            self._send(None)
        self.group = directive
        try:
            if directive.keeps_group:
                assert self.connection is not None, "a member was told to keep a group that it has dropped"
                self.world.stats["kept a group"] += 1
            else:
                self.connection, self.collectives = directive.generation, 0
                self.world.connections[directive.generation] = directive.group
                yield from self._collective("connect")
            if directive.joiners:
                sent = self._state(self._reported_place(place)) if directive.source == self.number else None
                (state,) = filter(None, (yield from self._collective("transfer", sent)))
                if self.number in directive.joiners:
                    assert not self.member.holds_state, "a holder was sent the state"
                    self._load(state)
            states = yield from self._collective("audit", self.history)
        except Broken as error:
            self._drop(*error.args)
            return False
        assert len(set(states)) == 1, "a group formed among different states"
        self.is_lead = directive.lead == self.number
        self.member.formed()
        self._show(waiting=False, forming=False, place=self._reported_place(place))
        return True

    def _reported_place(self, place):
        if not self.member.holds_state:
            return Place.OUTSIDE
        return Place.STEP if place is Place.BOUNDARY and self.catching_up else place

    def _state(self, place):
        assert place is not Place.EVALUATION, "the state was taken half way through a step's code"
        return self.step, self.history, place is Place.STEP

    def _load(self, state):
        self.step, self.history, self.catching_up = state
        self.world.stats["caught up"] += self.catching_up
        self.member.loaded(len(self.history))

    def _save(self, place):
        self.world.checkpoint = self._state(place)

    def _drop(self, own_error=None):
        self.member.lose_group(
            own_error or ("connection closed" if self.directive.generation == self.group.generation else None)
        )
        self._close()

    def _close(self):
        self.world.broken_generations.add(self.connection)
        self.connection = None

    def _send(self, place, **answer):
        self.report = replace(self.member.report(place, self.step), leaving=self.signalled, **answer)

    def _show(self, **changes):
        self.position = replace(self.position, round=self.member.round, moves=self.position.moves + 1, **changes)

    def view(self):
        exit = None if self.status is None else Exit(cause=Cause.KILLED, status=self.status, summary="ended")
        seen = {"report": self.report} if self.report else {}
        return WorkerView(pid=self.number + 1, has_called_init=True, position=self.position, exit=exit, **seen)


class Simulation:
    """One machine. `faults` are names of the `inject_` methods, each applied once at a random moment."""

    def __init__(self, seed, faults, *, workers=3, commit=True, **settings):
        self.rng = random.Random(seed)
        self.world = World(self.rng, commit=commit)
        self.record = Record(job="0", settings=Settings(join_timeout_s=30, **settings), coordinator="a")
        self.coordinator = Coordinator(self.record)
        self.node = NodeView(id="a", name="a", address="", slots=list(range(workers)), attempt=0)
        self.schedule = sorted((self.rng.randrange(5, 600), fault) for fault in faults)
        self.fired = Counter()
        self.events = []

    def run(self):
        rng, record, now = self.rng, self.record, 0.0
        for tick in range(20_000):
            now += 0.001 if tick < 5_000 else 0.1
            while self.schedule and self.schedule[0][0] <= tick:
                fault = self.schedule.pop(0)[1]
                self.fired[fault] += bool(getattr(self, f"inject_{fault}")())
            live = self.world.live()
            if record.result and not live:
                return record.result
            if live and rng.random() < 0.8:
                self._nudge(rng.choice(live))
            else:
                self._supervise(now)
        raise AssertionError(f"the job never ended: {record}")

    def _nudge(self, worker):
        if worker.number not in self.record.workers:
            worker.end(137)
            return
        if self.rng.random() < 0.5:
            worker.directive = self.record.directive_for(worker.number)
        worker.move()

    def _supervise(self, now):
        workers = self.world.workers
        for number in self.record.workers:
            if number not in workers:
                workers[number] = Worker(self.world, number)
            if self.rng.random() < 0.8:
                self.node.workers[number] = workers[number].view()
        if self.rng.random() < 0.02:
            self.coordinator = Coordinator(self.record)  # As after a take-over: only the record is left.
        self.coordinator.observe(self.node, now)
        self.events += self.coordinator.decide(now)

    def _any(self, workers):
        return self.rng.choice(workers) if workers and self.record.healing else None

    def _kill(self, worker):
        if worker:
            worker.end(137)
        return worker

    def inject_kill(self):
        return self._kill(self._any(self.world.live()))

    def inject_kill_lead(self):
        return self._kill(self._any([worker for worker in self.world.live() if worker.is_lead]))

    def inject_kill_all(self):
        return self.record.healing and [self._kill(worker) for worker in self.world.live()]

    def _any_but_a_holder(self):
        live = self.world.live()
        holders = [w for w in live if w.member.holds_state and self.coordinator._ctx.is_working(w.number)]
        spared = self._any([worker for worker in holders if not worker.is_sick])
        return spared and self._any([worker for worker in live if worker is not spared])

    def inject_kill_but_spare_a_holder(self):
        return self._kill(self._any_but_a_holder())

    def inject_sicken(self):
        """Every collective fails on one worker from now on, and its process lives."""
        if worker := self._any_but_a_holder():
            worker.is_sick = True
        return worker

    def inject_break(self):
        self.world.broken_generations.add(max(self.world.connections, default=None))
        return self.record.directive.action is Action.TRAIN

    def inject_grow(self):
        self.node.slots = [*self.node.slots, max(self.node.slots) + 1]
        return True

    def inject_drain(self):
        if len(self.node.slots) > 1:
            self.node.slots = self.rng.sample(self.node.slots, len(self.node.slots) - 1)
            return True
        return False

    def inject_signal(self):
        if worker := self._any([worker for worker in self.world.live() if worker.member.holds_state]):
            worker.signalled = True
        return worker

    def inject_stop(self):
        self.node.stop = JobResult(Outcome.STOPPED, 0, "stopped")
        return True
