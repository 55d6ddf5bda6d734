"""A dataset sees what it would see of a `DataLoader`, with or without loader processes, and through a resume."""

import copy
import functools
import random

import numpy as np
import pytest
import torch
from support.resuming import warnings_in
from torch.utils.data import ConcatDataset, DistributedSampler, StackDataset, Subset, get_worker_info

import reknit
from reknit import UsageError
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId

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


class Forwarding:
    def __init__(self, dataset):
        self.inner = dataset

    def __getattr__(self, name):
        return getattr(self.inner, name)

    def __len__(self):
        return len(self.inner)

    def __getitem__(self, index):
        return -self.inner[index]


@loaders
@pytest.mark.parametrize("wrap", [lambda each: each, Forwarding])
def test_so_does_one_that_it_bound_before_the_loop(wrap, num_workers, tmp_path):
    def make():
        callbacks.append((dataset := wrap(ByEpoch())).set_epoch)
        return dataset

    def below(dataset, step):
        if step.number == 1:
            callbacks[-1](7)

    callbacks = []
    seen = read(make, folder=tmp_path, stops=[1, 3], below=below, epochs=3, num_workers=num_workers)
    assert [abs(samples[0]) for samples in seen] == [0, 704, 700, 704, 700, 704]


def test_a_call_on_a_copy_leaves_the_dataset_alone():
    seen = read(ByEpoch, below=lambda dataset, step: copy.copy(dataset).set_epoch(9), epochs=2)
    assert [samples[0] for samples in seen] == [0, 4, 100, 104]


def test_a_call_above_the_loop_gets_a_warning_and_the_remedy_works(capsys):
    def make():
        (dataset := ByEpoch()).set_epoch(1)
        return dataset

    seen = read(make, above=lambda dataset, step: dataset.set_epoch(step.epoch + 1), epochs=2)
    assert [samples[0] for samples in seen] == [100, 104, 200, 204]
    (warning,) = warnings_in(capsys)
    assert "dataset.offset was 100 when the loop began" in warning


def test_a_set_epoch_that_needs_more_is_not_called():
    class NeedsMore(Numbers):
        def set_epoch(self, epoch, seed):
            raise AssertionError

    assert len(read(NeedsMore, epochs=2)) == 4


def test_a_set_epoch_that_builds_on_the_last_gets_a_warning_in_a_resume(tmp_path, capsys):
    class Reshuffled(Numbers):
        def __init__(self):
            super().__init__()
            self.order = list(range(8))

        def set_epoch(self, epoch):
            random.shuffle(self.order)

    read(Reshuffled, folder=tmp_path, stops=[1], max_steps=5, epochs=3)
    assert warnings_in(capsys) == []
    read(Reshuffled, folder=tmp_path, epochs=3)
    (warning,) = warnings_in(capsys)
    assert "dataset.order differs" in warning


@pytest.mark.parametrize(
    ("order", "epochs"),
    [
        (lambda sampler, epoch: sampler, [0, 1, 2]),
        (lambda sampler, epoch: sampler.set_epoch(epoch // 2) or sampler, [0, 0, 1]),
        (lambda sampler, epoch: DistributedSampler(range(4), 1, 0, seed=epoch), [0, 1, 2]),
    ],
)
def test_a_sampler_gets_the_epoch_unless_order_sees_to_it(order, epochs, tmp_path):
    order = functools.partial(order, DistributedSampler(range(4), 1, 0))
    seen = read(lambda: range(4), folder=tmp_path, stops=[1], order=order, epochs=3)
    assert seen == [list(DistributedSampler(range(4), 1, 0, seed=epoch)) for epoch in epochs]


def test_asking_for_the_length_does_not_fix_later_orders():
    indices, seen = [0, 1, 2, 3], []
    steps = reknit.init().steps(range(4), order=lambda epoch: indices, epochs=2, **BATCH)
    assert len(steps) == 2
    for step in steps:
        seen += [index for batch in step for index in batch.tolist()]
        indices.reverse()
    assert seen == [0, 1, 2, 3, 3, 2, 1, 0]


def test_the_dataset_and_its_class_are_left_as_they_were():
    class Inherits(ByEpoch):
        pass

    method, datasets = ByEpoch.set_epoch, [ByEpoch(), ByEpoch(), Inherits()]
    read(lambda: ConcatDataset(datasets), epochs=1)
    assert vars(datasets[0]).keys() == vars(ByEpoch()).keys()
    assert ByEpoch.set_epoch is method
    assert "set_epoch" not in vars(Inherits)


@loaders
def test_a_change_arrives_in_the_next_step_and_in_a_resume(num_workers, tmp_path, capsys):
    def below(dataset, step):
        if step.number == 1:
            dataset.offset += 10
        if step.number == 3:
            dataset.transforms[0].factor = -1

    seen = read(Numbers, folder=tmp_path, stops=[2, 4], below=below, epochs=3, num_workers=num_workers)
    assert [samples[1] for samples in seen] == [1, 15, 11, 5, 9, 5]
    carried = list(file_format.read(max(tmp_path.glob("*.pt")))["dataset"]["attributes"]["values"])
    assert carried == [("dataset", "offset"), ("dataset.transforms[0]", "factor")]
    assert warnings_in(capsys) == []


@loaders
@pytest.mark.parametrize("labels", [dict, lambda: [0] * 100, lambda: np.zeros(5000, int), lambda: torch.zeros(99)])
def test_so_does_one_new_label_between_epochs(labels, num_workers, tmp_path, capsys):
    class Labelled(Numbers):
        def __init__(self):
            super().__init__(4)
            self.labels = labels()

        def __getitem__(self, index):
            return int(self.labels[1]) if len(self.labels) else 0

    def below(dataset, step):
        if step.number == 1:
            dataset.labels[1] = 5

    seen = read(Labelled, folder=tmp_path, stops=[2], below=below, epochs=3, num_workers=num_workers)
    assert [samples[0] for samples in seen] == [0, 5, 5]
    assert warnings_in(capsys) == []


def test_a_plain_list_that_grows_is_resumed(tmp_path):
    seen = read(lambda: [0], folder=tmp_path, stops=[1, 2], below=lambda each, step: each.append(step.number), epochs=3)
    assert seen == [[0], [0, 1], [0, 1, 2]]


@loaders
def test_a_new_transform_is_refused(num_workers, tmp_path):
    def below(dataset, step):
        dataset.transforms[0] = functools.partial(max, 10 * step.number)

    with pytest.raises(
        UsageError, match=r"dataset.transforms\[0\] has been set to a functools.partial.*--allow untracked"
    ):
        read(lambda: Numbers(12), folder=tmp_path, below=below, epochs=1, num_workers=num_workers)


def test_what_is_tracked_is_not_carried_twice(tmp_path):
    job, dataset = reknit.init(checkpoint_dir=tmp_path), Numbers()
    dataset.weights = torch.ones(8)
    job.track(data={"weights": dataset.weights})
    for step in job.steps(dataset, max_steps=1, **BATCH):
        list(step), dataset.weights.mul_(2)
    assert file_format.read(next(tmp_path.glob("*.pt")))["dataset"]["attributes"]["values"] == {}


@loaders
def test_a_change_to_a_streams_collator_arrives(num_workers, tmp_path):
    class Collator(Scaled):
        def __call__(self, samples):
            return torch.tensor(samples) * self.factor

    seen = []
    for stop in (2, 3):
        job, collator = reknit.init(checkpoint_dir=tmp_path), Collator()
        shards = reknit.Shards([0], lambda item: [1] * 40)
        for step in job.steps(shards, max_steps=stop, collate_fn=collator, num_workers=num_workers, **BATCH):
            seen.append(max(int(batch.max()) for batch in step))
            collator.factor += 1
    assert seen == [1, 2, 3]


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
    assert "changes dataset.offset in every step" in warning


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


def test_a_wrapper_that_forwards_attributes_is_not_skipped():
    assert read(lambda: Forwarding(Batches()), max_steps=1) == [[0, -1, -2, -3]]


def test_a_job_that_began_by_reading_single_samples_goes_on_so(tmp_path):
    read(Batches, folder=tmp_path, max_steps=1)
    content = file_format.read(path := next(tmp_path.glob("*.pt")))
    for key in ("loads_like_torch", "epoch_length", "listings"):
        del content["progress"][key]
    path.unlink(), file_format.write(CheckpointFolder(tmp_path), CheckpointId(1, 1), content, keep=1)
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


def test_so_is_one_that_cannot_be_read_again():
    samples = iter(range(20))
    with pytest.raises(UsageError, match="gave no samples when it was called for the same shard again"):
        read(lambda: reknit.Shards([0], lambda item: samples), epochs=1)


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
def test_a_resume_with_the_samples_in_another_order_is_refused(kind, tmp_path):
    orders = iter([range(40), range(40), range(39, -1, -1)])
    with pytest.raises(reknit.UsageError, match=r"step-000000002.*the data has changed"):
        read(lambda: kind(list(next(orders))), folder=tmp_path, stops=[1, 2], max_steps=3)
