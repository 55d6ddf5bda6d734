"""`job.steps(loader)` gives the batches that the `DataLoader` itself would, also after a resume."""

import itertools
import os
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.resuming import DATA, small_model
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    WeightedRandomSampler,
    get_worker_info,
)

import reknit
from reknit import UsageError
from reknit.training.data import sampler_order
from reknit.training.data.sequential import SequentialData

ROWS = torch.arange(16)


class ByBudget:
    """Has no `__len__`, and another number of batches in each epoch. It yields one list again and again."""

    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        batch = []
        for index in random.Random(self.epoch).sample(range(16), 16):
            if sum(batch) + index > 24 + 8 * (self.epoch % 3):
                yield batch
                batch.clear()
            batch.append(index)
        yield batch


class Counting:
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(np.random.default_rng(self.epoch).permutation(16))


class Reshuffling:
    """Each epoch shuffles the last one's buckets, but not the first."""

    def __init__(self, generator):
        self.generator, self.buckets = generator, [list(range(7)), np.arange(7, 16)]

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for bucket in self.buckets:
            if self.epoch:
                self.generator.shuffle(bucket)
            yield from (bucket[at : at + 3] for at in range(0, len(bucket), 3))


def seeded():
    return torch.Generator().manual_seed(5)


LOADERS = {
    "in order": lambda rows: DataLoader(rows, 3),
    "drop_last": lambda rows: DataLoader(rows, 3, shuffle=True, drop_last=True, generator=seeded()),
    "weighted": lambda rows: DataLoader(rows, 3, sampler=WeightedRandomSampler(ROWS + 1, 13, generator=seeded())),
    "distributed": lambda rows: DataLoader(rows, 3, sampler=DistributedSampler(rows, 1, 0, seed=3)),
    "budget": lambda rows: DataLoader(rows, batch_sampler=ByBudget()),
    "counting": lambda rows: DataLoader(rows, 3, sampler=Counting()),
    "random": lambda rows: DataLoader(rows, batch_sampler=Reshuffling(random.Random(1))),
    "numpy": lambda rows: DataLoader(rows, batch_sampler=Reshuffling(np.random.default_rng(1))),
    "old numpy": lambda rows: DataLoader(rows, batch_sampler=Reshuffling(np.random.RandomState(1))),
    "list": lambda rows: DataLoader(rows, batch_sampler=[[3, 1], [2], [9, 8, 7]], collate_fn=torch.stack),
    "unbatched": lambda rows: DataLoader(
        rows, None, sampler=BatchSampler(RandomSampler(rows, generator=seeded()), 5, False), collate_fn=torch.neg
    ),
}


def plain_epochs(loader):
    for epoch in itertools.count():
        for sampler in (loader.sampler, loader.batch_sampler):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)
        yield [batch.clone() for batch in loader]


def in_steps(batches, count):
    return [batches[at : at + count] for at in range(0, len(batches), count)]


def plain_steps(loader, epochs, count=2):
    found = itertools.islice(plain_epochs(loader), epochs)
    return [[batch.tolist() for batch in step] for epoch in found for step in in_steps(epoch, count)]


def take(loader, folder=None, above=lambda step: None, below=lambda step: None, **options):
    steps = []
    for step in reknit.init(checkpoint_dir=folder).steps(loader, **{"micro_batches_per_step": 2} | options):
        above(step)
        steps.append([batch.tolist() for batch in step])
        below(step)
    return steps


def flat(steps):
    return [index for step in steps for batch in step for index in batch]


@pytest.mark.parametrize("name", LOADERS)
def test_the_steps_are_the_loaders_batches_through_resumes(name, tmp_path):
    expected = plain_steps(LOADERS[name](ROWS), epochs=4)
    assert len(reknit.init().steps(LOADERS[name](ROWS), micro_batches_per_step=2, epochs=4)) == len(expected)
    stops = (len(expected) // 2, len(expected) - 1, None)
    runs = [take(LOADERS[name](ROWS), tmp_path, epochs=4, max_steps=stop) for stop in stops]
    assert list(itertools.chain(*runs)) == expected


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.sampled_from(sorted(LOADERS)), st.integers(1, 9))
def test_without_epochs_every_step_is_full(name, count):
    stream = itertools.chain.from_iterable(plain_epochs(LOADERS[name](ROWS)))
    expected = in_steps([batch.tolist() for batch in itertools.islice(stream, 5 * count)], count)
    assert take(LOADERS[name](ROWS), micro_batches_per_step=count, max_steps=5) == expected


def test_uneven_batches_train_as_in_plain_pytorch():
    torch.manual_seed(0)
    expected = small_model()
    for epoch in itertools.islice(plain_epochs(LOADERS["budget"](DATA)), 3):
        for step in in_steps(epoch, 3):
            expected["model"].zero_grad()
            expected["model"](torch.cat(step)).square().mean().backward()
            expected["optimizer"].step()

    job, actual = reknit.init(), small_model()
    job.track(**actual)
    for step in job.steps(LOADERS["budget"](DATA), micro_batches_per_step=3, epochs=3):
        for x in step:
            step.backward(actual["model"](x).square().mean())
        actual["optimizer"].step()
    torch.testing.assert_close(actual["model"].state_dict(), expected["model"].state_dict(), rtol=1e-9, atol=1e-9)


def test_a_shuffle_without_a_generator_follows_the_jobs_seed(tmp_path):
    whole = take(DataLoader(ROWS, 3, shuffle=True), epochs=2)
    first, second = flat(whole[:3]), flat(whole[3:])
    assert first != second
    assert sorted(first) == sorted(second) == ROWS.tolist()
    runs = [take(DataLoader(ROWS, 3, shuffle=True), tmp_path, epochs=2, max_steps=stop) for stop in (4, None)]
    assert runs[0] + runs[1] == whole


class Noisy:
    epoch = 0

    def __len__(self):
        return 8 + 2 * self.epoch

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return torch.tensor([self.epoch, index, torch.randint(10**6, ())])


@pytest.mark.parametrize("num_workers", [0, 1])
def test_samples_get_the_epoch_and_the_random_numbers_that_they_get_without_a_loader(num_workers):
    expected = take(Noisy(), micro_batch_size=2, shuffle=False, max_steps=6, micro_batches_per_step=3)
    assert take(DataLoader(Noisy(), 2, num_workers=num_workers), max_steps=6, micro_batches_per_step=3) == expected


def test_len_does_not_disturb_a_dataset_whose_sampler_tells_it_the_epoch():
    class Telling(ByBudget):
        def set_epoch(self, epoch):
            dataset.set_epoch(epoch)

    dataset, Telling.__iter__ = Noisy(), lambda self: iter([[0], [1]])
    steps = reknit.init().steps(DataLoader(dataset, batch_sampler=Telling()), micro_batches_per_step=1, epochs=3)
    assert [(batch[0, 0].item(), len(steps)) for step in steps for batch in step] == [(at // 2, 6) for at in range(6)]


@pytest.mark.parametrize("is_persistent", [False, True])
def test_the_loaders_processes_have_its_settings(is_persistent):
    def mark(number):
        get_worker_info().dataset.mark = 7

    class Marked(Noisy):
        def __getitem__(self, index):
            return torch.tensor([self.mark, os.getpid()])

    loader = DataLoader(Marked(), 4, num_workers=1, worker_init_fn=mark, persistent_workers=is_persistent)
    marks, processes = zip(*flat(take(loader, epochs=2)), strict=True)
    assert set(marks) == {7}
    assert len(set(processes) - {os.getpid()}) == (1 if is_persistent else 2)


def test_a_distributed_sampler_gives_each_step_what_all_its_ranks_would():
    def loader(rank):
        return DataLoader(ROWS, 2, sampler=DistributedSampler(ROWS, 4, rank))

    ranks = [plain_steps(loader(rank), epochs=2, count=1) for rank in range(4)]
    steps = take(own := loader(3), micro_batches_per_step=4, epochs=2)
    assert [sorted(flat([step])) for step in steps] == [sorted(flat(step)) for step in zip(*ranks, strict=True)]
    assert (own.sampler.rank, len(own)) == (3, 2)


def test_the_scripts_own_use_of_the_loader_changes_nothing():
    loader = LOADERS["drop_last"](ROWS)
    assert take(loader, below=lambda step: list(loader), epochs=3) == plain_steps(LOADERS["drop_last"](ROWS), 3)


def test_a_script_may_go_on_calling_set_epoch(tmp_path):
    def run(offset, **options):
        loader = LOADERS["budget"](ROWS)
        return take(loader, above=lambda step: loader.batch_sampler.set_epoch(step.epoch + offset), **options)

    assert run(0, max_steps=9, micro_batches_per_step=3) == take(
        LOADERS["budget"](ROWS), max_steps=9, micro_batches_per_step=3
    )
    resumed = run(1, folder=tmp_path, epochs=2, max_steps=2) + run(1, folder=tmp_path, epochs=2)
    assert flat(resumed) == flat(plain_steps(LOADERS["budget"](ROWS), 3))[16:]


def test_a_sampler_may_change_between_epochs_but_not_within_one(tmp_path):
    def run(is_time, **options):
        sampler = WeightedRandomSampler(ROWS < 8, 12, generator=seeded())

        def reweigh(step):
            if is_time(step):
                sampler.weights = 1 - sampler.weights

        return flat(take(DataLoader(ROWS, 2, sampler=sampler), below=reweigh, epochs=2, **options))

    seen = [at for stop in (4, None) for at in run(lambda step: step.ends_epoch, folder=tmp_path, max_steps=stop)]
    assert [index < 8 for index in seen] == [True] * 12 + [False] * 12
    with pytest.raises(UsageError, match=r"two different orders of epoch 0.*only when step\.ends_epoch"):
        run(lambda step: step.number == 1)


def test_a_samplers_cache_does_not_hide_the_scripts_change():
    class Caching:
        size, batches = 8, None

        def __iter__(self):
            self.batches = self.batches or ROWS.split(self.size)
            return iter(self.batches)

    sampler = Caching()
    halve = lambda step: step.ends_epoch and vars(sampler).update(size=sampler.size // 2, batches=None)  # noqa: E731
    steps = take(DataLoader(ROWS, batch_sampler=sampler), below=halve, epochs=2)
    assert [len(batch) for step in steps for batch in step] == [8, 8, 4, 4, 4, 4]


def test_a_resume_may_cut_the_same_order_into_smaller_batches(tmp_path):
    def run(size, count, **options):
        return take(DataLoader(ROWS, size, shuffle=True), micro_batches_per_step=count, epochs=1, **options)

    first = run(4, 1, folder=tmp_path, max_steps=1)
    with pytest.raises(UsageError, match="trained on 4 samples of epoch 0, and none of the DataLoader's batches"):
        run(3, 1, folder=tmp_path)
    assert flat(first + run(2, 2, folder=tmp_path)) == flat(run(4, 1))


def test_drop_last_drops_a_short_step_and_a_step_may_grow_with_the_world():
    options = {"micro_batches_per_step": None, "micro_batches_per_worker": 4, "epochs": 2, "drop_last": True}
    assert flat(take(DataLoader(ROWS, 3), **options)) == [*range(12)] * 2


def test_keys_need_not_be_integers():
    dataset = {("a", 1): torch.tensor([1, 2]), ("b", 2): torch.tensor([3])}
    assert take(DataLoader(dataset, None, sampler=list(dataset)), epochs=1) == [[[1, 2], [3]]]


class Endless(IterableDataset):
    def __iter__(self):
        return itertools.count()


class Moving(DataLoader):
    def __iter__(self):
        return map(torch.neg, super().__iter__())


class Sharded(ByBudget):
    def __init__(self):
        self.world_size, self.rank = 2, 0


@pytest.mark.parametrize(
    ("loader", "options", "complaint"),
    [
        (DataLoader(Endless()), {}, r"reknit.Shards\(items, read\)"),
        (Moving(ROWS), {}, "this Moving has its own __iter__"),
        (DataLoader(ROWS, batch_sampler=Sharded()), {}, "world_size=2, so it gives only a part of the data"),
        (DataLoader(ROWS, sampler=iter([1])), {}, "can be read only once"),
        (DataLoader(ROWS, batch_sampler=iter([[1]])), {}, "can be read only once"),
        (DataLoader(ROWS, batch_sampler=range(4)), {}, "must give lists of indices"),
        (DataLoader(ROWS, sampler=Endless()), {}, "seems to have no end"),
        (DataLoader(ROWS, 17, drop_last=True), {}, "no batch in epoch 0"),
        (DataLoader(ROWS, 16), {"drop_last": True}, "an epoch has 1 batches and a step takes 2"),
        (DataLoader(ROWS), {"micro_batch_size": 1, "shuffle": True}, "Leave out micro_batch_size and shuffle"),
        (DataLoader(ROWS), {"order": list, "collate_fn": list, "num_workers": 1}, "order and collate_fn and num_w"),
        (DataLoader(ROWS), {"global_batch_size": 4}, "no global_batch_size"),
        (DataLoader(ROWS), {"micro_batches_per_step": None}, "exactly one of micro_batches_per_step"),
        (DataLoader(ROWS), {"micro_batches_per_step": 0}, "micro_batches_per_step must be"),
        (ROWS, {}, "needs micro_batch_size"),
    ],
)
def test_what_is_refused(loader, options, complaint, monkeypatch):
    monkeypatch.setattr(sampler_order, "_ENDLESS_SAMPLES", 100)
    with pytest.raises(UsageError, match=complaint):
        take(loader, **{"epochs": 1} | options)


def test_gathers_further_passes_and_predictions_get_the_loaders_batches():
    job, loader, seen = reknit.init(), DataLoader(ROWS, batch_sampler=ByBudget(), num_workers=1), []
    for step in job.steps(loader, micro_batches_per_step=2, epochs=2):
        gathered = step.gather(lambda batch: batch).tolist()
        seen.append([batch.tolist() for batch in step])
        assert [batch.tolist() for batch in step] == seen[-1]
        assert gathered == flat(seen[-1:])
    assert seen == plain_steps(LOADERS["budget"](ROWS), 2)
    assert job.predict(loader, lambda batch: batch).tolist() == flat(seen)[:16]
    assert job.evaluate(loader, lambda batch: {"mean": batch.double().mean()}) == pytest.approx({"mean": 7.5})


def sequential(dataset, micro_batch_size=None):
    return SequentialData(dataset, 0, torch.device("cpu"), "job.evaluate", micro_batch_size)


@pytest.mark.parametrize("name", ["drop_last", "budget", "counting", "unbatched"])
def test_an_evaluation_reads_a_loaders_next_epoch_and_leaves_it_there(name):
    loader, expected = LOADERS[name](ROWS), [batch.tolist() for batch in LOADERS[name](ROWS)]
    for data in (sequential(loader), sequential(loader)):
        read = [(batch.data.tolist(), batch.samples) for batch in data.micro_batches(range(1, len(data)))]
        assert read == [(batch, len(batch)) for batch in expected[1:]]


def test_an_evaluation_refuses_batches_that_differ_and_a_second_batch_size():
    descriptions = [sequential(DataLoader(ROWS, size)).describe() for size in (3, 4)]
    with pytest.raises(UsageError, match=r"members gave job\.evaluate different datasets"):
        sequential(ROWS, 3).require_same(descriptions, print)
    with pytest.raises(UsageError, match="Leave out micro_batch_size"):
        sequential(DataLoader(ROWS), 3)
    with pytest.raises(UsageError, match="needs micro_batch_size"):
        sequential(ROWS)
