"""Shares that follow speed, a hot spare, and exact mode's early exchange. No test here compares times."""

import pytest
from support.devices import on_every_device_at_length
from support.jobs import fault
from support.manual import copy_scripts

from reknit.observe.status import read_status


def shares_in(job, step):
    return {row["worker"]: row["share"] for row in job.rows() if row["step"] == step}


def test_a_slow_worker_is_named_and_given_less_and_no_bit_changes(run, undisturbed_run):
    options = {"batch": 16, "steps": 20}
    slow = [[1, step] for step in range(21)]
    job = run("paced", 4, "", [fault("kill", "forward", 14, worker=3)], seconds=0.04, slow=slow, **options).succeed()
    assert job.result == undisturbed_run("paced", **options).result
    assert (shares_in(job, 8), shares_in(job, 13)) == ({0: 4, 1: 4, 2: 4, 3: 4}, {0: 5, 1: 1, 2: 5, 3: 5})
    assert shares_in(job, 20) == {0: 5, 1: 1, 2: 5, 4: 5}, "a joiner must work out the same shares"
    assert job.stderr.count("warning: worker 1 (node ") == 1
    status, _ = read_status(job.folder / "run")
    assert [(row["worker"], row["share"]) for row in status.paces if row["is_slow"]] == [(1, 1)]
    assert list(status.step_seconds) == ["data", "compute", "waiting", "communication"]


@pytest.mark.soak
def test_with_a_hot_spare_a_kill_costs_one_redone_step_and_no_longer_ones(run, undisturbed_run):
    job = run("paced", 5, "", [fault("kill", "forward", 5, rank=1)], batch=4).succeed()
    assert job.result == undisturbed_run("paced", batch=4).result
    assert shares_in(job, 4) == {0: 1, 1: 1, 2: 1, 3: 1, 4: 0}
    proved = min(row["step"] for row in job.rows() if row["worker"] == 5)  # Each member computes one more there.
    extra = {2: 2, 5: 1, proved: 1}  # Exact mode proves itself in step 2.
    assert all(row["share"] <= 1 + extra.get(row["step"], 0) for row in job.rows())
    assert all(sum(shares_in(job, step).values()) == 4 + 5 * (step == proved) for step in range(6, 17))
    assert 4 in job.by_step("world_size").values() and not job.events("warning")


def test_a_batch_that_divides_badly_after_a_loss_gets_one_warning(run):
    job = run("paced", 4, "", [fault("kill", "forward", 5, rank=0)], batch=4).succeed()
    (warning,) = (event["message"] for event in job.events("warning"))
    assert "4 micro-batches for 4 workers, so losing one worker makes every step up to 2 times as long" in warning
    assert "smaller micro-batches" in warning and "hot spare" in warning
    assert "rebatch" not in warning, "in exact mode it would not help"


@on_every_device_at_length
def test_on_a_slow_link_exact_mode_exchanges_during_the_backward_pass_with_the_same_bits(run, undisturbed_run):
    faults = [fault("kill", "reduce", 8, rank=1), fault("kill", "wait", 12, rank=0)]
    job = run("paced", 3, "", faults, as_if_large=True, habit="skips", batch=7).succeed()
    assert job.result == undisturbed_run("paced", habit="skips", batch=7).result
    assert not any(row["early"] for row in job.rows() if row["step"] < 4)
    assert any(row["early"] for row in job.rows() if row["step"] > 12)


@pytest.mark.parametrize("exact", [True, pytest.param(False, marks=pytest.mark.soak)])
def test_a_gradient_that_arrives_after_its_bucket_has_gone_is_not_lost(run, undisturbed_run, exact):
    job = run("paced", 2, as_if_large=True, habit="reentrant", exact=exact).succeed()
    alone = undisturbed_run("paced", habit="reentrant", exact=exact)
    assert job.by_step("loss") == (alone.by_step("loss") if exact else pytest.approx(alone.by_step("loss"), rel=1e-3))


@pytest.mark.soak
def test_the_guides_warm_up_leaves_nothing_to_compile_in_the_loop(launch):
    (script,) = copy_scripts(launch, "docs/how-to/keep-steps-fast.md")
    script.write_text(
        script.read_text().replace("for step in", 'torch.compiler.set_stance("fail_on_recompile")\nfor step in')
    )
    job = launch("--nproc-per-node 2 --run-dir runs/a", script).succeed()
    assert job.events("steps")[-1]["steps"][-1][0] == 8 and not job.events("worker_lost")
