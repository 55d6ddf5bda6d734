"""Drives the production `Coordinator` and `Member` through one seeded schedule of a job on one machine.

A simulated worker runs a small script, and performs its member's effects on a simulated network and disk. It is a
generator, which yields wherever a real one could be overtaken or killed. Directives and reports arrive late or are
overwritten. A collective that everyone has entered may still fail on some members and succeed on others. The state is
the list of rounds that went into it, each with the generation that summed it, so two states are equal only if they
have the same history. An update that goes wrong leaves a flaw in the state, and a gradient from a flawed state taints
every member's.
"""

import random
from collections import Counter, defaultdict

from msgspec.structs import replace

from reknit.core import effects
from reknit.core.coordinator.rules import Coordinator
from reknit.core.debt import ORDINARY
from reknit.core.effects import GroupBroken, Maintenance
from reknit.core.events import Cause, Outcome
from reknit.core.member import Dismissed, Member
from reknit.core.messages import Action, Place, Position, Verdict
from reknit.core.record import Exit, JobResult, NodeView, Record, Settings, WorkerView
from reknit.core.voting import Standing, judge_states

STEPS = 6
EVALUATES_BEFORE = {3}
"""Steps whose code calls `evaluate` above the inner loop."""
EVALUATES_AFTER = {2, 3, 6}
ROUNDS = ["step 1", "step 2", "after 2", "before 3", "step 3", "after 3", "step 4", "step 5", "step 6", "after 6"]


class World:
    """What the workers share: collectives and the checkpoint folder. It also checks the promises as they go."""

    def __init__(self, rng, is_dismissed, *, commit=True):
        self.rng, self.is_dismissed, self.has_commit = rng, is_dismissed, commit
        self.failure_rate = 0.3
        """The chance, at each look, that a collective of a broken group fails."""
        self.workers = {}
        self.entered = defaultdict(dict)
        self.connections = {}
        self.broken_generations = set()
        self.checkpoint = None
        self.checkpoint_every = 4
        self.save_problem = None
        self.leads = {}
        self.any_round_completed = False
        self.hides_joins, self.bad_copy_rate = False, 0.0
        self.stats, self.planned_sizes = Counter(), set()

    def live(self):
        return [worker for worker in self.workers.values() if worker.status is None]

    def check_completed(self, worker):
        if not worker.member.holds_state:
            return  # In a hidden join it may have left a commit that the holders then discard.
        self.any_round_completed = True
        for peer in self.live():
            shared = min(len(peer.history), len(worker.history))
            is_member = peer.member.holds_state and not self.is_dismissed(peer.number)
            assert not is_member or peer.history[:shared] == worker.history[:shared], "replicas diverged"
        assert [name for name, _ in worker.history] == ROUNDS[: len(worker.history)], "a round was lost or repeated"
        assert self.leads.setdefault(worker.history[-1], worker.group.lead) == worker.group.lead, "two leads"


class Worker:
    def __init__(self, world, number):
        self.world, self.number, self.member = world, number, Member(number)
        self.directive = self.member.directive
        self.report, self.position = None, Position()
        self.status = None
        self.signalled = self.is_sick = False
        self.history, self.flaw, self.is_tainted = (), None, False
        self.copy = None
        """In a hidden join: "missing", and then "bad" or None."""
        self.published = {}
        self.prepares = None
        """The loop before which a late worker is the lead, or 0. The first lead's is 1."""
        self.has_the_leads_work = True
        self.has_failed_unseen = False
        self.will_err = False
        self.standing = Standing(number)
        self.exit = None
        self.group, self.collectives = None, 0
        """The directive that formed its newest group."""
        self.connection = None
        """The generation in which its group connected, for as long as it has one."""
        self.inside = None
        """The name of the collective that it has entered and not left."""
        self.ran_steps, self.ran_after_loop = [], False
        self.attempts = self.completions = 0
        self._life = self._script()

    @property
    def is_lead(self):
        return self.member.is_lead

    def move(self):
        try:
            next(self._life)
        except (StopIteration, Dismissed):
            self.end(0)

    def end(self, status):
        self.status = status
        self.close_group()

    def raise_error(self, signature="ValueError at train.py:7", **fields):
        self.exit = Exit(cause=Cause.RAISED, status=1, summary=f"raised {signature}", signature=signature, **fields)
        self.end(1)

    def close_group(self):
        self.world.broken_generations.add(self.connection)
        self.connection, self.has_failed_unseen = None, False

    def view(self):
        exit = None if self.status is None else Exit(cause=Cause.KILLED, status=self.status, summary="ended")
        exit = self.exit or exit
        seen = {"report": self.report} if self.report else {}
        return WorkerView(pid=self.number + 1, has_called_init=True, position=self.position, exit=exit, **seen)

    def _script(self):
        member = self.member
        yield
        while True:
            if member.step < STEPS:
                yield from self._run(member.between_steps())
            if member.step == STEPS:
                break
            number = member.step + 1
            if number in EVALUATES_BEFORE and not member.mid_step:
                yield from self._round(Place.EVALUATION, f"before {number}")
            due = yield from self._round(Place.STEP, f"step {number}")
            member.complete_step(due)
            self.standing.complete_pass(number, gave_gradient=member.holds_state)
            self.flaw = self.number + 1 if self.will_err else self.flaw
            self.ran_steps.append(number)
            yield
            if number in EVALUATES_AFTER:
                yield from self._round(Place.EVALUATION, f"after {number}")
                yield
        yield from self._run(member.end_loop())
        assert self.world.checkpoint[1] == self.history, "released before the final checkpoint"
        yield
        self.ran_after_loop = True

    def _round(self, place, name, label=None, work=tuple):
        """Returns the maintenance that is due."""
        member = self.member
        while True:
            yield from self._run(member.begin_round(place, label))
            assert member.holds_state or self.number in member.joining, "an unchecked joiner was given work"
            assert not (member.holds_state and self.copy), "a holder lacks the weights"
            if place is Place.STEP:
                self.world.planned_sizes.add(member.planned_size)
                yield from self._run(member.copy_weights())
            generation = self.group.generation
            self.attempts += 1
            yield
            yield from work()
            self.position = member.update_position(waiting=True).position
            statement, is_due = self._state_the_debt() if self.is_lead and name.startswith("step") else (None, False)
            wish = Maintenance.CHECKPOINT if is_due else Maintenance(not self.standing.has_vote)
            try:
                answers = yield from self._collective(name, (wish, self.flaw, statement))
            except GroupBroken as error:
                yield from self._run(member.drop_group(error))
                continue
            dues, flaws, statements = zip(*answers, strict=True)
            if (yield from self._run(member.commit())):
                for statement in filter(None, statements):
                    member.debt = member.debt.after(member.step + 1, statement)
                self.world.stats["finished alone"] += self.connection is None
                self.completions += 1
                self.history += ((name, generation),)
                self.is_tainted |= place is Place.STEP and any(flaws)
                self.world.check_completed(self)
                return Maintenance(max(dues))

    def _state_the_debt(self):
        """What the lead tells the others in a step, and whether it asks for a checkpoint after that."""
        debt, step = self.member.debt, self.member.step + 1
        statement = debt.statement(step, self.world.checkpoint_every, 1.0, self.published)
        return statement, debt.after(step, statement).calls_for_a_save(self.step_in_hand)

    @property
    def step_in_hand(self):
        return self.published.get(ORDINARY)

    def _run(self, protocol):
        result = None
        while True:
            self.member.directive, self.member.is_leaving = self.directive, self.signalled
            try:
                effect = protocol.throw(result) if isinstance(result, GroupBroken) else protocol.send(result)
            except StopIteration as stop:
                return stop.value
            self.world.stats[type(effect)] += 1
            try:
                result = yield from self._perform(effect)
            except GroupBroken as error:
                result = error

    def _perform(self, effect):
        world = self.world
        match effect:
            case effects.Publish(position):
                self.position = position
            case effects.Send(report):
                self.report = report
            case effects.Wait():
                while (self.directive, self.signalled) == (self.member.directive, self.member.is_leaving):
                    yield
                world.stats[self.directive.action] += 1
                world.stats["told to advance"] += self.directive.advance
            case effects.Commit(pause):
                return any((yield from self._collective("commit", pause))) if world.has_commit else pause
            case effects.Connect(directive):
                yield from self._connect(directive)
            case effects.CloseGroup():
                self.close_group()
            case effects.Audit(joining, are_ready):
                if joining and are_ready:
                    yield from self._check_copies()
                yield from self._audit(absent=() if are_ready else joining)
            case effects.CheckCopies():
                yield from self._check_copies()
            case effects.Transfer():
                return (yield from self._transfer(*effect))
            case effects.CopyWeights():
                yield from self._copy_weights()
            case effects.FindCheckpoint():
                return effects.Found(world.checkpoint and world.checkpoint[0].step)
            case effects.LoadCheckpoint():
                self.copy = None
                return self._load(*world.checkpoint)
            case effects.SaveCheckpoint(info):
                yield
                if world.save_problem:
                    return world.save_problem
                self._save(effects.StateInfo(*info[:3]))
                self.published[ORDINARY] = info.step
        return None

    def _transfer(self, source, joiners, info, may_hide):
        sent = self._state(info) if source == self.number else None
        (state,) = filter(None, (yield from self._collective("transfer", sent)))
        is_hidden = may_hide and self.world.hides_joins
        if self.number not in joiners:
            return effects.Transferred(None, is_hidden)
        assert not self.member.holds_state, "a holder was sent the state"
        self.copy = "missing" if is_hidden else None
        if self.ran_steps:  # Its first copy was bad.
            self.standing = Standing(self.number)
        return effects.Transferred(self._load(*state), is_hidden)

    def _copy_weights(self):
        try:
            yield from self._collective("weights")
        except GroupBroken:
            self.has_failed_unseen = True
            return
        if self.copy:
            self.copy = "bad" if self.world.rng.random() < self.world.bad_copy_rate else None

    def _check_copies(self):
        copies = yield from self._collective("copies", self.copy)
        assert "missing" not in copies, "a copy was checked before it was made"
        if "bad" in copies:
            verdict = Verdict(generation=self.group.generation, step=self.member.step, reason="bad", is_bad_copy=True)
            raise GroupBroken(verdict=verdict)

    def _audit(self, absent=()):
        answers = yield from self._collective("audit", (self.history, self.flaw, replace(self.standing)))
        histories, flaws, members = zip(*(each for each in answers if each[2].worker not in absent), strict=True)
        assert len(set(histories)) == 1, "a group formed among different states"
        if len(set(flaws)) > 1:
            verdict = judge_states(members, flaws, self.group.generation, self.member.step)
            raise GroupBroken(
                verdict=replace(verdict, reason="they differ", has_checkpoint=bool(self.world.checkpoint))
            )
        if self.number not in absent:
            self.standing.pass_audit(self.member.step, members)

    def _connect(self, directive):
        world, self.group = self.world, directive
        if directive.source == self.number and not (self.history or self.attempts):  # A survivor may redo round 1.
            assert directive.restore or not world.any_round_completed, "started over"
        if directive.source == self.number and not directive.restore:
            assert self.has_the_leads_work, "a loop began from a state that lacks the lead's work before it"
        if directive.keeps_group:
            assert self.connection is not None, "a member was told to keep a group that it has dropped"
            world.stats["kept a group"] += 1
        else:
            self.connection, self.collectives = directive.generation, 0
            world.connections[directive.generation] = directive.group
            yield from self._collective("connect")

    def _collective(self, name, value=None):
        if self.is_sick and len(self.group.group) > 1:
            raise GroupBroken("unhandled cuda error")
        if self.has_failed_unseen:
            raise GroupBroken("connection closed")
        world, generation = self.world, self.connection
        self.collectives += 1
        entered = world.entered[generation, self.collectives]
        entered[self.number], self.inside = (name, value), name
        try:
            while True:
                yield
                everyone = len(entered) == len(self.group.group)
                is_aborted = self.directive.ends_group(self.group.generation)
                may_fail = (is_aborted or generation in world.broken_generations) and (not everyone or len(entered) > 1)
                # A peer's death may not show here at all; only the coordinator's directive is sure to.
                if may_fail and world.rng.random() < world.failure_rate:
                    raise GroupBroken(None if is_aborted else "connection closed")
                if everyone:
                    assert {name for name, _ in entered.values()} == {name}, "members are in different collectives"
                    return [value for _, value in entered.values()]
        finally:
            self.inside = None

    def _state(self, info):
        assert not self.copy, "the state was taken from a joiner whose copy was not checked"
        assert len(self.history) == info.round, "the state was taken in the middle of a round"
        assert not self.position.place.is_within_step, "the state was taken half way through a step's code"
        return info, self.history, self.flaw, self.is_tainted

    def _load(self, info, *state):
        self.history, self.flaw, self.is_tainted = state
        self.has_the_leads_work = True
        self.world.stats["caught up"] += info.mid_step
        return info

    def _save(self, info):
        self.world.checkpoint = self._state(info)


class Simulation:
    """One machine. `faults` are names of the `inject_` methods, each applied once at a random moment."""

    world_type, last_fault_at = World, 600

    def __init__(self, seed, faults, *, workers=3, commit=True, bad_copy_rate=None, **settings):
        """Joins are hidden only with a `bad_copy_rate`."""
        self.rng = random.Random(seed)
        self.world = self.world_type(
            self.rng, lambda worker: not self.coordinator._ctx.is_working(worker), commit=commit
        )
        self.world.hides_joins, self.world.bad_copy_rate = bad_copy_rate is not None, bad_copy_rate
        self.record = Record(job="0", settings=Settings(**{"join_timeout_s": 30} | settings), coordinator="a")
        self.coordinator = Coordinator(self.record)
        self.node = NodeView(id="a", name="a", address="", slots=list(range(workers)), attempt=0)
        self.schedule = sorted((self.rng.randrange(5, self.last_fault_at), fault) for fault in faults)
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

    def start_worker(self, number):
        return Worker(self.world, number)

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
                workers[number] = worker = self.start_worker(number)
                worker.prepares = self.record.loop * (self.record.preparer == number)
                worker.has_the_leads_work = worker.prepares == 1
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

    def inject_diverge(self):
        """The updates of one member go wrong from now on, while another has a vote."""
        holders = [worker for worker in self.world.live() if worker.member.holds_state]
        if worker := self._any(
            [w for w in holders if any(each.standing.has_vote and each is not w for each in holders)]
        ):
            worker.will_err = True
        return worker

    def inject_raise(self):
        if worker := self._any(self.world.live()):
            worker.raise_error()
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

    def inject_save(self):
        self.node.saves += 1
        return True

    def inject_stop(self):
        self.node.stop, self.node.stops = JobResult(Outcome.STOPPED, 0, "stopped"), self.node.stops + 1
        return True
