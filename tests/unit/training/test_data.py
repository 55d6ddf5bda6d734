"""Which samples a step gets, in which shape, and with which random numbers."""

import random
from collections import UserDict, namedtuple
from types import MappingProxyType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import TensorDataset, WeightedRandomSampler

import reknit
from reknit.core.sampling import shuffled
from reknit.training.checkpoints import file_format
from reknit.training.checkpoints.folder import CheckpointFolder, CheckpointId
from reknit.training.tensors import map_tensors, to_device


def take(dataset, init=None, **options):
    """Each step's micro-batches, as lists, with its epoch and whether it ends one."""
    job, steps = reknit.init(**init or {}), []
    for step in job.steps(dataset, **options):
        batches = [batch.tolist() for batch in step]
        assert step.samples == sum(map(len, batches))
        steps.append((batches, step.epoch, step.ends_epoch))
    return steps


def flat(steps, epoch=None):
    return [x for batches, at, _ in steps if epoch in (None, at) for batch in batches for x in batch]


@pytest.mark.parametrize("kind", [list, np.array])
def test_an_order_may_shuffle_one_list_again_and_again(kind):
    indices = kind(range(100))

    def order(epoch):
        np.random.shuffle(indices)
        return indices

    seen = flat(take(range(100), order=order, global_batch_size=32, micro_batch_size=8, max_steps=10))
    assert [len(set(seen[start : start + 100])) for start in (0, 100, 200)] == [100] * 3


def test_an_order_of_batches_is_told_to_flatten_them():
    with pytest.raises(reknit.UsageError, match="Flatten a batch sampler"):
        take(range(4), order=lambda epoch: [[0, 1], [2, 3]], global_batch_size=2, micro_batch_size=2, epochs=1)


def test_a_resume_refuses_another_order_of_the_epoch_in_hand(tmp_path):
    options = {"init": {"checkpoint_dir": tmp_path}, "global_batch_size": 2, "micro_batch_size": 2}
    take(range(9), order=lambda epoch: range(9), max_steps=1, **options)
    with pytest.raises(reknit.UsageError, match="two different orders"):
        take(range(9), order=lambda epoch: range(8, -1, -1), max_steps=2, **options)
    assert flat(take(range(9), order=lambda epoch: list(range(9)), max_steps=2, **options)) == [2, 3]


def test_a_resume_refuses_shards_in_another_order_and_lets_them_move_if_that_is_allowed(tmp_path):
    def resume(paths, steps, **init):
        shards = reknit.Shards(paths, lambda path: range(9))
        return take(
            shards, {"checkpoint_dir": tmp_path} | init, global_batch_size=2, micro_batch_size=2, max_steps=steps
        )

    resume(["/old/a", "/old/b"], 1)
    with pytest.raises(reknit.UsageError, match="the shards' names, in their order"):
        resume(["/old/b", "/old/a"], 2)
    moved = [tmp_path / "a", "s3://new/b?token=1"]
    with pytest.raises(reknit.UsageError, match="the list of shards differs"):
        resume(moved, 2)
    assert flat(resume(moved, 2, allow={"changes"})) == [2, 3]
    assert flat(resume([tmp_path / "a", "s3://new/b?token=2"], 3)) == [4, 5]


def split_among_loader_processes(start):
    info = torch.utils.data.get_worker_info()
    return range(start, start + 8)[info.id :: info.num_workers] if info else range(start, start + 8)


def test_a_shard_that_splits_itself_among_loader_processes_is_read_whole():
    shards = reknit.Shards([0, 8], split_among_loader_processes)
    assert sorted(flat(take(shards, global_batch_size=4, micro_batch_size=2, epochs=1, num_workers=2))) == [*range(16)]


def test_a_packed_sequence_moves_without_its_batch_sizes():
    (moved,) = to_device([nn.utils.rnn.pack_sequence([torch.ones(3), torch.ones(2)])], torch.device("meta"))
    assert moved.data.is_meta and moved.batch_sizes.tolist() == [2, 2, 1]


def test_an_epochs_last_step_is_short():
    assert take(range(7), global_batch_size=5, micro_batch_size=2, epochs=2, shuffle=False)[:3] == [
        ([[0, 1], [2, 3], [4]], 0, False),
        ([[5, 6]], 0, True),
        ([[0, 1], [2, 3], [4]], 1, False),
    ]


def test_with_only_max_steps_steps_are_full_and_cross_epochs():
    assert take(range(3), global_batch_size=4, micro_batch_size=4, max_steps=3, shuffle=False) == [
        ([[0, 1, 2, 0]], 0, True),
        ([[1, 2, 0, 1]], 1, True),
        ([[2, 0, 1, 2]], 2, True),
    ]


@given(st.integers(1, 30), st.integers(1, 12), st.integers(1, 5), st.booleans())
def test_each_epoch_is_a_permutation_and_len_is_right(length, batch, micro, drop_last):
    options = {"global_batch_size": batch, "micro_batch_size": micro, "epochs": 2, "drop_last": drop_last}
    if drop_last and length < batch:
        with pytest.raises(reknit.UsageError, match="leaves no step"):
            take(range(length), **options)
        return
    steps = take(range(length), **options)
    assert len(steps) == len(reknit.init().steps(range(length), **options))
    assert sum(ends for *_, ends in steps) == 2
    for epoch in (0, 1):
        assert len(set(flat(steps, epoch))) == len(flat(steps, epoch)) == length - length % batch * drop_last


def test_len_is_refused_where_it_is_not_known():
    with pytest.raises(TypeError, match="not known ahead"):
        len(reknit.init().steps(range(9), micro_batches_per_worker=1, micro_batch_size=1, epochs=1))


def test_order_gives_each_epochs_indices_and_is_seeded():
    options = {"global_batch_size": 4, "micro_batch_size": 2, "epochs": 2}
    assert flat(take(range(9), order=lambda epoch: torch.tensor([8] * (epoch + 4)), **options)) == [8] * 9

    def weighted(epoch):
        return WeightedRandomSampler([0, 1, 1, 5], 12)

    first, again = (flat(take(range(4), order=weighted, **options)) for _ in range(2))
    assert first == again != flat(take(range(4), {"seed": 1}, order=weighted, **options))
    assert set(first) == {1, 2, 3}


class Noisy:
    def __len__(self):
        return 21

    def __getitem__(self, index):
        return torch.tensor([index, torch.rand(()).item(), random.random(), np.random.rand()])


def noisy_collate(samples):
    return torch.stack(samples) + torch.rand(1) + np.random.rand()


def noisy_shard(size):
    for index in range(size):
        yield Noisy()[index]


@pytest.mark.parametrize("dataset", [Noisy(), reknit.Shards([5, 0, 9, 2, 7], noisy_shard)])
def test_loader_processes_do_not_change_the_result(dataset):
    options = {"global_batch_size": 6, "micro_batch_size": 2, "epochs": 2, "collate_fn": noisy_collate}
    alone = take(dataset, **options)
    assert take(dataset, num_workers=2, **options) == alone
    assert len({x[1] for x in flat(alone)}) == len(flat(alone))


def test_a_samples_random_numbers_do_not_depend_on_its_batch():
    small, large = (flat(take(Noisy(), global_batch_size=n, micro_batch_size=n, epochs=1)) for n in (2, 7))
    assert small == large


def test_a_tensor_dataset_gives_what_default_collation_would():
    data = TensorDataset(torch.randn(5, 2), torch.arange(5))
    for step in reknit.init().steps(data, global_batch_size=5, micro_batch_size=5, epochs=1):
        for batch in step:
            expected = torch.utils.data.default_collate([data[index] for index in batch[1]])
            torch.testing.assert_close(batch, expected, rtol=0, atol=0)
            assert type(batch) is type(expected)


def test_nested_batches_keep_their_types_when_they_move():
    Pair = namedtuple("Pair", "left right")
    one = torch.ones(1)
    batch = UserDict(a=MappingProxyType({"b": [Pair(one, "text")]}))
    moved = map_tensors(lambda tensor: tensor + 1, batch)
    assert (type(moved), type(moved["a"]), moved["a"]["b"]) == (UserDict, MappingProxyType, [Pair(one + 1, "text")])
    assert batch["a"]["b"][0].left is one


def test_resuming_at_the_billionth_sample_reads_nothing_before_it(tmp_path):
    class Huge:
        reads = 0

        def __len__(self):
            return 5 * 10**9

        def __getitem__(self, index):
            Huge.reads += 1
            return index

    options = {"global_batch_size": 4, "micro_batch_size": 4}
    take(Huge(), {"checkpoint_dir": tmp_path}, max_steps=1, **options)
    (path,) = tmp_path.glob("*.pt")
    content = file_format.read(path)
    content["progress"]["cursor"] = [0, 10**9]
    file_format.write(CheckpointFolder(tmp_path), CheckpointId(1, 99), content, keep=1)
    steps = take(Huge(), {"checkpoint_dir": tmp_path}, max_steps=2, **options)
    assert flat(steps) == shuffled(0, 0, 5 * 10**9, range(10**9, 10**9 + 4))
    assert Huge.reads == 2 * (4 + 16), "each launch reads its step, and 8 samples twice for the fingerprint"


def shards_of(sizes):
    return reknit.Shards(list(enumerate(sizes)), lambda item: (100 * item[0] + i for i in range(item[1])))


@given(st.lists(st.integers(0, 9), min_size=1, max_size=6).filter(any), st.integers(1, 12), st.integers(1, 3))
def test_a_stream_gives_each_sample_once_an_epoch(sizes, batch, micro):
    steps = take(shards_of(sizes), global_batch_size=batch, micro_batch_size=micro, epochs=2)
    everything = [100 * shard + index for shard, size in enumerate(sizes) for index in range(size)]
    assert [sorted(flat(steps, epoch)) for epoch in (0, 1)] == [everything] * 2
    assert [epoch for _, epoch, ends in steps if ends] == [0, 1]
    assert all(batches for batches, *_ in steps)


def test_lanes_that_outnumber_the_shards_share_them_by_stride():
    steps = take(shards_of([6, 2]), global_batch_size=6, micro_batch_size=2, epochs=1, shuffle=False)
    assert [batches for batches, *_ in steps] == [[[0, 2], [100, 101], [1, 3]], [[4], [5]]]


def test_with_only_max_steps_a_streams_steps_are_full():
    steps = take(shards_of([3, 0, 8, 1]), global_batch_size=6, micro_batch_size=2, max_steps=20)
    assert len(flat(steps)) == 120


def test_a_stream_of_empty_shards_is_refused_and_does_not_hang():
    with pytest.raises(reknit.UsageError, match="no samples"):
        take(shards_of([0, 0]), global_batch_size=2, micro_batch_size=1, max_steps=1)


@pytest.mark.parametrize("epochs", [None, 9])
def test_a_stream_resumes_where_it_was(tmp_path, epochs):
    stream, options = reknit.Shards([5, 0, 9, 2, 7], noisy_shard), {"global_batch_size": 6, "micro_batch_size": 2}
    pieces = [take(stream, {"checkpoint_dir": tmp_path}, epochs=epochs, max_steps=n, **options) for n in (2, 3, 7, 12)]
    assert [step for piece in pieces for step in piece] == take(stream, epochs=epochs, max_steps=12, **options)


def test_metrics_are_weighted_as_the_backward_was():
    job, model = reknit.init(), nn.Linear(1, 1)
    job.track(model=model)
    for step in job.steps(range(3), global_batch_size=3, micro_batch_size=1, epochs=1, shuffle=False):
        for (index,) in step:
            step.record(index=index)
            step.backward(model.bias.sum() * 0 + [2.0, float("nan"), 6.0][index], weight=[1, 0, 3][index])
            step.record(twice=2 * index.item())
    assert (step.loss, step.metrics, step.weight, step.samples) == (5.0, {"index": 1.5, "twice": 3.0}, 4.0, 3)
    assert model.weight.grad is None


def test_evaluate_is_an_exact_mean_in_eval_mode_and_leaves_no_trace():
    job, model = reknit.init(), nn.Sequential(nn.Dropout(), nn.Dropout().eval())
    job.track(model=model)
    state = torch.get_rng_state()

    def measure(x):
        assert not torch.is_grad_enabled()
        return {"mean": model(x.double()).mean()}

    assert job.evaluate(range(10), measure, micro_batch_size=4) == {"mean": 4.5}
    assert [part.training for part in model] == [True, False]
    assert torch.equal(torch.get_rng_state(), state)
