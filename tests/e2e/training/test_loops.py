"""Further passes, gathers, shared calls and further loops, in real jobs with real faults."""

import re

import pytest
from support.devices import on_every_device_at_length
from support.jobs import fault
from support.launching import until

import reknit
from reknit.cli import control

UPLOADS = {f"uploaded-{name}" for name in (*range(1, 13), "between")}


def best_of(folder):
    return reknit.load_checkpoint(folder, "best")


@pytest.fixture
def expected(undisturbed_run):
    return undisturbed_run("staged")


@on_every_device_at_length
def test_a_kill_in_any_kind_of_round_changes_nothing(run, expected):
    faults = [
        # With a kill in each step, each must also end with a join, or no member would be left.
        fault("await a replacement", "upload", [4, 5, 6, 7, 8], repeat=True),
        fault("kill", "upload", 2, lead=True),
        fault("kill", "save", 3, lead=True),
        fault("kill", "gather", 4, rank=1),
        fault("kill", "first pass", 5, lead=True),
        fault("kill", "predict", 6, rank=1),  # A step waits for only one joiner, so there may be no third yet.
        fault("kill", "further pass", 8, rank=0),
        fault("kill", "between", lead=True),
        fault("kill", "closure", 102, lead=True),
        fault("kill", "committed", 104, rank=1),
    ]
    job = run("staged", 3, "", faults).succeed()
    assert job.result == expected.result and job.by_step("loss") == expected.by_step("loss")
    assert {path.name for path in job.folder.glob("uploaded-*")} == UPLOADS
    best = best_of(job.folder / "run")["state"]
    assert best["best"] == job.result["state"]["best"]
    assert next(event["step"] for event in job.events("checkpoint") if "best" in event["path"]) == 3
    assert max(row["world_size"] for row in job.rows() if row["step"] > 5) == 3
    logged = [(event.get("loop", 1), row[0]) for event in job.events("steps") for row in event["steps"]]
    assert logged == [(1, step) for step in range(1, 13)] + [(2, step) for step in range(1, 9)]
    assert not job.warnings


def test_state_from_the_start_of_a_steps_first_round_serves_a_resume(run, expected, capsys):
    """The last member saves there once the script has failed. Below its minimum, the job finishes the step."""
    faults = [fault("raise", "gather", 3, rank=1), fault("kill", "above closure", 102, rank=1)]
    faults += [fault("await a pause", "further pass", 7, lead=True), fault("kill", "further pass", 3, rank=0)]
    job = run("staged", 2, "--min-workers 2", faults, heal_until=0)
    until(lambda: (job.folder / "fired2").exists() or job.process.poll() is not None)
    assert control.save([str(job.folder / "run")]) == 0
    assert re.fullmatch("step [78] is saved\n", capsys.readouterr().out)
    assert job.succeed().result == expected.result
    assert [(event.get("loop", 1), event["step"]) for event in job.events("resumed")] == [(1, 2)]


def test_all_members_get_the_changes_of_on_resume_after_a_restore_in_mid_step(run):
    faults = [fault("raise", "gather", 3, rank=1), fault("kill", "further pass", 3, rank=0)]
    job = run("staged", 2, "--min-workers 2", faults, heal_until=0, rate=0.02).succeed()
    assert [event["step"] for event in job.events("resumed")] == [2]
    assert job.result["state"]["rate"] == 0.02 and not job.warnings


@pytest.mark.soak
def test_a_job_resumes_in_its_second_loop(run, expected):
    faults = [fault("kill", "closure", 105, rank=rank, together=True) for rank in (0, 1)]
    run("staged", 2, "--max-restarts 0", faults, init={"checkpoint_every": 2}).end_with(137)
    job = run("staged", 3).succeed()
    assert job.result == expected.result and job.by_step("loss") == expected.by_step("loss")
    assert job.events("resumed")[-1]["loop"] == 2


MISMATCH = """
import torch, reknit
from faults import OPTIONS
job = reknit.init()
for step in job.steps(torch.ones(8, 1), global_batch_size=2, micro_batch_size=1):
    list(step)
    if step.number == 2:
        eval(OPTIONS["calls"][job.rank])
"""


@pytest.mark.parametrize(
    ("calls", "named"),
    [
        (["job.checkpoint('best')", "list(step)"], ["called job.checkpoint('best')", "began a further pass"]),
        pytest.param(
            ["job.run_on_lead(list)", "0"], ["called job.run_on_lead", "a training step"], marks=pytest.mark.soak
        ),
        pytest.param(
            ["job.end_loop()", "step.gather(abs)"], ["left the loop", "called step.gather"], marks=pytest.mark.soak
        ),
        pytest.param(
            ["job.predict([1], abs, micro_batch_size=1)", "job.evaluate([1], lambda _: {}, micro_batch_size=1)"],
            ["called job.predict", "called job.evaluate"],
            marks=pytest.mark.soak,
        ),
    ],
)
def test_members_that_make_different_calls_are_told_both(run, calls, named):
    job = run(MISMATCH, 2, calls=calls).end_with(1)
    assert all(words in job.stderr for words in ["UsageError", *named]), job.stderr
