import os
import signal

import pytest
from support.devices import on_every_device_at_length
from support.jobs import fault
from support.small_job import Script, steps_in

import reknit


def test_a_failure_before_the_first_step_does_not_bind_the_folder(run):
    faults = [fault("kill", "forward", 1, worker=1)]
    job = run("trainee", 2, "--max-restarts 0", faults).end_with(137)
    assert job.events("saving")
    assert steps_in(run.folder / "run/checkpoints") == []


@on_every_device_at_length
@pytest.mark.soak
def test_interrupted_again_and_again_at_other_world_sizes_a_job_ends_the_same(run, undisturbed):
    every_5 = {"init": {"checkpoint_every": 5}}
    job = run("trainee", 3, "", [fault("await a signal", "after step", 3, lead=True)], **every_5)
    job.await_step(3)
    job.signal(signal.SIGTERM)
    job.end_with(143)
    assert reknit.load_checkpoint(run.folder / "run")["counts"]["before"] == max(job.by_step("loss"))

    faults = [fault("kill", "save", lead=True), fault("kill", "backward", 42, rank=0)]
    run("trainee", 2, "--max-restarts 1", faults, **every_5).end_with(137)

    job = run.alone("trainee", init={"checkpoint_dir": "run/checkpoints"}).succeed()
    assert "resuming from the checkpoint of step 42" in job.stderr, "the survivor finishes its step"
    assert job.result == undisturbed.result
    assert job.by_step("samples") == undisturbed.by_step("samples")
    assert not list(run.folder.glob("run/checkpoints/*.partial"))


def test_a_second_job_is_kept_out_of_a_checkpoint_folder(run):
    holder = Script(run.folder / "taken")
    job = run.alone("trainee", init={"checkpoint_dir": "taken"}).end_with(2)
    assert f"pid {os.getpid()}" in job.stderr
    assert holder.train(1).trained == [1]
