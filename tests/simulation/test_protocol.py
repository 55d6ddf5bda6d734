"""The promises of the round protocol, over thousands of seeded schedules. `one_node` checks agreement as it runs."""

import itertools
import random
import re
from collections import Counter
from typing import get_args

import pytest
from simulation.one_node import ROUNDS, STEPS, Simulation

from reknit.core.effects import CheckCopies, CopyFinals, CopyNamed, CopyWeights, Effect, LoadShards, Reshard
from reknit.core.events import Cause, Kind, Outcome
from reknit.core.messages import Action
from reknit.core.phases import ProtocolError

PLANNED = ["grow", "drain", "signal"]
EVERYTHING = [*PLANNED, "kill", "kill", "kill_lead", "kill_all", "break", "sicken", "stop", "raise"]
CAUSES = (
    "no checkpoint|3 times|had not yet saved|was stopped, and the steps since|3 leads in a row"
    "|raised ValueError.* No other worker has done"
)


def schedules(count, kinds, most, **options):
    for seed in range(count):
        rng = random.Random(seed)
        faults = rng.choices(kinds, k=rng.randint(1, most))
        simulation = Simulation(seed, faults, workers=rng.randint(1, 4), **options)
        try:
            yield simulation, simulation.run()
        except (AssertionError, ProtocolError) as error:
            error.add_note(f"seed {seed}, faults {faults}")
            raise


def check_promises(simulation, result):
    world = simulation.world
    for worker in world.workers.values():
        first = worker.ran_steps[0] if worker.ran_steps else 0
        assert worker.ran_steps == list(range(first, first + len(worker.ran_steps))), "a survivor repeated a step"
        assert not worker.ran_after_loop or len(worker.history) == len(ROUNDS)
    if result.outcome is Outcome.FINISHED:
        assert any(worker.ran_after_loop and worker.is_lead and worker.status == 0 for worker in world.workers.values())
        assert world.checkpoint[0].step == STEPS


def test_every_schedule_ends_and_keeps_the_promises():
    outcomes, moves, fired = Counter(), Counter(), Counter()
    for simulation, result in schedules(2000, EVERYTHING, 5):
        check_promises(simulation, result)
        outcomes[result.outcome] += 1
        moves += simulation.world.stats
        fired += simulation.fired
        if result.outcome is Outcome.FAILED:
            assert re.search(CAUSES, result.reason), result.reason
    assert set(outcomes) == set(Outcome)
    assert set(fired) == set(EVERYTHING)
    elsewhere = {CopyFinals, CopyNamed, Action.COPY, Reshard, LoadShards, CheckCopies, CopyWeights}
    in_one_loop = {*get_args(Effect), *Action} - elsewhere
    assert {*in_one_loop, "finished alone", "told to advance", "kept a group"} == set(moves) - {"caught up"}


def test_a_job_that_keeps_one_holder_finishes():
    for simulation, result in schedules(700, ["kill_but_spare_a_holder", "break", "grow"], 2):
        check_promises(simulation, result)
        assert result.outcome is Outcome.FINISHED, result


def test_a_fault_costs_at_most_the_round_in_flight():
    for simulation, _ in schedules(300, ["kill_but_spare_a_holder"], 1):
        assert all(worker.attempts - worker.completions <= 1 for worker in simulation.world.workers.values())


def test_joins_and_drains_cost_no_work():
    for simulation, result in schedules(700, PLANNED, 4):
        check_promises(simulation, result)
        assert result.outcome is Outcome.FINISHED, result
        assert all(worker.attempts == worker.completions for worker in simulation.world.workers.values())


def test_without_a_fault_a_group_connects_only_when_its_members_change():
    for simulation, _ in schedules(300, [*PLANNED, "stop"], 3):
        assert all(before != after for before, after in itertools.pairwise(simulation.world.connections.values()))


def test_a_worker_that_keeps_breaking_its_group_is_evicted_and_no_other():
    evictions = 0
    for simulation, result in schedules(1000, ["sicken", "break"], 2):
        check_promises(simulation, result)
        assert result.outcome is Outcome.FINISHED, result
        evicted = [
            simulation.world.workers[event.worker] for event in simulation.events if event.cause is Cause.EVICTED
        ]
        assert all(worker.is_sick for worker in evicted)
        evictions += len(evicted)
    assert evictions > 100


@pytest.mark.parametrize("seeds", [500, pytest.param(5000, marks=pytest.mark.soak)])
def test_a_member_that_differs_never_reaches_a_checkpoint(seeds):
    seen = Counter()
    for seed in range(seeds):
        rng = random.Random(seed)
        faults = ["diverge", *rng.choices(["grow", "break"], k=rng.randint(0, 2))]
        simulation = Simulation(seed, faults, workers=rng.randint(2, 4))
        result, world = simulation.run(), simulation.world
        check_promises(simulation, result)
        assert world.checkpoint is None or not any(world.checkpoint[2:]), seed
        evicted = [world.workers[event.worker] for event in simulation.events if event.cause is Cause.EVICTED]
        assert all(worker.flaw for worker in evicted), seed
        if result.outcome is Outcome.FAILED:
            assert "they differ" in result.reason and world.checkpoint is None, (seed, result)
        has_resumed = any(event.kind is Kind.RESUMED for event in simulation.events)
        seen[result.outcome, bool(evicted), has_resumed] += 1
    kinds = [(Outcome.FINISHED, True, False), (Outcome.FINISHED, True, True), (Outcome.FAILED, False, False)]
    assert all(seen[kind] > 10 for kind in kinds), seen


def test_a_stop_that_cannot_save_is_refused_and_loses_nothing():
    refusals = 0
    for seed in range(300):
        simulation = Simulation(seed, ["stop", "stop"])
        simulation.world.save_problem = "the disk is full"
        result = simulation.run()
        if any(worker.history for worker in simulation.world.workers.values()):
            assert all(len(worker.history) == len(ROUNDS) for worker in simulation.world.workers.values()), seed
            assert (result.status, result.reason) == (1, "the disk is full")
        refusals += any(event.kind is Kind.STOP_REFUSED for event in simulation.events)
    assert refusals > 50


def test_a_stop_saves_every_completed_round():
    for simulation, result in schedules(300, ["stop"], 1):
        longest = max((worker.history for worker in simulation.world.workers.values()), key=len, default=())
        assert result.outcome in (Outcome.STOPPED, Outcome.FINISHED)
        assert not longest or simulation.world.checkpoint[1] == longest


def test_below_the_minimum_the_members_only_finish_their_step_and_nobody_gets_a_state_from_inside_one():
    short = 0
    for seed in range(300):
        simulation = Simulation(seed, ["kill_but_spare_a_holder", "signal"], workers=3, min_workers=3)
        check_promises(simulation, simulation.run())
        world, steps = simulation.world, Counter()
        for (generation, _), names in world.entered.items():
            steps[generation] += any(name.startswith("step") for name, _ in names.values())
        too_few = [count for generation, count in steps.items() if len(world.connections[generation]) < 3]
        assert max(too_few, default=0) <= 1 and not world.stats["caught up"], seed
        assert world.planned_sizes == {3}, seed
        short += sum(too_few)
    assert short > 50


def test_the_simulation_catches_the_protocol_without_its_commit():
    with pytest.raises(ProtocolError, match=r"stands, but worker .* does not hold its sum"):
        for _ in schedules(300, ["kill_but_spare_a_holder"], 1, commit=False):
            pass


def test_a_request_to_save_is_answered_with_a_checkpoint_and_costs_no_work():
    answers = 0
    for simulation, result in schedules(300, ["save", "grow"], 3):
        check_promises(simulation, result)
        assert result.outcome is Outcome.FINISHED
        assert all(worker.attempts == worker.completions for worker in simulation.world.workers.values())
        if (saved := simulation.record.nodes["a"].saved).request:
            answers += 1
            assert saved.step in [event.step for event in simulation.events if event.kind is Kind.SAVING]
    assert answers > 100
