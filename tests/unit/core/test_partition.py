import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.core import block_partition, hashed_assignment, window_for_step
from reknit.core.partition import WorkSplit, mix64

VECTORS = [json.loads(line) for line in (Path(__file__).parent / "vectors/placement.jsonl").read_text().splitlines()]

member_lists = st.lists(st.integers(0, 2**64 - 1), min_size=1, max_size=12, unique=True)


def by_definition(members, shards):
    held = {member: [] for member in sorted(members)}
    blocks = block_partition(members, shards)
    for shard in range(shards):
        rotated = (mix64(shard) << 32 | mix64(shard) >> 32) % 2**64
        with_room = [member for member in held if len(held[member]) < len(blocks[member])]
        _, winner = min((-mix64(mix64(member) ^ rotated), member) for member in with_room)
        held[winner].append(shard)
    return held


@pytest.mark.parametrize("case", VECTORS)
def test_vectors(case):
    members, shards = case["members"], case["shards"]
    blocks = block_partition(members, shards)
    assert list(blocks) == members
    assert [[block.start, block.stop] for block in blocks.values()] == case["block"]
    assert hashed_assignment(members, shards) == dict(zip(members, case["hashed"], strict=True))


def test_mix64_gives_the_first_output_of_splitmix64():
    assert mix64(0) == 0xE220A8397B1DCDAF


@given(member_lists, st.integers(0, 200))
def test_blocks_cover_the_shards_in_member_order_with_the_extra_ones_first(members, shards):
    blocks = block_partition(members, shards)
    sizes = [len(block) for block in blocks.values()]
    assert list(blocks) == sorted(members)
    assert [shard for block in blocks.values() for shard in block] == list(range(shards))
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[0] - sizes[-1] <= 1


@given(member_lists, st.integers(0, 60))
def test_hashing_follows_its_definition(members, shards):
    assert hashed_assignment(members, shards) == by_definition(members, shards)


def test_hashing_follows_its_definition_over_several_passes():
    assert hashed_assignment(range(40), 701) == by_definition(range(40), 701)


def test_a_tie_goes_to_the_smaller_id():
    assert hashed_assignment([2**64 + 5, 5], 4) == {5: [0, 1], 2**64 + 5: [2, 3]}


@pytest.mark.parametrize(("place", "moved"), [(block_partition, 25_509), (hashed_assignment, 1_828)])
def test_shards_moved_by_losing_one_of_64(place, moved):
    before = place(range(64), 100_000)
    after = place(set(range(64)) - {32}, 100_000)
    assert sum(len(set(after[member]) - set(before[member])) for member in after) == moved


@pytest.mark.parametrize("place", [block_partition, hashed_assignment])
def test_edges(place):
    assert place([], 5) == {}
    with pytest.raises(ValueError, match="distinct"):
        place([1, 1], 5)
    with pytest.raises(ValueError, match="negative"):
        place([1], -1)


def test_ranks_take_windows_in_turn_and_wrap():
    assert [[window_for_step(5, 2, rank, step) for rank in (0, 1)] for step in (1, 2, 3)] == [[0, 1], [2, 3], [4, 0]]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [((5, 2, 0, 0), "from 1"), ((5, 2, 2, 1), "outside"), ((5, 2, -1, 1), "outside"), ((1, 2, 0, 1), "too few")],
)
def test_window_refusals(arguments, cause):
    with pytest.raises(ValueError, match=cause):
        window_for_step(*arguments)


@given(st.sets(st.integers(0, 99), min_size=1, max_size=9), st.integers(0, 40), st.booleans())
def test_an_assignment_gives_each_micro_batch_to_one_rank_and_is_even(members, count, hashed):
    assignment = WorkSplit(tuple(sorted(members)), hashed).assign(count)
    positions = [position for share in assignment for position in share]
    assert (sorted(positions) if hashed else positions) == list(range(count))
    assert len(assignment) == len(members) and max(map(len, assignment)) - min(map(len, assignment)) <= 1
