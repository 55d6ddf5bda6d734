"""The batches of all ranks, against torch's own `DistributedSampler`."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import BatchSampler, DistributedSampler, SequentialSampler

from reknit.training.data.dealing import Dealing, DealtEdges

SIZES = st.integers(1, 60), st.integers(1, 5), st.integers(1, 5)


@settings(derandomize=True, deadline=None)
@given(*SIZES, st.integers(0, 3))
def test_each_rank_gets_its_samplers_batches_without_the_padding(length, size, ranks, epoch):
    order = Dealing(ranks, 7, 0).order(SequentialSampler(range(length)), epoch)
    edges = DealtEdges(length, size, ranks)
    batches = [[order[at] for at in edges.places(position)] for position in range(len(edges) - 1)]
    assert list(edges) == [0, *itertools.accumulate(map(len, batches))]
    for rank in range(ranks):
        sampler = DistributedSampler(range(length), ranks, rank, seed=7)
        sampler.set_epoch(epoch)
        unpadded = list(sampler)[: len(range(rank, length, ranks))]
        assert batches[rank::ranks] == list(BatchSampler(unpadded, size, drop_last=False))


@settings(derandomize=True, deadline=None)
@given(*SIZES, st.integers(0, 59))
def test_from_within_a_round_the_rest_comes_once(length, size, ranks, done):
    edges, done = DealtEdges(length, size, ranks), done % length // ranks * ranks
    first = edges.begin_at(done)
    assert edges[first] == done
    assert sorted(at for each in range(first, len(edges) - 1) for at in edges.places(each)) == list(range(done, length))
