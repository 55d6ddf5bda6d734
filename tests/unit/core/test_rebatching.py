import itertools
import random

import pytest

from reknit.core.partition import WorkSplit
from reknit.core.rebatching import rebatch


def shares(pieces, members, paces=()):
    assignment = WorkSplit(tuple(range(members)), paces=paces).assign(len(pieces))
    return [[pieces[at] for at in share] for share in assignment]


def skewed(seed, count):
    draw = random.Random(seed)
    return tuple(float(min(int(draw.lognormvariate(5, 0.8)) + 1, 2048)) for _ in range(count))


@pytest.mark.parametrize("seed", range(300))
def test_every_sample_is_kept_and_no_micro_batch_outgrows_a_plain_one(seed):
    draw = random.Random(seed)
    sizes = (*[draw.randint(1, 9)] * draw.randint(0, 12), draw.randint(1, 9))
    count = sum(sizes)
    lengths = draw.choice([skewed(seed, count), (1.0,) * count, tuple(draw.uniform(0.01, 3) for _ in range(count))])
    paces = tuple(draw.choice([1.0, 1.0, 3.5]) for _ in range(draw.randint(0, 20)))
    pieces = rebatch(lengths, sizes, paces)
    assert sorted(each for piece in pieces for each in piece.samples) == list(range(count))
    edges = itertools.pairwise([0, *itertools.accumulate(sizes)])
    largest = max((stop - start) * max(lengths[start:stop]) for start, stop in edges)
    for samples, cost in pieces:
        assert cost == len(samples) * max(lengths[each] for each in samples) <= largest * (1 + 1e-8)
    assert paces or len(pieces) <= len(sizes), "exact mode has set memory aside for the plain step"


@pytest.mark.parametrize("members", range(1, 20))
def test_samples_of_one_length_are_shared_evenly(members):
    pieces = rebatch((1.0,) * 128, (16,) * 8, (1.0,) * members)
    totals = [sum(len(piece.samples) for piece in share) for share in shares(pieces, members)]
    assert max(totals) == -(-128 // members)
    assert len(pieces) == members * -(-max(totals) // 16), "no more micro-batches than it takes"


def test_a_slow_member_is_given_less_even_of_one_micro_batch_each():
    paces = (1.0, 4.0, 1.0, 1.0)
    pieces = rebatch((1.0,) * 64, (16,) * 4, paces)
    times = [pace * sum(each.cost for each in own) for pace, own in zip(paces, shares(pieces, 4, paces), strict=True)]
    assert max(times) <= 1.25 * 64 / 3.25


@pytest.mark.parametrize(("paces", "bound"), [((1.0,) * 8, 1.2), ((), 1.25)], ids=["for the members", "exact"])
def test_the_last_member_finishes_soon_after_a_step_with_no_padding_would(paces, bound):
    own = ideal = 0
    for seed in range(20):
        lengths = skewed(seed, 256)
        own += max(sum(each.cost for each in share) for share in shares(rebatch(lengths, (8,) * 32, paces), 8))
        ideal += sum(lengths) / 8
    assert own <= bound * ideal
