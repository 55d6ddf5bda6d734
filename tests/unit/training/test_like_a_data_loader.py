"""A dataset sees what it would see of a `DataLoader`, with or without loader processes, and through a resume."""

import random

import numpy as np
import pytest
import torch
from support.resuming import warnings_in
from torch.utils.data import ConcatDataset, StackDataset, Subset, get_worker_info

import reknit
from reknit import UsageError
from reknit.training.state import checkpoint

BATCH = {"global_batch_size": 4, "micro_batch_size": 2, "shuffle": False}
loaders = pytest.mark.parametrize("num_workers", [0, 1])


def read(make, *, folder=None, stops=(), above=lambda *_: None, below=lambda *_: None, **options):
    """The samples of each step."""
    seen = []
    for stop in (*stops, options.pop("max_steps", None)):
        job, dataset = reknit.init(checkpoint_dir=folder), make()
        for step in job.steps(dataset, max_steps=stop, **BATCH | options):
            above(dataset, step)
            seen.append([sample for batch in step for sample in batch.tolist()])
            below(dataset, step)
    return seen


class Scaled:
    factor = 1

    def __call__(self, value):
        return value * self.factor


class Numbers:
    def __init__(self, length=8):
        self.length, self.offset, self.transforms, self.cache = length, 0, [Scaled()], {}

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.cache[index] = torch.zeros(1)
        return self.transforms[0](index) + self.offset


class ByEpoch(Numbers):
    def set_epoch(self, epoch):
        self.offset = 100 * epoch


@loaders
@pytest.mark.parametrize("wrap", [lambda each: each, lambda each: Subset(ConcatDataset([each]), range(5))])
def test_set_epoch_gets_each_samples_own_epoch(wrap, num_workers, tmp_path):
    seen = read(lambda: wrap(ByEpoch(5)), folder=tmp_path, stops=[2], max_steps=4, num_workers=num_workers)
    assert seen == [[0, 1, 2, 3], [4, 100, 101, 102], [103, 104, 200, 201], [202, 203, 204, 300]]


@loaders
def test_the_scripts_own_call_wins(num_workers, tmp_path):
    def below(dataset, step):
        if step.number in (1, 4):
            dataset.set_epoch(step.number // 4 * 7)

    seen = read(ByEpoch, folder=tmp_path, stops=[2, 5], below=below, epochs=3, num_workers=num_workers)
    assert [samples[0] for samples in seen] == [0, 4, 0, 4, 700, 704]


def test_the_dataset_is_left_as_it_was():
    dataset = ByEpoch()
    read(lambda: dataset, epochs=1)
    assert vars(dataset).keys() == vars(ByEpoch()).keys()


@loaders
def test_a_change_arrives_in_the_next_step_and_in_a_resume(num_workers, tmp_path, capsys):
    def below(dataset, step):
        if step.number == 1:
            dataset.offset += 10
        if step.number == 3:
            dataset.transforms[0].factor = -1

    seen = read(Numbers, folder=tmp_path, stops=[2, 4], below=below, epochs=3, num_workers=num_workers)
    assert [samples[1] for samples in seen] == [1, 15, 11, 5, 9, 5]
    carried = checkpoint.read(max(tmp_path.glob("*.pt")))["dataset"]["attributes"]["keys"]
    assert carried == [("dataset", "offset"), ("dataset.transforms[0]", "factor")]
    assert warnings_in(capsys) == []


def test_each_epochs_processes_see_even_a_global_variable(monkeypatch):
    def below(dataset, step):
        if step.ends_epoch:
            monkeypatch.setattr(Scaled, "factor", step.epoch + 2)

    assert [samples[1] for samples in read(Numbers, below=below, epochs=3, num_workers=1)] == [1, 5, 2, 10, 3, 15]


@loaders
def test_each_epoch_has_the_length_that_the_dataset_had_when_it_began(num_workers, tmp_path):
    def below(dataset, step):
        dataset.length += 1

    seen = read(lambda: Numbers(6), folder=tmp_path, stops=[1, 3], below=below, epochs=3, num_workers=num_workers)
    assert list(map(len, seen)) == [4, 2, 4, 4, 4, 4, 2]


def test_a_dataset_that_shrinks_within_an_epoch_is_refused():
    with pytest.raises(UsageError, match="shrank from 8 samples to 5 in the middle of epoch 0"):
        read(Numbers, below=lambda dataset, step: setattr(dataset, "length", 5), epochs=1)


def test_a_change_in_every_step_is_right_and_is_said_to_be_slow(capsys):
    def above(dataset, step):
        dataset.offset = 100 * step.number

    seen = read(lambda: Numbers(24), above=above, epochs=1, num_workers=1)
    assert [samples[0] // 100 for samples in seen] == [1, 2, 3, 4, 5, 6]
    (warning,) = warnings_in(capsys)
    assert "changes the dataset in every step" in warning


class OnlyBatches:
    def __len__(self):
        return 8

    def __getitems__(self, indices):
        return [sum(indices)] * len(indices)


class Batches(OnlyBatches):
    def __getitem__(self, index):
        return index


@pytest.mark.parametrize("make", [OnlyBatches, Batches, lambda: Subset(Batches(), range(8))])
def test_a_micro_batch_is_read_in_one_call(make):
    assert read(make, epochs=1) == [[1, 1, 5, 5], [9, 9, 13, 13]]


def test_a_job_that_began_by_reading_single_samples_goes_on_so(tmp_path):
    read(Batches, folder=tmp_path, max_steps=1)
    content = checkpoint.read(path := next(tmp_path.glob("*.pt")))
    del content["progress"]["reads_batches"], content["progress"]["epoch_length"]
    path.unlink(), checkpoint.write(tmp_path, checkpoint.CheckpointId(1, 1), content, keep=1)
    assert read(Batches, folder=tmp_path, max_steps=2) == [[4, 5, 6, 7]]


class Noise(Numbers):
    def __getitem__(self, index):
        return random.random()


def test_torchs_wrappers_leave_each_sample_its_own_seed():
    stacked = {"collate_fn": lambda samples: torch.tensor([x for (x,) in samples], dtype=torch.float64)}
    expected = read(Noise, epochs=1)
    assert read(lambda: Subset(Noise(), range(8)), epochs=1, micro_batch_size=4) == expected
    assert read(lambda: StackDataset(Noise()), epochs=1, micro_batch_size=1, **stacked) == expected


def test_the_worker_info_has_the_dataset_and_a_new_seed_in_each_epoch():
    class Asks(Numbers):
        def __getitem__(self, index):
            return get_worker_info().seed if get_worker_info().dataset is self else None

    assert len({samples[0] for samples in read(lambda: Asks(4), epochs=3, num_workers=1)}) == 3


@loaders
def test_a_stream_can_ask_for_the_epoch(num_workers, tmp_path):
    def make():
        return reknit.Shards([0, 4], lambda item, epoch: range(100 * epoch + item, 100 * epoch + item + 4), True)

    seen = read(make, folder=tmp_path, stops=[3], epochs=2, num_workers=num_workers)
    assert seen == [[0, 1, 4, 5], [2, 3, 6, 7], [100, 101, 104, 105], [102, 103, 106, 107]]


@pytest.mark.parametrize("length", [10, 100])
def test_a_stream_whose_order_changes_is_refused(length):
    shifts = iter(range(9))
    with pytest.raises(UsageError, match=r"two different orders.*with_epoch=True"):
        read(lambda: reknit.Shards([length], lambda item: np.roll(np.arange(item), next(shifts))), epochs=1)


@pytest.mark.parametrize(
    ("samples", "count"),
    [
        (lambda: np.random.permutation(50), 0),
        (lambda: [(index, np.random.default_rng().random()) for index in range(50)], 0),
        (lambda: np.random.default_rng().random(50), 1),
    ],
)
def test_other_randomness_in_a_stream_is_not(samples, count, capsys):
    read(lambda: reknit.Shards([0], lambda item: samples()), max_steps=1, collate_fn=lambda _: torch.zeros(1))
    assert len(warnings_in(capsys)) == count


@pytest.mark.parametrize("kind", [list, lambda order: Subset(Noise(40), order)])
def test_a_resume_with_the_samples_in_another_order_gets_a_warning(kind, tmp_path, capsys):
    orders = iter([range(40), range(40), range(39, -1, -1)])
    read(lambda: kind(list(next(orders))), folder=tmp_path, stops=[1, 2], max_steps=3)
    (warning,) = warnings_in(capsys)
    assert "not those of the run that wrote the checkpoint" in warning
