"""Good state is never destroyed: not by NaN, a full or slow disk, a deleted folder, or a signal that was chosen."""

import shutil
import signal
import sys

import pytest
import torch
from support.jobs import fault
from support.launching import until

import reknit
from reknit.system.locks import lock_folder

SCRIPT = """
    import errno, reknit, torch
    from faults import Faults
    from reknit.training import failpoints
    def fill_the_disk(point, _):
        if point == "save" and Path("full").exists():
            raise OSError(errno.ENOSPC, "No space left on device")
    failpoints.handlers.append(fill_the_disk)
    job = reknit.init({init})
    model = torch.nn.Linear({width}, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    job.track(model=model, optimizer=optimizer)
    {top}
    for step in Faults(job).steps(job.steps(torch.ones(8, 1), global_batch_size=4, micro_batch_size=1, {limit})):
        for x in step:
            step.backward(model(x.expand(1, {width})).mean() * {factor})
            step.record(is_done=Path("done").exists())
        optimizer.step()
        mark("training", step.number)
        if step.metrics["is_done"]:
            break
"""


def script(init="", width=2, top="", limit="", factor="1"):
    return SCRIPT.format(init=init, width=width, top=top, limit=limit, factor=factor)


def test_nan_from_one_worker_is_named_and_displaces_no_checkpoint(run):
    factor = "(float('nan') if (step.number, job.rank) == (5, 1) else 1)"
    job = run(script("checkpoint_every=1, keep_checkpoints=1", factor=factor, limit="max_steps=9"), 2).end_with(1)
    assert "In step 5, the loss of micro-batch 2 on worker 1 was nan" in job.stderr.splitlines()[-1]
    assert [path.name[:14] for path in job.folder.glob("run/checkpoints/*.pt")] == ["step-000000004"]
    assert torch.isfinite(reknit.load_checkpoint(job.folder / "run")["model"]["weight"]).all()


def test_a_deleted_checkpoint_is_replaced_a_stop_is_refused_and_the_last_save_is_tried_again(run):
    job = run(script(), 2, "--min-workers 2", [fault("kill", "commit", 2, rank=1)], heal_until=0)
    job.await_event("worker_joined")
    shutil.rmtree(job.folder / "run")
    until(lambda: job.stderr.count("saved step") == 2)
    assert "has been deleted, so another is written now" in job.stderr

    (full := job.folder / "full").touch()
    until((job.folder / "run/events.jsonl").exists)
    stop = run.launcher.start(sys.executable, "-m", "reknit", "stop", "run")
    assert stop.wait() == 2 and "the job trains on" in stop.stderr
    assert "No space left" in stop.stderr
    refused_at = job.events("saving")[-1]["step"]
    until(lambda: int(job.marks("training")[0]) > refused_at)

    (job.folder / "done").touch()
    until(lambda: job.stderr.count("Earlier checkpoints are kept") == 2)
    full.unlink()
    assert job.succeed().events("checkpoint")[-1]["step"] == job.events("released")[0]["step"]
    assert job.failures() == [("killed", 1)]


@pytest.mark.soak
def test_a_slow_disk_and_a_slow_link_get_nobody_killed(run):
    top = """from reknit.training.checkpoints import metered_file
    metered_file._SYNC_BYTES, os.fsync = 1 << 20, lambda _: time.sleep(0.4)
    failpoints.handlers.append(lambda point, _: point == "transfer" and step and time.sleep(0.7))
    step = None"""
    faults = [fault("kill", "commit", 2, rank=2)]
    job = run(script(width=2_000_000, top=top, limit="max_steps=6"), 3, "--step-timeout 2", faults).succeed()
    assert job.failures() == [("killed", 2)] and len(job.events("regrouping")) == 1
    assert job.events("checkpoint")[-1]["seconds"] > 2
    assert max(event["phases"]["transfer"] for event in job.events("recovered")) > 4


def test_a_signal_that_was_chosen_saves_and_stops(run):
    job = run(script(), 2, "--signals-to-handle SIGTERM,SIGUSR2")
    job.marks("training")
    job.signal(signal.SIGUSR2)
    assert len(job.end_with(128 + signal.SIGUSR2).events("checkpoint")) == 1


def test_a_checkpoint_folder_in_use_gives_status_2_under_the_launcher_too(run):
    lock = lock_folder(run.folder / "taken", "another")
    assert "is in use by job another" in run(script("checkpoint_dir='taken'"), 1).end_with(2).stderr
    lock.close()
