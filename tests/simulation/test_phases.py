"""The table of a member's phases lists no move that cannot happen, and refuses those that it does not list."""

import itertools

import pytest
from simulation import test_loops, test_protocol
from simulation.one_node import Simulation, Worker
from simulation.story import Story

from reknit.core import member
from reknit.core.events import Outcome
from reknit.core.messages import Place
from reknit.core.phases import TRANSITIONS, ProtocolError, Trigger, advance


class GivesUpEvaluations(Worker):
    def _round(self, place, name, *rest):
        result = yield from super()._round(place, name, *rest)
        if name.startswith("after"):  # The function of a second evaluation raises, and the script catches that.
            yield from self._run(self.member.begin_round(Place.EVALUATION))
        return result


def test_the_simulation_makes_every_move_in_the_table(monkeypatch):
    unseen = {(trigger, phase) for trigger in Trigger for phase in TRANSITIONS[trigger]}

    def note_move(phases, trigger):
        unseen.difference_update((trigger, each) for phase in phases for each in (phase, type(phase)))
        return advance(phases, trigger)

    monkeypatch.setattr(member, "advance", note_move)
    giving_up = Simulation(0, [])
    giving_up.start_worker = lambda number: GivesUpEvaluations(giving_up.world, number)
    assert giving_up.run().outcome is Outcome.FINISHED
    one_loop = test_protocol.schedules(500, [*test_protocol.EVERYTHING, "grow", "grow"], 6, bad_copy_rate=0.2)
    several_loops = test_loops.schedules(500, ["kill", "grow"], 4)
    for _ in itertools.takewhile(lambda _: unseen, zip(one_loop, several_loops, strict=True)):
        pass
    assert not unseen


def test_a_commit_outside_a_round_raises_and_changes_nothing():
    job = Story(workers=2)
    job.run_until(lambda: job[0].ran_steps == [1])
    before = job[0].member.phases

    with pytest.raises(ProtocolError, match=r"COMMIT_ENTERED is not legal in Round\.IDLE"):
        next(job[0].member.commit())
    assert job[0].member.phases == before


def test_a_loop_can_begin_after_one_that_was_left_inside_a_commit():
    job = Story(workers=2)
    job.run_into("commit", step=2)

    list(job[0].member.begin_loop(2))
    _, report = itertools.islice(job[0].member.between_steps(), 2)
    assert not (report.report.holds_state or report.report.holds_sum)
