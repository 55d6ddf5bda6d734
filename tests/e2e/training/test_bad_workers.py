"""A worker whose state, arithmetic or code differs is put out, and the weights are those of an undisturbed run."""

import os
import signal
import sys

import pytest
from support.devices import on_every_device_at_length
from support.jobs import fault
from support.launching import until


def test_an_odd_joiner_is_put_out_at_once_and_an_odd_member_takes_the_job_back(run, undisturbed):
    faults = [
        fault("kill", "forward", 5, worker=1),
        fault("diverge", "after step", worker=3),
        fault("diverge", "before step", 27, worker=2),  # Its gradient of this very step is wrong.
    ]
    job = run("trainee", 3, "", faults, init={"checkpoint_every": 10}).succeed()
    assert job.failures() == [("killed", 1), ("evicted", 3), ("evicted", 2)]
    assert job.result == undisturbed.result


@on_every_device_at_length
def test_a_device_that_flips_a_bit_is_evicted_before_it_does_harm(run, undisturbed):
    faults = [fault("flip", "backward", 6, lead=True)]  # After the one of its micro-batches that another checks.
    job = run("trainee", 3, "", faults, init={"verify_every": 1}, heal_until=0).succeed()
    assert job.failures() == [("evicted", 0)] and job.events("slot_retired") and not job.events("resumed")
    assert "in step 6, worker 0 computed another gradient" in job.stderr
    assert job.result == undisturbed.result
    assert job.by_step("loss") == undisturbed.by_step("loss")


@pytest.mark.soak
def test_after_unverified_steps_the_job_goes_back_to_a_checkpoint_that_was_kept_for_that(run, undisturbed):
    faults = [fault("flip", "before step", 3, worker=1), fault("flip", "before step", 22, rank=2)]
    init = {"verify_every": 10, "checkpoint_every": 3, "keep_checkpoints": 1}
    flags = "--allow untracked"  # The fault is a hook, which lasts beyond its step.
    job = run("trainee", 4, flags, faults, init=init, heal_until=0, steps={"num_workers": 1}).succeed()
    assert [cause for cause, _ in job.failures()] == ["evicted"] * 2
    assert [event["step"] for event in job.events("resumed")] == [0, 18]
    assert len(list(job.folder.glob("run/checkpoints/*.unverified"))) == 2
    assert job.result == undisturbed.result


def test_two_members_that_disagree_are_both_named(run):
    job = run("trainee", 2, "", [fault("flip", "before step", 5, worker=1)], init={"verify_every": 1}).end_with(1)
    assert "worker 0 and worker 1 computed different gradients" in job.stderr.splitlines()[-1]
    assert job.failures() == [] and job.events("checkpoint")[-1]["step"] == 4


def test_a_script_that_is_not_deterministic_gets_a_warning(run):
    script = """
        import random, reknit, torch
        own = random.SystemRandom()
        class Noisy(list):
            __getitem__ = lambda self, index: torch.tensor([own.random() if index >= 6 else 1.0])
        job, model = reknit.init(exact=True, verify_every=1), torch.nn.Linear(1, 1)
        job.track(model=model)
        for step in job.steps(Noisy(range(12)), global_batch_size=6, micro_batch_size=1, epochs=1, shuffle=False):
            for x in step:
                step.backward(model(x).mean() * own.random())
    """
    job = run(script, 3, "--allow untracked").succeed()
    first, second = (event["message"] for event in job.events("warning"))
    assert "three different gradients" in first and "different inputs" in second and job.failures() == []


@pytest.mark.soak
def test_chaos_rehearses_it_and_the_report_shows_it(run, undisturbed):
    flags = "--chaos corrupt --chaos-every 0.2"
    job = run(
        "trainee", 3, flags, [fault("await chaos", "after step", 5, lead=True)], init={"verify_every": 1}
    ).succeed()
    assert {cause for cause, _ in job.failures()} == {"evicted"}
    assert job.result == undisturbed.result and "is sound, and comes back" in job.stderr
    run.launcher.start(sys.executable, "-m", "reknit", "report", "run").succeed()
    assert "evicted for computing a wrong gradient" in next(job.folder.glob("**/*.html")).read_text()


def test_a_replacement_is_kept_out_while_one_of_the_projects_modules_is_edited(run):
    script = """
        import losses, reknit
        job, seen = reknit.init(), {"short": False}
        job.track(seen=seen)
        for step in job.steps(range(4), global_batch_size=2, micro_batch_size=1):
            list(step)
            mark(f"ready{job.rank}", os.getpid())
            if step.world_size == 2 and seen["short"]:
                break
            seen["short"] |= step.world_size == 1
            time.sleep(0.01)
    """
    (module := run.folder / "losses.py").write_text("WEIGHT = 1")
    job = run(script, 2)
    victim = job.ready(2)[1]
    module.write_text("WEIGHT = 22")
    (run.folder / "script.py").write_text("raise SystemExit(5)")
    os.kill(victim, signal.SIGKILL)
    until(lambda: f"{module} has changed since the job was launched" in job.stderr)
    assert not job.events("worker_joined")
    module.write_text("WEIGHT = 1")
    assert job.succeed().events("worker_joined")
    assert "lost to errors" in job.stderr.splitlines()[-1]
