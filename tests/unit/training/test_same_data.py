"""Two workers' samples are told apart by what is stable in them, and never by a dataset's own random numbers."""

import functools
import random

import pytest
import torch

from reknit import UsageError
from reknit.training.data.same_data import listings_of, read_twice, require_same


def fingerprint(read, order=range(8), dataset=None):
    return read_twice(lambda: [read(index) for index in order], dataset).fingerprint({}, {})


def compare(sample, *, reversed_on_one=False, seed=0):
    """`sample(index, rng, worker)` makes a sample. Returns the warnings."""
    rng, warnings, workers = random.Random(seed), [], []
    for worker in range(2):
        order = range(8)[:: -1 if worker and reversed_on_one else 1]
        workers.append(fingerprint(functools.partial(sample, rng=rng, worker=worker), order))
    require_same(*workers, "on worker 0", lambda message, topic: warnings.append(message))
    return warnings


@pytest.mark.parametrize("chance", [0.02, 0.1, 0.5, 1])
def test_a_datasets_own_augmentation_is_never_refused(chance):
    for seed in range(200):
        assert compare(lambda index, rng, worker: -index - 1 if rng.random() < chance / 2 else index, seed=seed) == []


@pytest.mark.parametrize(
    "sample",
    [lambda index, **_: index, lambda index, rng, worker: {"image": rng.random(), "label": index % 2, "source": "a"}],
)
def test_another_order_is_refused(sample):
    with pytest.raises(UsageError, match="the same indices give other samples"):
        compare(sample, reversed_on_one=True)


def test_the_same_files_may_be_in_another_folder():
    assert compare(lambda index, rng, worker: f"/node{worker}/{index}.png") == []


def test_noise_that_each_worker_fixes_for_itself_only_gets_a_warning():
    (warning,) = compare(lambda index, rng, worker: {"x": index + worker / 10, "y": index % 3})
    assert "the field x of its samples differs" in warning


class KeepsItsNoise:
    def __init__(self):
        self.kept = {}

    def __getitem__(self, index):
        return self.kept.setdefault(index, random.Random().random())


class HasAGenerator:
    def __init__(self):
        self.rng = random.Random()
        self.draw = functools.cache(lambda index: self.rng.random())

    def __getitem__(self, index):
        return self.draw(index)


@pytest.mark.parametrize("kind", [KeepsItsNoise, HasAGenerator])
def test_so_does_noise_that_a_dataset_keeps(kind):
    workers, warnings = [fingerprint(each.__getitem__, dataset=each) for each in (kind(), kind())], []
    require_same(*workers, "on worker 0", lambda message, topic: warnings.append(message))
    assert len(warnings) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_only_ordinary_tensors_are_listings():
    dataset = torch.utils.data.TensorDataset(torch.ones(2))
    dataset.ragged, dataset.sparse = torch.nested.nested_tensor([torch.ones(1)] * 2), torch.ones(2).to_sparse()
    assert list(listings_of(dataset)) == ["dataset.tensors"]
