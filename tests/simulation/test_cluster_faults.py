"""The promises across machines, over seeded schedules. `cluster` checks agreement as it runs."""

import random
from collections import Counter

import pytest
from simulation.cluster import Cluster
from simulation.one_node import ROUNDS, STEPS

from reknit.core.events import Kind, Outcome
from reknit.core.messages import Blame
from reknit.core.phases import ProtocolError
from reknit.rendezvous.stores.base import MemoryStore

FAULTS = [name.removeprefix("inject_") for name in vars(Cluster) if name.startswith("inject_")]
SIZES = [1, pytest.param(20, marks=[pytest.mark.soak, pytest.mark.timeout(1200)])]


def schedules(count, kinds, most, *, early=False):
    for seed in range(count):
        rng = random.Random(seed)
        faults = rng.choices(kinds, k=rng.randint(1, most))
        cluster = Cluster(seed, faults, early=early and seed % 3 == 0)
        try:
            cluster.run()
            check_promises(cluster)
        except (AssertionError, ProtocolError) as error:
            error.add_note(f"seed {seed}, faults {faults}")
            raise
        yield cluster, f"seed {seed}, faults {faults}"


def check_promises(cluster):
    workers = cluster.world.workers.values()
    for worker in workers:
        first = worker.ran_steps[0] if worker.ran_steps else 0
        assert worker.ran_steps == list(range(first, first + len(worker.ran_steps))), "a survivor repeated a step"
        assert not worker.ran_after_loop or len(worker.history) == len(ROUNDS)
    if has_finished(cluster):
        assert any(worker.ran_after_loop and worker.is_lead and worker.status == 0 for worker in workers)
        assert cluster.world.checkpoint[0].step == STEPS


def has_finished(cluster):
    """By the record, or else by every machine: one whose workers have all finished does not wait out an outage."""
    result = cluster.record and cluster.record.result
    results = [result] if result else [machine.result for machine in cluster.machines if machine.workers]
    return {result and result.outcome for result in results} == {Outcome.FINISHED}


@pytest.mark.parametrize("size", SIZES)
def test_every_schedule_ends_and_keeps_the_promises(size):
    stats = Counter()
    for cluster, _ in schedules(80 * size, [*FAULTS, "timeouts", "timeouts"], 7, early=True):
        stats += cluster.stats
    seen = {"late swap", "unanswered swap", "new coordinator", "benched", "retreat", "saved alone"}
    assert set(stats) >= {*FAULTS, *seen}


@pytest.mark.parametrize("size", SIZES)
def test_a_job_finishes_through_any_one_fault(size):
    for cluster, story in schedules(30 * size, FAULTS, 1):
        assert has_finished(cluster), (story, cluster.record.result)


@pytest.mark.parametrize("size", SIZES)
def test_an_outage_or_a_newcomer_costs_no_node(size):
    for cluster, story in schedules(15 * size, ["outage", "newcomer"], 2):
        if cluster.stats["replaced"]:
            # A newcomer that alone has the store takes the job for crashed. The job must then save all its work.
            furthest = max(worker.member.step for worker in cluster.world.workers.values())
            assert cluster.world.checkpoint[0].step == furthest, story
            continue
        assert has_finished(cluster), story
        # A node whose workers have finished exits without the store, and a stand-by then finds it gone.
        exited = {machine.name for machine in cluster.machines if "have finished" in machine.result.reason}
        assert {event.node for event in cluster.events.values() if event.kind is Kind.NODE_LOST} <= exited, story


@pytest.mark.parametrize("size", SIZES)
def test_a_drain_costs_no_work(size):
    for cluster, story in schedules(15 * size, ["drain"], 1):
        assert all(worker.attempts == worker.completions for worker in cluster.world.workers.values()), story


def test_the_simulation_catches_a_store_that_sets_without_comparing(monkeypatch):
    def swap(store, key, expected, value):
        if expected is None and store.get(key) is not None:
            return False
        store.put(key, value)
        return True

    monkeypatch.setattr(MemoryStore, "swap", swap)
    with pytest.raises(AssertionError, match=r"went back|not there|made twice|two groups"):
        for _ in schedules(80, ["delays", "timeouts"], 4):
            pass


@pytest.mark.parametrize(("blame", "outcome"), [(Blame.JOB, Outcome.FAILED), (Blame.NODE, Outcome.FINISHED)])
def test_as_the_first_group_forms_only_a_mismatch_is_blamed_on_one_node(blame, outcome):
    cluster = Cluster(0, [])
    while not cluster.record or cluster.record.directive.source is None:
        cluster.overtake(1)
    source = cluster.world.workers[cluster.record.directive.source]
    next(each for each in cluster.world.workers.values() if each.machine is not source.machine).raise_error(blame=blame)
    cluster.run()
    assert cluster.record.result.outcome is outcome
