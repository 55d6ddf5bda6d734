"""Stories of jobs that must end with the true status, wait for nothing for ever, and not give up early."""

import itertools

import pytest
from simulation.story import Story

from reknit.core.events import Cause, Kind, Outcome
from reknit.core.messages import Blame
from reknit.core.record import Exit


def after_step(job, number):
    """Until every member has done that step, and none has begun the next."""
    job.run_into("commit", step=number)
    for worker in job.world.live():
        if worker.member.holds_state:
            job.run_until(lambda worker=worker: number in worker.ran_steps, only=[worker.number])


def evicted(job):
    return [event.worker for event in job.events if event.cause is Cause.EVICTED]


def fail_every_replacement(job, *, after, seconds):
    """Returns when each failed."""
    times, until = [], job.now + seconds
    while job.now < until and not job.record.result:
        job.wait(0.1)
        for worker in job.world.live():
            if worker.number > after:
                worker.raise_error("OSError at train.py:3")
                times.append(job.now)
    return times


@pytest.mark.parametrize("has_saved", [True, False])
def test_members_that_all_exit_with_0_have_finished_if_the_lead_has_saved_their_last_step(has_saved):
    job = Story(workers=2, max_restarts=0)
    after_step(job, 1)
    job[0].exit = Exit(cause=Cause.EXITED, status=0, summary="exited", has_saved=has_saved)
    job[0].end(0), job[1].end(0)
    assert job.run_to_the_end().status == (not has_saved)
    assert job.record.saved_at_exit == [0] * has_saved


def test_but_not_if_the_last_of_them_raises():
    job = Story(workers=2)
    after_step(job, 1)
    job[1].end(0)
    job.wait(0.1)
    job[0].raise_error()
    result = job.run_to_the_end()
    assert result.status == 1 and "raised ValueError" in result.reason


@pytest.mark.parametrize("others_too", [False, True])
def test_an_error_that_kills_three_leads_and_nobody_else_is_the_scripts(others_too):
    job = Story(workers=5)
    job.run_into("step 1", step=1)
    if others_too:
        job[4].raise_error()
    for step in (2, 4, 5):
        job.run_until(lambda step=step: job[job.record.lead].inside == f"step {step}")
        job[job.record.lead].raise_error()
    result = job.run_to_the_end()
    if others_too:
        assert result.reason == "training is complete; 4 workers lost to errors on the way"
    else:
        assert "3 leads in a row" in result.reason and job.world.checkpoint[0].step == 4


@pytest.mark.parametrize(
    ("end", "status"),
    [
        (lambda job: job[0].raise_error(blame=Blame.JOB), 1),
        (lambda job: job[1].raise_error(), 1),
        (lambda job: job[1].end(139), 139),
        (lambda job: job.kill(1), 0),
    ],
)
def test_a_failure_after_the_loop_that_no_rerun_could_heal(end, status):
    job = Story(workers=2)
    job.run_until(lambda: job.log(Kind.RELEASED))
    end(job)
    assert job.run_to_the_end().status == status and len(job.world.workers) == 2


@pytest.mark.parametrize(("allowance_s", "status"), [(0, 137), (60, 0)])
def test_a_member_that_outlasts_the_lead_has_a_step_timeout_and_its_allowance(allowance_s, status):
    job = Story(workers=2, step_timeout_s=5)
    job.run_until(lambda: job[1].directive.action == "release" and not job[1].position.waiting)
    job[1].position = job[1].member.update_position(allowance_s=allowance_s).position
    job.wait(10, only=[0])
    assert job.run_to_the_end().status == status


def test_a_lead_that_raises_below_the_last_inner_loop_is_not_made_up_for():
    job = Story(workers=2)
    job.run_until(lambda: job[0].member.round == 10)
    job[0].raise_error()
    assert "No other worker has done that work" in job.run_to_the_end().reason and job[1].ran_after_loop


def test_a_stop_fails_if_the_last_member_dies_before_it_has_saved():
    job = Story(workers=1)
    job.run_into("step 2", step=2)
    job.inject_stop()
    job.wait(0.1)
    job.kill(0)
    assert job.run_to_the_end().status == 137


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("longest_step_s", "limit_s"), [(0.1, 5), (1.2, 12)])
def test_members_that_all_stall_are_replaced_after_the_timeout_or_ten_times_the_longest_step(
    workers, longest_step_s, limit_s
):
    job = Story(workers=workers, step_timeout_s=5)
    job[0].member.update_position(longest_step_s=longest_step_s)
    after_step(job, 5)
    job.wait(limit_s - 0.2)
    assert [spec.dumps for spec in job.record.workers.values()] == [limit_s // 5.1] * workers
    assert not job.log(Kind.WORKER_STUCK)
    job.wait(0.4)
    assert len(job.log(Kind.WORKER_STUCK)) == workers
    assert job.run_to_the_end().status == 0 and job.log(Kind.RESUMED)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_timeout_that_the_user_has_set_holds_as_it_is(workers):
    job = Story(workers=workers, step_timeout_s=5, ends_stalls=True)
    job[0].member.update_position(longest_step_s=2)
    after_step(job, 5)
    job.wait(5.1)
    assert len(job.log(Kind.WORKER_STUCK)) == workers
    assert job.run_to_the_end().status == 0 and job.log(Kind.RESUMED)


def test_a_replacement_has_as_long_to_start_as_the_first_workers_show_it_to_need():
    job = Story(workers=2, step_timeout_s=5, ends_stalls=True)
    job.wait(2)
    job.run_into("step 2", step=2)
    job.kill(1)
    job.run_until(lambda: 2 in job.world.workers, only=[])
    job.run_until(lambda: job.log(Kind.RELEASED) or job[0].ran_steps[-1] == 2, only=[0])
    job[0].position = job[0].member.update_position(allowance_s=1000).position
    job.wait(10)
    assert len(job.log(Kind.WORKER_STALLED)) in (1, 2) and not job.log(Kind.WORKER_STUCK)
    job.wait(2)
    assert "worker 2 " in job.log(Kind.WORKER_STUCK)[0]


def test_a_job_that_never_reaches_a_newer_checkpoint_fails():
    job = Story(workers=1)
    for place in ("step 5", "step 6", "after 6", "step 5"):
        job.run_until(lambda place=place: any(w.inside == place for w in job.world.live()))
        job.kill(job.world.live()[0].number)
    assert "resumed from step 4 3 times" in job.run_to_the_end().reason


def test_a_slot_is_tried_less_and_less_often_and_comes_back_after_an_outage():
    job = Story(workers=2, min_workers=2, join_timeout_s=600)
    job.run_into("step 2", step=2)
    job.kill(1)
    times = fail_every_replacement(job, after=1, seconds=40)
    assert [round(later - earlier) for earlier, later in itertools.pairwise(times)] == [1, 2, 10, 20]
    assert job.run_to_the_end().status == 0


def test_an_outage_that_outlasts_the_join_timeout_ends_the_job_with_its_cause():
    job = Story(workers=1)
    job.run_into("step 5", step=5)
    job.kill(0)
    fail_every_replacement(job, after=0, seconds=60)
    assert job.record.result.status == 75 and "OSError" in job.record.result.reason


def test_a_script_that_has_never_trained_gets_three_tries():
    job = Story(workers=2)
    job.wait(0.1)
    assert len(fail_every_replacement(job, after=-1, seconds=10)) == 8
    assert "OSError" in job.record.result.reason


def join_odd(job, number):
    job.run_until(lambda: number in job.world.workers and job[number].report, only=[number])
    job[number].will_err = True


def test_newcomers_that_err_are_put_out_though_they_are_more():
    job = Story(workers=1)
    job.run_into("step 1", step=1)
    job.node.slots = [0, 1, 2]
    join_odd(job, 1), join_odd(job, 2)
    assert job.run_to_the_end().status == 0
    assert evicted(job) == [1, 2] and not job.log(Kind.RESUMED)


def test_if_the_next_newcomer_errs_too_the_job_saves_and_fails():
    job = Story(workers=1)
    job.run_into("step 1", step=1)
    job.inject_grow()
    join_odd(job, 1)
    job.run_until(lambda: evicted(job))
    join_odd(job, 2)
    assert "came out different too" in job.run_to_the_end().reason
    assert job.world.checkpoint[1] == job[0].history and not any(job.world.checkpoint[2:])


def test_but_not_if_one_in_between_did_well_and_has_died_since():
    job = Story(workers=1)
    job.run_until(lambda: job[0].member.holds_state)
    job.inject_grow()
    join_odd(job, 1)
    job.run_until(lambda: 2 in job.world.workers and job[2].standing.has_vote and job[0].standing.newest_voter == 2)
    job.kill(2)
    join_odd(job, 3)
    assert job.run_to_the_end().status == 0 and evicted(job) == [1, 3]


def test_a_member_whose_gradient_has_spread_takes_the_job_back_to_its_checkpoint():
    job = Story(workers=3)
    job.run_into("step 5", step=5)
    job[1].will_err = True
    assert job.run_to_the_end().status == 0
    assert evicted(job) == [1] and job.log(Kind.RESUMED) == ["resuming from the checkpoint of step 4"]


def test_a_difference_in_each_lead_fails_the_job():
    job = Story(workers=4)
    job.run_into("step 5", step=5)
    job[0].will_err = True
    job.run_until(lambda: job.log(Kind.RESUMED))
    job[job.record.lead].will_err = True
    result = job.run_to_the_end()
    assert result.outcome is Outcome.FAILED and "have differed before" in result.reason
