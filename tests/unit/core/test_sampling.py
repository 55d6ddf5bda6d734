from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.core import block_partition
from reknit.core.partition import TreeSum, max_partial_sums, max_partial_sums_in_any_world, subtrees
from reknit.core.sampling import Cursor, Purpose, cut, derive_seed, lane_route, shuffled, take

seeds = st.integers(0, 2**64 - 1)


@given(seeds, st.integers(0, 9), st.integers(1, 300) | st.integers(4090, 4100) | st.integers(16380, 16390))
def test_a_shuffle_is_a_permutation(seed, epoch, length):
    assert sorted(shuffled(seed, epoch, length, range(length))) == list(range(length))


@given(seeds, st.integers(0, 10_000), st.integers(0, 5000))
def test_any_part_of_a_shuffle_can_be_had_alone(seed, start, count):
    whole = shuffled(seed, 0, 15_000, range(15_000))
    assert shuffled(seed, 0, 15_000, range(start, start + count)) == whole[start : start + count]


def test_a_shuffle_mixes():
    for length in (10, 100_000):
        tenths = Counter(shuffled(0, epoch, length, range(1))[0] * 10 // length for epoch in range(300))
        assert all(12 < tenths[tenth] < 50 for tenth in range(10))


def test_the_order_and_the_seeds_that_checkpoints_rely_on_never_change():
    assert shuffled(1, 2, 10, range(10)) == [0, 5, 3, 8, 9, 6, 2, 1, 4, 7]
    assert shuffled(1, 2, 5 * 10**9, range(10**9, 10**9 + 3)) == [2765641972, 4197848008, 430652676]
    assert [derive_seed(1, purpose, 2, 3) % 1000 for purpose in Purpose] == [
        738,
        393,
        764,
        38,
        341,
        216,
        935,
        866,
        402,
        128,
        638,
        707,
        403,
    ]


@given(st.lists(st.integers(1, 9), min_size=1), st.lists(st.integers(1, 20), max_size=12), st.booleans())
def test_steps_of_any_sizes_take_each_position_once_and_in_order(lengths, batches, wrap):
    def length_of(epoch):
        return lengths[epoch % len(lengths)]

    cursor, taken = Cursor(), []
    for batch in batches:
        spans, cursor = take(cursor, batch, length_of, wrap=wrap)
        step = [(epoch, position) for epoch, positions in spans for position in positions]
        assert len(step) == batch or (not wrap and cursor.offset == 0)
        assert [(epoch, position) for epoch, positions in cut(spans, 2, 7) for position in positions] == step[2:7]
        taken += step
    everything = [(epoch, position) for epoch in range(cursor.epoch + 1) for position in range(length_of(epoch))]
    assert taken == [place for place in everything if place < cursor]


@given(st.integers(1, 12).flatmap(lambda count: st.permutations(range(count))), st.integers(1, 12))
def test_the_lanes_cover_each_shard_once(order, lanes):
    routes = [lane_route(order, lanes, lane) for lane in range(lanes)]
    read = [
        (shard, offset) for route in routes for shard in route.shards for offset in range(route.first, 13, route.stride)
    ]
    assert sorted(read) == [(shard, offset) for shard in range(len(order)) for offset in range(13)]


def bracketed(spans, leaves):
    tree = TreeSum(leaves, lambda left, right: f"({left}+{right})")
    for span, value in spans:
        tree.push(span, value)
    return tree.subtrees


def leaves_of(block):
    return [(range(leaf, leaf + 1), str(leaf)) for leaf in block]


def test_the_tree_pairs_neighbours():
    assert bracketed(leaves_of(range(7)), 7) == [(range(7), "(((0+1)+(2+3))+((4+5)+6))")]


@given(st.integers(1, 70), st.integers(1, 12))
def test_the_order_of_addition_does_not_depend_on_the_members(leaves, members):
    parts = []
    for block in block_partition(range(members), leaves).values():
        own = bracketed(leaves_of(block), leaves)
        assert [span for span, _ in own] == subtrees(block, leaves)
        assert len(own) <= 2 * leaves.bit_length()
        parts += own
    assert bracketed(parts, leaves) == bracketed(leaves_of(range(leaves)), leaves)


def held_at_most(block, leaves):
    """The subtrees that wait while the block's last leaf, or an earlier one, is computed."""
    return max((len(subtrees(block[:done], leaves)) for done in range(len(block))), default=0)


@pytest.mark.parametrize("share", range(1, 40))
def test_the_most_that_a_member_holds_is_reached_and_never_passed(share):
    assert max_partial_sums(share) == max(held_at_most(range(start, start + share), 256) for start in range(64))


@given(st.integers(1, 70), st.integers(1, 9))
def test_no_world_above_the_minimum_holds_more_than_was_reserved(leaves, minimum):
    blocks = [block for size in range(minimum, 12) for block in block_partition(range(size), leaves).values()]
    assert max(held_at_most(block, leaves) for block in blocks) <= max_partial_sums_in_any_world(leaves, minimum)
