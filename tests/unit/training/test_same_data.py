"""Two workers' samples are told apart by what is stable in them, and never by a dataset's own random numbers."""

import random

import pytest

from reknit import UsageError
from reknit.training.checks.same_data import fields_of, require_same, stable_fields


def compare(sample, *, reversed_on_one=False, seed=0):
    """`sample(index, rng, worker)` makes a sample. Returns the warnings."""
    rng, warnings, workers = random.Random(seed), [], []
    for worker in range(2):
        order = range(8)[:: -1 if worker and reversed_on_one else 1]
        readings = [fields_of([sample(index, rng, worker) for index in order]) for _ in range(2)]
        workers.append({"samples": stable_fields(*readings), "listings": {}})
    require_same(*workers, "on worker 0", lambda message, topic: warnings.append(message))
    return warnings


@pytest.mark.parametrize("chance", [0.02, 0.1, 0.5, 1])
def test_a_datasets_own_augmentation_is_never_refused(chance):
    for seed in range(200):
        assert compare(lambda index, rng, _: -index - 1 if rng.random() < chance / 2 else index, seed=seed) == []


@pytest.mark.parametrize(
    "sample",
    [lambda index, *_: index, lambda index, rng, _: {"image": rng.random(), "label": index % 2, "source": "a"}],
)
def test_another_order_is_refused(sample):
    with pytest.raises(UsageError, match="the same indices give other samples"):
        compare(sample, reversed_on_one=True)


def test_the_same_files_may_be_in_another_folder():
    assert compare(lambda index, _, worker: f"/node{worker}/{index}.png") == []


def test_noise_that_each_worker_fixes_for_itself_only_gets_a_warning():
    (warning,) = compare(lambda index, _, worker: {"x": index + worker / 10, "y": index % 3})
    assert "the field x of its samples differs" in warning
