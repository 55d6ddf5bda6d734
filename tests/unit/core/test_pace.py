import itertools
import random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from reknit.core.events import Kind
from reknit.core.pace import Paces, describe_bad_division
from reknit.core.partition import WorkSplit, largest_share, max_partial_sums_in_any_world, share_sizes, subtrees
from reknit.core.timings import Timing, Timings

PACES = st.lists(st.floats(0.1, 10), min_size=1, max_size=4)


def train(seconds_of, steps, members=(0, 1, 2, 3), micro_batches=16):
    """Each step's shares, and who was named slow. `seconds_of(member, step)` is for one micro-batch."""
    paces, shares, named = Paces(), [], []
    for step in range(steps):
        shares.append(list(map(len, WorkSplit(members, paces=paces.of(members)).assign(micro_batches))))
        work = {
            member: (size * seconds_of(member, step), size) for member, size in zip(members, shares[-1], strict=True)
        }
        if paces.add(work):
            named += paces.find_slow(members)
            paces.rebalance(members, micro_batches, is_bounded=False)
    return shares, named


def changes(shares):
    return [(step, later) for step, (earlier, later) in enumerate(itertools.pairwise(shares), 1) if earlier != later]


@given(PACES, st.integers(0, 9))
def test_no_other_split_ends_sooner(paces, micro_batches):
    def length(sizes):
        return max(size * pace for size, pace in zip(sizes, paces, strict=True))

    splits = itertools.product(range(micro_batches + 1), repeat=len(paces))
    sizes = share_sizes(paces, micro_batches, is_bounded=False)
    assert sum(sizes) == micro_batches
    assert length(sizes) == min(length(each) for each in splits if sum(each) == micro_batches)


@given(PACES, st.integers(1, 70), st.integers(0, 4), st.data())
def test_a_bounded_split_is_contiguous_and_fits_the_reserve_of_exact_mode(paces, leaves, idle_rank, data):
    members = tuple(range(len(paces) + 1))
    idle = (members[idle_rank % len(members)],)
    assignment = WorkSplit(members, paces=tuple(paces), is_bounded=True, idle=idle).assign(leaves)
    assert [leaf for block in assignment for leaf in block] == list(range(leaves)) and not assignment[idle[0]]
    assert max(map(len, assignment)) <= largest_share(leaves, len(paces))
    held = max(len(subtrees(block[:done], leaves)) for block in assignment for done in range(len(block)))
    assert held <= max_partial_sums_in_any_world(leaves, data.draw(st.integers(1, len(paces))))


@given(st.integers(1, 9), st.integers(0, 40))
def test_equal_paces_give_even_shares(size, micro_batches):
    members = tuple(range(size))
    even, paced = (WorkSplit(members, paces=paces).assign(micro_batches) for paces in ((), (2.0,) * size))
    assert list(map(list, even)) == list(map(list, paced))


def test_shares_follow_a_worker_that_slows_down_and_recovers():
    shares, named = train(lambda member, step: 1.0 if member == 1 and 20 <= step < 60 else 0.25, 100)
    assert changes(shares) == [(28, [5, 1, 5, 5]), (68, [4, 4, 4, 4])] and named == [1]


def test_a_worker_that_is_faster_gets_more():
    shares, named = train(lambda member, step: 0.1 if member == 2 else 0.5, 30)
    assert changes(shares) == [(8, [2, 2, 10, 2])] and not named


@pytest.mark.parametrize("size", [2, 4, 16])
@pytest.mark.parametrize("slowness", [1, 4])
def test_noise_and_hiccups_do_not_move_the_shares(size, slowness):
    rng = random.Random(size)

    def seconds(member, step):
        return (slowness if member == 1 else 1) * rng.lognormvariate(0, 0.15) * (10 if rng.random() < 0.01 else 1)

    shares, named = train(seconds, 1500, tuple(range(size)), 4 * size)
    assert len(changes(shares)) <= 3 * (slowness > 1) and named == [1] * (slowness > 1)


def test_a_worker_that_keeps_changing_its_pace_moves_the_shares_ever_more_rarely():
    shares, _ = train(lambda member, step: 1.0 if member == 1 and step // 12 % 2 else 0.25, 2400)
    assert len(changes(shares)) <= 12


def test_a_worker_without_a_share_is_tried_again():
    shares, _ = train(lambda member, step: 9.0 if member == 0 and step < 50 else 0.5, 1100, micro_batches=4)
    assert changes(shares) == [(8, [0, 2, 1, 1]), (1000, [1, 1, 1, 1])]


@pytest.mark.parametrize(
    ("micro_batches", "members", "minimum", "said"),
    [
        (8, 8, 1, "losing one worker makes every step up to 2 times as long"),
        (16, 8, 4, "up to 1.5 times as long"),
        (9, 8, 1, "some compute 2 while the others compute 1 and wait"),
        (8, 8, 8, None),
        (8, 9, 1, None),
        (64, 16, 1, None),
        (2, 2, 1, None),
        (5, 1, 1, None),
    ],
)
def test_only_a_division_that_wastes_much_gets_a_warning(micro_batches, members, minimum, said):
    warning = describe_bad_division(micro_batches, members, minimum)
    assert said in warning if said else warning is None


def timings_of(*blocked_s, since_join=None):
    timings = {at: Timing(2, 0.9 - each, 1.0, 0.1, each) for at, each in enumerate(blocked_s)}
    timings[len(timings) - 1].steps_since_join = since_join
    return timings


def test_a_step_is_split_into_parts_that_add_up_and_a_copy_goes_on_alike():
    timings = Timings()
    assert not [event for step in range(1, 6) for event in timings.add(timings_of(0.5, 0.2), step, is_further=False)]
    copy = msgspec.msgpack.decode(msgspec.msgpack.encode(timings), type=Timings)
    (event,) = timings.add(timings_of(0.5, 0.2), 6, is_further=False)
    assert copy.add(timings_of(0.5, 0.2), 6, is_further=False) == [event] and copy == timings
    assert (event.kind, event.step) == (Kind.PACE, 5)
    assert list(map(msgspec.structs.astuple, event.paces)) == [
        (0, 2, 0.2, False, 0.1, 0.4, 0.3, 0.2),
        (1, 2, 0.35, False, 0.1, 0.7, 0.0, 0.2),
    ]


@pytest.mark.parametrize(("blocked_s", "is_slow"), [((0.2, 0.1), True), ((0.7, 0.02), False)])
def test_waiting_for_a_slow_member_does_not_count_against_the_link(blocked_s, is_slow):
    timings = Timings()
    for step in range(1, 4):
        assert not timings.is_link_slow
        timings.add(timings_of(*blocked_s), step, is_further=False)
    assert timings.is_link_slow == is_slow


def test_a_joins_delay_is_what_the_others_were_blocked_for_beyond_the_usual():
    timings = Timings()
    passes = [timings_of(0.1, 0.1), *(timings_of(each, 0.0, since_join=at) for at, each in enumerate([0.1, 0.4, 3.1]))]
    (event,) = (event for step, each in enumerate(passes) for event in timings.add(each, step, is_further=False))
    assert (event.kind, event.worker, event.seconds) == (Kind.JOIN_DELAY, 1, 3.3)
