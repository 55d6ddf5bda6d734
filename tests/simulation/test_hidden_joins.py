"""The protocol's promises when joiners get the weights during a step. `one_node` checks who holds what as it runs."""

import re
from collections import Counter

from simulation.test_protocol import CAUSES, EVERYTHING, PLANNED, check_promises, schedules

from reknit.core.effects import CheckCopies, CopyWeights
from reknit.core.events import Kind, Outcome


def replaced(simulation):
    return [event.worker for event in simulation.events if "in which it joined" in event.message]


def test_every_schedule_ends_and_keeps_the_promises():
    moves, interrupted = Counter(), 0
    for simulation, result in schedules(1500, [*EVERYTHING, "grow", "grow", "save"], 6, bad_copy_rate=0.2):
        check_promises(simulation, result)
        moves += simulation.world.stats
        interrupted += len(replaced(simulation))
        if result.outcome is Outcome.FAILED:
            assert re.search(CAUSES, result.reason), result.reason
    assert moves[CopyWeights] > 500 and moves[CheckCopies] > 100 and interrupted > 30


def test_without_a_fault_they_cost_no_work_and_no_worker():
    hidden = 0
    for simulation, result in schedules(400, [*PLANNED, "grow"], 4, bad_copy_rate=0):
        check_promises(simulation, result)
        assert result.outcome is Outcome.FINISHED and not replaced(simulation), result
        assert all(worker.attempts == worker.completions for worker in simulation.world.workers.values())
        hidden += bool(simulation.world.stats[CopyWeights])
    assert hidden > 100


def test_a_bad_copy_is_nobodys_fault_and_ends_the_hiding():
    seen = 0
    for simulation, result in schedules(300, ["grow"], 3, bad_copy_rate=1):
        check_promises(simulation, result)
        kinds = Counter(event.kind for event in simulation.events)
        assert result.outcome is Outcome.FINISHED and not kinds[Kind.WORKER_LOST] and not kinds[Kind.RESUMED]
        assert kinds[Kind.WARNING] == bool(simulation.world.stats[CopyWeights])
        seen += kinds[Kind.WARNING]
    assert seen > 100


def test_a_job_that_keeps_one_holder_finishes():
    for simulation, result in schedules(400, ["kill_but_spare_a_holder", "break", "grow"], 2, bad_copy_rate=0):
        check_promises(simulation, result)
        assert result.outcome is Outcome.FINISHED, result
