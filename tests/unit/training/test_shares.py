"""What a data source gives when a committed step is shared out again, for a further pass."""

import copy

import pytest
import torch
from torch.utils.data import DataLoader

import reknit
from reknit.core.partition import WorkSplit
from reknit.training.state.progress import Progress
from reknit.training.state.tracked import TrackedObjects


class Noisy:
    length, epoch = 22, 0

    def __len__(self):
        return self.length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return torch.tensor([self.epoch, index, torch.randint(10**6, ())])


def read_noisy(shard):
    return (torch.tensor([shard, at, torch.randint(10**6, ())]) for at in range(7))


def one_pass(sources, progress, world_size):
    split, batches, lanes = WorkSplit(tuple(range(len(sources)))), [], {}
    for rank, source in enumerate(sources):
        share = source.share(progress, split, rank, lambda assignment: [], world_size)
        batches += [batch._replace(data=batch.data.tolist()) for batch in share.micro_batches]
        lanes |= share.lanes
    return batches, lanes


def run(dataset, options, *, again, between=lambda dataset: None):
    """Two members, of whom one is lost in step 2: after its first pass, if it has two."""
    copies = [copy.deepcopy(dataset) for _ in range(2)]
    loops = [reknit.init().steps(each, **options) for each in copies]
    sources, progress, steps = [loop._source for loop in loops], Progress(loads_like_torch=True), []
    for source in sources:
        source.open(TrackedObjects(), may_read=False)
    while not loops[0]._source.plan.is_complete(progress.step, progress.cursor.epoch):
        before, world_size = copy.copy(progress), len(sources)
        batches, lanes = one_pass(sources, progress, world_size)
        for source in sources:
            source.advance(progress := copy.copy(before), world_size, lanes)
        progress.step += 1
        sources = sources[:1] if progress.step == 2 else sources
        for each in copies:
            between(each)
        if again:
            assert one_pass(sources, before, world_size) == (batches, lanes)
            for source in sources:
                source.changes.end_reading(ends_epoch=False)
        steps.append(batches)
    return steps


@pytest.mark.parametrize(
    ("dataset", "options"),
    [
        (Noisy(), {"global_batch_size": 8, "epochs": 2}),
        (Noisy(), {"micro_batches_per_worker": 2, "max_steps": 7}),
        (Noisy(), {"micro_batches_per_worker": 1, "epochs": 1, "num_workers": 1}),
        (reknit.Shards(range(4), read_noisy), {"global_batch_size": 6, "epochs": 2}),
        (reknit.Shards(range(4), read_noisy), {"global_batch_size": 6, "max_steps": 7, "num_workers": 1}),
        (DataLoader(Noisy(), 3, shuffle=True), {"micro_batches_per_worker": 3, "epochs": 2}),
        (DataLoader(Noisy(), 3, shuffle=True), {"micro_batches_per_step": lambda step: step, "max_steps": 7}),
    ],
)
def test_a_further_pass_gets_the_same_micro_batches_and_leaves_later_steps_alone(dataset, options):
    options = options if isinstance(dataset, DataLoader) else options | {"micro_batch_size": 3}
    assert run(dataset, options, again=True) == run(dataset, options, again=False)


def test_a_further_pass_keeps_its_samples_if_the_dataset_has_grown():
    dataset, options = Noisy(), {"global_batch_size": 30, "micro_batch_size": 9, "epochs": 3}
    steps = run(dataset, options, again=True, between=lambda each: setattr(each, "length", each.length + 1))
    assert [sum(batch.samples for batch in batches) for batches in steps] == [22, 23, 24]
