"""Each way in which the protocol meets a failure, as a short script. `core/member.py` has the rules."""

from simulation.one_node import ROUNDS
from simulation.story import Story

from reknit.core.effects import GroupBroken
from reknit.core.events import Cause, Kind, Outcome
from reknit.core.messages import Place
from reknit.core.record import EXIT_REQUEUE, JobResult


def redone(worker):
    return worker.attempts - worker.completions


def test_a_worker_dies_during_a_step_and_the_others_redo_it():
    job = Story(workers=3)
    job.run_until(lambda: job[0].inside == "step 2")
    job.kill(2)

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert job[0].ran_steps == job[1].ran_steps == [1, 2, 3, 4, 5, 6]
    assert redone(job[0]) == 1
    assert job[3].history == job[0].history  # The replacement.


def test_a_step_stands_if_one_survivor_has_left_its_commit():
    job = Story(workers=3)
    job.run_into("commit", step=2)
    job.run_until(lambda: 2 in job[0].ran_steps, only=[0])
    job.kill(2)  # Worker 1 is still in the commit, which now fails.

    job.run_until(lambda: 2 in job[1].ran_steps)
    assert "round 2 stands: the members behind it finish it" in job.log()
    assert redone(job[1]) == 0 and job[1].history == job[0].history
    assert job.run_to_the_end().outcome is Outcome.FINISHED


def test_a_step_is_redone_if_only_the_dead_worker_had_left_its_commit():
    job = Story(workers=3)
    job.run_into("commit", step=2)
    job.run_until(lambda: 2 in job[2].ran_steps, only=[2])
    job.kill(2)

    job.run_until(lambda: 2 in job[0].ran_steps and 2 in job[1].ran_steps)
    assert redone(job[0]) == redone(job[1]) == 1
    assert job[0].history == job[1].history != job[2].history


def test_a_member_between_two_steps_catches_up_with_those_inside_the_next():
    job = Story(workers=3)
    job.run_into("commit", step=1)
    job.run_until(lambda: job[1].ran_steps == [1], only=[1])
    job.run_until(lambda: job[0].inside == "step 2", only=[0])
    job.kill(2)
    job.run_until(lambda: job[0].report.at is Place.STEP, only=[0])

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert "the members between two steps catch up with the others" in job.log()


def test_the_lead_dies_and_another_member_takes_over():
    job = Story(workers=3)
    job.run_into("step 4", step=4)
    job.kill(0)

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert job[1].is_lead and job[1].ran_after_loop and not job[2].is_lead


def test_the_source_dies_while_it_sends_the_state():
    job = Story(workers=2)
    job.run_into("step 1", step=1)
    job.inject_grow()
    job.run_until(lambda: job[0].inside == "transfer")
    job.kill(0)

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert job[2].history == job[1].history and not job.log(Kind.RESUMED)


def test_below_the_minimum_the_job_finishes_its_step_and_saves_before_a_joiner_arrives():
    job = Story(workers=2, min_workers=2)
    job.run_until(lambda: job[0].inside == "step 3")  # The evaluation above that inner loop is done.
    job.kill(1)
    job.run_until(lambda: job.world.checkpoint, only=[0])
    assert job.world.checkpoint[0][1:3] == (3, False)

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert [name for name, _ in job[2].history] == ROUNDS and job.sizes() == [2, 1, 2]


def test_the_last_member_saves_inside_a_step_in_which_the_script_has_failed():
    job = Story(workers=2)
    job.run_into("step 3", step=3)
    job[1].raise_error()
    job.run_until(lambda: job.world.checkpoint, only=[0])
    assert job.world.checkpoint[0].mid_step
    job.kill(0)

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert [name for name, _ in job[2].history] == ROUNDS and job.world.stats["caught up"]


def test_nobody_joins_during_an_evaluation():
    job = Story(workers=3)
    job.run_until(lambda: job[0].inside == "after 2")
    job.kill(2)
    job.run_until(lambda: 3 in job.world.workers and job[3].report, only=[3])  # The replacement is ready at once.

    job.run_until(lambda: job[3].member.holds_state)
    assert job.sizes() == [3, 2, 3] and job[3].history[-1][0] == "after 2"


def test_every_worker_dies_and_the_job_resumes_from_its_checkpoint():
    job = Story(workers=2)
    job.run_into("step 6", step=6)
    job.kill(0, 1)

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert job.log(Kind.RESUMED) == ["resuming from the checkpoint of step 4"]
    assert job[2].ran_steps == [5, 6]


def test_with_no_checkpoint_the_job_fails_and_does_not_start_over():
    job = Story(workers=2)
    job.run_into("step 2", step=2)
    job.kill(0, 1)

    result = job.run_to_the_end()
    assert result.outcome is Outcome.FAILED and "no checkpoint to resume from" in result.reason


def test_the_last_member_hands_the_state_over_before_it_leaves():
    job = Story(workers=1)
    job.run_into("step 1", step=1)
    job.node.slots = [1]  # Its slot is drained, and another is opened.
    job.run_until(lambda: 1 in job.world.workers and job[1].report, only=[1])

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert (job[0].ran_steps, job[1].ran_steps) == ([1, 2], [2, 3, 4, 5, 6]) and not job.log(Kind.RESUMED)


def test_a_stop_finishes_the_step_and_saves_it():
    job = Story(workers=2)
    job.run_into("step 5", step=5)
    job.node.stop = JobResult(Outcome.STOPPED, 0, "stopped")

    assert job.run_to_the_end().outcome is Outcome.STOPPED
    assert job.world.checkpoint[0].step == 5 and redone(job[0]) == 0
    assert job.log(Kind.ENDING) == ["ending the job (stopped)"]


def test_a_worker_that_hangs_is_replaced_at_the_step_timeout():
    job = Story(workers=2, step_timeout_s=5)
    job.run_until(lambda: job[1].ran_steps == [1])
    began = job.now
    job.run_until(lambda: job.log(Kind.WORKER_STUCK), only=[0])

    assert 5 < job.now - began < 5.1 and job.log(Kind.WORKER_STUCK)[0].startswith("worker 1 ")


def test_a_worker_that_keeps_breaking_its_group_is_evicted():
    job = Story(workers=3)
    job.run_into("step 2", step=2)
    job[1].is_sick = True

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert [(event.worker, event.cause) for event in job.events if event.cause] == [(1, Cause.EVICTED)]


def test_so_is_one_whose_own_error_sounds_like_a_peers():
    def fail_to_connect(*_):
        raise GroupBroken("Call to ibv_modify_qp failed with error Connection timed out")

    job = Story(workers=3)
    job.run_into("step 2", step=2)
    job[0]._collective, job[0].close_group = fail_to_connect, lambda: None  # The others notice nothing.

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert [(event.worker, event.cause) for event in job.events if event.cause] == [(0, Cause.EVICTED)]


def test_a_group_that_breaks_for_everyone_ends_the_job_with_its_state_saved():
    job = Story(workers=2)
    job.run_until(lambda: job[0].ran_steps == job[1].ran_steps == [1])
    job[0].is_sick = job[1].is_sick = True

    assert job.run_to_the_end().status == EXIT_REQUEUE
    assert job.world.checkpoint[0].step == 1


def test_members_that_begin_different_rounds_get_an_error():
    job = Story(workers=2)
    begin_round = job[1].member.begin_round
    job.run_until(lambda: job[1].ran_steps == [1])
    job[1].member.begin_round = lambda place, label: begin_round(place, "called gather")
    job.run_until(lambda: job[1].position.waiting and job[1].attempts == 2, only=[1])
    job.world.broken_generations.add(job[1].connection)  # As `Group.exchange` would break it.

    assert "worker 1 called gather" in job.run_to_the_end().reason


def test_an_evaluation_that_the_script_gave_up_is_not_held_against_it():
    job = Story(workers=3)
    job.run_into("commit", step=1)
    job.run_until(lambda: job[1].ran_steps == [1], only=[1])
    list(job[1].member.begin_round(Place.EVALUATION))  # Its function raised, and the script caught that.
    job.run_until(lambda: job[0].inside == "step 2", only=[0])
    job.kill(2)
    job.run_until(lambda: job[0].report.at is Place.STEP, only=[0])

    assert job.run_to_the_end().outcome is Outcome.FINISHED


def test_the_lead_dies_after_the_loop_and_one_worker_runs_that_code_again():
    job = Story(workers=2)
    job.run_until(lambda: job.log(Kind.RELEASED))
    job.kill(0)

    assert job.run_to_the_end().outcome is Outcome.FINISHED
    assert job.log(Kind.RESUMED) == ["resuming from the checkpoint of step 6"]
    assert job[2].is_lead and job[2].ran_after_loop and job[2].ran_steps == []
