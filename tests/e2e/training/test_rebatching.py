"""`rebatch` changes the micro-batches, and neither a step's samples nor its gradient."""

import pytest
import torch
from support.jobs import fault

import reknit

KILLS = [fault("kill", "forward", 3, rank=0), fault("kill", "reduce", 7, rank=1)]


def shapes_in(job, step):
    return [row["shapes"] for row in job.rows() if row["step"] == step]


def padded_tokens(job, step):
    return sum(count * length for share in shapes_in(job, step) for count, length in share)


@pytest.mark.parametrize(
    "options", [pytest.param({}, marks=pytest.mark.soak), {"loader": True, "gathers": True}], ids=["dataset", "loader"]
)
def test_with_lengths_the_gradient_is_the_plain_one_for_less_padding(run, undisturbed_run, options):
    plain = undisturbed_run("rebatched", **options)
    job = run("rebatched", 3, "", KILLS, lengths=True, **options).succeed()
    torch.testing.assert_close(job.result["weights"], plain.result["weights"], rtol=0, atol=2e-6)
    assert job.by_step("loss") == pytest.approx(plain.by_step("loss"), rel=1e-6)
    assert (job.by_step("weight"), job.by_step("samples")) == (plain.by_step("weight"), plain.by_step("samples"))
    assert sum(padded_tokens(job, step) for step in (1, 2, 12)) < 0.7 * sum(padded_tokens(plain, n) for n in (1, 2, 12))
    assert not job.events("warning")


def test_any_number_of_workers_share_a_step_evenly(run, undisturbed_run):
    job = run("rebatched", 6, "", [fault("kill", "forward", 3, rank=0)], rebatch=True).succeed()
    totals = [sorted(sum(count for count, _ in share) for share in shapes_in(job, step)) for step in (2, 12)]
    assert totals == [[4] * 6] * 2
    assert sorted(share[-1][0] for share in shapes_in(job, 3)) == [4, 5, 5, 5, 5]
    torch.testing.assert_close(job.result["weights"], undisturbed_run("rebatched").result["weights"], rtol=0, atol=2e-6)


def test_exact_mode_has_one_hash_at_any_size_and_through_faults(run, undisturbed_run):
    options = {"exact": True, "lengths": True, "dropout": 0.3}
    job = run("rebatched", 3, "", KILLS, **options).succeed()
    assert job.result["hash"] == undisturbed_run("rebatched", **options).result["hash"]
    assert len({count for share in shapes_in(job, 1) for count, _ in share}) > 1


def test_a_resume_on_other_workers_is_not_refused_for_its_dropout(run):
    options = {"lengths": True, "dropout": 0.5}
    kills = [fault("kill", "after step", 7, rank=rank, together=True) for rank in range(3)]
    assert run("rebatched", 3, "--max-restarts 0", kills, **options).wait()
    assert "resuming from the checkpoint of step 4" in run("rebatched", 2, **options).succeed().stderr


def test_the_warning_of_a_bad_division_names_it(run):
    (warning,) = run("rebatched", 3).succeed().events("warning")
    assert "4 micro-batches for 3 workers" in warning["message"] and "rebatch=True" in warning["message"]


def test_members_with_other_lengths_are_refused(run):
    assert "Give every member the same `lengths`" in run("rebatched", 2, lengths=True, differ=True).end_with(1).stderr


@pytest.mark.parametrize(
    ("data", "settings", "words"),
    [
        (range(4), {"lengths": [1, 2]}, "lengths has 2 numbers, but the dataset has 4 samples"),
        (range(2), {"lengths": [1, float("nan")]}, r"lengths\[1\] is nan"),
        (range(2), {"lengths": [1, -1]}, r"lengths\[1\] is -1"),
        (range(2), {"lengths": "12"}, "a number for each sample"),
        (range(2), {"lengths": len}, "a number for each sample"),
        (range(2), {"lengths": [[1], [2]]}, "a number for each sample"),
        (reknit.Shards([range(4)], iter), {"rebatch": True}, "of a stream, no worker sees a whole step"),
    ],
)
def test_bad_arguments_are_named(data, settings, words):
    with pytest.raises(reknit.UsageError, match=words):
        reknit.init().steps(data, micro_batch_size=2, global_batch_size=2, epochs=1, **settings)


@pytest.mark.parametrize("lengths", [[0, 0, 0, 0], torch.tensor([0, 9, 1, 1]), (at / 10 for at in range(4))])
def test_lengths_may_be_zero_or_fractions_in_any_container(lengths):
    steps = reknit.init().steps(range(4), micro_batch_size=2, global_batch_size=4, epochs=1, lengths=lengths)
    assert sorted(each for step in steps for batch in step for each in batch.tolist()) == [0, 1, 2, 3]
