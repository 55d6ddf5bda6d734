"""The workers share a framework's evaluations, and each gets the values of one process that has run all batches."""

import json
from collections import Counter

import pytest
from support.jobs import fault

LIGHTNING = "--preload reknit.lightning"
TRAINER = "--preload reknit.transformers,transformers.trainer"


def values(job):
    return [json.loads(each.read_text()) for each in job.folder.glob("values-*")]


def batches(job, stage):
    counts = (Counter(each.read_text().splitlines())[stage] for each in job.folder.glob("batches-*"))
    return sorted(filter(None, counts))


def test_lightning_shares_what_can_be_replayed_and_runs_the_rest_everywhere(run, run_elsewhere):
    kill = fault("kill", "validation", 6, rank=1)
    job = run("evaluating", 3, LIGHTNING, [kill], framework="Lightning", heal_until=12).succeed()
    (expected,) = values(run_elsewhere.alone("evaluating", framework="Lightning").succeed())
    assert values(job) == [pytest.approx(expected, abs=2e-5)] * 3
    assert batches(job, "validation 2 0") == [4, 4, 5]
    assert batches(job, "validation 2 1") == [9] * 3
    assert batches(job, "test") == [7] * 3


def test_after_training_the_trainer_shares_evaluate_and_predict(run, undisturbed_run):
    job = run("evaluating", 3, TRAINER, framework="Trainer").succeed()
    assert batches(job, "after training") == [16] * 3
    assert values(job) == [pytest.approx(*values(undisturbed_run("evaluating", framework="Trainer")), abs=1e-5)]


@pytest.mark.parametrize(
    ("habit", "faults"),
    [
        ("on the lead", []),
        pytest.param("other weights", [], marks=pytest.mark.soak),
        (None, [fault("kill", "prediction", lead=False)]),
        pytest.param(None, [fault("kill", "prediction", lead=True)], marks=pytest.mark.soak),
    ],
)
def test_workers_that_differ_or_die_after_training_evaluate_alone(run, undisturbed_run, habit, faults):
    job = run("evaluating", 3, TRAINER, faults, framework="Trainer", habit=habit).succeed()
    assert values(job) == [pytest.approx(*values(undisturbed_run("evaluating", framework="Trainer")), abs=1e-5)]
