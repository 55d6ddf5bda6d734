"""Real processes and real signals. Each run is compared with the same script, undisturbed, under plain Python."""

import signal
import sys
from collections import Counter

import pytest
from support.devices import on_every_device_at_length
from support.jobs import fault

STEPS = 60


def assert_undisturbed(run, undisturbed):
    assert run.result == undisturbed.result
    for key in ("samples", "loss", "validation"):
        assert run.by_step(key) == undisturbed.by_step(key)


def assert_each_step_ran_once_on_each_member(run):
    by_pid = {}
    for row in run.rows():
        by_pid.setdefault(row["pid"], []).append(row["step"])
    for steps in by_pid.values():
        assert steps == list(range(steps[0], steps[-1] + 1))
    leads = Counter(row["step"] for row in run.rows() if row["lead"])
    assert max(leads.values()) == 1


def assert_every_decision_is_in_the_log_under_a_format_version(run):
    events = run.events()
    assert events[0]["start"]["format"] == 1
    decisions = [event for event in events if "seq" in event]
    assert [event["seq"] for event in decisions] == list(range(1, len(decisions) + 1))
    assert all(event["message"] for event in decisions)
    assert [row[0] for event in run.events("steps") for row in event["steps"]] == list(range(1, STEPS + 1))
    assert list(run.events("recovered")[0]["phases"]) == ["detect", "abort", "agree", "form", "transfer", "redo"]


def test_each_epoch_takes_every_sample_once(undisturbed):
    epochs, samples = undisturbed.by_step("epoch"), undisturbed.by_step("samples")
    assert list(samples) == list(range(1, STEPS + 1))
    for epoch in range(15):
        assert sorted(i for step in samples if epochs[step] == epoch for i in samples[step]) == list(range(103))
    assert samples[1] != samples[5]


@pytest.mark.parametrize(
    "workers", [1, pytest.param(2, marks=pytest.mark.soak), pytest.param(3, marks=pytest.mark.soak), 5]
)
def test_the_result_does_not_depend_on_the_world_size(run, undisturbed, workers):
    job = run("trainee", workers).succeed()
    assert set(job.by_step("world_size").values()) == {workers}
    assert_undisturbed(job, undisturbed)


@on_every_device_at_length
@pytest.mark.parametrize(("action", "cause"), [("kill", "killed"), ("freeze", "frozen"), ("raise", "raised")])
def test_a_worker_is_lost_at_every_point_of_a_step(run, undisturbed, action, cause):
    points = ["before step", "forward", "backward", "reduce", "commit", "committed", "after step"]
    faults = [fault(action, point, 3 + 6 * number, rank=number % 2) for number, point in enumerate(points)]
    faults.append(fault(action, "evaluate", 48, lead=True))
    job = run("trainee", 3, f"--heartbeat-timeout {run.device.slowness}", faults).succeed()

    assert [each for each, _ in job.failures()] == [cause] * len(faults)
    assert len(job.events("worker_started")) == 3 + len(faults), "a survivor was restarted"
    assert job.by_step("world_size")[STEPS] == 3
    assert job.stderr.count("Traceback") == (action == "raise")
    assert ("perhaps out of memory" in job.stderr) == (action == "kill")
    assert_undisturbed(job, undisturbed)
    assert_each_step_ran_once_on_each_member(job)


@on_every_device_at_length
@pytest.mark.parametrize("action", ["kill", "freeze"])
def test_a_worker_is_lost_while_a_group_forms_or_state_is_sent(run, undisturbed, action):
    faults = [
        fault(action, "before loop", worker=2),
        fault(action, "connect", worker=3),  # In the first group.
        fault("kill", "forward", 10, rank=2),
        fault(action, "connect", 10, rank=1),  # A survivor, in the group that follows that loss.
        fault("kill", "forward", 25, rank=2),
        fault(action, "transfer", [25, 26], lead=True),  # The source, whenever the replacement is ready.
        fault("kill", "forward", 40, rank=2),
        fault(action, "transfer", worker=10),  # The joiner.
    ]
    job = run("trainee", 4, f"--heartbeat-timeout {run.device.slowness}", faults).succeed()
    assert len(job.failures()) == len(faults)
    assert_undisturbed(job, undisturbed)
    assert_each_step_ran_once_on_each_member(job)


def test_all_but_one_die_together_and_in_different_ways(run, undisturbed):
    actions = {0: "kill", 1: "segfault", 2: "exit", 4: "kill"}
    faults = [fault(action, "backward", 9, worker=worker, together=True) for worker, action in actions.items()]
    job = run("trainee", 5, "", faults).succeed()
    assert sorted(worker for _, worker in job.failures()) == sorted(actions)
    assert [row["step"] for row in job.rows() if row["worker"] == 3] == list(range(1, STEPS + 1))
    assert_undisturbed(job, undisturbed)
    assert_every_decision_is_in_the_log_under_a_format_version(job)


@on_every_device_at_length
def test_a_stuck_worker_is_named_dumped_and_replaced(run, undisturbed):
    faults = [fault("hang", "forward", 5, worker=1)]
    job = run("trainee", 2, f"--step-timeout {3 * run.device.slowness}", faults).succeed()
    assert job.failures() == [("stuck", 1)]
    assert "worker 1" in job.events("worker_stuck")[0]["message"]
    assert "hang_in_user_code" in job.stderr
    assert_undisturbed(job, undisturbed)


@pytest.mark.soak
def test_a_slow_section_extends_the_step_timeout(run):
    script = """
        import reknit, torch
        job = reknit.init()
        for step in job.steps(range(4), global_batch_size=2, micro_batch_size=1, epochs=1):
            for _ in step:
                pass
            if job.is_lead and step.number == 1:
                with job.slow_section(100):
                    time.sleep(4.5)
    """
    job = run(script, 2, "--step-timeout 1.5").succeed()
    assert job.failures() == []


@pytest.mark.soak
def test_a_slot_whose_replacements_keep_failing_is_retired(run, undisturbed):
    faults = [fault("kill", "forward", 5, worker=1), fault("raise", "before loop", repeat=True, **{"from": 2})]
    job = run("trainee", 2, "--min-workers 2 --join-timeout 100", faults, heal_until=0)
    job.await_event("slot_retired")
    assert job.failures() == [("killed", 1), ("raised", 2), ("raised", 3), ("raised", 4)]
    job.signal(signal.SIGTERM)
    job.end_with(143)

    job = run("trainee", 1).succeed()
    assert job.events("resumed")[0]["step"] == 5, "the survivor finishes its step before it waits"
    assert_undisturbed(job, undisturbed)


@pytest.mark.soak
def test_the_job_goes_on_above_its_minimum_without_a_retired_slot(run):
    script = """
        import reknit
        job = reknit.init()
        if int(os.environ["REKNIT_WORKER"]) >= 2:
            sys.exit(1)
        for step in job.steps(range(4), global_batch_size=2, micro_batch_size=1, max_steps=3):
            for _ in step:
                if step.number == 2 and job.rank == 1:
                    os.kill(os.getpid(), signal.SIGKILL)
            if step.number == 2:
                wait_for("retired")
        print("finished on", job.world_size)
    """
    job = run(script, 2)
    job.await_event("slot_retired")
    (job.folder / "retired").touch()
    assert "finished on 1" in job.succeed().stdout
    assert len(job.events("worker_started")) == 5


@on_every_device_at_length
def test_below_its_minimum_a_job_finishes_its_step_and_waits_for_a_joiner(run, undisturbed):
    job = run("trainee", 2, "--min-workers 2", [fault("kill", "backward", 7, rank=0)]).succeed()
    assert set(job.by_step("world_size").values()) == {2}
    assert 7 in [event["step"] for event in job.events("checkpoint")]
    assert_undisturbed(job, undisturbed)


def test_below_its_minimum_for_too_long_a_job_saves_and_asks_to_be_requeued(run):
    faults = [fault("kill", "forward", 5, worker=1), fault("hang", "before loop", worker=2)]
    job = run("trainee", 2, "--min-workers 2 --join-timeout 4", faults).end_with(75)
    assert "1 worker present, 2 needed" in job.stderr.splitlines()[-1]
    assert [event["step"] for event in job.events("checkpoint")] == [5]


def test_max_restarts_0_fails_at_the_first_failure_and_saves(run):
    job = run("trainee", 2, "--max-restarts 0", [fault("kill", "forward", 5, worker=1)]).end_with(137)
    assert len(job.events("worker_started")) == 2
    assert "was killed by SIGKILL in step 5" in job.stderr.splitlines()[-1]
    assert [event["step"] for event in job.events("checkpoint")] == [5]
    assert not (job.folder / "result.pt").exists()


@pytest.mark.parametrize("workers", [2, pytest.param(4, marks=pytest.mark.soak)])
def test_a_bug_that_fails_one_round_three_times_ends_the_job(run, workers):
    job = run("trainee", workers, "", [fault("raise", "forward", 6, rank=0, repeat=True)]).end_with(1)
    assert [cause for cause, _ in job.failures()] == ["raised"] * 3
    assert job.stderr.count("Traceback") == job.stderr.count("\nValueError: a bad sample") == 1
    assert job.stderr.rstrip().endswith("ValueError: a bad sample")
    assert {event["step"] for event in job.events("checkpoint")} == {5}


def test_with_no_holder_and_no_checkpoint_a_job_fails_and_does_not_start_over(run):
    faults = [fault("kill", "forward", 5, worker=worker, together=True) for worker in (0, 1)]
    job = run("trainee", 2, "", faults).end_with(137)
    assert "no checkpoint" in job.stderr
    assert {row["worker"] for row in job.rows()} == {0, 1}


@on_every_device_at_length
def test_with_no_holder_a_job_resumes_from_its_checkpoint_and_says_so(run, undisturbed):
    faults = [fault("kill", "forward", 27, worker=worker, together=True) for worker in (0, 1)]
    job = run("trainee", 2, "", faults, init={"checkpoint_every": 10}).succeed()
    assert "resuming from the checkpoint of step" in job.stderr
    assert job.events("resumed")[0]["step"] in (10, 20)  # The write for step 20 may still have been under way.
    assert_undisturbed(job, undisturbed)


def test_the_code_after_the_loop_runs_although_the_lead_is_lost_there(run, undisturbed):
    job = run("trainee", 2, "--lead-rank 1", [fault("kill", "after loop", lead=True)]).succeed()
    assert job.failures() == [("killed", 1)]
    assert {row["worker"] for row in job.rows()} == {0, 1}, "the rerun trained"
    assert_undisturbed(job, undisturbed)


@on_every_device_at_length
def test_a_worker_that_is_sent_sigterm_leaves_after_its_step(run, undisturbed):
    job = run("trainee", 2, "", [fault("term", "forward", 5, lead=True)]).succeed()
    assert job.failures() == []
    assert max(row["step"] for row in job.rows() if row["worker"] == 0) == 5
    states = [[w["state"] for w in roster["workers"]] for roster in job.events("roster")]
    assert ["active", "pending"] in states
    assert [event["worker"] for event in job.events("worker_leaving")] == [0]
    assert_undisturbed(job, undisturbed)


@on_every_device_at_length
def test_a_scale_and_a_drain_cost_no_step(run, undisturbed):
    faults = [fault("await a pause", "after step", step, lead=True) for step in (5, 20)]
    job = run("trainee", 2, "--max-workers 3", faults, heal_until=0)
    for step, command in ((5, ["scale", "run", 3]), (20, ["drain", "run", 0])):
        job.await_step(step)
        run.launcher.start(sys.executable, "-m", "reknit", *command).succeed()
    sizes = job.succeed().by_step("world_size")
    assert (sizes[5], sizes[20], sizes[STEPS]) == (2, 3, 2) and job.failures() == []
    assert_undisturbed(job, undisturbed)
    assert_each_step_ran_once_on_each_member(job)
