"""A checkpoint that is due gets published, whoever dies and however the script leaves its loop."""

import os
import signal

import pytest
import torch
from support.jobs import fault
from support.saved import checked

import reknit


def saved(run):
    return checked(run.folder / "run/checkpoints")


@pytest.mark.parametrize("shard", [None, pytest.param("optimizer", marks=pytest.mark.soak)])
def test_the_next_lead_makes_up_for_a_save_that_died_with_the_last(run, shard):
    options = {"every": 7, "init": {"keep_checkpoints": 9}, "step_s": 0.1, "shard": shard}
    run("saving", 3, "", [fault("kill", "save", [7, 8], lead=True)], **options).succeed()
    assert saved(run)[None][0] in [(1, 8), (1, 9), (1, 10), (1, 11)]


def test_the_intervals_clock_outlives_every_worker(run):
    script = """
        import reknit
        from datetime import timedelta
        job = reknit.init(checkpoint_every=timedelta(seconds=3))
        began = time.monotonic()
        for step in job.steps(range(9), global_batch_size=2, micro_batch_size=1):
            list(step)
            time.sleep(0.02)
            if job.is_lead and step.world_size == 2 and time.monotonic() - began > 1:
                os.kill(os.getpid(), signal.SIGKILL)
    """
    job = run(script, 2)
    job.await_event("checkpoint", 2)
    job.signal(signal.SIGTERM)
    job.wait()
    assert len(job.failures()) > 2


@pytest.mark.parametrize(
    ("shard", "victims", "goes_back"),
    [
        (None, [0], False),
        pytest.param(None, [0, 1], True, marks=pytest.mark.soak),
        ("model", [1], True),
    ],
)
def test_a_named_checkpoint_that_failed_outlives_those_that_kept_it(run, shard, victims, goes_back):
    kills = [fault("kill", "after step", 9 + at, worker=worker) for at, worker in enumerate(victims)]
    job = run("saving", 3, "", kills, shard=shard, outage=[8, 9, 10], every=3, step_s=0.05).succeed()
    assert saved(run)["best"] == [(1, 8)] and saved(run)[None][-1] == (1, 12)
    assert ("goes back to its newest checkpoint to save it again" in job.stderr) == goes_back


@pytest.mark.parametrize(
    ("ending", "shard"),
    [
        ("hidden break", None),
        ("exit 0", "optimizer"),
        *(pytest.param(*each, marks=pytest.mark.soak) for each in [("unseen break", None), ("exit 0", None)]),
        pytest.param("unseen break", "model", marks=pytest.mark.soak),
    ],
)
def test_the_last_step_is_saved_however_the_script_leaves_its_loop(run, ending, shard):
    job = run("saving", 2, ending=ending, shard=shard, every=5).succeed()
    assert saved(run)[None][-1] == (1, 12) == (1, job.events("checkpoint")[-1]["step"])
    assert not list(run.folder.glob("run/checkpoints/.last-step*"))


def test_a_step_that_the_script_left_with_an_error_is_never_saved(run):
    run("saving", 2, "--max-restarts 0", ending="exit 3", every=5).end_with(3)
    assert saved(run)[None] == [(1, 5), (1, 10)]
    assert not list(run.folder.glob("run/checkpoints/.last-step*"))


LEAVES = """
    import reknit
    job = reknit.init(checkpoint_dir="saved")
    job.track(state=(state := {{"step": 0}}))
    numbered = enumerate(job.steps(range(9), global_batch_size=2, micro_batch_size=1))
    kept = enumerate(iter(job.steps(range(9), global_batch_size=2, micro_batch_size=1)))
    for _, step in {steps}:
        list(step)
        state["step"] = step.number
        if step.number == 3:
            {leave}
"""


@pytest.mark.parametrize(
    ("steps", "leave", "status"),
    [
        ("numbered", "break", 0),
        ("enumerate(job.steps(range(9), global_batch_size=2, micro_batch_size=1))", "sys.exit(0)", 0),
        ("numbered", "exit()", 0),
        pytest.param("numbered", "1 / 0", 1, marks=pytest.mark.soak),
    ],
)
def test_plain_python_saves_its_last_step_too(run, steps, leave, status):
    run.alone(LEAVES.format(steps=steps, leave=leave)).end_with(status)
    assert [path.name[:14] for path in run.folder.glob("saved/*.pt")] == ["step-000000003"] * (not status)
    saved = [torch.load(path, weights_only=True) for path in run.folder.glob("saved/*.pt")]
    assert all(bool(each["progress"]["broke_out"]) == (leave == "break") for each in saved)


NO_THREADS_AT_EXIT = """
    import threading
    def start(thread, start=threading.Thread.start):
        if not threading.main_thread().is_alive():
            raise RuntimeError("can't create new thread at interpreter shutdown")
        start(thread)
    threading.Thread.start = start
"""


@pytest.mark.parametrize(
    ("python", "steps", "leave", "status"),
    [
        (NO_THREADS_AT_EXIT, "numbered", "break", 0),
        pytest.param("", "numbered", "break", 0, marks=pytest.mark.soak),
        pytest.param("", "numbered", "sys.exit(0)", 0, marks=pytest.mark.soak),
        ("", "numbered", "1 / 0", 1),
        ("", "kept", "break", 0),
    ],
    ids=["as in Python 3.12.0", "break", "exit", "error", "an iterator's own loop"],
)
def test_a_loop_that_is_open_when_python_shuts_down_ends_quietly(run, python, steps, leave, status):
    script = python + LEAVES.format(steps=steps, leave=leave)
    job = run(script, 2, "--start-method spawn --max-restarts 0").end_with(status)
    assert [path.name[:14] for path in run.folder.glob("saved/*.pt")] == ["step-000000003"] * (not status)
    assert "Exception ignored" not in job.stderr


def test_a_job_that_gets_no_chance_to_save_does_not_exit_with_0(run):
    job = run(LEAVES.format(steps="numbered", leave="os._exit(0)"), 2, "--max-restarts 0")
    assert job.wait() == 1 and "its last step is not saved" in job.stderr


def test_a_save_that_would_outlast_a_stop_is_named_once(run):
    script = """
        import reknit
        from reknit.training import failpoints
        failpoints.handlers.append(lambda point, _: point == "save" and time.sleep(0.6))
        job = reknit.init(checkpoint_every=1)
        for step in job.steps(range(9), global_batch_size=2, micro_batch_size=1, max_steps=2):
            list(step)
    """
    (warning,) = run(script, 1, "--shutdown-timeout 0.5").succeed().warnings
    assert "killed after 0.5 s" in warning and "Raise --shutdown-timeout" in warning


def test_the_folder_stays_the_jobs_after_the_loop_and_while_no_worker_lives(run):
    script = """
        import reknit
        if os.path.exists("trained"):
            idle()
        job = reknit.init(checkpoint_dir="saved")
        for step in job.steps(range(9), global_batch_size=2, micro_batch_size=1, epochs=1):
            list(step)
        mark("trained", os.getpid())
        time.sleep(999)
    """
    job = run(script, 1)
    (pid,) = job.marks("trained")
    with pytest.raises(reknit.UsageError, match="in use by job"):
        reknit.init(checkpoint_dir=run.folder / "saved")
    os.kill(int(pid), signal.SIGKILL)
    job.ready(1)
    with pytest.raises(reknit.UsageError, match="in use by job"):
        reknit.init(checkpoint_dir=run.folder / "saved")
