"""Joiners that get the weights while the others compute, and what does not have to travel at all."""

import pytest
from support.devices import on_every_device_at_length
from support.jobs import PROOF, fault

from reknit.observe.status import read_status

KILL = fault("kill", "forward", 5, rank=1)
AT_LENGTH = pytest.mark.soak


def shares_of(job, worker):
    return [row["share"] for row in job.rows() if row["worker"] == worker]


@on_every_device_at_length
def test_a_joiner_sits_out_one_step_and_then_computes(run, undisturbed_run):
    job = run("paced", 3, "", [KILL], as_if_large=True).succeed()
    assert job.result == undisturbed_run("paced").result
    assert shares_of(job, 3)[:3] == [0, 2 + PROOF, 2] and not job.warnings
    assert [event["worker"] for event in job.events("worker_joined")] == [3]
    assert job.failures() == [("killed", 1)]


def test_only_a_large_state_is_hidden_and_a_frozen_base_stays_behind(run):
    job = run("paced", 2, "", [KILL], width=1024, steps=10).succeed()
    assert shares_of(job, 2)[:2] == [0, 3 + PROOF]

    for old in job.folder.glob("rows-*"):
        old.unlink()
    job = run("paced", 2, "--run-dir frozen", [KILL], width=1024, steps=10, habit="frozen base").succeed()
    assert shares_of(job, 2)[0] == 3 + PROOF and job.failures()[-1] == ("killed", 1)
    (copied,) = {row["copied"] for row in job.rows() if row["worker"] == 2}
    assert 4 << 20 < copied < 4.1 * (1 << 20), "of the two frozen layers, only the one that differs must travel"


@pytest.mark.parametrize(
    "habit",
    [
        "evaluates above",
        *(pytest.param(each, marks=AT_LENGTH) for each in ("two passes", "writes above", "stream", "checkpoints")),
    ],
)
def test_a_joiner_computes_nothing_in_any_round_of_its_step(run, undisturbed_run, habit):
    job = run("paced", 3, "", [KILL], as_if_large=True, habit=habit).succeed()
    assert job.result == undisturbed_run("paced", habit=habit).result
    assert shares_of(job, 3)[0] == 0 and not job.warnings


@pytest.mark.soak
@pytest.mark.parametrize("habit", ["branches above", "needs a share"])
def test_a_joiner_that_goes_astray_without_weights_or_a_share_is_followed_by_an_open_join(run, undisturbed_run, habit):
    job = run("paced", 2, "", [KILL], as_if_large=True, habit=habit).succeed()
    assert job.result == undisturbed_run("paced", habit=habit).result
    assert not shares_of(job, 2) and shares_of(job, 3)[0] == 3 + PROOF
    assert ("worker 2 failed in its first step" in job.stderr) == (habit == "needs a share")


@pytest.mark.soak
def test_a_job_that_verifies_hides_no_join(run, undisturbed_run):
    job = run("paced", 2, "", [KILL], as_if_large=True, verify_every=1).succeed()
    assert job.result == undisturbed_run("paced").result and shares_of(job, 2)[0]


@pytest.mark.soak
def test_a_batch_that_grows_with_the_world_counts_the_joiner_from_the_step_after(run):
    job = run("paced", 3, "", [KILL], as_if_large=True, habit="per worker").succeed()
    assert shares_of(job, 3)[:2] == [0, 1 + PROOF]
    proved = [row["step"] for row in job.rows() if row["worker"] == 3][1]
    extra = {2: 2 * PROOF, proved: PROOF}  # Exact mode proves itself in step 2.
    assert max(row["share"] - extra.get(row["step"], 0) for row in job.rows() if row["step"] != 5) == 1
    assert all(row["samples"] == 2 * row["world_size"] for row in job.rows())


@pytest.mark.soak
def test_a_copy_that_differs_is_made_again_and_later_joins_are_not_hidden(run, undisturbed_run):
    faults = [KILL, fault("kill", "forward", 11, rank=1)]
    job = run("paced", 3, "", faults, as_if_large=True, habit="reads above").succeed()
    assert job.result == undisturbed_run("paced", habit="reads above").result
    (warning,) = job.warnings
    assert "worker 3 got the weights while the others computed a step, and its notes['norm']" in warning
    assert job.failures() == [("killed", 1), ("killed", 2)] and not job.events("resumed")
    assert (shares_of(job, 3)[:2], shares_of(job, 4)[0]) == ([0, 2 + PROOF], 2 + PROOF)


@pytest.mark.parametrize(
    ("point", "worker"),
    [
        ("transfer", 0),
        pytest.param("transfer", 3, marks=AT_LENGTH),
        pytest.param("committed", 2, marks=AT_LENGTH),
        pytest.param("forward", 2, marks=AT_LENGTH),
        pytest.param("commit", 0, marks=AT_LENGTH),
        pytest.param("committed", 3, marks=AT_LENGTH),
    ],
)
def test_a_worker_is_lost_in_the_step_that_hides_a_join(run, undisturbed_run, point, worker):
    job = run("paced", 3, "", [KILL, fault("kill", point, worker=worker, hiding=True)], as_if_large=True).succeed()
    assert job.result == undisturbed_run("paced").result
    assert job.failures() == [("killed", 1), ("killed", worker)] and not job.events("resumed")
    assert 3 not in [event["worker"] for event in job.events("worker_joined")]
    assert job.by_step("world_size")[16] == 3


@pytest.mark.soak
def test_the_wait_for_a_joiners_slow_first_pass_is_counted_and_explained(run):
    job = run("paced", 2, "", [KILL], seconds=0.6, batch=2, steps=10, slow=[[2, step] for step in range(11)])
    job.await_event("join_delay")
    (delay,) = job.events("join_delay")
    assert delay["worker"] == 2 and "run one forward and backward pass before the loop" in delay["message"]
    assert read_status(job.folder / "run")[0].seconds_lost >= delay["seconds"] >= 2
