"""The simulation of `one_node`, with a script of three loops whose steps have several rounds."""

import random
import re
from collections import Counter

import pytest
from simulation.one_node import Simulation, Worker, World

from reknit.core import effects
from reknit.core.effects import Maintenance, StateInfo
from reknit.core.events import Kind, Outcome
from reknit.core.messages import Place

LOOPS, STEPS = 3, 2
IN_A_STEP = ["above", "gather", "pass", "further pass", "checkpoint"]
ROUNDS = [f"{name} {step}" for step in range(1, STEPS + 1) for name in IN_A_STEP]


class StagedWorld(World):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.checkpoints, self.done_by_a_lead = {}, set()

    def check_completed(self, worker):
        assert [name for name, _ in worker.history] == ROUNDS[: len(worker.history)], "a round was lost or repeated"
        assert worker.finals == [self.checkpoints[loop][1] for loop in range(1, worker.member.loop)]
        for peer in self.live():
            if (
                peer.member.holds_state
                and peer.member.loop == worker.member.loop
                and not self.is_dismissed(peer.number)
            ):
                shared = min(len(peer.history), len(worker.history))
                assert peer.history[:shared] == worker.history[:shared], "replicas diverged"


class StagedWorker(Worker):
    def __init__(self, world, number, final_steps, *, has_files, loops):
        self.final_steps, self.has_files, self.loops = final_steps, has_files, loops
        self.finals = []
        """What the code after each loop has seen."""
        super().__init__(world, number)

    def _script(self):
        member, world = self.member, self.world
        for loop in range(1, self.loops + 1):
            yield
            if loop > 1:
                self.history, self.has_the_leads_work = (), self.is_lead
                yield from self._run(member.begin_loop(loop))
            if loop <= len(self.final_steps):
                if not self.has_files:
                    yield from self._run(member.fetch_finals())
                    world.stats["fetched"] += self.has_files
                info, self.history, *_ = world.checkpoints[loop]
                assert info.step == self.final_steps[loop - 1] == STEPS
                member.is_lead = self.prepares == loop + 1
            else:
                yield from self._loop()
                yield from self._run(member.end_loop())
            self.finals.append(self.history)
            yield
            yield from self._on_lead(f"after loop {loop}")
        self.ran_after_loop = True

    def _loop(self):
        member = self.member
        while True:
            if member.step < STEPS:
                yield from self._run(member.between_steps())
            if member.step == STEPS:
                return
            number = member.step + 1
            if not member.mid_step:
                yield from self._round(Place.CALL, f"above {number}", "called", lambda: self._on_lead(member.round))
            yield from self._round(Place.STEP, f"gather {number}", "called step.gather")
            yield from self._round(Place.CALL, f"pass {number}", "began the inner loop")
            member.complete_step(Maintenance.NOTHING)
            yield from self._round(Place.CALL, f"further pass {number}", "began a further pass")
            yield
            yield from self._round(Place.CALL, f"checkpoint {number}", "saved", lambda: self._on_lead(member.round))

    def _on_lead(self, what):
        yield
        if self.is_lead:
            self.world.done_by_a_lead.add((self.member.loop, what))

    def _perform(self, effect):
        checkpoint = self.world.checkpoints.get(self.member.loop)
        match effect:
            case effects.FindCheckpoint():
                return effects.Found(checkpoint and checkpoint[0].step)
            case effects.LoadCheckpoint():
                return self._load(*checkpoint)
            case effects.CopyFinals():
                self.has_files = any((yield from self._collective("finals", self.has_files)))
                return None
        return (yield from super()._perform(effect))

    def _save(self, info):
        assert info.round % len(IN_A_STEP) == info.mid_step, "the state was taken in the middle of a step"
        self.world.checkpoints[self.member.loop] = self._state(StateInfo(*info[:3]))


class StagedSimulation(Simulation):
    world_type, last_fault_at = StagedWorld, 3000
    short_script = None
    """The worker whose script has a loop less."""

    def start_worker(self, number):
        finished, loops = self.record.final_steps[: self.record.loop - 1], LOOPS - (number == self.short_script)
        return StagedWorker(
            self.world, number, finished, has_files=not finished or self.rng.random() < 0.5, loops=loops
        )


def schedules(count, kinds, most):
    for seed in range(count):
        rng = random.Random(seed)
        faults = rng.choices(kinds, k=rng.randint(1, most))
        simulation = StagedSimulation(seed, faults, workers=rng.randint(1, 4))
        try:
            yield simulation, simulation.run()
        except Exception as error:
            error.add_note(f"seed {seed}, faults {faults}")
            raise


def test_every_schedule_ends_and_a_lead_has_done_all_that_was_asked_of_one():
    kinds = ["kill", "kill", "kill_lead", "kill_lead", "kill_all", "grow", "drain", "signal", "break", "save"]
    rounds = [at for at, name in enumerate(ROUNDS) if name.startswith(("above", "checkpoint"))]
    wanted = {(loop, what) for loop in range(1, LOOPS + 1) for what in (*rounds, f"after loop {loop}")}
    seen = Counter()
    for simulation, result in schedules(250, kinds, 5):
        seen += simulation.world.stats
        seen.update(event.message for event in simulation.events if event.loop < LOOPS and "reruns" in event.message)
        seen[result.outcome] += 1
        if result.outcome is Outcome.FAILED:
            assert re.search("no checkpoint|3 times|3 leads", result.reason), result.reason
            assert simulation.record.loop == 1 or "no checkpoint" not in result.reason
        else:
            assert simulation.world.done_by_a_lead == wanted
            assert any(worker.ran_after_loop and worker.is_lead for worker in simulation.world.workers.values())
    assert seen[Outcome.FINISHED] > 200 and seen["fetched"] > 25 and not seen["caught up"]
    assert seen["the lead was lost after the loop: one worker reruns from the final checkpoint"] > 2


def test_nobody_joins_or_leaves_inside_a_step_and_no_work_is_lost():
    for simulation, result in schedules(50, ["grow", "drain", "save"], 4):
        assert result.outcome is Outcome.FINISHED
        assert all(worker.attempts == worker.completions for worker in simulation.world.workers.values())
        assert [event.loop for event in simulation.events if event.kind is Kind.LOOP_STARTED] == [2, 3]


@pytest.mark.parametrize("worker", [0, 1])
def test_a_member_that_skips_a_loop_fails_the_job_with_both_named(worker):
    for seed in range(20):
        simulation = StagedSimulation(seed, [], workers=2)
        simulation.short_script = worker
        expected = f"worker {1 - worker} began a further job.steps while worker {worker} ran the script to its end"
        assert expected in simulation.run().reason
